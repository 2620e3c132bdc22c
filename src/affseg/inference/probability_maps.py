"""Boundary and foreground maps, as ilastik and PlantSeg give them: telling which is which, and making affinities."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from affseg.ops.masks import Phase

#: What the channel of a map may be high on.
MAP_WORDS = ("foreground", "boundary", "background")
#: The probabilities of exclusive classes add up to 1 within this, even as bytes.
_MAX_SUM_ERROR = 0.03
_SIDE = 1024


def are_exclusive_classes(samples: Sequence[np.ndarray]) -> bool:
    """Whether the channels of `samples`, each (channels, *space) in 0-1, add up to 1, as no affinities do."""
    sums = np.concatenate([np.zeros(0), *(part.sum(0).ravel() for part in samples)])
    return bool(sums.any() and (abs(sums[sums > 0] - 1) < _MAX_SUM_ERROR).mean() > 0.99)


def evident_maps(samples: Sequence[np.ndarray], count: int) -> dict[str, int]:
    """The channel of each kind of map, as the values show it. Empty unless each of `count` channels is another kind."""
    planes = [_middle_plane(part) for part in samples]
    kinds = [_commonest([_kind_of(plane[channel] > 0.5) for plane in planes]) for channel in range(count)]
    if count > 1 and are_exclusive_classes(samples):
        if count == 3:
            widths = [sum(Phase.of(plane.argmax(0) == channel).width for plane in planes) for channel in range(3)]
            kinds = ["boundary" if channel == np.argmin(widths) else None for channel in range(3)]
        others = [channel for channel in range(count) if kinds[channel] != "boundary"]
        if len(others) == 2:
            # Of two classes that lie on either side of an outline, the background runs along the border.
            on_border = [sum(Phase.of(plane[channel] > 0.5).border_share for plane in planes) for channel in others]
            inner, outer = others if on_border[0] < on_border[1] else others[::-1]
            kinds[inner], kinds[outer] = "foreground", "background"
        elif count == 2 and others:
            # What is no boundary may be background as well as cell.
            return {"boundary": kinds.index("boundary")}
    maps = {kind: channel for channel, kind in enumerate(kinds) if kind}
    return maps if len(maps) == count else {}


def affinities_of_maps(values: np.ndarray, maps: Mapping[str, int], ndim: int) -> np.ndarray:
    """From `values`, (channels, *space) in 0-1: an affinity at -1 along each of the last `ndim` axes, then foreground.

    Two neighbours are as likely to lie in one object as the less likely is to lie inside any, and off its boundary.
    """
    if "background" in maps:
        foreground = 1 - values[maps["background"]]
    else:
        foreground = values[maps["foreground"]] if "foreground" in maps else np.ones_like(values[0])
    inside = np.minimum(foreground, 1 - values[maps["boundary"]]) if "boundary" in maps else foreground
    result = np.stack([*[inside] * ndim, foreground])
    for axis in range(ndim):
        edges, voxels = (np.moveaxis(array, axis - ndim, 0) for array in (result[axis], inside))
        np.minimum(voxels[1:], voxels[:-1], out=edges[1:])
    return result


def _middle_plane(part: np.ndarray) -> np.ndarray:
    plane = part[:, part.shape[1] // 2] if part.ndim == 4 else part
    rows, columns = (max(n - _SIDE, 0) // 2 for n in plane.shape[1:])
    return plane[:, rows : rows + _SIDE, columns : columns + _SIDE]


def _commonest(kinds: Sequence[str | None]) -> str | None:
    return next((kind for kind, _ in Counter(filter(None, kinds)).most_common(1)), None)


def _kind_of(is_high: np.ndarray) -> str | None:
    """What a thresholded plane is a map of; None if it is blank."""
    if is_high.all() or not is_high.any():
        return None
    high, low = Phase.of(is_high), Phase.of(~is_high)
    # A background runs all around the plane, where boundaries only reach its border.
    if high.area > 0.4 and high.border_share > 0.7 and low.pieces >= 3 * high.pieces:
        return "background"
    return "boundary" if high.area < 0.5 and low.enclosed > 0.3 * high.area else "foreground"
