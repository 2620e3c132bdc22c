"""Statistics of a picture's appearance, which reveal a domain shift from the training data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

#: The lowest and the highest value among the training pictures.
Range = tuple[float, float]

#: In pixels.
_LAGS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128])
_SURROUNDINGS = 41
#: A smaller skew than this shows no polarity.
_MIN_SKEW = 0.25
#: Pictures of one kind differ in grain by up to this factor beyond those that were learned.
_GRAIN_TOLERANCE = 2.0
#: Another order of the channels is named if the misfit is at least this, and that order leaves at most that share.
_MIN_MISFIT, _MAX_MISFIT_LEFT = 0.8, 0.2


class Appearance(NamedTuple):
    """The appearance of one channel of a picture."""

    #: Above 0 if details are brighter than their surroundings, and below if they are darker.
    skew: float
    #: The distance in pixels over which the specimen's brightness changes, which grows with the magnification.
    grain: float
    #: The median grey value, from 0 for the picture's darkest channel to 1 for its brightest.
    brightness: float


class AppearanceRange(NamedTuple):
    """The range of the appearances of one channel, over some pictures."""

    skew: Range
    grain: Range
    brightness: Range

    @classmethod
    def of(cls, appearances: Sequence[Appearance]) -> "AppearanceRange":
        return cls(*((min(values), max(values)) for values in zip(*appearances, strict=True)))


def appearance_of(planes: Sequence[np.ndarray], brightness: float) -> Appearance:
    """Measure some `planes` (y, x) of one channel, which are scaled to about 0-1."""
    smooth = [scipy.ndimage.uniform_filter(plane.clip(-0.25, 1.25), 3) for plane in planes]
    details = np.concatenate([(plane - scipy.ndimage.uniform_filter(plane, _SURROUNDINGS)).ravel() for plane in smooth])
    details -= details.mean()
    skew = np.mean(details * details * details) / (np.mean(details * details) ** 1.5 or 1)
    return Appearance(float(skew), _grain(smooth), brightness)


def is_inverted(found: Appearance, trained: AppearanceRange) -> bool:
    """Whether all training pictures have one polarity, and this picture clearly has the other."""
    sign = np.sign(trained.skew[0])
    weakest = min(sign * skew for skew in trained.skew)
    return bool(weakest > _MIN_SKEW / 2 and -sign * found.skew > max(_MIN_SKEW, weakest / 3))


def magnification(found: Sequence[Appearance], trained: Sequence[AppearanceRange], shrink: float) -> float | None:
    """Roughly how many times as large things are as in training, once the picture is shrunk by the factor `shrink`.

    None unless every channel is clearly coarser, or every one clearly finer.
    """
    grains = np.array([channel.grain for channel in found]) / shrink
    low, high = np.transpose([channel.grain for channel in trained])
    if (grains > _GRAIN_TOLERANCE * high).all() or (grains < low / _GRAIN_TOLERANCE).all():
        return float(np.median(grains / np.sqrt(low * high)))
    return None


def likely_channel_order(
    found: Sequence[Appearance], trained: Sequence[AppearanceRange], shrink: float
) -> list[int] | None:
    """For each trained channel, the picture's channel that resembles it; None unless the order clearly fails."""
    misfits = np.array([[_misfit(channel, known, shrink) for channel in found] for known in trained])
    rows, order = scipy.optimize.linear_sum_assignment(misfits - 1e-6 * np.eye(len(found)))
    current, best = misfits.trace(), misfits[rows, order].sum()
    return order.tolist() if current >= _MIN_MISFIT and best <= _MAX_MISFIT_LEFT * current else None


def _misfit(found: Appearance, trained: AppearanceRange, shrink: float) -> float:
    def beyond(value: float, limits: Sequence[float] | np.ndarray) -> float:
        return max(limits[0] - value, value - limits[1], 0)

    return (
        beyond(np.arcsinh(found.skew), np.arcsinh(trained.skew))
        + beyond(np.log2(found.grain / shrink), np.log2(trained.grain))
        + beyond(found.brightness, trained.brightness)
    )


def _grain(planes: Sequence[np.ndarray]) -> float:
    """The lag at which the mean squared difference between pixels has risen halfway to its greatest."""
    side = max(min(plane.shape) for plane in planes)
    lags = _LAGS[: max(np.searchsorted(_LAGS, side / 2, "right"), 1)]
    rises = np.zeros(len(lags))
    for number, lag in enumerate(lags):
        steps = [lines[lag:, ::4] - lines[:-lag, ::4] for plane in planes for lines in (plane, plane.T)]
        rises[number] = sum(np.sum(step * step) for step in steps) / max(sum(step.size for step in steps), 1)
    rises = np.maximum.accumulate(rises)
    # Smoothed noise has done rising by a lag of 3, so that much is discounted.
    floor = max(2 * rises[2] - rises[4], 0) if len(lags) > 4 else 0
    return float(np.interp((rises[-1] + floor) / 2, rises, lags))
