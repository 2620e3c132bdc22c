"""The mouse over the image. One tool at a time gets its clicks, boxes and strokes, whichever layer is selected."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QPointF, Signal
from qtpy.QtWidgets import QAbstractButton, QApplication

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.patches import box_of_points
from affseg.geometry import Box, Shape
from affseg.gui.context import Context
from affseg.gui.viewer.guides import Guides
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.gui.viewer.sketch import Sketch, box_lines, canvas_of, circle_lines, stroke_lines
from affseg.pipelines.datatypes import View
from affseg.store.image import Image

#: A drag shorter than this many screen pixels is a click.
_CLICK_RADIUS = 5
#: A line of sight is followed through the volume in pieces of this many voxels, so that little is read.
_PIECE = 64


class Drag(enum.Enum):
    """What dragging does with a tool."""

    PAN = enum.auto()
    BOX = enum.auto()
    #: Spans the diameter of a circle.
    CIRCLE = enum.auto()
    STROKE = enum.auto()


@dataclass(frozen=True)
class Touch:
    """A click or a drag, in voxels of the image."""

    #: The clicked voxel, or the box between the ends of the drag.
    place: View
    #: Without gaps. It may leave the image.
    path: tuple[Shape, ...]
    has_shift: bool

    @property
    def is_click(self) -> bool:
        return len(self.path) == 1


@dataclass(frozen=True, eq=False)
class MouseTool:
    drag: Drag
    action: Callable[[Touch], object]


class Pointer(QObject):
    #: `tool` is another.
    changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._context = context
        self.guides = Guides(context)
        self.sketch = Sketch(canvas_of(context.viewer))
        self.tool: MouseTool | None = None
        #: The width of a stroke, in pixels of the finest axis.
        self.brush_width = 7
        self._is_space_held = False
        #: Where the mouse was last seen on the canvas, unless it has left or is dragging.
        self._hovered: QPointF | None = None
        context.on_close(self.sketch.dismiss)
        self.sketch.mouse_left.connect(self._hide_brush)
        context.view_changed.connect(self._draw_brush)
        context.listen_to_drags(self._drag)
        context.viewer.mouse_move_callbacks.append(self._hover)
        context.on_close(lambda: context.viewer.mouse_move_callbacks.remove(self._hover))
        context.on_close(lambda: context.viewer.bind_key("Space", None, overwrite=True))
        context.mouse_freed.connect(lambda: self.take_up(None))
        context.listen_to_each_layer(self._yield_to_napari)

    def take_up(self, tool: MouseTool | None) -> None:
        viewer = self._context.viewer
        if tool and (active := viewer.layers.selection.active) is not None:
            active.mode = "pan_zoom"
        if tool is not self.tool:
            self.tool = tool
            viewer.bind_key("Space", self._hold_space if tool else None, overwrite=True)
            self.sketch.clear()
            self._draw_brush()
            self.changed.emit()

    def toggle(self, tool: MouseTool) -> None:
        self.take_up(None if self.tool is tool else tool)

    def set_brush_width(self, pixels: int) -> None:
        self.brush_width = pixels
        self._draw_brush()

    def brush_radii(self, image: Image) -> tuple[float, ...]:
        """In voxels along each axis, and 0 across the plane in view."""
        reference, sizes = self._context.reference, np.array(image.voxel_size)
        is_in_plane = reference.displayed(self._context.viewer) if reference else True
        return tuple((is_in_plane * self.brush_width / 2 * sizes.min() / sizes).tolist())

    def _yield_to_napari(self, event: Any) -> None:
        if event.type == "mode" and event.mode != "pan_zoom":
            self.take_up(None)

    def _hold_space(self, _: object) -> Iterator[None]:
        self._is_space_held = True
        yield
        self._is_space_held = False

    def _hover(self, viewer: Any, event: Any) -> None:
        # A button that was clicked would take the space bar for another click.
        if self.tool and isinstance(QApplication.focusWidget(), QAbstractButton):
            self.sketch.focus_canvas()
        self._hovered = QPointF(*map(float, event.pos))
        self._draw_brush()

    def _hide_brush(self) -> None:
        if self._hovered is not None:
            self._hovered = None
            self.sketch.clear()

    def _draw_brush(self) -> None:
        if self._hovered is None:
            return
        reference, is_flat = self._context.reference, self._context.viewer.dims.ndisplay == 2
        if self.tool and self.tool.drag is Drag.STROKE and reference and is_flat:
            self.sketch.draw(stroke_lines([self._hovered], self._radius_on_screen(reference)))
        else:
            self.sketch.clear()

    def _radius_on_screen(self, reference: ReferenceLayer) -> float:
        sizes = reference.image.voxel_size
        pixel = self._context.viewer.scene.camera.zoom * abs(reference.layer.scale[-1])
        return float(self.brush_width / 2 * min(sizes) / sizes[-1] * pixel)

    def _drag(self, viewer: Any, event: Any) -> Iterator[None]:
        self._hide_brush()
        tool, reference = self.tool, self._context.reference
        if not (tool and reference) or event.button != 1 or self._is_space_held:
            return
        # With only flat layers open, the 3D view has no line of sight either.
        is_flat = event.view_direction is None
        drag = tool.drag if is_flat else Drag.PAN
        has_shift, pressed, start = "Shift" in event.modifiers, np.array(event.pos), event.position
        path, moved = [_voxel(reference, start)], 0.0
        trail = [start]
        viewer.scene.camera.mouse_pan = drag is Drag.PAN
        try:
            while event.type != "mouse_release":
                yield
                # Escape has put the tool down.
                if self.tool is not tool:
                    return
                moved = max(moved, np.abs(event.pos - pressed).max())
                path += _line(path[-1], _voxel(reference, event.position))[1:]
                trail.append(event.position)
                if drag is not Drag.PAN:
                    self._draw_drag(drag, reference, _on_canvas(trail, viewer, event))
        finally:
            viewer.scene.camera.mouse_pan = True
            self.sketch.clear()
        self._hover(viewer, event)
        if not is_flat and moved < _CLICK_RADIUS:
            self._click_in_3d(tool, reference, event, has_shift)
        elif moved < _CLICK_RADIUS and (place := reference.spanned([start])):
            self._act(tool, Touch(place, (path[0],), has_shift))
        elif moved >= _CLICK_RADIUS and drag is not Drag.PAN:
            place = reference.spanned([start, event.position]) or self._context.view
            if place and (drag is Drag.STROKE or place is not self._context.view):
                self._act(tool, Touch(place, tuple(path), has_shift))

    def _draw_drag(self, drag: Drag, reference: ReferenceLayer, trail: list[QPointF]) -> None:
        if drag is Drag.STROKE:
            self.sketch.draw(stroke_lines(trail, self._radius_on_screen(reference)))
        elif drag is Drag.CIRCLE:
            self.sketch.draw(circle_lines(trail[0], trail[-1]))
        else:
            self.sketch.draw(box_lines(trail[0], trail[-1]))

    def _click_in_3d(self, tool: MouseTool, reference: ReferenceLayer, event: Any, has_shift: bool) -> None:
        objects = self._context.session.objects.shown
        place = objects and tool.drag is not Drag.STROKE and _hit(objects, reference, event)
        if place:
            self._act(tool, Touch(place, (place.box.start,), has_shift))
        else:
            self._context.message.emit("In the 3D view, you can only click on objects. Switch to the 2D view.", False)

    def _act(self, tool: MouseTool, touch: Touch) -> None:
        with self._context.user_action():
            tool.action(touch)


def _on_canvas(positions: Sequence[Sequence[float]], viewer: Any, event: Any) -> list[QPointF]:
    """Where positions of the 2D view lie on the canvas now, measured from the mouse. The user may have zoomed since."""
    camera = viewer.scene.camera
    signs = [1 if str(direction) in ("down", "right") else -1 for direction in camera.orientation2d]
    offsets = np.subtract(positions, event.position)[:, list(viewer.dims.displayed)] * signs * camera.zoom
    return [QPointF(x, y) for x, y in (offsets[:, ::-1] + event.pos).tolist()]


def _voxel(reference: ReferenceLayer, position: Any) -> Shape:
    return tuple(reference.to_voxel(position)[1].tolist())


def _line(start: Shape, stop: Shape) -> list[Shape]:
    steps = int(np.abs(np.subtract(stop, start)).max()) + 1
    return list(map(tuple, np.linspace(start, stop, steps).round().astype(int).tolist()))


def _hit(objects: Corrected, reference: ReferenceLayer, event: Any) -> View | None:
    """The voxel that a click in the 3D view picks: midway through the first object on the line of sight."""
    position, direction = np.array(event.position), np.array(event.view_direction)
    extent = reference.layer.extent.world
    reach = np.linalg.norm(np.ptp(extent, axis=0)) + np.linalg.norm(position[-reference.layer.ndim :] - extent[0])
    sample, region = reference.to_voxel(event.position)[0], objects.segmentation.box
    own_sample = sample - (objects.segmentation.sample or 0)
    line = np.subtract(
        _line(*(_voxel(reference, position + side * reach * direction) for side in (-1, 1))), region.start
    )
    line = line[((line >= 0) & (line < region.shape)).all(1) & (0 <= own_sample < objects.objects.samples)]
    for first in range(0, len(line), _PIECE // 2):
        piece = line[first : first + _PIECE]
        box = box_of_points(piece)
        labels = objects.objects.read(box, own_sample)[tuple((piece - box.start).T)]
        if labels[: _PIECE // 2].any():
            start = int(np.flatnonzero(labels)[0])
            length = int(np.argmin(np.append(labels[start:] == labels[start], False)))
            return View(reference.image, sample, Box.of_voxel(piece[start + length // 2] + region.start))
    return None
