"""Hot pixels, dead pixels and lone NaNs: values that have nothing to do with the specimen."""

import itertools

import numpy as np

#: A hot pixel is this many times as far above black as its neighbours are. Optics blur any real spot more than that.
_HOT_RATIO = 3
#: In an image that is scaled to about 0-1, only pixels beyond these are repaired. Milder ones do no harm.
_USUAL_RANGE = (-0.5, 1.5)


def outlier_candidates(scaled: np.ndarray) -> np.ndarray | None:
    """A mask of the pixels that `repair_outliers` may change; None if there are none, which is quick to tell."""
    if scaled.min() >= _USUAL_RANGE[0] and scaled.max() <= _USUAL_RANGE[1]:
        return None
    return ~((scaled >= _USUAL_RANGE[0]) & (scaled <= _USUAL_RANGE[1]))


def repair_outliers(scaled: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Planes (..., y, x) of about 0-1, in which lone outliers among the `candidates` have their neighbours' median.

    A value is lone if at most one of its eight neighbours is like it, so a spot of 2 x 2 stays; a NaN, if none is.
    """
    scaled = np.where(np.isfinite(scaled), scaled, np.float32(np.nan))
    is_nan = np.isnan(scaled)
    # Most of a large gap is ruled out without sorting the neighbours of each of its pixels.
    candidates = candidates.copy()
    candidates[..., 1:-1] &= ~(is_nan[..., :-2] & is_nan[..., 2:])
    places = np.nonzero(candidates)
    values = scaled[places]
    (low, middle, high), gaps = _neighbour_ranks(scaled, places)
    is_hot = (values > _HOT_RATIO * high) & (values > high + 1)
    is_dead = (values < _USUAL_RANGE[0]) & (values < low + _USUAL_RANGE[0])
    scaled[places] = np.where(is_hot | is_dead | (np.isnan(values) & (gaps == 0)), middle, values)
    return scaled


def are_hot(planes: np.ndarray, places: tuple[np.ndarray, ...], black: float) -> np.ndarray:
    """For each of the `places` in float `planes` (..., y, x), whether it is far brighter than its neighbours."""
    return planes[places] - black > _HOT_RATIO * (_neighbour_ranks(planes, places)[0][-1] - black)


def _neighbour_ranks(planes: np.ndarray, places: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    """(3, places): the second lowest, the median and the second highest neighbour. And how many neighbours are NaN."""
    *leading, rows, columns = places
    height, width = planes.shape[-2:]
    values, inside = np.empty((len(rows), 8), planes.dtype), np.zeros(len(rows), int)
    for number, (down, right) in enumerate(filter(any, itertools.product((-1, 0, 1), repeat=2))):
        y, x = (rows + down).clip(0, height - 1), (columns + right).clip(0, width - 1)
        is_inside = (y == rows + down) & (x == columns + right)
        values[:, number] = np.where(is_inside, planes[*leading, y, x], np.nan)
        inside += is_inside
    values.sort()
    count = np.count_nonzero(~np.isnan(values), axis=1)
    # Of very few neighbours, none is left out.
    spared = (count > 3).astype(int)
    ranks = np.stack([spared, count // 2, count - 1 - spared], axis=1)
    return np.take_along_axis(values, ranks, 1).T, inside - count
