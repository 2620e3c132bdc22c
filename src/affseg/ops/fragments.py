"""From affinities to fragments: pieces that each lie within one object."""

from collections.abc import Sequence

import numpy as np
from bioimage_cpp import segmentation

from affseg.geometry import Shape


def make_fragments(
    affinities: np.ndarray,
    offsets: Sequence[Shape],
    foreground: np.ndarray,
    *,
    bias: float,
    smallest: int,
    stride: int = 1,
    by_plane: bool = False,
) -> np.ndarray:
    """Cut the `foreground` into fragments with a mutex watershed (Wolf et al. 2018).

    `affinities` is (offsets, *space), float32 in 0-1, and starts with the nearest neighbour along each axis.
    `bias` is added to every repulsion, so more of it gives finer fragments; only every `stride`-th voxel in
    plane repels. Fragments below `smallest` voxels go to their neighbours, which also grows eroded objects back.
    Returns uint64 (*space): 0 outside the foreground, and otherwise ids from 1 without gaps.
    """
    if not (by_plane and foreground.ndim == 3):
        return _watershed(affinities, offsets, foreground, bias, smallest, stride)
    in_plane = [channel for channel, offset in enumerate(offsets) if offset[0] == 0]
    flat_offsets = [offsets[channel][1:] for channel in in_plane]
    fragments, count = np.zeros(foreground.shape, np.uint64), 0
    for z, inside in enumerate(foreground):
        plane = _watershed(affinities[in_plane, z], flat_offsets, inside, bias, smallest, stride)
        fragments[z] = (plane + count) * inside
        count += int(plane.max())
    return fragments


def renumber(fragments: np.ndarray) -> np.ndarray:
    """The connected pieces of each id, numbered from 1 without gaps."""
    return segmentation.label(fragments, connectivity=1)


def _watershed(
    affinities: np.ndarray, offsets: Sequence[Shape], foreground: np.ndarray, bias: float, smallest: int, stride: int
) -> np.ndarray:
    ndim = foreground.ndim
    if not foreground.any():
        return np.zeros(foreground.shape, np.uint64)
    nearest = affinities[:ndim]
    # The nearest neighbours repel as well as attract: a clear boundary then holds without a long edge across it.
    weights = np.concatenate([nearest, np.float32(1 + bias) - affinities])
    seeds = segmentation.mutex_watershed(
        weights, [*offsets[:ndim], *offsets], ndim, strides=[stride] * ndim, mask=foreground
    )
    if smallest > 1:
        seeds[(np.bincount(seeds.ravel().view(np.int64)) < smallest)[seeds]] = 0
        seeds = segmentation.watershed_from_affinities(nearest, offsets[:ndim], seeds, mask=foreground)
        # What no seed reached is an island of foreground, and a fragment of its own.
        seeds[foreground & (seeds == 0)] = seeds.max() + np.uint64(1)
    return renumber(seeds)
