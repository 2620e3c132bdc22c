"""The convex hulls of objects, from corners that are gathered block by block.

As in scikit-image, a hull encloses the middles of the faces of an object's voxels, and its size is the number of
voxels whose centres lie in it or on it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy

from affseg.analysis.measuring.sums import Groups, Runs, Sums
from affseg.geometry import Shape
from affseg.progress import Monitor

#: In voxels, how far outside a hull a centre may seem to be that lies on it.
_TOLERANCE = 1e-7
#: A hull in 3D with more rows of voxels is not counted, since its volume is then as good.
_MAX_ROWS = 2**16
_ROWS_AT_ONCE = 2**10
_FACE_MIDDLES = np.concatenate([np.eye(3), -np.eye(3)]) / 2


@dataclass(frozen=True)
class Corners(Sums):
    """Voxels, (axes, n), among which are all the corners of each object's hull. Ids are indices of objects."""

    voxels: np.ndarray

    @classmethod
    def of(cls, runs: Runs, corner: Shape) -> Corners:
        """The corners in a block whose first voxel is `corner`."""
        first = runs.first_voxels(corner)
        last = np.vstack([first[:-1], first[-1] + runs.lengths - 1])
        return cls(np.tile(runs.ids, 2), np.hstack([first, last])).by_id()

    def by_id(self) -> Corners:
        """Only those that are corners within their planes too."""
        corners = self
        for along in reversed(range(len(self.voxels) - 1)):
            voxels, planes = corners.voxels, corners.ids
            if len(voxels) == 3:
                planes = _pair_keys(planes, voxels[1 - along])
            is_corner = np.zeros(len(planes), bool)
            for side in (1, -1):
                is_corner[_lower_chain(planes, voxels[along], side * voxels[-1])] = True
            corners = corners.where(is_corner)
        return corners

    def hull_sizes(self, monitor: Monitor) -> np.ndarray:
        """The number of voxels in the hull of each object."""
        if len(self.voxels) == 2:
            return _polygon_sizes(self.ids, *self.voxels)
        sizes = []
        for members in Groups(self.ids).members():
            monitor.check()
            sizes.append(_polyhedron_size(self.voxels[:, members].T))
        return np.array(sizes, float)


def _pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Numbers that sort as the pairs do. `second` is at least -1."""
    return first * (second.max(initial=0) + 2) + second


def _lower_chain(groups: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The indices, by group and `u`, of the corners on the side of low `v` of each group's hull in the plane (u, v)."""
    columns = Groups(_pair_keys(groups, u))
    lowest = np.flatnonzero(v == columns.reduce(np.minimum, v)[columns.number])
    chain = np.empty(len(columns.ids), np.int64)
    chain[columns.number[lowest]] = lowest
    while True:
        du, dv = np.diff(u[chain]), np.diff(v[chain])
        is_inner = groups[chain[:-2]] == groups[chain[2:]]
        dents = np.flatnonzero(is_inner & (dv[:-1] * du[1:] >= dv[1:] * du[:-1])) + 1
        if not len(dents):
            return chain
        chain = np.delete(chain, dents)


def _polygon_sizes(ids: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """All objects at once: they are laid one below the other, a row apart, and each side is one polyline."""
    objects = Groups(ids)
    top = objects.reduce(np.minimum, y)
    heights = objects.reduce(np.maximum, y) - top + 1
    owners = np.repeat(objects.ids, heights)
    rows = np.arange(len(owners)) + owners
    y = y + (heights.cumsum() - heights + objects.ids - top)[ids]
    widths = np.ones(len(rows))
    for side in (1, -1):
        # In half pixels, the middles of the upper, the outer and the lower edge of each corner.
        u = np.concatenate([2 * y - 1, 2 * y, 2 * y + 1])
        v = np.concatenate([2 * side * x, 2 * side * x - 1, 2 * side * x])
        chain = _lower_chain(np.tile(ids, 3), u, v)
        widths -= np.ceil(np.interp(2 * rows, u[chain], v[chain]) / 2 - _TOLERANCE)
    return np.bincount(owners, widths)


def _polyhedron_size(corners: np.ndarray) -> float:
    """`corners` are (n, 3). Each row of voxels along x is cut by the planes of the hull's faces."""
    corners = corners - corners.min(0)
    hull = scipy.spatial.ConvexHull((corners[:, None] + _FACE_MIDDLES).reshape(-1, 3))
    depth, height, _ = corners.max(0) + 1
    if depth * height > _MAX_ROWS:
        return hull.volume
    # A face that is parallel to the rows is tilted a little, so that it leaves a row whole or cuts it off.
    slopes = np.where(abs(hull.equations[:, 2]) < _TOLERANCE**2, _TOLERANCE**2, hull.equations[:, 2])
    limits = (np.array([0, 0, _TOLERANCE]) - hull.equations[:, [0, 1, 3]]) / slopes[:, None]
    lower, upper = limits[slopes < 0], limits[slopes > 0]
    rows = np.vstack([np.indices((depth, height)).reshape(2, -1), np.ones(depth * height)])
    size = 0.0
    for first in range(0, depth * height, _ROWS_AT_ONCE):
        some = rows[:, first : first + _ROWS_AT_ONCE]
        size += (np.floor((upper @ some).min(0)) - np.ceil((lower @ some).max(0)) + 1).clip(0).sum()
    return size
