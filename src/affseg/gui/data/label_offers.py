"""Offers to convert labels that cannot be learned from as they were opened."""

from typing import Any

from napari.layers import Image as ImageLayer
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QHBoxLayout, QWidget

from affseg.annotation.label_kinds import SplitMask
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, set_tone
from affseg.gui.data.opened_layers import is_left_behind
from affseg.gui.viewer.layers import image_of, layers_of, replace_layers
from affseg.gui.viewer.outputs import is_output
from affseg.store.image import Image, Labels
from affseg.store.opening import as_labels, looks_like_labels


class LabelOffers(QWidget):
    #: A new labels layer, which should become the chosen one.
    made = Signal(object)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._layer: Any = None
        self._labels: Labels | None = None
        self.text = Label()
        set_tone(self.text, "warning")
        self.button = Button("", "The file is not changed.", self._accept)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.text, stretch=1)
        layout.addWidget(self.button)
        context.session.data.mask_job.succeeded.connect(self._offer_pieces)

    def consider(self, pair: Pair | None, layer: Any) -> None:
        """Look for a conversion to offer. `layer` holds the chosen labels, and is None if there are none."""
        self.hide()
        self._layer = layer
        # In sparse labels, a single id is the first object that was painted.
        self._context.session.data.detect_mask(pair.labels if pair and not pair.sparse else None)
        if layer is None and (reference := self._context.reference):
            self._look_for_labels_among_images(reference.layer, reference.image)

    def _look_for_labels_among_images(self, raw_layer: Any, raw: Image) -> None:
        """napari's own reader takes a TIFF or PNG of 8 or 16 bits for an image, whatever it holds."""
        for layer in (layer for layer in self._context.viewer.layers if not is_left_behind(layer)):
            if isinstance(layer, ImageLayer) and layer is not raw_layer and layer.source.path and not is_output(layer):
                try:
                    if looks_like_labels(image := image_of(layer)):
                        self._layer, labels = layer, as_labels(image, like=raw)
                        self._offer(labels, f"'{layer.name}' opened as an image.", "Use as labels")
                        return
                except InputError:
                    continue

    def _offer_pieces(self, mask: SplitMask | None) -> None:
        if mask:
            self._offer(mask.objects, f"This is {mask.kind}.", "Split into pieces")

    def _offer(self, labels: Labels, text: str, action: str) -> None:
        self._labels = labels
        self.text.set_text(text)
        self.button.setText(action)
        self.show()

    def _accept(self) -> None:
        self.hide()
        viewer, layer = self._context.viewer, self._layer
        if self._labels and layer in viewer.layers:
            with self._context.user_action():
                # Labels that exist only as a layer would be lost with it.
                has_file = bool(self._labels.source.path)
                layer.visible = False
                name = layer.name if has_file else f"{layer.name} pieces"
                self.made.emit(replace_layers(viewer, [layer] if has_file else [], layers_of(self._labels, name)))
