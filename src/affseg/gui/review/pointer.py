"""The mouse over the objects: where a click lands, in a plane or in the 3D view, and the path of a stroke."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, Signal

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.patches import box_of_points
from affseg.geometry import Shape
from affseg.gui.context import Context
from affseg.gui.viewer.reference_layer import ReferenceLayer

#: A drag shorter than this many screen pixels is a click.
_CLICK_RADIUS = 5
#: A line of sight is followed through the volume in pieces of this many voxels, so that little is read.
_PIECE = 64


@dataclass(frozen=True)
class Touch:
    """A click, or a stroke so far. `path` is in the voxels of the corrected objects, and has no gaps."""

    sample: int
    path: tuple[Shape, ...]
    has_shift: bool


class ReviewPointer(QObject):
    """Dragging moves the view as ever, unless `paints` is set."""

    clicked = Signal(object)
    stroking = Signal(object)
    stroked = Signal(object)

    def __init__(self, context: Context, current: Callable[[], Corrected | None]) -> None:
        """`current` gives the objects, or None while the mouse is not wanted."""
        super().__init__(context)
        self._context, self._current = context, current
        self.paints = False
        callbacks = context.viewer.mouse_drag_callbacks
        callbacks.append(self._drag)
        context.on_close(lambda: callbacks.remove(self._drag))

    def _drag(self, viewer: Any, event: Any) -> Iterator[None]:
        now, reference = self._current(), self._context.reference
        if not (now and reference) or event.button != 1:
            return
        # With only flat layers open, the 3D view has no line of sight either.
        is_flat, has_shift, pressed = event.view_direction is None, "Shift" in event.modifiers, np.array(event.pos)
        sample, point = _voxel(now, reference, event.position)
        path, is_stroke = [point], self.paints and is_flat
        if not 0 <= sample < now.objects.samples:
            return
        while event.type != "mouse_release":
            if is_stroke:
                path += _line(path[-1], _voxel(now, reference, event.position)[1])[1:]
                self.stroking.emit(Touch(sample, tuple(path), has_shift))
            yield
        if is_stroke:
            path += _line(path[-1], _voxel(now, reference, event.position)[1])[1:]
            self.stroked.emit(Touch(sample, tuple(path), has_shift))
        elif np.abs(event.pos - pressed).max() < _CLICK_RADIUS and (
            hit := point if is_flat else _hit(now, reference, event)
        ):
            self.clicked.emit(Touch(sample, (hit,), has_shift))


def _voxel(now: Corrected, reference: ReferenceLayer, position: Any) -> tuple[int, Shape]:
    sample, voxel = reference.to_voxel(position)
    return sample, tuple((voxel - now.segmentation.box.start).tolist())


def _line(start: Shape, stop: Shape) -> list[Shape]:
    steps = int(np.abs(np.subtract(stop, start)).max()) + 1
    return list(map(tuple, np.linspace(start, stop, steps).round().astype(int).tolist()))


def _hit(now: Corrected, reference: ReferenceLayer, event: Any) -> Shape | None:
    """In the 3D view: the middle of the line of sight's way through the first object that it meets."""
    position, direction = np.array(event.position), np.array(event.view_direction)
    extent = reference.layer.extent.world
    reach = np.linalg.norm(np.ptp(extent, axis=0)) + np.linalg.norm(position[-reference.layer.ndim :] - extent[0])
    (sample, near), (_, far) = (_voxel(now, reference, position + side * reach * direction) for side in (-1, 1))
    line = np.array(_line(near, far))
    line = line[((line >= 0) & (line < now.box.stop)).all(1)]
    for first in range(0, len(line), _PIECE // 2):
        piece = line[first : first + _PIECE]
        box = box_of_points(piece)
        names = now.objects.read(box, sample)[tuple((piece - box.start).T)]
        if names[: _PIECE // 2].any():
            start = int(np.flatnonzero(names)[0])
            length = int(np.argmin(np.append(names[start:] == names[start], False)))
            return tuple(piece[start + length // 2].tolist())
    return None
