"""The intensities that a network is to see as 0 and 1: two percentiles, unless those miss the specimen.

Each function takes the `parts` of one channel that stand for an image: floats, (*space) each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from affseg.ops.background import Shading
from affseg.ops.hot_pixels import are_hot

Parts = Sequence[np.ndarray]

#: Whether the upper percentile is that of hot pixels is judged from this many of the brightest in each part.
_BRIGHTEST = 500
#: In pixels. Between stretches of padding, a picture is longer than this on average; objects on black are not.
_MIN_PICTURE_RUN = 64
#: An image is nearly blank if its upper percentile is lower than this one of the voxels that are not black.
_NEARLY_BLANK = 80
#: In an image of noise, this many bright voxels are an object.
_MIN_OBJECT = 16


@dataclass(frozen=True)
class Scale:
    """`black` becomes 0, and `black + span` becomes 1. If it `is_padded`, a stored 0 stays 0.

    The other fields are set by `ops.contrast` alone.
    """

    black: float
    span: float
    is_padded: bool = False
    #: It is subtracted first.
    shading: Shading | None = None
    #: Wide areas of this stored value are shown as the `level`.
    fill: float | None = None
    #: The median and the standard deviation of the noise, in grey values.
    level: float = 0
    noise: float = 0
    #: Whether nothing stands out from the noise.
    is_empty: bool = False
    #: Whether debris was left out, and so lies far beyond 0-1.
    has_specks: bool = False


def scale_of(parts: Parts, percentiles: tuple[float, float]) -> Scale:
    values = numbers_in(parts)
    if not len(values):
        return Scale(0, 1)
    black, white = np.percentile(values, percentiles)
    if black == 0 and _is_padded(parts):
        inner = scale_of([np.where(part == 0, np.nan, part) for part in parts], percentiles)
        return replace(inner, is_padded=True)
    if _are_mostly_hot(parts, black, white):
        cleaned = _without_hot(parts, black)
        if (cleaned > black).any():
            values = cleaned
            black, white = np.percentile(values, percentiles)
    lit = np.count_nonzero(values > black)
    if not lit:
        # It is constant, or has a few dark things on a blank white.
        return Scale(values.min(), (black - values.min()) or 1)
    if white == black or lit * (100 - _NEARLY_BLANK) < len(values) * (100 - percentiles[1]):
        white = np.percentile(values[values > black], percentiles[1])
    elif values.max() - white > white - black and is_white_noise(parts, black, white):
        # The objects are too few to reach the percentile.
        bright = _without_hot(parts, black)
        bright = bright[bright - white > white - black]
        if len(bright) >= _MIN_OBJECT:
            white = np.percentile(bright, _NEARLY_BLANK)
    return Scale(black, white - black)


def numbers_in(parts: Parts) -> np.ndarray:
    """The finite values, (n,)."""
    return np.concatenate([part[np.isfinite(part)] for part in parts])


def _is_padded(parts: Parts) -> bool:
    """Whether 0 marks where nothing was imaged, as around a mosaic: wide areas of it, and a wide, noisy picture."""
    masks = [part != 0 for part in parts]
    lit, edges = sum(map(np.count_nonzero, masks)), sum(np.count_nonzero(np.diff(mask)) for mask in masks)
    blank = sum(mask.size for mask in masks) - lit
    changes = sum(np.count_nonzero(part[..., 1:] != part[..., :-1]) for part in parts)
    return bool(2 * lit > _MIN_PICTURE_RUN * edges and blank > 2 * edges and 4 * changes > lit)


def is_white_noise(parts: Parts, black: float, white: float) -> bool:
    """Whether, between these two levels, a pixel tells next to nothing about its neighbour."""
    scaled = [(part.clip(black, white) - black) / (white - black) for part in parts]
    steps = numbers_in([np.diff(part) for part in scaled])
    return bool(len(steps) and np.mean(steps**2) / 2 > 0.8 * numbers_in(scaled).var())


def _are_mostly_hot(parts: Parts, black: float, white: float) -> bool:
    """Whether most of the pixels from `white` up are hot pixels."""
    hot = []
    for part in parts:
        brightest = np.flatnonzero(part >= white if white > black else part > black)
        chosen = brightest[:: max(len(brightest) // _BRIGHTEST, 1)]
        hot.append(are_hot(part, np.unravel_index(chosen, part.shape), black))
    return bool(2 * sum(map(np.count_nonzero, hot)) > sum(map(len, hot)))


def _without_hot(parts: Parts, black: float) -> np.ndarray:
    """The finite values without those of hot pixels, (n,)."""
    values = []
    for part in parts:
        is_good = np.isfinite(part)
        # A hot pixel is brighter than most, which spares the others the look at their neighbours.
        places = np.nonzero(is_good & (part > max(black, np.median(part[is_good]) if is_good.any() else black)))
        is_good[places] = ~are_hot(part, places, black)
        values.append(part[is_good])
    return np.concatenate(values)
