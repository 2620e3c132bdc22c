"""Sums over the voxels of objects, which add up over blocks and over the parts of an object.

Each is a table with one entry for each part, along the last axis of its arrays. Ids are uint64, and 0 is no object.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Box, Shape, format_shape
from affseg.ops.codes import IdCoder
from affseg.ops.labels import run_starts

#: Beyond this, the directions of two steps cannot be told apart.
_MAX_ANISOTROPY = 1e5
#: The background of a picture is judged on a grid of at most so many of its voxels.
_MAX_PROBES = 2**16


@dataclass(frozen=True)
class Sums:
    ids: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self], lut: np.ndarray | None = None) -> Self:
        """The entries of all `parts`, with their ids mapped by `lut` if there is one."""
        ids, *sums = (np.concatenate(same, axis=-1) for same in zip(*(vars(p).values() for p in parts), strict=True))
        return cls(ids if lut is None else lut[ids].astype(np.uint64), *sums)

    def where(self, is_wanted: np.ndarray) -> Self:
        """The entries that a mask, or an array of indices, picks."""
        return type(self)(*(values[..., is_wanted] for values in vars(self).values()))


@dataclass(frozen=True)
class Moments(Sums):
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
        start = runs.first_voxels(corner)
        stop = start + 1
        first, second = np.zeros(start.shape), np.zeros((len(corner), *start.shape))
        stop[-1] = start[-1] + runs.lengths
        first[-1] = length * (length - 1) / 2
        second[-1, -1] = first[-1] * (2 * length - 1) / 3
        return cls(runs.ids, length, start, stop, first, second).by_id()

    def by_id(self) -> Moments:
        """These moments, summed to one entry for each id, in rising order."""
        groups = Groups(self.ids)
        start = groups.reduce(np.minimum, self.start)
        shift = (self.start - start[:, groups.number]).astype(float)
        first = self.first + self.count * shift
        second = self.second + shift[:, None] * first + self.first[:, None] * shift
        count, first, second = (groups.reduce(np.add, sums) for sums in (self.count, first, second))
        return Moments(groups.ids, count, start, groups.reduce(np.maximum, self.stop), first, second)


@dataclass(frozen=True)
class Checksums(Sums):
    """A uint64 for each part that depends only on which voxels it has, and tells whether an object has changed."""

    values: np.ndarray

    @classmethod
    def of(cls, runs: Runs, corner: Shape, shape: Shape) -> Checksums:
        """The checksums of a block whose first voxel is `corner`, in labels of `shape`."""
        start = np.ravel_multi_index(tuple(runs.first_voxels(corner)), shape)
        # The terms cancel where two runs meet, so it does not matter how blocks and fragments cut an object.
        return cls(runs.ids, _scrambled(start + runs.lengths) - _scrambled(start)).by_id()

    def by_id(self) -> Checksums:
        groups = Groups(self.ids)
        return Checksums(groups.ids, groups.reduce(np.add, self.values))


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """The mixing function of SplitMix64."""
    bits = numbers.astype(np.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@dataclass(frozen=True)
class Intensities(Sums):
    """The number, total and maximum of each part's finite values, as (channels, n).

    `spread` is the sum of their squared deviations from the part's own mean, which keeps its precision on any offset.
    """

    count: np.ndarray
    total: np.ndarray
    highest: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, runs: Runs, values: np.ndarray) -> Intensities:
        """`values` is (channels, *runs.shape)."""
        count, total, highest, spread = np.empty((4, len(values), len(runs.ids)))
        for channel, voxels in enumerate(map(runs.pick, values)):
            is_finite = np.isfinite(voxels)
            has_gaps = not is_finite.all()
            count[channel] = runs.reduce(np.add, is_finite) if has_gaps else runs.lengths
            total[channel] = runs.reduce(np.add, np.where(is_finite, voxels, 0) if has_gaps else voxels)
            highest[channel] = runs.reduce(np.fmax, np.where(is_finite, voxels, np.nan) if has_gaps else voxels)
            deviations = voxels - np.repeat(total[channel] / count[channel].clip(1), runs.lengths)
            deviations[~is_finite] = 0
            spread[channel] = runs.reduce(np.add, np.square(deviations, out=deviations))
        return cls(runs.ids, count, total, highest, spread).by_id()

    @classmethod
    def empty(cls, channels: int) -> Intensities:
        return cls(np.empty(0, np.uint64), *np.empty((4, channels, 0)))

    @property
    def mean(self) -> np.ndarray:
        """NaN for a part without a finite value, as is `std`."""
        return self.total / np.where(self.count > 0, self.count, np.nan)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.spread / np.where(self.count > 0, self.count, np.nan))

    def by_id(self) -> Intensities:
        groups = Groups(self.ids)
        count, total = (groups.reduce(np.add, sums) for sums in (self.count, self.total))
        shift = self.total / self.count.clip(1) - (total / count.clip(1))[:, groups.number]
        spread = groups.reduce(np.add, self.spread + self.count * shift**2)
        return Intensities(groups.ids, count, total, groups.reduce(np.fmax, self.highest), spread)

    def of_objects(self, ids: np.ndarray) -> Intensities:
        """One entry for each of `ids`, in rising order, also for those that have no voxel in the image."""
        nothing = np.zeros((len(self.count), len(ids)))
        blank = Intensities(ids, nothing, nothing, nothing + np.nan, nothing)
        return Intensities.joined([self.where(np.isin(self.ids, ids)), blank]).by_id()


@dataclass(frozen=True)
class Probes(Sums):
    """The id and the values, (channels, n), at each point of a coarse grid. Those of id 0 tell the background."""

    values: np.ndarray

    @classmethod
    def of(cls, runs: Runs, values: np.ndarray, box: Box, whole: Box) -> Probes:
        """`runs` and `values`, (channels, *space), are those in `box`, and the grid is laid over `whole`."""
        step = max(int((whole.size / _MAX_PROBES) ** (1 / len(whole.shape))), 1)
        while math.prod(math.ceil(n / step) for n in whole.shape) > _MAX_PROBES:
            step += 1
        firsts = np.subtract(whole.start, box.start) % step
        grid = np.ix_(*(np.arange(first, n, step) for first, n in zip(firsts, box.shape, strict=True)))
        indices = np.ravel(np.ravel_multi_index(grid, box.shape))
        ids = runs.ids_at(indices)
        # A long series keeps these for each of its pictures.
        compact = ids.astype(np.min_scalar_type(ids.max(initial=0)))
        return cls(compact, np.array([channel[grid].ravel() for channel in values]))

    @classmethod
    def empty(cls, channels: int) -> Probes:
        return cls(np.empty(0, np.uint8), np.empty((channels, 0), bool))

    def background(self) -> np.ndarray:
        """For each channel, the median of the finite values outside all objects; NaN if there are none."""
        finite = (values[np.isfinite(values)] for values in self.values[:, self.ids == 0].astype(float))
        return np.array([np.median(values) if len(values) else np.nan for values in finite])


@dataclass(frozen=True)
class Contacts(Sums):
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
        pairs = Groups(low * len(ids) + high)
        extent = pairs.reduce(np.add, np.concatenate(extents))
        shares_face = pairs.reduce(np.fmax, np.concatenate(faces))
        return cls(ids[np.array(np.divmod(pairs.ids, len(ids)))], extent, shares_face)

    def of_objects(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The perimeter or surface, and the number of neighbours, of all the objects: `ids`, in rising order."""
        size = len(ids) + 1
        is_between = self.ids[0] != self.ids[1]
        low, high = np.sort(np.searchsorted(ids, self.ids[:, is_between], "right"), axis=0)
        outline = sum(np.bincount(end, self.extent[is_between], size) for end in (low, high))
        touching = Groups((low * size + high)[self.shares_face[is_between] & (low > 0)]).ids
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

    def first_voxels(self, corner: Shape) -> np.ndarray:
        """Where each run starts, (axes, n), if the block starts at `corner`."""
        return np.array(np.unravel_index(self.starts, self.shape), np.int64) + np.array(corner)[:, None]

    def pick(self, values: np.ndarray) -> np.ndarray:
        """Of `values` in the block's shape, those of the objects, run after run."""
        return values.ravel()[np.repeat(self._is_object, self._all_lengths)]

    def reduce(self, function: np.ufunc, picked: np.ndarray) -> np.ndarray:
        """`function` along each run, over values that are laid out as `pick` returns them."""
        return function.reduceat(picked, self.lengths.cumsum() - self.lengths, dtype=float)

    def ids_at(self, indices: np.ndarray) -> np.ndarray:
        """The ids at these flat indices of the block; 0 outside the objects."""
        ids = np.zeros(len(self._all_starts), np.uint64)
        ids[self._is_object] = self.ids
        return ids[np.searchsorted(self._all_starts, indices, "right") - 1]

    def only(self, objects: np.ndarray, lut: np.ndarray | None) -> Runs:
        """The runs of these `objects`, in rising order, to which `lut` maps the ids. Each id becomes an index."""
        ids = self.ids if lut is None else lut[self.ids].astype(np.uint64)
        indices = np.searchsorted(objects, ids).clip(max=len(objects) - 1)
        is_wanted = objects[indices] == ids
        runs = copy.copy(self)
        runs.ids, runs.starts, runs.lengths = indices[is_wanted], self.starts[is_wanted], self.lengths[is_wanted]
        runs._is_object = self._is_object.copy()
        runs._is_object[self._is_object] = is_wanted
        return runs

    def numbered(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted ids, with 0 first; and the block with each id replaced by its index in those."""
        groups = Groups(self.ids)
        numbers = np.zeros(len(self._all_starts), np.int32)
        numbers[self._is_object] = groups.number + 1
        return np.append(np.uint64(0), groups.ids), np.repeat(numbers, self._all_lengths).reshape(self.shape)


class Groups:
    """A group-by on `keys`. `ids` are the distinct keys, and `number` is each entry's index in them."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys, kind="stable")
        ordered = keys[self._order]
        self._starts = run_starts(ordered)
        self.ids, self.number = ordered[self._starts], np.empty(len(keys), np.int64)
        self.number[self._order] = np.repeat(np.arange(len(self.ids)), np.diff(self._starts, append=len(keys)))

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(values.take(self._order, axis=-1), self._starts, axis=-1)

    def members(self) -> list[np.ndarray]:
        """The indices of the entries of each group."""
        return np.split(self._order, self._starts)[1:]
