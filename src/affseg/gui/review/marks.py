"""The Review step's overlays: the outlines in question, seed points, and the stroke under way."""

from collections.abc import Sequence

import numpy as np
from napari.utils.colormaps import DirectLabelColormap

from affseg.analysis.correcting.corrected import Corrected
from affseg.geometry import Box, Shape
from affseg.gui.context import Context
from affseg.gui.viewer.outputs import OBJECTS

OUTLINES, POINTS = "in question", "clicks"
_COLOURS = {0: "transparent", 1: "#ffe600", 2: "#00e5ff", None: "transparent"}
#: With more voxels than this in view, an object is outlined only around the place in question.
_MAX_OUTLINED = 2**21
_FADED = 0.12

_Part = Sequence[int] | np.ndarray


class ReviewMarks:
    """Boxes and points are in the voxels of the corrected objects."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._outlined: tuple[Corrected, int, Sequence[_Part], Box] | None = None
        self._drawn: Box | None = None
        self._opacity_was: float | None = None
        context.view_changed.connect(self._draw)

    def reserve(self, corrected: Corrected) -> None:
        """Make the layers now, so that none is added in the middle of a gesture."""
        if self._context.outputs.get(OUTLINES) is None:
            voxel = Box.of_shape((1,) * corrected.ndim)
            self.outline_mask(corrected, 0, np.zeros(voxel.shape, bool), voxel)
        if self._context.outputs.get(POINTS) is None:
            self.dots(corrected, 0, [], 1)

    def outline(self, corrected: Corrected, sample: int, parts: Sequence[_Part], point: Shape) -> None:
        """Outline one or two sets of fragments, each in its own colour, wherever the view goes."""
        around = Box.around(point, (32, 256, 256) if len(point) == 3 else (1024, 1024))
        self._outlined, self._drawn = (corrected, sample, parts, around), None
        self._draw()

    def outline_mask(self, corrected: Corrected, sample: int, mask: np.ndarray, box: Box) -> None:
        self._outlined = None
        self._show(corrected, sample, mask.astype(np.uint8), box)

    def dots(self, corrected: Corrected, sample: int, points: Sequence[Shape], width: float) -> None:
        if reference := self._context.reference:
            data = np.array([reference.to_data(point, 0) for point in points]).reshape(-1, reference.layer.ndim)
            transforms = reference.transforms(corrected.segmentation.box.start, sample)
            layer = self._context.outputs.show(POINTS, "points", data, transforms, border_width=0, opacity=0.8)
            layer.size, layer.editable = width, False
            layer.selected_data = set()

    def clear(self) -> None:
        self._outlined = None
        if (layer := self._context.outputs.get(OUTLINES)) is not None and layer.data.any():
            layer.data = np.zeros((1,) * layer.ndim, np.uint8)
        self.clear_dots()

    def clear_dots(self) -> None:
        if (layer := self._context.outputs.get(POINTS)) is not None and len(layer.data):
            layer.data = np.empty((0, layer.ndim))

    def make_way(self, *, for_question: bool) -> None:
        """Fade the objects during a question, so that the image shows; and restore them afterwards."""
        objects = self._context.outputs.get(OBJECTS)
        if objects is None or for_question == (self._opacity_was is not None):
            return
        if for_question:
            self._opacity_was = objects.opacity
            objects.opacity = min(objects.opacity, _FADED)
        else:
            objects.opacity, self._opacity_was = self._opacity_was, None

    def remove(self) -> None:
        self._outlined = None
        self._context.outputs.remove(OUTLINES, POINTS)

    def _draw(self) -> None:
        if not (self._outlined and (view := self._context.view)):
            return
        corrected, sample, parts, around = self._outlined
        in_view = view.box.shift(-a for a in corrected.segmentation.box.start)
        box = corrected.locate_fragments(np.concatenate(parts))[1].grow((2,) * len(around.shape)) & corrected.box
        for limit in (in_view, around):
            box = box & limit if box.size > _MAX_OUTLINED else box
        if box != self._drawn and 0 < box.size <= _MAX_OUTLINED:
            colours = np.zeros(len(corrected.lut), np.uint8)
            for number, part in enumerate(parts, 1):
                colours[list(part)] = number
            self._drawn = box
            self._show(corrected, sample, colours[corrected.fragments.read(box, sample)], box)

    def _show(self, corrected: Corrected, sample: int, values: np.ndarray, box: Box) -> None:
        if reference := self._context.reference:
            transforms = reference.transforms(box.shift(corrected.segmentation.box.start).start, sample)
            style = {"opacity": 1, "colormap": DirectLabelColormap(color_dict=dict(_COLOURS))}
            data = reference.arranged(values, reference.image.space)
            layer = self._context.outputs.show(OUTLINES, "labels", data, transforms, **style)
            layer.contour, layer.editable = 1, False
