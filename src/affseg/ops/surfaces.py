"""Distances between the surfaces of matched objects, exact and block by block."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.geometry import Box
from affseg.ops.codes import HIDDEN


@dataclass(eq=False)
class SurfaceDistances:
    """The mean symmetric surface distance of each match between a true object and a segment, in one sample.

    An object's surface is those of its voxels that share a face with a visible voxel outside it, so a cut by the
    image's edge or by hidden voxels is no surface. Each voxel of either surface counts once, with its distance to
    the nearest voxel of the other. The surfaces of no more than two blocks are in memory at a time.

    `read` gives the true codes and the segments in a box of `region`. `matches` is (2, n): true codes, then their
    segments. `contents` maps each block to the true codes and the segments that occur in it.
    """

    read: Callable[[Box], Sequence[np.ndarray]]
    region: Box
    voxel_size: np.ndarray
    matches: np.ndarray
    contents: Mapping[Box, Sequence[np.ndarray]]

    def __post_init__(self) -> None:
        self._blocks = list(self.contents)
        self._starts = np.array([block.start for block in self._blocks])
        self._stops = np.array([block.stop for block in self._blocks])
        self._diagonal = float(np.linalg.norm(self.voxel_size * self.region.shape))
        self._sums = np.zeros(self.matches.shape[1])
        self._counts = np.zeros(self.matches.shape[1])

    def add(self, block: Box) -> None:
        """Measure from the surface voxels that lie in one of the blocks."""
        if not np.isin(self.contents[block], self.matches).any():
            return
        surfaces = self._surfaces(block)
        for side, points in enumerate(surfaces):
            distances = self._nearest(points, surfaces[1 - side])
            self._search_other_blocks(block, points, distances, 1 - side)
            self._sums += np.bincount(points[:, 0], distances, len(self._sums))
            self._counts += np.bincount(points[:, 0], minlength=len(self._counts))

    def means(self) -> np.ndarray:
        """The distance of each match, in the unit of `voxel_size`. A match that lacks a surface is left out."""
        is_measured = (self._counts > 0) & np.isfinite(self._sums)
        return self._sums[is_measured] / self._counts[is_measured]

    def _surfaces(self, box: Box) -> list[np.ndarray]:
        """The surface voxels in `box` of the true objects and of the segments, as rows of (match, (z,) y, x)."""
        padded = box.grow(1) & self.region
        sides = self.read(padded)
        visible = sides[0] != HIDDEN
        inner = box.within(padded)
        surfaces = []
        for labels, matched in zip(sides, self.matches, strict=True):
            voxels = np.nonzero(_is_surface(labels, visible)[inner])
            ids = labels[inner][voxels]
            order = np.argsort(matched)
            match = order[np.searchsorted(matched, ids, sorter=order).clip(max=len(order) - 1)]
            points = np.column_stack([match, np.transpose(voxels) + box.start])
            surfaces.append(points[matched[match] == ids])
        return surfaces

    def _nearest(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The distance from each point to the nearest target of the same match; infinite where there is none."""
        # One tree serves all matches, since its first axis sets them further apart than any two voxels are.
        scale = np.array([2 * self._diagonal, *self.voxel_size])
        tree = scipy.spatial.KDTree(targets * scale, leafsize=32, balanced_tree=False)
        return np.asarray(tree.query(points * scale, distance_upper_bound=self._diagonal)[0])

    def _search_other_blocks(self, block: Box, points: np.ndarray, distances: np.ndarray, side: int) -> None:
        """Lower `distances`, in place, where the surface of `side` comes nearer to `points` outside their block."""
        voxels = points[:, 1:]
        to_outside = np.minimum(voxels - block.start + 1, block.stop - voxels) * self.voxel_size
        unsure = np.flatnonzero(distances > to_outside.min(axis=1))
        gaps = self._gaps(np.array(block.start), np.array(block.stop), self._starts, self._stops)
        for number in np.argsort(gaps):
            unsure = unsure[distances[unsure] > gaps[number]]
            if not len(unsure):
                return
            other = self._blocks[number]
            if other == block:
                continue
            to_other = self._gaps(voxels[unsure], voxels[unsure] + 1, self._starts[number], self._stops[number])
            has_partner = np.isin(self.matches[side, points[unsure, 0]], self.contents[other][side])
            near = unsure[has_partner & (to_other < distances[unsure])]
            if len(near):
                reach = np.minimum(distances[near], self._diagonal)[:, None] / self.voxel_size
                start = np.floor(voxels[near] - reach).min(axis=0)
                stop = np.ceil(voxels[near] + reach).max(axis=0) + 1
                targets = self._surfaces(Box.at(start, stop - start) & other)[side]
                distances[near] = np.minimum(distances[near], self._nearest(points[near], targets))

    def _gaps(self, start: np.ndarray, stop: np.ndarray, other_start: np.ndarray, other_stop: np.ndarray) -> np.ndarray:
        """The distances between the nearest voxels of boxes, whose corners broadcast to (n, axes)."""
        steps = np.maximum(other_start - stop + 1, start - other_stop + 1).clip(min=0)
        return np.asarray(np.linalg.norm(steps * self.voxel_size, axis=-1))


def _is_surface(labels: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Where a visible voxel of an object shares a face with a visible voxel of anything else."""
    is_surface = np.zeros(labels.shape, bool)
    for axis in range(labels.ndim):
        ids, is_seen, marks = (np.moveaxis(array, axis, 0) for array in (labels, visible, is_surface))
        differs = (ids[:-1] != ids[1:]) & is_seen[:-1] & is_seen[1:]
        marks[:-1] |= differs
        marks[1:] |= differs
    return is_surface & (labels > 0)
