"""Making one connected object of a mask, (*space), that holds some voxels and leaves out others."""

from collections.abc import Sequence

import numpy as np
import scipy

from affseg.geometry import Shape


def largest_piece(mask: np.ndarray, within: np.ndarray | None = None) -> np.ndarray:
    """The connected piece of `mask` with the most voxels, or the most `within` another mask. It may be empty."""
    pieces = scipy.ndimage.label(mask)[0]
    sizes = np.bincount(pieces[mask if within is None else mask & within], minlength=1)
    return mask & (pieces == sizes.argmax())


def depth_of(mask: np.ndarray, spacing: Sequence[float] | np.ndarray) -> np.ndarray:
    """Each voxel's distance from the outside of `mask`, which includes all beyond the array."""
    return scipy.ndimage.distance_transform_edt(np.pad(mask, 1), spacing)[(slice(1, -1),) * mask.ndim]


def inscribed_ellipse(shape: Shape) -> np.ndarray:
    """The ellipse, or ellipsoid, that touches the faces of an array of this shape."""
    radii = np.ix_(*((2 * np.arange(n) + 1) / n - 1 for n in shape))
    return np.asarray(sum(radius**2 for radius in radii) <= 1)


def one_object(
    mask: np.ndarray, inside: Sequence[Shape], outside: Sequence[Shape], free: np.ndarray, spacing: Sequence[float]
) -> np.ndarray:
    """One connected piece of `mask`, on `free` voxels only, without the voxels `outside` and with those `inside`.

    A voxel outside takes a bite that reaches the edge. One inside is joined to the first by a thin bridge, unless
    that would cross a voxel that is not free. Without any inside, the largest piece stays.
    """
    mask, free = mask & free, free.copy()
    grid = np.indices(mask.shape, sparse=True)
    for voxel in outside:
        free[voxel] = False
        if mask[voxel]:
            to_inside = [np.linalg.norm(np.subtract(voxel, other) * spacing) for other in inside]
            radius = min(depth_of(mask, spacing)[voxel], min(to_inside, default=np.inf) / 2)
            mask &= (
                sum(((axis - at) * size) ** 2 for axis, at, size in zip(grid, voxel, spacing, strict=True)) > radius**2
            )
    if not inside:
        return largest_piece(mask)
    first = np.zeros(mask.shape, bool)
    first[inside[0]] = True
    if not mask[inside[0]] and mask.any():
        mask |= _bridge(inside[0], mask) & free
    mask |= first & free
    for voxel in inside[1:]:
        piece = largest_piece(mask, first)
        if piece.any() and not piece[voxel]:
            mask |= _bridge(voxel, piece) & free
    return largest_piece(mask, first)


def _bridge(voxel: Shape, mask: np.ndarray) -> np.ndarray:
    """A line, three voxels wide, from `voxel` to the nearest of `mask`."""
    others = np.argwhere(mask)
    nearest = others[((others - voxel) ** 2).sum(1).argmin()]
    line = np.zeros(mask.shape, bool)
    steps = np.linspace(voxel, nearest, np.abs(nearest - voxel).max() + 1).round().astype(int)
    line[tuple(steps.T)] = True
    return scipy.ndimage.binary_dilation(line)
