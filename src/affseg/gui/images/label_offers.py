"""Offers to convert labels that cannot be learned from as they were opened."""

from typing import Any

from napari.layers import Image as ImageLayer
from qtpy.QtWidgets import QHBoxLayout, QWidget

from affseg.annotation.label_kinds import SplitMask
from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, set_tone
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.viewer.layers import image_of, layers_of, replace_layers
from affseg.store.image import Image, Labels
from affseg.store.opening import as_labels, looks_like_labels


class LabelOffers(QWidget):
    def __init__(self, context: Context, layers: PictureLayers) -> None:
        super().__init__()
        self._context, self._layers = context, layers
        self._considered: object = ()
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
        layers.changed.connect(self._consider)
        self.hide()

    def _consider(self) -> None:
        """Look for a conversion to offer, if the picture's labels or the images beside it have changed."""
        data, reference = self._context.session.data, self._context.reference
        pair = data.current.pair if data.current else None
        considered = pair, reference, self._layers.layers_here(ImageLayer)
        if considered == self._considered:
            return
        self._considered = considered
        self.hide()
        self._layer = self._layers.label_layers[0]
        # In sparse labels, a single id is the first object that was painted.
        data.detect_mask(pair.labels if pair and not pair.sparse else None)
        if reference and not pair:
            self._look_for_labels_among_images(reference.layer, reference.image)

    def _look_for_labels_among_images(self, raw_layer: Any, raw: Image) -> None:
        """napari's own reader takes a TIFF or PNG of 8 or 16 bits for an image, whatever it holds."""
        for layer in self._layers.layers_here(ImageLayer):
            if layer is not raw_layer and layer.source.path:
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
                made = replace_layers(viewer, [layer] if has_file else [], layers_of(self._labels, name))
                self._layers.use_labels(made, None, sparse=False)
