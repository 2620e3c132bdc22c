"""The choice of raw, labels and mask among the viewer's layers."""

from typing import Any

import numpy as np
from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from qtpy.QtCore import QObject, Signal

from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox
from affseg.gui.images.opened_layers import PaintedImages, is_left_behind, take_back
from affseg.gui.viewer.arrays import ReadOnly
from affseg.gui.viewer.outputs import is_output

_UNSAVED = "Strokes on this layer are not saved, and reach only the next training. Press 'Start annotating'."


class ChosenLayers(QObject):
    #: Other layers were chosen, or a chosen one was moved or edited.
    changed = Signal()

    def __init__(self, context: Context, painted: PaintedImages) -> None:
        super().__init__(context)
        self._context, self._painted = context, painted
        self.raw = ComboBox("The image to learn from and to segment.")
        self.labels = ComboBox("Its objects, each with an id of its own. Without labels, press 'Start annotating'.")
        self.mask = ComboBox("Only voxels inside it count. If only some objects are labelled: where 0 is background.")
        #: The raw layer that each labels layer belongs to, where that is known.
        self._owners: dict[Any, Any] = {}
        self._has_no_labels_by_choice = False
        self._last_raw: Any = None
        self._watched: list[Any] = []
        self.labels.activated.connect(self._note_labels_choice)
        self.raw.activated.connect(self._raw_picked)
        for choice in (self.raw, self.labels, self.mask):
            choice.currentIndexChanged.connect(lambda _: self.changed.emit())
        context.listen_to_layers(self.offer)
        context.on_close(lambda: self._watch([]))

    @property
    def layers(self) -> list[Any]:
        return [layer for layer in self._values() if layer is not None]

    def candidates(self, kind: Any) -> dict[str, Any]:
        """The user's layers of one kind, by name."""
        layers = self._context.viewer.layers
        return {layer.name: layer for layer in layers if isinstance(layer, kind) and not is_output(layer)}

    def offer(self, event: Any = None) -> None:
        """Bring the choices up to date with the viewer's layers."""
        self._painted.reattach()
        before, images, labels = self._values(), self.candidates(ImageLayer), self.candidates(LabelsLayer)
        self._owners = {layer: owner for layer, owner in self._owners.items() if layer in labels.values()}
        for layer in labels.values():
            if isinstance(layer.data, ReadOnly):
                layer.editable = False
        self._offer_raws(images)
        is_painted = self._painted.of(self.raw.value) is not None
        self.mask.offer({"(none)": None} | labels)
        self.mask.block("The known background is the layer 'background'." if is_painted else None)
        self.labels.offer({"(painted in this project)": None} if is_painted else {"(none yet)": None} | labels)
        self.labels.block("This image's labels are the layer 'annotation'." if is_painted else None)
        if not is_painted and (self.labels.value is None or self.raw.value is not self._last_raw):
            self._suggest_labels([layer for layer in labels.values() if not is_left_behind(layer)])
        self._last_raw = self.raw.value
        is_image_added = event is not None and event.type == "inserted" and event.value in images.values()
        if is_image_added and before[0] is not None and before[1] is not None:
            self._owners.setdefault(before[1], before[0])
        # A new image may hold the labels that are missing.
        if before != self._values() or (is_image_added and self.labels.value is None):
            self.changed.emit()

    def choose(self, raw: Any, labels: Any = None, mask: Any = None) -> None:
        """Choose these layers, and record that `labels` belong to `raw`."""
        for choice, layer in ((self.raw, raw), (self.labels, labels), (self.mask, mask)):
            if layer is not None:
                choice.value = layer
            self.offer()
        if labels is not None:
            self.note_owner()

    def choose_labels(self, layer: Any) -> None:
        self.labels.value, self._has_no_labels_by_choice = layer, layer is None
        self.changed.emit()

    def replace_raw(self, old: Any, new: Any, labels: Any) -> None:
        """Choose `new`, another reading of the image in `old`, together with the same `labels`."""
        self._owners = {layer: new if owner is old else owner for layer, owner in self._owners.items()}
        self.raw.value = new
        self.offer()
        self.labels.value = labels
        self.note_owner()

    def note_owner(self) -> None:
        """Record that the chosen labels belong to the chosen raw, so that they are suggested for no other."""
        if self.labels.value is not None and self.raw.value is not None:
            self._owners[self.labels.value] = self.raw.value

    def take_into_use(self) -> None:
        """Show the chosen image with its own labels only, and watch the chosen layers for edits."""
        self._watch(self.layers)
        for layer in self.layers:
            take_back(layer)
        if (raw := self.raw.value) is not None:
            for labels, owner in (self._owners | {self.labels.value: raw}).items():
                if labels is not None:
                    self._context.visibility.attach(labels, owner)
            self._context.visibility.turn_to(raw)

    def _values(self) -> list[Any]:
        return [self.raw.value, self.labels.value, self.mask.value]

    def _offer_raws(self, images: dict[str, Any]) -> None:
        raw = self.raw.value
        if raw not in images.values():
            raw = next((layer for layer in images.values() if not is_left_behind(layer)), None)
        self.raw.offer({"(none yet)": None} | images if images and raw is None else images, raw)

    def _suggest_labels(self, layers: list[Any]) -> None:
        """Never pair an image with labels that are known to be another's."""
        own = [layer for layer in layers if layer in self._owners and self._owners[layer] is self.raw.value]
        free = [layer for layer in (self.labels.value, *layers) if layer is not None and layer not in self._owners]
        self.labels.value = None if self._has_no_labels_by_choice else next(iter(own + free), None)

    def _note_labels_choice(self) -> None:
        self._has_no_labels_by_choice = self.labels.value is None

    def _raw_picked(self) -> None:
        if self.raw.value is self._last_raw:
            self._context.visibility.uncover()
        elif self.raw.value is not None and not _in_same_place(self.raw.value, self._last_raw):
            self._context.visibility.fit_view(self.raw.value)
        self.offer()

    def _watch(self, layers: list[Any]) -> None:
        for emitter in _edit_events(self._watched):
            emitter.disconnect(self._note_edit)
        for emitter in _edit_events(layers):
            emitter.connect(self._note_edit)
        self._watched = layers

    def _note_edit(self, event: Any) -> None:
        if event.type == "paint":
            self._context.message.emit(_UNSAVED, False)
        self.changed.emit()


def _in_same_place(layer: Any, other: Any) -> bool:
    return other is not None and np.array_equal(layer.extent.world, other.extent.world)


def _edit_events(layers: list[Any]) -> list[Any]:
    names = ("data", "scale", "translate", "paint")
    return [layer.events[name] for layer in layers for name in names if name in layer.events.emitters]
