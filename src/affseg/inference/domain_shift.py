"""Measuring how the training pictures look, and warning about a picture that looks otherwise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from affseg.geometry import Box, with_z
from affseg.inference.normalise import NormalisedImage
from affseg.ops.appearance import (
    Appearance,
    AppearanceRange,
    appearance_of,
    is_inverted,
    likely_channel_order,
    magnification,
)
from affseg.ops.contrast import Contrast, contrast_of
from affseg.store.image import Image

if TYPE_CHECKING:
    from affseg.network.model import ModelInfo

_T = TypeVar("_T")

#: Of the training pictures, and of the samples of an image that is segmented, at most this many are looked at.
_MAX_TRAINING_PICTURES, _MAX_SAMPLES = 24, 4
#: A picture's appearance is measured on at most so many planes, with at most that many pixels on a side.
_MAX_PLANES, _MAX_SIDE = 4, 768
_SIDE_AROUND_PROBE = 256
#: Smaller pictures show too little to be compared.
_MIN_SIDE = 64


def measure_pictures(
    pictures: Sequence[tuple[Image, int]], percentiles: tuple[float, float]
) -> tuple[tuple[Contrast, ...], tuple[AppearanceRange, ...]]:
    """For each channel, the median contrast and the range of appearances of some samples of images."""
    contrasts, appearances, is_empty = [], [], []
    for image, sample in evenly_spaced(pictures, _MAX_TRAINING_PICTURES):
        raw = NormalisedImage(image, percentiles, [None] * image.channels)
        contrasts.append(list(map(contrast_of, raw.scales(sample))))
        is_empty.append([scale.is_empty for scale in raw.scales(sample)])
        appearances.append(_appearances(raw, sample))
    medians, ranges = [], []
    for channel, empty in enumerate(np.transpose(is_empty)):
        # A stain may be missing from some pictures, or from all.
        used = np.flatnonzero(~empty | empty.all())
        background, noise = np.nan_to_num(np.median([contrasts[n][channel] for n in used], axis=0)).clip(0, 1)
        medians.append(Contrast(float(background), float(noise)))
        ranges.append(AppearanceRange.of([appearances[n][channel] for n in used]))
    return tuple(medians), tuple(ranges)


def differences(info: ModelInfo, raw: NormalisedImage, samples: Sequence[int], shrink: float) -> Iterator[str]:
    """Notices on how `samples` of `raw` differ from the training data, after it is shrunk by the factor `shrink`."""
    image, trained = raw.image, info.appearance
    if not trained or min(image.shape[-2:]) < _MIN_SIDE:
        return
    for sample in evenly_spaced(samples, _MAX_SAMPLES):
        name = f"Picture {sample} of {image.name}" if image.samples > 1 else image.name
        is_empty = [scale.is_empty for scale in raw.scales(sample)]
        if all(is_empty):
            yield (
                f"{name} shows nothing above its noise that is like the training data, so it is taken for an empty "
                "field. If it has objects, check the channel, and whether it is inverted."
            )
            continue
        found = _appearances(raw, sample)
        with_signal = [channel for channel, empty in enumerate(is_empty) if not empty]
        is_named = info.channel_names is not None and info.channel_names == image.channel_names
        inverted = [found[n] for n in with_signal if is_inverted(found[n], trained[n])]
        order = None if is_named or any(is_empty) else likely_channel_order(found, trained, shrink)
        if order:
            stored = image.source.channels or range(image.channels)
            yield (
                f"{name} seems to have its channels in another order than the training data. "
                f"If so, choose the channels {','.join(str(stored[n]) for n in order)}."
            )
        elif 2 * len(inverted) > len(with_signal):
            here, in_training = ("bright", "dark") if inverted[0].skew > 0 else ("dark", "bright")
            yield (
                f"{name} looks inverted: its details are {here}, and those of the training data were {in_training}. "
                "Invert it, or train on pictures like it."
            )
        elif factor := magnification([found[n] for n in with_signal], [trained[n] for n in with_signal], shrink):
            looks = f"looks much {'coarser' if factor > 1 else 'finer'} than the training data"
            if shrink != 1:
                yield f"Resampled, {name} {looks}. Check the diameter or the voxel size that it was resampled by."
                continue
            size = f", which was {info.diameter:.0f} in training" if info.diameter else ""
            yield (
                f"{name} {looks}, as at another magnification. "
                f"If so, give the objects' diameter in pixels (--diameter){size}, or train on it too."
            )


def evenly_spaced(items: Sequence[_T], count: int) -> Sequence[_T]:
    """At most `count` of the `items`, spread over all of them."""
    return items[:: max(math.ceil(len(items) / count), 1)]


def _appearances(raw: NormalisedImage, sample: int) -> list[Appearance]:
    """The appearance of each channel of a sample."""
    boxes = appearance_boxes(raw.image, sample, raw.scaling_boxes(sample))
    planes = [raw.read(box, sample)[0].reshape(-1, *box.shape[-2:]) for box in boxes]
    # Where there is shading, the level is what is left without it.
    levels = np.array([s.level + (s.shading.coefficients[0, 0] if s.shading else 0) for s in raw.scales(sample)])
    brightness = np.nan_to_num((levels - levels.min()) / (np.ptp(levels) or 1))
    return [appearance_of([plane[n] for plane in planes], float(share)) for n, share in enumerate(brightness)]


def appearance_boxes(image: Image, sample: int, scaling_boxes: Sequence[Box]) -> list[Box]:
    """Boxes of one plane each: around the probes of a large image that vary most, or in the middle of a small one."""
    whole, side = image.box, _MAX_SIDE
    if len(scaling_boxes) > 1:
        spreads = [np.nan_to_num(image.read(box, sample)[0].astype(float)).std() for box in scaling_boxes]
        centres = [scaling_boxes[n].centre for n in np.argsort(spreads, kind="stable")[-_MAX_PLANES:]]
        side = _SIDE_AROUND_PROBE
    elif len(whole.shape) == 3:
        depths = np.unique((np.arange(_MAX_PLANES) + 1) * whole.shape[0] // (_MAX_PLANES + 1)).tolist()
        centres = [(z, *whole.centre[1:]) for z in depths]
    else:
        centres = [whole.centre]
    return [
        Box.around(centre, with_z((side, side), len(whole.shape), 1)).moved_into(whole) & whole for centre in centres
    ]
