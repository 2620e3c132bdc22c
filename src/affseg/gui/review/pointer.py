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
    """Emits clicks and strokes on the objects. A drag is a stroke only if `paints` is set."""

    clicked = Signal(object)
    stroking = Signal(object)
    stroked = Signal(object)

    def __init__(self, context: Context, current: Callable[[], Corrected | None]) -> None:
        """`current` gives the objects, or None while the mouse is not wanted."""
        super().__init__(context)
        self._context, self._current = context, current
        self.paints = False
        context.listen_to_drags(self._drag)

    def _drag(self, viewer: Any, event: Any) -> Iterator[None]:
        corrected, reference = self._current(), self._context.reference
        if not (corrected and reference) or event.button != 1:
            return
        # With only flat layers open, the 3D view has no line of sight either.
        is_flat = event.view_direction is None
        has_shift, pressed = "Shift" in event.modifiers, np.array(event.pos)
        sample, point = _voxel(corrected, reference, event.position)
        path, is_stroke = [point], self.paints and is_flat
        if not 0 <= sample < corrected.objects.samples:
            return
        while event.type != "mouse_release":
            if is_stroke:
                path += _line(path[-1], _voxel(corrected, reference, event.position)[1])[1:]
                self.stroking.emit(Touch(sample, tuple(path), has_shift))
            yield
        if is_stroke:
            path += _line(path[-1], _voxel(corrected, reference, event.position)[1])[1:]
            self.stroked.emit(Touch(sample, tuple(path), has_shift))
        elif np.abs(event.pos - pressed).max() < _CLICK_RADIUS:
            hit = point if is_flat else _hit(corrected, reference, event)
            if hit:
                self.clicked.emit(Touch(sample, (hit,), has_shift))


def _voxel(corrected: Corrected, reference: ReferenceLayer, position: Any) -> tuple[int, Shape]:
    sample, voxel = reference.to_voxel(position)
    return sample, tuple((voxel - corrected.segmentation.box.start).tolist())


def _line(start: Shape, stop: Shape) -> list[Shape]:
    steps = int(np.abs(np.subtract(stop, start)).max()) + 1
    return list(map(tuple, np.linspace(start, stop, steps).round().astype(int).tolist()))


def _hit(corrected: Corrected, reference: ReferenceLayer, event: Any) -> Shape | None:
    """The voxel that a click in the 3D view picks: midway through the first object on the line of sight."""
    position, direction = np.array(event.position), np.array(event.view_direction)
    extent = reference.layer.extent.world
    reach = np.linalg.norm(np.ptp(extent, axis=0)) + np.linalg.norm(position[-reference.layer.ndim :] - extent[0])
    (sample, near), (_, far) = (_voxel(corrected, reference, position + side * reach * direction) for side in (-1, 1))
    line = np.array(_line(near, far))
    line = line[((line >= 0) & (line < corrected.box.stop)).all(1)]
    for first in range(0, len(line), _PIECE // 2):
        piece = line[first : first + _PIECE]
        box = box_of_points(piece)
        labels = corrected.objects.read(box, sample)[tuple((piece - box.start).T)]
        if labels[: _PIECE // 2].any():
            start = int(np.flatnonzero(labels)[0])
            length = int(np.argmin(np.append(labels[start:] == labels[start], False)))
            return tuple(piece[start + length // 2].tolist())
    return None
