"""The inspector: a dock that shows the snapshots of training, and the places of highest loss."""

import enum
from collections import Counter
from typing import Any

import numpy as np
from qtpy.QtCore import QSignalBlocker, QSize
from qtpy.QtWidgets import QLabel
from superqt import QElidingLabel

from affseg.geometry import Shape
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, CheckBox, ComboBox, Slider, describe_progress, fill_column, row
from affseg.gui.train.channels import ChannelChoice, channels_of
from affseg.gui.train.output_layers import SnapshotLayers
from affseg.gui.train.panels import PanelGrid, panels_of
from affseg.gui.viewer.bottom_dock import BottomDock
from affseg.ops.codes import BACKGROUND, UNPAINTED
from affseg.pipelines.datatypes import HighLoss
from affseg.session.inspection import LoadedSnapshot
from affseg.store.snapshots import Place, PlaceKind, Snapshot

_HEIGHT = 440
_KINDS = {"learned": "Learned from", "held back": "Held back", "view": "Near your view"}
_NO_SNAPSHOT = "No snapshot yet. Press Train, and the first one comes after a few seconds."
_NO_BATCH = "No batch was kept at this step."


class Subject(enum.Enum):
    PLACES = "Same places"
    BATCH = "Augmented batch"
    HIGH_LOSSES = "Highest losses"


_HINTS = {
    Subject.PLACES: "Hatched is unknown. Scroll to zoom.",
    Subject.BATCH: "One step's patches, as the network got them.",
    Subject.HIGH_LOSSES: "Is the label in the ring wrong?",
}


