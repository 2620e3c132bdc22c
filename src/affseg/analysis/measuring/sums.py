"""Sums over the voxels of objects, which add up over blocks and over the parts of an object.

Each is a table with one entry for each part, along the last axis of its arrays. Ids are uint64, and 0 is no object.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Shape, format_shape
from affseg.ops.codes import IdCoder
from affseg.ops.labels import run_starts

#: Beyond this, the directions of two steps cannot be told apart.
_MAX_ANISOTROPY = 1e5


@dataclass(frozen=True)
class _Sums:
    ids: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self], lut: np.ndarray | None = None) -> Self:
        """The entries of all `parts`, with their ids mapped by `lut` if there is one."""
        ids, *sums = (np.concatenate(same, axis=-1) for same in zip(*(vars(p).values() for p in parts), strict=True))
        return cls(ids if lut is None else lut[ids].astype(np.uint64), *sums)


@dataclass(frozen=True)
class Moments(_Sums):
    """The box of each part, (axes, n), and the sums of its voxels' coordinates and their products, (axes, axes, n).

    Coordinates count from the part's own `start`, so they lose no precision far from the origin.
    """

    count: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    first: np.ndarray
    second: np.ndarray

    @classmethod
    def of(cls, runs: Runs, corner: Shape) -> Moments:
        """The moments of a block whose first voxel is `corner`."""
        length = runs.lengths.astype(float)
        start = np.array(np.unravel_index(runs.starts, runs.shape), np.int64) + np.array(corner)[:, None]
        stop = start + 1
        first, second = np.zeros(start.shape), np.zeros((len(corner), *start.shape))
        stop[-1] = start[-1] + runs.lengths
        first[-1] = length * (length - 1) / 2
        second[-1, -1] = first[-1] * (2 * length - 1) / 3
        return cls(runs.ids, length, start, stop, first, second).by_id()

    def by_id(self) -> Moments:
        """These moments, summed to one entry for each id, in rising order."""
        groups = _Groups(self.ids)
        start = groups.reduce(np.minimum, self.start)
        shift = (self.start - start[:, groups.number]).astype(float)
        first = self.first + self.count * shift
        second = self.second + shift[:, None] * first + self.first[:, None] * shift
        count, first, second = (groups.reduce(np.add, sums) for sums in (self.count, first, second))
        return Moments(groups.ids, count, start, groups.reduce(np.maximum, self.stop), first, second)


@dataclass(frozen=True)
class Intensities(_Sums):
    """The number, total and maximum of each part's finite values, as (channels, n)."""

    count: np.ndarray
    total: np.ndarray
    highest: np.ndarray

    @classmethod
    def of(cls, runs: Runs, values: np.ndarray) -> Intensities:
        """`values` is (channels, *runs.shape)."""
        count, total, highest = np.empty((3, len(values), len(runs.ids)))
        for channel, voxels in enumerate(values):
            is_finite = np.isfinite(voxels)
            has_gaps = not is_finite.all()
            count[channel] = runs.reduce(np.add, is_finite) if has_gaps else runs.lengths
            total[channel] = runs.reduce(np.add, np.where(is_finite, voxels, 0) if has_gaps else voxels)
            highest[channel] = runs.reduce(np.fmax, np.where(is_finite, voxels, np.nan) if has_gaps else voxels)
        return cls(runs.ids, count, total, highest).by_id()

    @classmethod
    def empty(cls, channels: int) -> Intensities:
        return cls(np.empty(0, np.uint64), *np.empty((3, channels, 0)))

    def by_id(self) -> Intensities:
        groups = _Groups(self.ids)
        count, total = (groups.reduce(np.add, sums) for sums in (self.count, self.total))
        return Intensities(groups.ids, count, total, groups.reduce(np.fmax, self.highest))


