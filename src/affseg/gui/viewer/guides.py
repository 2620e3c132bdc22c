"""Boxes drawn over the image: what is held back, the preview's reach, and the box being dragged."""

import numpy as np

from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.datatypes import View
from affseg.store.image import Image

_LAYER = "boxes"
#: A box of this kind is drawn as the circle through its corners.
CIRCLE = "circle"
_COLOURS = {"held back": "#ffd23f", "preview": "#ffffff", "dragged": "#4aa3ff", CIRCLE: "#4aa3ff"}
_CIRCLE_CORNERS = 32


class Guides:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: By kind: the image that the boxes lie in, and each with its sample.
        self._boxes: dict[str, tuple[Image, list[tuple[int, Box]]]] = {}
        self._drawn: object = None
        context.view_changed.connect(self.draw)

    def set(self, kind: str, boxes: list[tuple[int, Box]]) -> None:
        """Replace the boxes of one kind, each given with its sample. They are shown only over the chosen image."""
        self._boxes.pop(kind, None)
        if reference := self._context.reference:
            self._boxes[kind] = reference.image, boxes
        self.draw()

    def remove(self) -> None:
        self._boxes.clear()
        self._context.outputs.remove(_LAYER)

    def draw(self, *, reserve: bool = False) -> None:
        """With `reserve`, make the layer even if there is nothing to draw yet."""
        context, view, reference = self._context, self._context.view, self._context.reference
        if not (view and reference and view.image is reference.image):
            return
        is_plane = view.box.shape[:-2] in ((), (1,))
        boxes = [
            (kind, box & reference.image.box)
            for kind, (image, found) in self._boxes.items()
            if is_plane and reference.shows(image)
            for sample, box in found
            if sample == view.sample and (box & view.box).size
        ]
        # About a pixel and a half on screen, in steps, so that zooming does not redraw at every notch.
        width = 2.0 ** round(np.log2(1.5 / context.viewer.scene.camera.zoom / abs(reference.layer.scale[-1])))
        state = boxes, boxes and (reference, view.box.start[:-2], view.sample, width)
        is_there = context.outputs.get(_LAYER) is not None
        is_wanted = is_there or reserve or (boxes and not context.outputs.is_dismissed(_LAYER))
        if (state == self._drawn and is_there) or not is_wanted:
            return
        self._drawn = state
        sides = [_sides(kind, box, view, reference) for kind, box in boxes]
        # napari's 3D view fails on a flat layer without vectors, so that gets one of no length.
        lines = np.concatenate(sides or [np.zeros((1, 2, reference.layer.ndim))])
        layer = context.outputs.show(_LAYER, "vectors", lines, reference.transforms(), vector_style="line", opacity=0.8)
        if boxes:
            layer.edge_width = width
            layer.edge_color = [_COLOURS[kind] for (kind, _), own in zip(boxes, sides, strict=True) for _ in own]


def _sides(kind: str, box: Box, view: View, reference: ReferenceLayer) -> np.ndarray:
    """A guide's sides on the plane in view, each as its start and its direction: (sides, 2, the layer's axes)."""
    (top, left), (bottom, right) = box.start[-2:], np.subtract(box.stop[-2:], 1)
    ring = [(top, left), (top, right), (bottom, right), (bottom, left), (top, left)]
    if kind == CIRCLE:
        angles = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS + 1)
        radius = np.hypot(bottom - top, right - left) / 2
        ring = (np.mean(ring[:4], axis=0) + radius * np.column_stack([np.sin(angles), np.cos(angles)])).tolist()
    points = np.array([reference.to_data((*view.box.start[:-2], *corner), view.sample) for corner in ring])
    return np.stack([points[:-1], np.diff(points, axis=0)], axis=1)
