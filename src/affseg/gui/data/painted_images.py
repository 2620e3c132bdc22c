"""The images that are annotated in the project, each with the layers to paint on."""

from collections.abc import Iterator
from typing import Any

from affseg.annotation.painting import Painting
from affseg.gui.context import Context
from affseg.gui.data.opened_layers import OpenedLayers
from affseg.gui.viewer.paint_layers import PaintLayers
from affseg.gui.viewer.reference_layer import ReferenceLayer


class PaintedImages:
    def __init__(self, context: Context, opened: OpenedLayers) -> None:
        self._context, self._opened = context, opened
        self._all: list[PaintLayers] = []

    def __iter__(self) -> Iterator[PaintLayers]:
        return iter(self._all)

    def of(self, raw_layer: Any) -> PaintLayers | None:
        return next((layers for layers in self._all if layers.raw is raw_layer), None)

    def show(self, painting: Painting) -> PaintLayers:
        """Make the layers of a painting, over the layer of its image, which is added if there is none."""
        reference, raw = self._context.reference, painting.pair.raw
        is_chosen = reference is not None and reference.image is raw and reference.layer in self._context.viewer.layers
        reference = reference if reference and is_chosen else ReferenceLayer(self._opened.show(raw, "raw"), raw)
        self._all.append(PaintLayers(self._context, painting, reference))
        return self._all[-1]

    def restore(self) -> None:
        """Bring back the layers that the user has deleted."""
        for layers in self._without_raw():
            raw = layers.painting.pair.raw
            layers.follow(ReferenceLayer(self._opened.show(raw, "raw"), raw))
        for layers in self._all:
            layers.restore()

    def reattach(self) -> None:
        """An annotated image that is deleted and opened again gets its annotation back."""
        for layers in self._without_raw():
            raw = layers.painting.pair.raw
            if (found := self._opened.find(raw)) is not None and not self.of(found):
                layers.follow(ReferenceLayer(found, raw))
                # napari cannot add or move layers while it is telling of one.
                self._context.soon(layers.restore)

    def _without_raw(self) -> list[PaintLayers]:
        return [layers for layers in self._all if layers.raw not in self._context.viewer.layers]
