"""Separating a specimen from the camera's noise, whatever the bit depth and the exposure.

`parts` are pieces of one channel that stand for an image: floats (..., y, x), with NaN where nothing was imaged.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import scipy

from affseg.ops.scaling import Parts, is_white_noise, numbers_in

#: Compression and demosaicing smear noise over neighbours, but hardly over this many pixels.
_LAG = 3
#: Noise grows by at most this factor from a lag of 1 to `_LAG`. What grows more is the specimen.
_MAX_GROWTH = 2.2
_MAX_STEPS = 2**16
#: The percentiles between which the body of an image lies, and how many standard deviations of noise that is.
_BODY = (2, 98)
_BODY_WIDTH = 2 * NormalDist().inv_cdf(0.98)
#: A body that is wider than its noise by this factor holds something else.
_MAX_EXCESS = 1.25
#: A spot stands out by this many times the noise of its bins, and by that many times the noise of single pixels.
_MIN_BIN_SCORE, _MIN_PIXEL_SCORE = 7, 1.5
#: Pixels on a side. Small bins find small spots, and large ones faint spots.
_BIN_SIDES = (4, 8)
#: The larger bins keep at most this share of the noise of single pixels, even where that is smeared.
_MAX_BIN_NOISE = 0.42


def noise_of(parts: Parts) -> float:
    """The standard deviation of the noise, in grey values; 0 for a drawing without any."""
    near, far = (_steps(parts, lag) for lag in (1, _LAG))
    changes = [sum(map(np.count_nonzero, steps)) for steps in (near, far)]
    # Few changes that multiply with the lag are outlines. Rare counts of photons do not multiply.
    if 4 * changes[0] < sum(map(len, near)) and changes[1] > 1.3 * changes[0]:
        return 0.0
    return min(_MAX_GROWTH * max(map(_deviation, near)), max(map(_deviation, far)))


def is_mostly_noise(parts: Parts, noise: float) -> bool:
    """Whether all but the darkest and the brightest 2% of the pixels differ by no more than the `noise`."""
    values = numbers_in(parts)
    low, high = np.percentile(values[:: len(values) // _MAX_STEPS | 1], _BODY)
    if high - low > _MAX_EXCESS * _BODY_WIDTH * noise and not is_white_noise(parts, low, high):
        return False
    # Fine texture passes for noise from pixel to pixel, but does not average out as noise does.
    return _bin_noise([_binned(part, _BIN_SIDES[-1]) for part in parts]) <= _MAX_BIN_NOISE * noise


def spot_heights(parts: Parts, level: float, noise: float) -> tuple[float, float]:
    """How far the typical dark spot lies below a flat background of `level`, and the typical bright one above it.

    Each is 0 if there is no such spot. Spots count by their area, and lone hot pixels not at all.
    """
    dark = bright = 0.0
    for side in _BIN_SIDES:
        binned = [_binned(part, side) - level for part in parts]
        threshold = max(_MIN_BIN_SCORE * _bin_noise(binned), _MIN_PIXEL_SCORE * noise)
        dark = dark or _median_peak([-bins for bins in binned], threshold)
        bright = bright or _median_peak(binned, threshold)
    return dark, bright


def has_signal(tile: np.ndarray) -> bool:
    """Whether a small `tile` (..., y, x) holds more than noise on an even or sloping background."""
    is_finite = np.isfinite(tile)
    if not is_finite.any() or np.ptp(tile[is_finite]) == 0:
        return False
    if not is_finite.all():
        return True
    noise, flat = noise_of([tile]), _detrended(tile)
    return not is_mostly_noise([flat], noise) or any(spot_heights([flat], 0, noise))


def _detrended(tile: np.ndarray) -> np.ndarray:
    """`tile` less the plane that fits it best."""
    rest = tile - tile.mean()
    for axis in (-2, -1):
        profile = np.moveaxis(rest, axis, 0).reshape(tile.shape[axis], -1).mean(1)
        ramp = np.arange(len(profile)) - (len(profile) - 1) / 2
        slope = profile @ ramp / (ramp @ ramp or 1)
        rest -= (slope * ramp).reshape(-1, *(1,) * (-1 - axis))
    return rest


def _steps(parts: Parts, lag: int) -> list[np.ndarray]:
    """For y and for x, a sample (n,) of the absolute differences between pixels that are `lag` apart."""
    stride = sum(part.size for part in parts) // _MAX_STEPS + 1
    down = numbers_in([part[..., lag:, ::stride] - part[..., :-lag, ::stride] for part in parts])
    across = numbers_in([part[..., ::stride, lag:] - part[..., ::stride, :-lag] for part in parts])
    return [np.abs(down), np.abs(across)]


def _deviation(steps: np.ndarray) -> float:
    """The standard deviation of the pixels between which `steps` were taken, without the steps across outlines."""
    if not steps.any():
        return 0.0
    # With few grey values the median step is 0, so the smallest step is kept in any case.
    limit = max(4.5 * np.median(steps), 2.1 * steps[steps > 0].min())
    return float(np.sqrt(np.mean(steps[steps <= limit].astype(float) ** 2) / 2))


def _binned(part: np.ndarray, side: int) -> np.ndarray:
    """Means over squares of an even `side`, without the darkest and the brightest of each 2 x 2 pixels."""
    height, width = (n // side for n in part.shape[-2:])
    quads = np.stack([part[..., y : height * side : 2, x : width * side : 2] for y in (0, 1) for x in (0, 1)])
    quads.sort(0)
    middle = (quads[1] + quads[2]) / 2
    return middle.reshape(*part.shape[:-2], height, side // 2, width, side // 2).mean((-3, -1))


def _bin_noise(binned: Parts) -> float:
    return max(map(_deviation, _steps(binned, 1)))


def _median_peak(binned: Sequence[np.ndarray], threshold: float) -> float:
    """Over the bins above `threshold`, the median of the peak of the spot that each belongs to."""
    peaks = [np.empty(0)]
    for bins in binned:
        if (is_spot := bins > threshold).any():
            spots, count = scipy.ndimage.label(is_spot)
            peak = np.zeros(count + 1)
            np.maximum.at(peak, spots[is_spot], bins[is_spot])
            peaks.append(peak[spots[is_spot]])
    return float(np.median(np.concatenate(peaks))) if len(peaks) > 1 else 0.0