class Inspector(BottomDock):
    """It shows each new snapshot, unless the user has moved the slider back to an earlier one."""

    def __init__(self, context: Context, layers: SnapshotLayers) -> None:
        super().__init__(context, "Inspector", _HEIGHT)
        self._layers = layers
        self._inspection = inspection = context.session.inspection
        self.shown: Snapshot | None = None
        #: The step and the place that the user chose. Without a step, the newest is shown.
        self._step: int | None = None
        self._place: Place | PlaceKind = "learned"
        self._listed: tuple[Place, ...] = ()

        self.subject = ComboBox(
            "The same few places all through training; the patches of one step, exactly as the network got them; or "
            "where the network disagrees most with your labels, which are often mistakes in the labels.",
            {subject.value: subject for subject in Subject},
        )
        self.places = ComboBox("The place that is shown. Held-back labels are only scored on, and never learned.")
        self.channel = ChannelChoice(
            "The output of the network that is shown. The arrow is an affinity's offset. The nearest affinities are "
            "shown together: y as magenta and x as green, or z, y and x as red, green and blue."
        )
        self.outlines = CheckBox("Outlines", "Draw your labels on the image.")
        self.outlines.setChecked(True)
        self.go = Button("Go there", "Centre the viewer on this place.", self._go_there)
        self.open_layers = Button("As layers", "Lay prediction, target and difference on the image.", self._open_layers)
        self.take = Button(
            "Add my view", "Take a snapshot now, and follow the labels nearest to your view.", self._take
        )
        self.search = Button("Search again", "Search with the network and the labels as they are now.", self._search)
        self.grid = PanelGrid()
        self.steps, self.step_label = Slider("The step of training. At the right end, it follows training."), QLabel()
        self.plane, self.plane_label = Slider("The plane."), QLabel()
        self.readout = QElidingLabel()
        self._lay_out()

        self.subject.currentIndexChanged.connect(self._change_subject)
        self.places.currentIndexChanged.connect(self._pick_place)
        self.places.activated.connect(self._click_place)
        self.steps.valueChanged.connect(self._pick_step)
        self.channel.currentIndexChanged.connect(self._draw)
        self.plane.valueChanged.connect(self._draw)
        self.outlines.toggled.connect(self._draw)
        self.grid.hovered.connect(self._describe_pixel)
        inspection.snapshots_changed.connect(self._follow_steps)
        inspection.snapshot_job.succeeded.connect(self._show_loaded)
        inspection.search_job.ended.connect(self._list_high_losses)
        context.session.runs.replaced.connect(self._forget_run)
        context.changed.connect(self._update)
        self.closed.connect(lambda: inspection.search_job.discard())

    def _lay_out(self) -> None:
        choices = row(self.subject, self.places, self.channel)
        for choice, share in ((self.subject, 9), (self.places, 9), (self.channel, 11)):
            choices.layout().setStretchFactor(choice, share)
        self.steps.setPageStep(1)
        self.plane.setPageStep(1)
        self.plane.setMaximumWidth(70)
        self.step_label.setMinimumWidth(self.fontMetrics().horizontalAdvance("Step 0,000, newest"))
        sliders = row(self.step_label, self.steps, self.plane_label, self.plane, self.outlines)
        sliders.layout().setSpacing(8)
        buttons = row(self.readout, self.take, self.search, self.go, self.open_layers)
        buttons.layout().setStretchFactor(self.readout, 1)
        fill_column(self, choices, self.grid, sliders, buttons)
        self.layout().setContentsMargins(4, 2, 4, 2)

    def sizeHint(self) -> QSize:
        return QSize(700, _HEIGHT)

    def open(self, near_step: float | None = None) -> None:
        """Dock the inspector; with `near_step`, at the snapshot that is closest to that."""
        self.show_dock()
        if near_step is not None and (steps := self._inspection.steps):
            nearest = min(steps, key=lambda step: abs(step - near_step))
            self._step = None if nearest == steps[-1] else nearest
            if self.subject.value is Subject.HIGH_LOSSES:
                self.subject.set_silently(Subject.PLACES)
        self._change_subject()

    def showEvent(self, event: Any) -> None:
        self._follow_steps()

    def _enter_window(self) -> None:
        self._add_dock(tabify=False)

    @property
    def _high_loss(self) -> HighLoss | None:
        found, index = self._inspection.high_losses, self.places.currentIndex()
        is_shown = self.subject.value is Subject.HIGH_LOSSES
        return found.places[index] if is_shown and found and 0 <= index < len(found.places) else None

    @property
    def _closes_layers(self) -> bool:
        """Whether layers are open, and what is shown here is no other place that could replace them."""
        snapshot = self.shown
        return self._layers.show_place_of(snapshot) if snapshot and snapshot.place else self._layers.are_open

    def _change_subject(self) -> None:
        self._listed = ()
        self._fill_list([], 0)
        if self.subject.value is not Subject.HIGH_LOSSES:
            self._inspection.search_job.discard()
            self._follow_steps()
        elif self._inspection.high_losses or self._inspection.search_blocker:
            self._list_high_losses()
        else:
            self._search()
        self._update()

    def _forget_run(self) -> None:
        self._step, self._place = None, "learned"
        self._show(None)
        if self.isVisible():
            self._change_subject()

    def _follow_steps(self) -> None:
        """Put the stored steps on the slider, and load the chosen one."""
        steps = self._inspection.steps
        if not self.isVisible() or self.subject.value is Subject.HIGH_LOSSES:
            return
        if not steps:
            self._fill_list([], 0)
            self._show(None, _NO_SNAPSHOT)
            return
        # Training may have thinned the chosen one out.
        index = int(np.abs(np.subtract(steps, steps[-1] if self._step is None else self._step)).argmin())
        with QSignalBlocker(self.steps):
            self.steps.setMaximum(len(steps) - 1)
            self.steps.setValue(index)
        self._inspection.load(steps[index], "batch" if self.subject.value is Subject.BATCH else self._place)

    def _pick_step(self, index: int) -> None:
        steps = self._inspection.steps
        self._step = steps[index] if index < len(steps) - 1 else None
        self._follow_steps()

    def _pick_place(self, index: int) -> None:
        if found := self._high_loss:
            self._show(found.snapshot)
        elif 0 <= index < len(self._listed):
            self._place = self._listed[index]
            self._follow_steps()

    def _click_place(self) -> None:
        if self._high_loss:
            self._go_there()

    def _show_loaded(self, loaded: LoadedSnapshot | None) -> None:
        if loaded is None or self.subject.value is Subject.HIGH_LOSSES:
            return
        snapshot, places = loaded.snapshot, loaded.contents.places
        if self.subject.value is Subject.BATCH:
            self._show(None if snapshot.place else snapshot, _NO_BATCH)
        else:
            self._listed = places
            self._fill_list(_titles_of(places), places.index(snapshot.place) if snapshot.place else 0)
            self._show(snapshot)

    def _list_high_losses(self) -> None:
        if self.subject.value is not Subject.HIGH_LOSSES:
            return
        found = self._inspection.high_losses
        places = found.places if found else ()
        self._fill_list([f"{n}. Loss {place.loss:.2f}" for n, place in enumerate(places, 1)], 0)
        reason = self._inspection.search_blocker or "Press 'Search again'."
        self._show(places[0].snapshot if places else None, reason)

    def _fill_list(self, titles: list[str], current: int) -> None:
        # An open list would close at every new snapshot.
        if titles != [self.places.itemText(n) for n in range(self.places.count())]:
            self.places.offer({title: index for index, title in enumerate(titles)})
        self.places.set_silently(current)

    def _show(self, snapshot: Snapshot | None, otherwise: str = "") -> None:
        before, self.shown = self.shown, snapshot
        if snapshot is None:
            self.grid.show_placeholder(otherwise)
        else:
            names = {name: output.channel_names for name, output in snapshot.outputs.items()}
            self.channel.offer_channels(list(channels_of(names, snapshot.offsets)))
            planes = snapshot.raw.shape[2] if snapshot.raw.ndim == 5 else 1
            if before is None or before.place != snapshot.place or planes != self.plane.maximum() + 1:
                self.grid.show_all()
                marked = self._marked_voxel()
                with QSignalBlocker(self.plane):
                    self.plane.setMaximum(planes - 1)
                    self.plane.setValue(marked[0] if marked and len(marked) == 3 else planes // 2)
        self._draw()

    def _marked_voxel(self) -> Shape | None:
        """The peak of a high loss, within its snapshot."""
        if (found := self._high_loss) and (place := found.snapshot.place):
            return tuple(np.subtract(found.voxel, place.box.start))
        return None

    def _draw(self) -> None:
        if snapshot := self.shown:
            channel, marked = self.channel.value, self._marked_voxel()
            panels = panels_of(snapshot, channel, self.plane.value(), outlines=self.outlines.isChecked())
            self.grid.show_panels(panels, channel.offsets, marked and marked[-2:])
            self._layers.follow(snapshot, channel)
        self._update()

    def _describe_pixel(self) -> None:
        snapshot, pixel, found = self.shown, self.grid.pixel, self._inspection.high_losses
        text = _HINTS[self.subject.value] if snapshot else ""
        if self._high_loss and found and found.searched < 1:
            text = f"Searched {found.searched:.0%} of the labels. {text}"
        if snapshot and snapshot.place and pixel:
            inner = (self.plane.value(), *pixel)[-len(snapshot.place.box.shape) :]
            voxel = np.add(inner, snapshot.place.box.start)
            text = ", ".join(map("{} {}".format, "zyx"[-len(voxel) :], voxel))
            if snapshot.labels is not None:
                text += f": {_describe_code(snapshot.labels[0, 0, *inner])}"
        self.readout.setText(text)

    def _go_there(self) -> None:
        with self._context.user_action():
            self._centre_viewer()

    def _open_layers(self) -> None:
        with self._context.user_action():
            if self._closes_layers:
                self._layers.remove()
            elif self.shown and self._centre_viewer():
                self._layers.open(self.shown, self.channel.value)

    def _centre_viewer(self) -> bool:
        """Go to the place that is shown, and return whether its picture is now on screen."""
        if not (place := self.shown and self.shown.place):
            return False
        voxel = list(self._high_loss.voxel if self._high_loss else place.box.centre)
        if len(voxel) == 3:
            voxel[0] = place.box.start[0] + self.plane.value()
        image = self._inspection.image_of(place)
        self._context.go_to(image, place.sample, voxel, width=1.3 * place.box.shape[-1])
        return bool(self._context.reference and self._context.reference.shows(image))

    def _take(self) -> None:
        self._step, self._place = None, "view"
        self._context.session.training.control.snapshot()

    def _search(self) -> None:
        with self._context.user_action():
            self._inspection.search_high_losses()
            self._fill_list([], 0)
            self._show(None, "Searching the labels...")

    def _update(self) -> None:
        inspection, snapshot, subject = self._inspection, self.shown, self.subject.value
        is_search, is_searching = subject is Subject.HIGH_LOSSES, inspection.search_job.is_running
        if is_search and (progress := inspection.search_job.progress):
            self.grid.show_placeholder(describe_progress(progress))
        absent = None if snapshot else "No snapshot is shown."
        unplaced = "Augmented patches have no place on the image." if snapshot and not snapshot.place else absent
        self.go.block(unplaced)
        self.open_layers.setText("Close layers" if self._closes_layers else "As layers")
        self.open_layers.block(None if self._closes_layers else unplaced)
        self.channel.block(absent)
        self.outlines.setVisible(bool(snapshot and snapshot.labels is not None))
        self.take.setVisible(subject is Subject.PLACES)
        self.take.block(None if self._context.session.training.is_running else "This works while this window trains.")
        self.search.setVisible(is_search)
        self.search.block("The search is running." if is_searching else inspection.search_blocker)
        self.steps.block("The search is of the model in use." if is_search else None if inspection.steps else absent)
        self.places.setVisible(subject is not Subject.BATCH)
        self.places.block(None if self.places.count() else "There are no places to choose from here.")
        newest = ", newest" if self._step is None and not is_search else ""
        self.step_label.setText(f"Step {snapshot.step:,}{newest}" if snapshot else "Step")
        first_plane = snapshot.place.box.start[0] if snapshot and snapshot.place else 0
        self.plane_label.setText(f"  Plane {first_plane + self.plane.value()}")
        for part in (self.plane, self.plane_label):
            part.setVisible(bool(snapshot and self.plane.maximum()))
        self._describe_pixel()


def _titles_of(places: tuple[Place, ...]) -> list[str]:
    """Their kinds, numbered where there are several of one."""
    totals, titles = Counter(place.kind for place in places), []
    for index, place in enumerate(places):
        number = 1 + sum(other.kind == place.kind for other in places[:index])
        titles.append(_KINDS[place.kind] + (f" {number}" if totals[place.kind] > 1 else ""))
    return titles


def _describe_code(code: int) -> str:
    if code > 0:
        return "an object"
    return {BACKGROUND: "background", UNPAINTED: "not labelled"}.get(int(code), "held back or masked")
