"""The Data step: reading the chosen layers into the session, and showing the images of a project as layers."""

import weakref
from typing import Any

from napari.layers import Image as ImageLayer
from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QCheckBox

from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import CheckBox, Collapsible, Label, Section, column, form, row, set_tone, set_tooltip
from affseg.gui.data.chosen_layers import ChosenLayers
from affseg.gui.data.file_opener import FileOpener
from affseg.gui.data.image_fields import ImageFields
from affseg.gui.data.label_offers import LabelOffers
from affseg.gui.data.more_images import MoreImages
from affseg.gui.data.opened_layers import OpenedLayers, PaintedImages
from affseg.gui.data.readings import Readings
from affseg.gui.viewer.layers import image_name, labels_of, lay_over, layers_of, origin_of, replace_layers, same_image
from affseg.gui.viewer.paint_layers import PaintLayers
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.session.data import Role
from affseg.store.image import Image, Raster
from affseg.training.events import Started

_SETTLE_MILLISECONDS = 100


class DataSection(Section):
    #: The session's data was read anew from the layers.
    data_changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._data = data = context.session.data
        #: Why there is nothing to train on, if the layers cannot be used.
        self.problem: str | None = None
        #: How each raw layer was last read.
        self._images: weakref.WeakKeyDictionary[Any, Image] = weakref.WeakKeyDictionary()
        self.opened = OpenedLayers(context.viewer, context.session.project)
        self.painted = PaintedImages(context, self.opened)
        self._chosen = chosen = ChosenLayers(context, self.painted)
        self.raw, self.labels, self.mask = chosen.raw, chosen.labels, chosen.mask
        self._fields = fields = ImageFields()
        self.axes, self.voxel_size, self.channels = fields.axes, fields.voxel_size, fields.channels
        self.sparse = CheckBox("Only some objects are labelled", "Leave this off only if all the rest is background.")
        self.copy = QCheckBox("Copy large layers into the project")
        set_tooltip(self.copy, "A layer that has no file is copied if it is under 1 GB. Tick this to copy any.")
        self.summary = Label()
        self.opener, self.readings, self.offers = FileOpener(context), Readings(), LabelOffers(context)
        self.more = MoreImages(context, chosen.candidates)
        details = form({"Mask": self.mask, "Axes": self.axes, "Voxel size": self.voxel_size, "Channels": self.channels})
        self.fold = Collapsible(
            "More: mask, axes, channels, other images",
            "For data that needs more than two layers.",
            column(details, self.copy, self.more),
        )
        layers = form({"Raw": row(self.raw, self.opener), "Labels": self.labels})
        self.fill("Data", self.summary, layers, self.readings, self.offers, self.sparse, self.fold)

        self._settle = QTimer(self, singleShot=True, interval=_SETTLE_MILLISECONDS)
        self._settle.timeout.connect(self.read_layers)
        self.readings.axes_picked.connect(self.set_axes)
        self.readings.level_picked.connect(self._reopen_raw)
        self.opener.opened.connect(self._choose_raw)
        self.offers.made.connect(chosen.choose_labels)
        self.axes.editingFinished.connect(self._axes_typed)
        self.voxel_size.editingFinished.connect(self._rescale)
        chosen.changed.connect(lambda: fields.turn_to(self.raw.value))
        typed = self.axes.editingFinished, self.channels.editingFinished
        for signal in (*typed, self.sparse.toggled, data.extra_pairs_changed, chosen.changed):
            signal.connect(lambda *_: self._settle.start())
        self.copy.toggled.connect(lambda is_on: data.copy_large_images(is_on))
        data.folders_job.succeeded.connect(self._add_pairs)
        data.painting_job.succeeded.connect(self._show_painting)
        context.session.training.job.on(Started, lambda _: chosen.note_owner())
        context.before_action.connect(self.settle)
        context.listen_to_layers(self.more.offer_layers)
        context.listen(context.viewer.layers.events.renamed, self._note_renaming)
        self._show_project()
        self.more.offer_layers()
        self.read_layers()

    @property
    def paint_layers(self) -> PaintLayers | None:
        """The project's own labels for the chosen raw."""
        return self.painted.of(self.raw.value)

    def restore_paintings(self) -> None:
        """Bring back the layers of the painted images, where the user has deleted them."""
        self.painted.restore()
        self._chosen.offer()

    def stop_using_labels(self, layer: Any) -> None:
        """Do not train on `layer`, if it is the chosen labels."""
        if self.labels.value is layer:
            self._chosen.choose_labels(None)
            self.read_layers()

    def set_axes(self, axes: str) -> None:
        self.axes.setText(axes)
        self._axes_typed()
        self.read_layers()

    def settle(self) -> None:
        """Apply any pending change to the layers, before the data is used."""
        if self._settle.isActive():
            self.read_layers()

    def read_layers(self) -> None:
        if self.raw.value is None:
            # A layer may have been taken back from an earlier project, for which napari emits no event.
            self._chosen.offer()
        self._settle.stop()
        context, layer = self._context, self.raw.value
        image = pair = self.problem = None
        try:
            if layer is not None:
                image = self._images[layer] = self._read_raw(layer)
                pair = self._read_pair(layer, image)
        except InputError as error:
            self.problem = str(error)
        self._data.select(pair)
        context.reference = ReferenceLayer(layer, image) if image else None
        self._chosen.take_into_use()
        self._note_names()
        self._describe(layer, image)
        self.data_changed.emit()
        context.changed.emit()

    def _read_raw(self, layer: Any) -> Image:
        image, painted = self._fields.read(layer), self.paint_layers
        # An image that has not changed stays the same object, by which running jobs know it.
        known = painted.painting.pair.raw if painted else self._images.get(layer)
        if known and _same_reading(known, image):
            return known
        if painted:
            self._data.reread(painted.painting, image)
            painted.set_reference(ReferenceLayer(layer, image))
        return image

    def _read_pair(self, layer: Any, image: Image) -> Pair | None:
        if self.labels.value is None or self.paint_layers:
            return None
        mask = None if self.mask.value is None else labels_of(self.mask.value, image)
        pair = Pair(image, labels_of(self.labels.value, image), mask, sparse=self.sparse.isChecked())
        lay_over(self.labels.value, pair.labels, layer, image)
        return pair

    def _describe(self, layer: Any, image: Image | None) -> None:
        description = image.describe() if image else "Open an image, or drop it on this panel."
        self.summary.set_text(self.problem or description)
        set_tone(self.summary, "error" if self.problem else None)
        self.readings.offer(layer, image, is_fixed=self.paint_layers is not None)
        self.offers.consider(self._data.selected, self.paint_layers or self.labels.value)
        self.sparse.setVisible(self.labels.value is not None and not self.paint_layers)
        if image:
            self._fields.describe(image)

    def _choose_raw(self, layer: Any) -> None:
        self._chosen.choose(layer)
        self.read_layers()
        self._context.visibility.uncover()
        self._context.visibility.fit_view(layer)

    def _note_renaming(self) -> None:
        self._note_names()
        self._context.changed.emit()

    def _note_names(self) -> None:
        if self._data.selected and self.labels.value is not None and not self._settle.isActive():
            self._data.rename(self._data.selected.labels, self.labels.value.name)
        if reference := self._context.reference:
            self._data.rename(reference.image, image_name(reference.layer))

    def _axes_typed(self) -> None:
        """Layers of our own reader have channels split off and the axes in order, so other axes need other layers."""
        axes = self.axes.text().strip()
        origin = self.raw.value is not None and origin_of(self.raw.value)
        if axes and origin and not self.paint_layers:
            with self._context.user_action():
                image = Image(origin.stored, origin.source.model_copy(update={"axes": axes}))
                if image.axes != origin.axes:
                    self._reopen_raw(image)

    def _reopen_raw(self, image: Raster) -> None:
        """Show `image` in the place of the raw layer and of its other channels. All else that was chosen stays."""
        old, labels, typed = self.raw.value, self.labels.value, self._fields.texts
        with self._context.user_action():
            new = replace_layers(self._context.viewer, self._channels_of(old), layers_of(image, image_name(old)))
            self._chosen.replace_raw(old, new, labels)
            self._fields.texts = typed
        self.read_layers()

    def _rescale(self) -> None:
        self.settle()
        if (reference := self._context.reference) and self.voxel_size.text().strip():
            with self._context.user_action():
                layer, dims = reference.layer, self._context.viewer.dims
                voxel = layer.world_to_data(dims.point)
                self._fields.rescale(reference, {*self._chosen.layers, *self._channels_of(layer)})
                self.read_layers()
                # The plane that was in view stays so.
                dims.point = (*dims.point[: -layer.ndim], *layer.data_to_world(voxel))
                self._context.visibility.fit_view(layer)

    def _channels_of(self, raw: Any) -> list[Any]:
        return [layer for layer in self._chosen.candidates(ImageLayer).values() if same_image(layer, raw)]

    def _add_pairs(self, pairs: list[Pair]) -> None:
        if self.raw.value is None and self.more.role is Role.TRAINING:
            self._show_pair(pairs[0])
            pairs = pairs[1:]
        self._data.add(pairs, self.more.role)

    def _show_painting(self, painting: Painting) -> None:
        self._chosen.note_owner()
        if self.labels.value is not None:
            self.labels.value.visible = False
        self.painted.show(painting)
        self._chosen.offer()
        self.read_layers()

    def _show_project(self) -> None:
        """Bring back the layers of a project that was opened. Further images are listed, not shown."""
        raws = [self.painted.show(painting).raw for painting in self._data.paintings]
        for layer in raws[1:]:
            layer.visible = False
        self._chosen.offer()
        if raws:
            self._chosen.choose(raws[0])
        elif self._data.external:
            first = self._data.external[0]
            self._data.remove(first)
            self._show_pair(first)

    def _show_pair(self, pair: Pair) -> None:
        parts = {"raw": pair.raw, "labels": pair.labels, "mask": pair.mask}
        self._chosen.choose(**{role: self.opened.show(raster, role) for role, raster in parts.items() if raster})
        self.sparse.setChecked(pair.sparse)


def _same_reading(first: Image, second: Image) -> bool:
    is_same_file = first.source.path is not None and first.source.path == second.source.path
    readings = [(image.axes, image.frame, image.source.channels) for image in (first, second)]
    return (is_same_file or first.stored.array is second.stored.array) and readings[0] == readings[1]
