"""Teaching by dots: whether the tools act on dots, and the gestures that they then make."""

import numpy as np
import scipy

from affseg.analysis.correcting.gestures import Stroke
from affseg.annotation.dots import DotEdit, DottedImage
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.ops.dots import MATCH_DISTANCE, NEAR_PLANES, Density, in_voxels, inside
from affseg.pipelines.datatypes import View
from affseg.progress import Monitor
from affseg.session.counting import CountController
from affseg.session.data import DataController
from affseg.session.gestures import GestureController
from affseg.text import counted

#: In sigmas. So far around a peak is marked as empty when the peak is wrong.
_EMPTY_REACH = 2


class DotController:
    """The commands act on the current picture. Each is one step of the gestures' history."""

    def __init__(self, data: DataController, gestures: GestureController, counting: CountController) -> None:
        self._data = data
        self._gestures = gestures
        self._counting = counting
        self._is_chosen = False

    @property
    def is_alone(self) -> bool:
        """Whether the project is taught by dots and has no labelled object, so that outlines mean nothing in it."""
        return (self._is_chosen or self._data.has_dots) and not self._data.has_objects

    @property
    def is_on(self) -> bool:
        """Whether the tools that serve both act on dots, and not on outlines."""
        return self._is_chosen or self.is_alone

    def choose(self, by_dots: bool) -> None:
        self._is_chosen = by_dots

    def toggle(self, sample: int, voxel: Shape, radii: tuple[float, ...]) -> None:
        """Remove the nearest dot within `radii` voxels and a plane or two, or else set one."""

        def edit(dotted: DottedImage, _: Monitor) -> DotEdit | None:
            near = _nearest(dotted.points(sample), voxel, np.where(radii, radii, NEAR_PLANES + 1))
            return dotted.edit(sample, remove_dots=near) if len(near) else dotted.edit(sample, add_dots=[voxel])

        self._gestures.do_to_dots("dot", edit)

    def complete(self, place: View) -> None:
        """Every object in the box has a dot. In a volume, that may lie on a plane nearby."""
        density = self._counting.density

        def edit(dotted: DottedImage, monitor: Monitor) -> DotEdit | None:
            if bare := np.count_nonzero(inside(_open_peaks(dotted, density, place), place.box)):
                monitor.notice(
                    f"Now background, for lack of a dot: {counted(int(bare), 'ring')}. "
                    "To keep rings, undo, and first drag the box with Right."
                )
            return dotted.edit(place.sample, add_boxes=[place.box])

        self._gestures.do_to_dots("box is complete", edit)

    def reopen(self, sample: int, voxel: Shape) -> None:
        """Take back the smallest complete box around `voxel`. Its dots stay."""

        def edit(dotted: DottedImage, _: Monitor) -> DotEdit | None:
            if not (boxes := [box for box in sorted(dotted.picture(sample).boxes) if box.contains(voxel)]):
                raise InputError("Drag a box, from one corner to the other.")
            return dotted.edit(sample, remove_boxes=[min(boxes, key=lambda box: box.size)])

        self._gestures.do_to_dots("take back a box", edit)

    def confirm(self, place: View, radii: tuple[float, ...]) -> None:
        """Make dots of the peaks in a box, or of the one within `radii` of a clicked voxel."""
        density = self._counting.density

        def edit(dotted: DottedImage, _: Monitor) -> DotEdit | None:
            return dotted.edit(place.sample, add_dots=_picked_peaks(dotted, density, place, radii))

        self._gestures.do_to_dots("right", edit)

    def reject(self, place: View, radii: tuple[float, ...]) -> None:
        """Mark the surroundings of the peak within `radii` of a clicked voxel as complete, and so as empty."""
        density = self._counting.density
        reach = in_voxels(density.sigma, _EMPTY_REACH) if density else 0

        def edit(dotted: DottedImage, _: Monitor) -> DotEdit | None:
            peaks = _picked_peaks(dotted, density, place, radii).tolist()
            return dotted.edit(place.sample, add_boxes=[Box.of_voxel(peak).grow(reach) for peak in peaks])

        self._gestures.do_to_dots("not an object", edit)

    def erase(self, stroke: Stroke) -> None:
        radii = np.maximum(stroke.radii, 0.5)

        def edit(dotted: DottedImage, _: Monitor) -> DotEdit | None:
            points = dotted.points(stroke.sample)
            distances = scipy.spatial.KDTree(stroke.path / radii).query(points / radii)[0]
            return dotted.edit(stroke.sample, remove_dots=points[distances <= 1])

        self._gestures.do_to_dots("erase", edit)


def _open_peaks(dotted: DottedImage, density: Density | None, place: View) -> np.ndarray:
    """The peaks in the sample of `place` that the dots and boxes leave standing, (n, axes)."""
    if density and density.sample == place.sample:
        return dotted.unsettled(place.sample, density.peaks, density.sigma)
    return np.empty((0, len(place.box.shape)), np.int64)


def _picked_peaks(dotted: DottedImage, density: Density | None, place: View, radii: tuple[float, ...]) -> np.ndarray:
    """Those of the `_open_peaks` in a box, or the one that is nearest to a click. Raises if there is none."""
    peaks = _open_peaks(dotted, density, place)
    if density and place.box.size == 1:
        peaks = _nearest(peaks, place.box.start, np.maximum(radii, np.multiply(density.sigma, MATCH_DISTANCE)))
    else:
        peaks = peaks[inside(peaks, place.box)]
    if not len(peaks):
        raise InputError("No ring is here. Rings are what the network finds, once it has learned from a complete box.")
    return peaks


def _nearest(points: np.ndarray, voxel: Shape, radii: np.ndarray) -> np.ndarray:
    """The nearest of `points` within an ellipsoid around `voxel`, as (1, axes); or (0, axes) if it holds none."""
    distances = np.linalg.norm((points - voxel) / radii, axis=1)
    return points[[index for index in np.argsort(distances)[:1] if distances[index] <= 1]]
