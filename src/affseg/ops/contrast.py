"""Scaling one channel by its specimen, given the contrast of the pictures that a model has learned from.

An ordinary picture is scaled by its percentiles, as in `ops.scaling`. They are overruled where they would measure fill,
shading, a speck or mere noise. `parts` are pieces that stand for the image: floats (..., y, x).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from affseg.ops.background import fill_mask, fill_value, shading_of
from affseg.ops.noise import is_mostly_noise, noise_of, spot_heights
from affseg.ops.scaling import Parts, Scale, numbers_in, scale_of

#: An empty field is shown with at least this noise, as a share of the range, so that its span stays finite.
_MIN_NOISE = 0.004
#: The noise around a few faint objects is stretched no further than to this, or to that of the training data.
_MAX_SPARSE_NOISE = 0.12
#: Sparse objects set the scale once they reach this many times as far as the percentile does.
_MIN_SPARSE_REACH = 1.5
#: With less than this share of the range on one side of the background, the training data has no objects there.
_MIN_SIDE = 0.25

#: Specks cover at most this share of the image, and stretch its range by at least that factor.
_MAX_SPECK_SHARE, _MIN_SPECK_STRETCH = 0.04, 3
_FEW_SPECKS, _MAX_SPECKS = 4, 24
#: In pixels: the blurred rim that is left out with a speck.
_SPECK_RIM = 4
#: What is left without the specks is only haze if its noise is above this share of its range.
_HAZE_NOISE = 0.06
_MAX_VALUES = 2**18


class Contrast(NamedTuple):
    """The median of a scaled picture, which for objects on a background is that background, and its noise."""

    background: float
    noise: float


def specimen_scale(
    parts: Parts,
    corners: Sequence[Sequence[int]],
    shape: Sequence[int],
    percentiles: tuple[float, float],
    trained: Contrast | None,
) -> Scale:
    """The scale of an image of `shape`, whose `parts` start at `corners`. `trained` is None while it is measured."""
    parts = [np.where(np.isfinite(part), part, np.nan) for part in parts]
    if (fill := fill_value(parts)) is not None:
        parts = [np.where(fill_mask(part, fill), np.nan, part) for part in parts]
    if not any(np.isfinite(part).any() for part in parts):
        return Scale(0, 1)
    noise = noise_of(parts)

    def measured(parts: Parts) -> Scale:
        return replace(scale_of(parts, percentiles), level=float(np.median(_sample(parts))), noise=noise)

    if (scale := measured(parts)).is_padded:
        return scale
    rest = _without_specks(parts, scale, percentiles, trained) or []
    if has_specks := any(np.isfinite(part).any() for part in rest):
        parts, scale = rest, measured(rest)
    if shading := shading_of(parts, corners, shape, scale.span, noise):
        parts = [part - shading.within(corner, part.shape) for part, corner in zip(parts, corners, strict=True)]
        scale = measured(parts)
    # Without noise, whatever varies is the specimen.
    if is_mostly_noise(parts, noise) and (noise or not np.ptp(numbers_in(parts))):
        scale = _sparse_scale(scale, *spot_heights(parts, scale.level, noise), trained)
    return replace(scale, fill=fill, shading=shading, has_specks=has_specks)


def contrast_of(scale: Scale) -> Contrast:
    return Contrast((scale.level - scale.black) / scale.span, scale.noise / scale.span)


def _sparse_scale(scale: Scale, dark: float, bright: float, trained: Contrast | None) -> Scale:
    """The scale of an image that is noise but for spots `dark` below its background and `bright` above it."""
    below, above = scale.level - scale.black, scale.black + scale.span - scale.level
    if trained:
        # Dust on a fluorescent field is no object, and must not turn its background grey.
        dark *= trained.background > _MIN_SIDE
        bright *= trained.background < 1 - _MIN_SIDE
    if not (dark or bright):
        if not trained:
            return replace(scale, is_empty=True)
        span = scale.noise / max(trained.noise, _MIN_NOISE) or scale.span
        if scale.noise and span < _MIN_SPARSE_REACH * scale.span:
            # Training pictures that are themselves much like noise leave no way to tell.
            return scale
        return replace(scale, black=scale.level - trained.background * span, span=span, is_empty=True)
    if dark <= _MIN_SPARSE_REACH * below and bright <= _MIN_SPARSE_REACH * above:
        return scale
    if not trained:
        return replace(scale, black=scale.level - max(dark, below), span=max(dark, below) + max(bright, above))
    spans = [scale.noise / max(trained.noise, _MAX_SPARSE_NOISE)]
    spans += [dark / trained.background] if dark else []
    spans += [bright / (1 - trained.background)] if bright else []
    return replace(scale, black=scale.level - trained.background * max(spans), span=max(spans))


def _without_specks(
    parts: Parts, scale: Scale, percentiles: tuple[float, float], trained: Contrast | None
) -> Parts | None:
    """`parts` with NaN for debris or a scale bar that outshines the specimen, or is far darker. None without such."""
    values = _sample(parts)
    for sign, reach in ((1, scale.black + scale.span - scale.level), (-1, scale.level - scale.black)):
        if reach < scale.span * (1 - 1 / _MIN_SPECK_STRETCH):
            continue
        # A speck with a soft edge is cut off lower down.
        for cut in reach / np.array([2, 4, 8, 16]):
            share = np.mean(sign * (values - scale.level) > cut)
            if not 0 < share <= _MAX_SPECK_SHARE:
                break
            masks = [_with_rim(sign * (part - scale.level) > cut) for part in parts]
            specks = sum(scipy.ndimage.label(mask)[1] for mask in masks if mask.any())
            rest = [np.where(mask, np.nan, part) for mask, part in zip(masks, parts, strict=True)]
            remaining = _sample(rest)
            if specks > _MAX_SPECKS or not len(remaining):
                break
            black, white = np.percentile(remaining, percentiles)
            # Without a gap below the cut, what was cut off is only the brightest of the objects.
            has_gap = max(sign * (black - scale.level), sign * (white - scale.level)) < 0.8 * cut
            if has_gap and _MIN_SPECK_STRETCH * (white - black) < scale.span:
                is_larger = np.mean(np.abs(remaining - scale.level) > (white - black) / 3) > share
                if is_larger and _is_specimen(replace(scale, black=black, span=white - black), scale, specks, trained):
                    # Its glow reaches further than its rim.
                    glows = (_with_rim(_with_rim(mask)) for mask in masks)
                    return [np.where(glow, np.nan, part) for glow, part in zip(glows, parts, strict=True)]
                break
    return None


def _is_specimen(rest: Scale, whole: Scale, specks: int, trained: Contrast | None) -> bool:
    """Whether the `rest` of a picture is its specimen, and not the haze or texture behind a few bright objects."""
    found = contrast_of(rest)
    if specks > _FEW_SPECKS and (whole.span < 2.2 * _MIN_SPECK_STRETCH * rest.span or found.noise > _HAZE_NOISE / 1.5):
        # So many are likelier to be objects, unless the evidence is strong.
        return False
    if not trained:
        # Objects lie to one side of their background, and texture to both.
        return found.noise < _HAZE_NOISE and not _MIN_SIDE < found.background < 1 - _MIN_SIDE
    if found.noise > max(_HAZE_NOISE, 1.5 * trained.noise):
        return False
    is_alike = abs(found.background - trained.background) < _MIN_SIDE and found.noise < 6 * trained.noise
    return is_alike or _distance(found, trained) < _distance(contrast_of(whole), trained)


def _distance(one: Contrast, other: Contrast) -> float:
    """A tenfold noise counts as much as a background that is off by a quarter of the range."""
    ratio = max(one.noise, _MIN_NOISE / 10) / max(other.noise, _MIN_NOISE / 10)
    return abs(one.background - other.background) / _MIN_SIDE + abs(np.log10(ratio))


def _with_rim(mask: np.ndarray) -> np.ndarray:
    size = (1,) * (mask.ndim - 2) + (2 * _SPECK_RIM + 1,) * 2
    return scipy.ndimage.maximum_filter(mask, size) if mask.any() else mask


def _sample(parts: Parts) -> np.ndarray:
    values = numbers_in(parts)
    return values[:: len(values) // _MAX_VALUES | 1]
