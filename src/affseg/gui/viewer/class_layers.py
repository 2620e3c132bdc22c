"""The layers in which classes are marked, by brush or by click, and the one in which they are predicted."""

import colorsys
from collections.abc import Iterable
from typing import Any

import numpy as np
from napari.utils.colormaps import DirectLabelColormap

from affseg.annotation.voxel_classes import ClassMarks, VoxelClick
from affseg.gui.context import Context
from affseg.gui.viewer.outputs import set_visible
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.datatypes import VoxelClasses
from affseg.store.image import standard_axes

STROKES, CLICKS, PREDICTED = "class strokes", "class clicks", "predicted classes"


def colour_of(number: int) -> tuple[float, float, float, float]:
    return (*colorsys.hsv_to_rgb((0.382 * number - 0.3) % 1, 0.85, 1), 1.0)


def show_prediction(context: Context, predicted: VoxelClasses) -> None:
    if (reference := context.reference) and reference.image is predicted.image:
        data = reference.arranged(predicted.numbers, "s" + reference.image.space)
        transforms = reference.transforms(predicted.box.start, predicted.first_sample)
        layer = context.outputs.show(PREDICTED, "labels", data, transforms, opacity=0.3)
        if layer.metadata.get("classes") != predicted.names:
            layer.colormap, layer.metadata["classes"] = _colours(predicted.names), dict(predicted.names)
        layer.editable = False


class MarkingLayers:
    """The stroke and click layers of one painted image. Each is made when needed, also after it was deleted."""

    def __init__(self, context: Context, marks: ClassMarks, reference: ReferenceLayer) -> None:
        self._context, self.marks, self.reference = context, marks, reference
        #: The class that strokes and new clicks get.
        self._chosen = 0
        #: The class of each point in the layer.
        self._numbers: list[int] = []
        self._is_drawing = False
        if marks.has_strokes:
            self._strokes()
        if marks.clicks:
            self._clicks()

    def choose(self, number: int) -> None:
        self._chosen = number
        if (strokes := self._context.outputs.get(STROKES)) is not None:
            strokes.selected_label = number

    def brush(self) -> None:
        self._take_up(self._strokes(), "paint")

    def click(self) -> None:
        self._take_up(self._clicks(), "add")

    def redraw(self) -> None:
        """Update the colours and clicks, after the classes have changed."""
        if (strokes := self._context.outputs.get(STROKES)) is not None:
            strokes.colormap = _colours(self._context.session.data.classes.names)
        if (points := self._context.outputs.get(CLICKS)) is not None:
            self._draw_clicks(points)

    def remove(self) -> None:
        self._context.outputs.remove(STROKES, CLICKS)

    def _take_up(self, layer: Any, tool: str) -> None:
        self._context.viewer.layers.selection.active = layer
        set_visible(layer, True)
        layer.mode = tool
        self.choose(self._chosen)

    def _strokes(self) -> Any:
        outputs, reference = self._context.outputs, self.reference
        if (layer := outputs.get(STROKES)) is None:
            data = reference.arranged(self.marks.strokes, standard_axes(reference.image))
            colours = _colours(self._context.session.data.classes.names)
            layer = outputs.show(STROKES, "labels", data, reference.transforms(), colormap=colours, opacity=0.8)
            layer.brush_size = 5
        return layer

    def _clicks(self) -> Any:
        outputs, reference = self._context.outputs, self.reference
        if (layer := outputs.get(CLICKS)) is None:
            layer = outputs.show(CLICKS, "points", np.empty((0, reference.layer.ndim)), reference.transforms(), size=6)
            self._draw_clicks(layer)
            layer.events.data.connect(self._clicked)
        return layer

    def _draw_clicks(self, layer: Any) -> None:
        clicks, self._is_drawing = self.marks.clicks, True
        try:
            points = [self.reference.to_data(voxel, sample) for _, sample, voxel in clicks]
            layer.data = np.reshape(points, (-1, layer.ndim))
        finally:
            self._is_drawing = False
        self._numbers = [number for number, _, _ in clicks]
        self._colour(layer)

    def _colour(self, layer: Any) -> None:
        if self._numbers:
            layer.face_color = np.array(list(map(colour_of, self._numbers)))

    def _clicked(self, event: Any) -> None:
        if self._is_drawing or event.action not in ("added", "removed", "changed"):
            return
        layer, gone = event.source, set(event.data_indices) if event.action == "removed" else set()
        remaining = [number for place, number in enumerate(self._numbers) if place not in gone]
        self._numbers = (remaining + [self._chosen] * len(layer.data))[: len(layer.data)]
        self._colour(layer)
        clicks: list[VoxelClick] = []
        for number, point in zip(self._numbers, layer.data, strict=True):
            sample, voxel = self.reference.to_voxel(layer.data_to_world(point))
            clicks.append((number, sample, tuple(voxel.tolist())))
        with self._context.user_action():
            self.marks.set_clicks(clicks)


def _colours(numbers: Iterable[int]) -> DirectLabelColormap:
    return DirectLabelColormap(color_dict={0: "transparent", None: "transparent"} | {n: colour_of(n) for n in numbers})