@dataclass(frozen=True)
class Contacts(_Sums):
    """Pairs of ids that meet, (2, n); the length or area between them; and whether they share the face of a voxel."""

    extent: np.ndarray
    shares_face: np.ndarray

    @classmethod
    def of(cls, runs: Runs, weights: Mapping[Shape, float]) -> Contacts:
        """The contacts in a block with one more voxel at the far end of each axis. See `crossing_weights`.

        Neighbouring voxels belong to the block that holds the lower corner of the box around them, so count once.
        """
        ids, numbers = runs.numbered()
        keys, extents, faces = [], [], []
        for step, weight in weights.items():
            ours, theirs = (
                numbers[tuple(slice(1, None) if along == side else slice(-1) for along in step)] for side in (-1, 1)
            )
            differ = ours != theirs
            key, crossings = np.unique(ours[differ] * np.int64(len(ids)) + theirs[differ], return_counts=True)
            keys.append(key)
            extents.append(crossings * weight)
            faces.append(np.full(len(key), np.count_nonzero(step) == 1))
        low, high = np.sort(np.divmod(np.concatenate(keys), len(ids)), axis=0)
        pairs = _Groups(low * len(ids) + high)
        extent = pairs.reduce(np.add, np.concatenate(extents))
        shares_face = pairs.reduce(np.fmax, np.concatenate(faces))
        return cls(ids[np.array(np.divmod(pairs.ids, len(ids)))], extent, shares_face)

    def of_objects(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The perimeter or surface, and the number of neighbours, of all the objects: `ids`, in rising order."""
        size = len(ids) + 1
        is_between = self.ids[0] != self.ids[1]
        low, high = np.sort(np.searchsorted(ids, self.ids[:, is_between], "right"), axis=0)
        outline = sum(np.bincount(end, self.extent[is_between], size) for end in (low, high))
        touching = _Groups((low * size + high)[self.shares_face[is_between] & (low > 0)]).ids
        neighbours = np.bincount(np.concatenate(np.divmod(touching, size)), minlength=size)
        return np.asarray(outline, float)[1:], neighbours[1:]


@functools.cache
def crossing_weights(voxel_size: tuple[float, ...]) -> dict[Shape, float]:
    """For each step to a neighbouring voxel, 4 in 2D and 13 in 3D, the length or area that one crossing stands for.

    This is Crofton's formula: counting the faces of voxels would make a disc's perimeter 27% too long, and a sphere's
    surface 50% too large. A step counts for the share of all directions that are closest to it in the world, so voxels
    may have any shape (Lehmann and Legland 2012).
    """
    if max(voxel_size) > _MAX_ANISOTROPY * min(voxel_size):
        raise InputError(f"No surface can be measured with a voxel size of {format_shape(voxel_size)}. Correct it.")
    ndim = len(voxel_size)
    steps = [step for step in itertools.product((-1, 0, 1), repeat=ndim) if step > (0,) * ndim]
    vectors = np.multiply(steps, voxel_size)
    lengths = np.linalg.norm(vectors, axis=1)
    directions = vectors / lengths[:, None]
    shares = scipy.spatial.SphericalVoronoi(np.concatenate([directions, -directions])).calculate_areas()[: len(steps)]
    spacing_of_lines = math.prod(voxel_size) / lengths
    weights = (math.pi / 2 if ndim == 2 else 2) * shares / shares.sum() * spacing_of_lines
    return dict(zip(steps, weights.tolist(), strict=True))


class Runs:
    """A block of labels, run-length encoded along its last axis: far fewer runs than voxels."""

    def __init__(self, labels: np.ndarray, name: str) -> None:
        """Unlabelled values are no objects. Fractions are refused, in an error that quotes the labels' `name`."""
        self.shape = labels.shape
        self._all_starts = run_starts(labels)
        stored = labels.ravel()[self._all_starts]
        self._is_object = IdCoder(name).encode(stored) > 0
        self._all_lengths = np.diff(self._all_starts, append=labels.size)
        self.ids = stored[self._is_object].astype(np.uint64)
        self.starts, self.lengths = self._all_starts[self._is_object], self._all_lengths[self._is_object]

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """`function` over the `values`, of the block's shape, along each run."""
        return function.reduceat(values.ravel(), self._all_starts, dtype=float)[self._is_object]

    def numbered(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted ids, with 0 first; and the block with each id replaced by its index in those."""
        groups = _Groups(self.ids)
        numbers = np.zeros(len(self._all_starts), np.int32)
        numbers[self._is_object] = groups.number + 1
        return np.append(np.uint64(0), groups.ids), np.repeat(numbers, self._all_lengths).reshape(self.shape)


class _Groups:
    """A group-by on `keys`. `ids` are the distinct keys, and `number` is each entry's index in them."""

    def __init__(self, keys: np.ndarray) -> None:
        self.ids, self.number, counts = np.unique(keys, return_inverse=True, return_counts=True)
        self._order = np.argsort(keys, kind="stable")
        self._starts = counts.cumsum() - counts

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(values.take(self._order, axis=-1), self._starts, axis=-1)
