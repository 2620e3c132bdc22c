"""What an image holds beside its specimen: constant fill around a mosaic, and the shading of uneven light.

`parts` are pieces of one channel that stand for an image: floats (..., y, x), with NaN where nothing was imaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.polynomial import legendre

#: Fill is made of constant strips of this many pixels across and along, which neither noise nor a small object holds.
_STRIP = (5, 49)
#: Whether a pixel is fill depends on those up to this far away.
FILL_REACH = _STRIP[1] - 1
#: In pixels. Between stretches of fill a picture continues for this long on average, or else its edges are straight.
_MIN_PICTURE_RUN = 100
_STRAIGHT_RUN = 16

#: Shading is fitted to the medians of cells with this many pixels on a side, on at most so many planes of a part.
_CELL, _MAX_PLANES = 16, 4
_MIN_SHADED_SIDE = 128
#: Shading over less than this share of an image's range is left to the network.
_MIN_SHADING = 0.3


def fill_value(parts: Sequence[np.ndarray]) -> float | None:
    """The value that marks where nothing was imaged, if there is one."""
    corners = [part[..., ::y, ::x][..., : _STRIP[0], : _STRIP[0]] for part in parts for y in (1, -1) for x in (1, -1)]
    constant = np.concatenate([corner[..., 0, 0][np.ptp(corner, (-2, -1)) == 0].ravel() for corner in corners])
    values, counts = np.unique(constant, return_counts=True)
    # A corner may also be saturated, or be clipped to black.
    return next((float(value) for value in values[np.argsort(-counts)[:2]] if _surrounds_picture(parts, value)), None)


def fill_mask(planes: np.ndarray, value: float) -> np.ndarray:
    """Where `planes` (..., y, x) are fill. Pixels of the picture that happen to have that `value` are not."""
    is_equal, mask = planes == value, np.zeros(planes.shape, bool)
    for strip in (_STRIP, _STRIP[::-1]) if is_equal.any() else ():
        size = (1,) * (planes.ndim - 2) + strip
        mask |= scipy.ndimage.maximum_filter(scipy.ndimage.minimum_filter(is_equal, size), size)
    return mask


def _surrounds_picture(parts: Sequence[np.ndarray], value: float) -> bool:
    """Whether wide areas of `value` lie around a noisy picture, and not between objects."""
    fill = picture = strays = changes = edges = straight = 0
    for part in parts:
        mask = fill_mask(part, value)
        fill += int(np.count_nonzero(mask))
        picture += int(np.count_nonzero(~mask))
        strays += int(np.count_nonzero((part == value) & ~mask))
        changes += int(np.count_nonzero(part[..., 1:] != part[..., :-1]))
        for lines in (mask, mask.swapaxes(-1, -2)):
            edge = lines[..., 1:] != lines[..., :-1]
            edges += int(np.count_nonzero(edge))
            straight += int(np.count_nonzero(edge[..., _STRAIGHT_RUN:, :] & edge[..., :-_STRAIGHT_RUN, :]))
    is_wide = 4 * picture > _MIN_PICTURE_RUN * edges or straight > 0.6 * edges
    # A smooth background also has constant strips, but narrow ones, and many more pixels of their value.
    is_distinct = 100 * strays < picture or (fill > 16 * edges and 4 * strays < picture)
    return bool(fill and is_wide and is_distinct and 4 * changes > picture)


@dataclass(frozen=True)
class Shading:
    """A smooth background in grey values, which is the same on every plane."""

    coefficients: np.ndarray  #: of Legendre polynomials in y and x, each from -1 to 1 across the image
    extent: tuple[int, ...]  #: the image's height and width
    limits: tuple[float, float]  #: what it reaches where it was fitted; a polynomial runs wild elsewhere

    def within(self, corner: Sequence[int], shape: Sequence[int]) -> np.ndarray:
        """The shading as float32 (y, x), within the box at `corner`. Only the last two axes count."""
        places = zip(corner[-2:], shape[-2:], self.extent, strict=True)
        y, x = (centred(start + np.arange(length), whole) for start, length, whole in places)
        return legendre.leggrid2d(y, x, self.coefficients).clip(*self.limits).astype(np.float32)


def shading_of(
    parts: Sequence[np.ndarray], corners: Sequence[Sequence[int]], shape: Sequence[int], span: float, noise: float
) -> Shading | None:
    """The background of an image of `shape`, if it is smooth and takes up much of the `span` of its grey values.

    `corners` holds the first voxel of each part.
    """
    extent = tuple(shape[-2:])
    y, x, medians = np.concatenate(list(map(_cell_medians, parts, corners)), axis=1)
    # Scattered probes pin down fewer terms than a whole image does.
    degree = 6 if len(parts) == 1 else 4
    is_used = np.add.outer(np.arange(degree + 1), np.arange(degree + 1)) <= degree
    if min(extent) < _MIN_SHADED_SIDE or len(medians) < 2 * is_used.sum() or np.ptp(medians) < _MIN_SHADING * span:
        return None
    terms = legendre.legvander2d(centred(y, extent[0]), centred(x, extent[1]), (degree, degree))[:, is_used.ravel()]
    is_background = np.ones(len(medians), bool)
    for _ in range(6):
        weights = np.linalg.lstsq(terms[is_background], medians[is_background], rcond=1e-4)[0]
        fitted = terms @ weights
        misfit = np.abs(medians - fitted)
        is_background = misfit <= 3.5 * np.median(misfit)
    depth = np.ptp(np.percentile(fitted[is_background], (2, 98)))
    if depth < _MIN_SHADING * span or np.percentile(misfit, 85) > max(depth / 40, noise / 4):
        return None
    coefficients = np.zeros(is_used.shape)
    coefficients[is_used] = weights
    # The corners of the image lie beyond the middles of its cells, and far beyond any probe.
    margin = depth / 4 if len(parts) == 1 else depth
    return Shading(coefficients, extent, (fitted[is_background].min() - margin, fitted[is_background].max() + margin))


def _cell_medians(part: np.ndarray, corner: Sequence[int]) -> np.ndarray:
    """(3, cells): the y and x of each cell's middle in the image, and its median. Cells with NaN are left out."""
    planes = part.reshape(-1, *part.shape[-2:])
    planes = planes[:: -(-len(planes) // _MAX_PLANES)]
    side = _CELL * -(-max(part.shape[-2:]) // (48 * _CELL))
    height, width = (n // side for n in part.shape[-2:])
    cells = planes[:, : height * side, : width * side].reshape(len(planes), height, side, width, side)
    medians = np.median(cells, (2, 4)) if cells.size else np.empty((0, 0, 0))
    _, y, x = np.indices(medians.shape) * side + (side - 1) / 2
    return np.stack([y + corner[-2], x + corner[-1], medians])[:, np.isfinite(medians)]


def centred(positions: np.ndarray, length: int) -> np.ndarray:
    """Pixel `positions` along an axis of this `length`, scaled to lie between -1 and 1."""
    return (2 * positions + 1) / length - 1
