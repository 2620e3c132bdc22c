"""Showing snapshots as layers, and stepping back through them."""

from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import PICTURE_HEIGHT, Button, ComboBox, Picture, row
from affseg.gui.viewer.arrays import as_colours
from affseg.gui.viewer.live_view import OUTLINES
from affseg.store.image import Image
from affseg.store.snapshots import Snapshot, list_snapshots, read_snapshot
from affseg.training.events import SnapshotTaken

LAYER = "snapshot"
_PARTS = {
    "predicted affinities": "affinities",
    "target affinities": "target",
    "raw": "raw",
    "labels": "labels",
    "predicted shape": "descriptors",
    "target shape": "target_descriptors",
    "loss weights": "weights",
    "loss gradient": "gradient",
}
_STYLE = {"rgb": True, "contrast_limits": (0, 255)}


class SnapshotViewer:
    """Shows each new snapshot, unless the user has stepped back to an earlier one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.shown: Snapshot | None = None
        self._shows_newest = True
        self.thumbnail = Picture("The latest snapshot of the predicted affinities: dark lines are boundaries.")
        self.earlier = Button("◀", "Show the snapshot before this one.", lambda: self._step(-1))
        self.later = Button("▶", "Show the snapshot after this one.", lambda: self._step(1))
        self.take = Button("Snapshot", "Take a snapshot now, at the labels nearest to your view.", self._take)
        self.part = ComboBox("What the snapshot layer shows.", _PARTS)
        for arrow in (self.earlier, self.later):
            arrow.setFixedWidth(26)
        self.controls: QWidget = row(self.take, self.earlier, self.later, self.part)
        self.part.currentIndexChanged.connect(lambda _: self._draw(reveal=True))
        #: The stored snapshots, by their steps.
        self._stored: dict[int, Path] = {}
        self._list()
        self._reveal_next = False
        context.session.training.snapshot_taken.connect(self._show_new)
        context.changed.connect(self._update)

    def prepare(self, *, visible: bool) -> None:
        if reference := self._context.reference:
            self._context.outputs.reserve(LAYER, "image", reference, **_STYLE)
            self._context.outputs.set_visible(LAYER, visible)
            self._context.outputs.put_below(OUTLINES, LAYER)
        self._shows_newest = True

    def catch_up(self, *, visible: bool) -> None:
        """List the snapshots that another process has written. An existing or deleted layer is left as it is."""
        outputs = self._context.outputs
        self._list()
        if self._stored and outputs.get(LAYER) is None and not outputs.is_dismissed(LAYER):
            self.prepare(visible=visible)

    def forget(self) -> None:
        self.shown, self._stored = None, {}
        self.thumbnail.hide()
        self._context.outputs.remove(LAYER)

    def _list(self) -> None:
        paths = list_snapshots(self._context.session.project.snapshots)
        self._stored = {int(path.stem.removeprefix("step-")): path for path in paths}

    def _take(self) -> None:
        self._shows_newest = self._reveal_next = True
        self._context.session.training.control.snapshot()

    def _show_new(self, event: SnapshotTaken) -> None:
        self._list()
        picture = _picture(event.snapshot, "affinities")
        self.thumbnail.draw((picture if picture.ndim == 3 else picture[len(picture) // 2])[:160, :160], PICTURE_HEIGHT)
        if self._shows_newest:
            self.shown = event.snapshot
            self._draw(reveal=self._reveal_next)
            self._reveal_next = False

    def _neighbours(self, direction: int) -> list[int]:
        """The steps of the snapshots on one side of the one shown, the nearest first."""
        shown = self.shown.step if self.shown else np.inf
        return [step for step in self._stored if (step - shown) * direction > 0][::direction]

    def _step(self, direction: int) -> None:
        with self._context.user_action():
            # Training thins them out as it goes.
            self._list()
            if steps := self._neighbours(direction):
                self.shown = read_snapshot(self._stored[steps[0]])
                self._shows_newest = not self._neighbours(1)
                self._draw(reveal=True)

    def _draw(self, *, reveal: bool) -> None:
        context, snapshot, reference = self._context, self.shown, self._context.reference
        raws = context.session.training.raws
        if not (snapshot and reference and snapshot.pair < len(raws) and _lies_in(snapshot, raws[snapshot.pair])):
            return
        if (raw := raws[snapshot.pair]) is not reference.image:
            if reveal:
                context.message.emit(f"This snapshot is of {raw.name}. Choose that as Raw to see it.", False)
            return
        if context.outputs.is_dismissed(LAYER) and not reveal:
            return
        part = self.part.value if self.part.value in snapshot.arrays else "affinities"
        rgb = (np.clip(_picture(snapshot, part), 0, 1) * 255).astype(np.uint8)
        transforms = reference.transforms(snapshot.box.start, snapshot.sample)
        layer = context.outputs.show(LAYER, "image", reference.arranged(rgb, raw.space + "r"), transforms, **_STYLE)
        layer.name = f"snapshot, step {snapshot.step}"
        layer.metadata.update(offsets=snapshot.offsets[: _nearest(snapshot)], step=snapshot.step, part=part)
        if reveal:
            context.outputs.set_visible(LAYER, True)
            view = context.view
            if not (view and view.sample == snapshot.sample and (view.box & snapshot.box).size):
                reference.go_to(context.viewer, snapshot.box.centre, snapshot.sample)

    def _update(self) -> None:
        is_training = self._context.session.training.is_running
        self.take.block(None if is_training else "This works while this window is training.")
        self.earlier.block(None if self._neighbours(-1) else "There is no earlier snapshot.")
        self.later.block(None if self._neighbours(1) else "There is no later snapshot.")
        self.controls.setVisible(is_training or bool(self._stored))


def _lies_in(snapshot: Snapshot, image: Image) -> bool:
    """Whether the snapshot fits `image`. An earlier training may have had another image at the same index."""
    box = snapshot.box
    return snapshot.sample < image.samples and len(box.shape) == len(image.shape) and (box & image.box).size > 0


def _nearest(snapshot: Snapshot) -> int:
    """How many of its affinities are to the nearest neighbours. They come first."""
    return sum(sum(map(abs, offset)) == 1 for offset in snapshot.offsets)


def _picture(snapshot: Snapshot, part: str) -> np.ndarray:
    """One of the snapshot's arrays as (*space, 3), in about 0-1."""
    values = snapshot.arrays[part]
    if part == "labels":
        # Multiples of irrational numbers give each id a colour of its own.
        return np.where(values[0, ..., None] > 0, 0.25 + 0.75 * (values[0, ..., None] * [0.618, 0.414, 0.732] % 1), 0)
    if part in ("gradient", "weights"):
        values = np.abs(values) / max(float(np.abs(values).max()), 1e-30)
    is_of_edges = part != "raw" and "descriptors" not in part
    return as_colours(values, 0, _nearest(snapshot) if is_of_edges else len(values))
