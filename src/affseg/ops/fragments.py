"""From affinities to fragments (supervoxels): pieces that each lie within one object.

Seeds are found inside the objects, and flooded out to the boundaries. Affinities are (offsets, *space), float32 in
0-1, and start with the nearest neighbour, at -1, along each axis.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from bioimage_cpp import distance, filters, segmentation

from affseg.geometry import Shape

Seeding = Literal["distance", "mutex"]

#: Seeds lie where the affinities are above this.
_CORE = 0.7
#: In pixels. Two maxima of the distance that are closer than about twice this make one seed.
_SMOOTHING = 1.5
#: Depth within an object counts up to this many pixels, so that a seed depends only on what is near it.
_MAX_DEPTH = 30
#: Per pixel of depth: enough to put the cut through a neck that the affinities do not show.
_DEPTH_WEIGHT = 0.03
_MUTEX_BIAS = 0.2
_MIN_MUTEX_SEED = 4


def insideness(affinities: np.ndarray, offsets: Sequence[Shape], *, in_plane: bool) -> np.ndarray:
    """(*space): each voxel's mean affinity to its nearest neighbours, on both sides."""
    ndim = affinities.ndim - 1
    total = np.zeros(affinities.shape[1:], np.float32)
    axes = range(ndim - 2 if in_plane else 0, ndim)
    for axis in axes:
        edges = np.moveaxis(affinities[offsets.index(tuple(-(a == axis) for a in range(ndim)))], axis, 0)
        sums = np.moveaxis(total, axis, 0)
        # A voxel on a face has an edge on one side only, which then counts twice.
        first = min(1, len(edges) - 1)
        sums[0] += edges[first]
        sums[1:] += edges[1:]
        sums[:-1] += edges[1:]
        sums[-1] += edges[-1]
    total /= 2 * len(axes)
    return total


def make_fragments(
    affinities: np.ndarray,
    offsets: Sequence[Shape],
    foreground: np.ndarray,
    *,
    seeding: Seeding = "distance",
    by_plane: bool = False,
) -> np.ndarray:
    """Cut the `foreground` (*space) into fragments, which with `by_plane` each lie in one plane of a volume.

    Seeds are the maxima of the distance from the boundaries, which must have been grown to have a width. Or they are
    the segments of a mutex watershed (Wolf et al. 2018), which is slower, and exact even for objects one voxel thin.
    Returns uint64 (*space): 0 outside the foreground, and otherwise ids from 1 without gaps.
    """
    if not (by_plane and foreground.ndim == 3):
        return _seeded_watershed(affinities, offsets, foreground, seeding)
    in_plane = [channel for channel, offset in enumerate(offsets) if offset[0] == 0]
    flat_offsets = [offsets[channel][1:] for channel in in_plane]
    fragments, count = np.zeros(foreground.shape, np.uint64), 0
    for z, inside in enumerate(foreground):
        plane = _seeded_watershed(affinities[in_plane, z], flat_offsets, inside, seeding)
        np.add(plane, count, out=fragments[z], where=inside)
        count += int(plane.max())
    return fragments


def without_faint_islands(
    foreground: np.ndarray, affinities: np.ndarray, offsets: Sequence[Shape], threshold: float
) -> np.ndarray:
    """The connected pieces of `foreground` (*space) with a voxel whose affinities in plane exceed `threshold`."""
    islands = renumber(foreground).view(np.int64)
    is_certain = np.zeros(islands.max() + 1, bool)
    is_certain[islands[foreground & (insideness(affinities, offsets, in_plane=True) > threshold)]] = True
    return is_certain[islands]


def renumber(fragments: np.ndarray) -> np.ndarray:
    """The connected pieces of each id, numbered from 1 without gaps."""
    return segmentation.label(fragments, connectivity=1)


def _seeded_watershed(
    affinities: np.ndarray, offsets: Sequence[Shape], foreground: np.ndarray, seeding: Seeding
) -> np.ndarray:
    if not foreground.any():
        return np.zeros(foreground.shape, np.uint64)
    inside = insideness(affinities, offsets, in_plane=False)
    if seeding == "mutex":
        seeds = _mutex_seeds(affinities, offsets, foreground)
    else:
        core = foreground & (inside > _CORE)
        depth = _depth(core)
        seeds = segmentation.label(core & _is_maximum(depth), connectivity=1)
        inside += _DEPTH_WEIGHT * depth
    fragments = segmentation.watershed(-inside, seeds, mask=foreground)
    # What no seed reached is an island of foreground, and a fragment of its own.
    if (unreached := foreground & (fragments == 0)).any():
        fragments[unreached] = renumber(unreached)[unreached] + seeds.max()
    return fragments


def _depth(core: np.ndarray) -> np.ndarray:
    if core.all():
        return np.full(core.shape, _MAX_DEPTH, np.float32)
    return filters.gaussian_smoothing(np.minimum(distance.distance_transform(core), _MAX_DEPTH), _SMOOTHING)


def _is_maximum(values: np.ndarray) -> np.ndarray:
    """Where no neighbour, diagonal ones included, is higher. This is several times faster than scipy's filter."""
    highest = values
    for axis in range(values.ndim):
        line, highest = np.moveaxis(highest, axis, 0), highest.copy()
        spread = np.moveaxis(highest, axis, 0)
        np.maximum(spread[1:], line[:-1], out=spread[1:])
        np.maximum(spread[:-1], line[1:], out=spread[:-1])
    return values == highest


def _mutex_seeds(affinities: np.ndarray, offsets: Sequence[Shape], foreground: np.ndarray) -> np.ndarray:
    ndim = foreground.ndim
    core = np.zeros_like(foreground)
    # Voxels without one strong edge are left to the flood: in a membrane they would gather into false fragments.
    for axis in range(ndim):
        is_strong = np.moveaxis(affinities[axis], axis, 0)[1:] > _CORE
        ends = np.moveaxis(core, axis, 0)
        ends[1:] |= is_strong
        ends[:-1] |= is_strong
    core &= foreground
    # The nearest neighbours repel as well as attract: a clear boundary then holds without a long edge across it.
    weights = np.concatenate([affinities[:ndim], np.float32(1 + _MUTEX_BIAS) - affinities])
    seeds = segmentation.mutex_watershed(weights, [*offsets[:ndim], *offsets], ndim, mask=core)
    seeds[(np.bincount(seeds.ravel().view(np.int64)) < _MIN_MUTEX_SEED)[seeds]] = 0
    return renumber(seeds)
