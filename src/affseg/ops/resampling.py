"""Resampling any box of an image to another voxel size."""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from affseg.geometry import Box, Shape


def resampled(read: Callable[[Box], np.ndarray], shape: Shape, box: Box, ratios: tuple[float, ...]) -> np.ndarray:
    """Resample an image of `shape` to voxels `ratios` times as large. Returns (channels, *box.shape) of the new grid.

    `read` gives float32 (channels, *space) for a box of that image. Interpolation is linear, and averages where
    it shrinks. A voxel's value does not depend on the `box` that it is asked for in.
    """
    firsts, matrices = zip(*map(_interpolation, box.start, box.stop, ratios, shape), strict=True)
    values = read(Box.at(firsts, [matrix.shape[1] for matrix in matrices]))
    for axis, matrix in enumerate(matrices, 1):
        lines = np.moveaxis(values, axis, 0)
        values = np.moveaxis((matrix @ lines.reshape(len(lines), -1)).reshape(-1, *lines.shape[1:]), 0, axis)
    return np.ascontiguousarray(values)


def _interpolation(start: int, stop: int, ratio: float, length: int) -> tuple[int, sparse.csr_array]:
    """The first voxel that is needed along an axis, and the weights (new voxels, needed voxels)."""
    centres = (np.arange(start, stop)[:, None] + 0.5) * ratio - 0.5
    reach = max(ratio, 1)
    taps = np.floor(centres - reach).astype(int) + np.arange(1, math.ceil(2 * reach) + 1)
    weights = np.maximum(reach - np.abs(taps - centres), 0).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    rows = np.indices(taps.shape)[0]
    taps = taps.clip(0, length - 1)
    first = int(taps.min())
    return first, sparse.csr_array((weights.ravel(), (rows.ravel(), taps.ravel() - first)))
