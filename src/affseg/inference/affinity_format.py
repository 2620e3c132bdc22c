"""How other programs lay out their affinities: what is said about that, and what the values themselves show."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Shape

FOREGROUND = "foreground"
#: What a high value means: that two voxels lie inside one object, or that a boundary lies between them.
POLARITIES = ("inside", "boundary")

#: Ours and elf's, volara's and gunpowder's, and those of scripts around them.
_OFFSET_KEYS = ("offsets", "neighborhood", "affinity_neighborhood", "affinity_offsets", "mws_offsets")
_LONGEST_OFFSET = 255
_ENOUGH_VOXELS = 2**18
#: A network without a sigmoid overshoots 0-1 by less than this.
_SLACK = 0.3
#: A smaller difference between the means of near and far affinities says nothing about their polarity.
_TELLING = 0.01
#: Nearest-neighbour affinities of one plane differ only along boundaries, and hardly ever over a square this wide.
_SOLID_WIDTH = 5
_MAX_SOLID_SHARE = 0.01
_NOT_AFFINITIES = "Only affinities can be segmented. Choose an affinity model, or train one on labels."


class NeedsOffsets(InputError):
    """Nobody has said what each channel holds."""


@dataclass(frozen=True)
class AffinityHints:
    """What is said about some affinities. `channels` has, for each of the first, its offset or the word foreground."""

    channels: tuple[Shape | Literal["foreground"], ...] = ()
    polarity: str | None = None
    key_name = "Layout"

    @classmethod
    def given(cls, offsets: Any = None, polarity: str | None = None) -> AffinityHints:
        """From the user. `offsets` is a list, or text such as `foreground (-1, 0) (0, -1)`."""
        if polarity not in (None, *POLARITIES):
            raise InputError(f"The polarity cannot be {polarity!r}. Say where values are high: inside, or boundary.")
        try:
            return cls(_channels(offsets), polarity)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            raise InputError(
                "The offsets cannot be used. Give one for each channel, as (-1, 0), (0, -1), (-9, 0), (0, -9): two or "
                f"three whole numbers up to {_LONGEST_OFFSET}, not all 0. Put the word foreground for such a channel."
            ) from None

    @classmethod
    def stated_in(cls, metadata: Mapping[str, Any]) -> AffinityHints:
        """From the attributes of an array, or the like. What makes no sense as offsets is taken for something else."""
        polarity, names = metadata.get("polarity"), metadata.get("channel_names")
        polarity = polarity if isinstance(polarity, str) and polarity in POLARITIES else None
        for key in (key for key in _OFFSET_KEYS if key in metadata):
            try:
                channels = list(cls.given(metadata[key]).channels)
            except InputError:
                continue
            if FOREGROUND not in channels and isinstance(names, list) and FOREGROUND in names[: len(channels) + 1]:
                channels.insert(names.index(FOREGROUND), "foreground")
            return cls(tuple(channels), polarity)
        return cls((), polarity)

    @property
    def offsets(self) -> tuple[Shape, ...]:
        return tuple(channel for channel in self.channels if not isinstance(channel, str))

    def __or__(self, other: AffinityHints) -> AffinityHints:
        """This, with `other` where it says nothing."""
        return AffinityHints(self.channels or other.channels, self.polarity or other.polarity)

    def __str__(self) -> str:
        return ", ".join(map(str, self.channels))


NO_HINTS = AffinityHints()


@dataclass(frozen=True)
class AffinityFormat:
    """All that is needed to read some affinities. Offsets that never leave their plane have two numbers."""

    #: By channel: first the nearest neighbours in the order of the axes, with either sign; then the others.
    offsets: Mapping[int, Shape]
    foreground: int | None
    #: Whether values are high at boundaries.
    inverted: bool
    #: The value that stands for 1.
    full_scale: float
    key_name = "Convention"

    @property
    def ndim(self) -> int:
        return len(next(iter(self.offsets.values())))


def resolve_format(
    layout: AffinityHints, count: int, samples: Sequence[np.ndarray], name: str, *, usual: str = "inside"
) -> AffinityFormat:
    """The convention of `count` channels. `samples` are some boxes of their values, each (channels, *space).

    A polarity that is not in `layout` is read from the values, and failing that is the `usual` one.
    """
    _check_count(layout, count, name)
    offsets = {number: channel for number, channel in enumerate(layout.channels) if not isinstance(channel, str)}
    if not any(offset[0] for offset in offsets.values() if len(offset) == 3):
        offsets = {number: offset[-2:] for number, offset in offsets.items()}
    offsets = _nearest_first(offsets, name)
    every = sum(part[0].size for part in samples) // _ENOUGH_VOXELS + 1
    thinned = (part.reshape(count, -1)[list(offsets), ::every] for part in samples)
    values = np.nan_to_num(np.concatenate([np.empty((len(offsets), 0), np.float32), *thinned], axis=1))
    full_scale = _full_scale(values, any(part.dtype == np.uint8 for part in samples), name)
    if count == 2 and _differ_within_objects(samples, full_scale):
        raise InputError(
            f"The two channels of {name} differ over whole objects, as a foreground and a boundary map do. "
            f"{_NOT_AFFINITIES}"
        )
    polarity = layout.polarity or _evident_polarity(values / full_scale, list(offsets.values())) or usual
    foreground = layout.channels.index(FOREGROUND) if FOREGROUND in layout.channels else None
    return AffinityFormat(offsets, foreground, polarity == "boundary", full_scale)


def _channels(offsets: Any) -> tuple[Any, ...]:
    if isinstance(offsets, str):
        text = re.sub(rf"['\"]?{FOREGROUND}['\"]?", "()", offsets.strip().lower().replace("\N{MINUS SIGN}", "-"))
        listed = ast.literal_eval("[" + re.sub(r"(?<=[)\]])[\s;]*(?=[(\[])", ",", text) + "]")
        is_nested = len(listed) == 1 and any(isinstance(entry, list | tuple) for entry in listed[0])
        offsets = [FOREGROUND if entry == () else entry for entry in (listed[0] if is_nested else listed)]
    entries = () if offsets is None else offsets
    channels = tuple(e if isinstance(e, str) and e == FOREGROUND else tuple(map(operator.index, e)) for e in entries)
    shapes = [channel for channel in channels if channel != FOREGROUND]
    are_offsets = {len(shape) for shape in shapes} in ({2}, {3}) and len(channels) - len(shapes) <= 1
    if channels and not (are_offsets and all(0 < np.abs(shape).max() <= _LONGEST_OFFSET for shape in shapes)):
        raise ValueError
    return channels


def _check_count(layout: AffinityHints, count: int, name: str) -> None:
    if count == 1:
        raise InputError(
            f"{name} has one channel, as a boundary map has, but affinities have one for each axis. {_NOT_AFFINITIES} "
            "If the channels of an array were taken for something else, set the axes (such as czyx)."
        )
    if count == 2 and not layout.channels:
        raise NeedsOffsets(
            f"{name} does not say what its two channels hold. Most often they are a foreground and a boundary map, "
            "which cannot be segmented here. Give the offsets (--offsets) only if they are affinities, "
            'as in "(-1, 0), (0, -1)".'
        )
    if not layout.channels:
        raise NeedsOffsets(
            f"{name} does not say which neighbour each of its {count} channels is for. Give the offsets (--offsets), "
            'one for each channel, as in "(-1, 0), (0, -1)".'
        )
    if len(layout.channels) > count:
        raise NeedsOffsets(
            f"{name} has {count} channel(s), but the offsets are for {len(layout.channels)}. Correct the offsets, or "
            "if its channels were taken for something else, set the axes (such as czyx)."
        )
    if count == len(layout.channels) + 1 and FOREGROUND not in layout.channels:
        raise NeedsOffsets(
            f"{name} has one channel more than offsets. If that is the foreground, give the offsets (--offsets) with "
            f'that word in its place, as in "{layout}, foreground". If not, leave that channel out (--channels).'
        )


def _nearest_first(offsets: Mapping[int, Shape], name: str) -> dict[int, Shape]:
    ndim, nearest = len(next(iter(offsets.values()))), {}
    for axis, letter in enumerate("zyx"[-ndim:]):
        found = [(o[axis], number) for number, o in offsets.items() if abs(o[axis]) == np.abs(o).sum() == 1]
        if not found:
            raise NeedsOffsets(
                f"No offset of {name} is the nearest neighbour along {letter}, which the watershed needs. "
                "Correct the offsets, or choose other affinities."
            )
        nearest[min(found)[1]] = offsets[min(found)[1]]
    return nearest | dict(offsets)


def _full_scale(values: np.ndarray, are_bytes: bool, name: str) -> float:
    if not values.any():
        return 255.0 if are_bytes else 1.0
    low, high = np.percentile(values[values != 0], (0.1, 99.9))
    # gunpowder's own targets are bytes of 0 and 1.
    for scale in (1.0, 255.0, 65535.0):
        is_likely = scale == 1 or are_bytes or high > scale / 2
        if is_likely and -_SLACK * scale <= low <= high <= (1 + _SLACK) * scale:
            return scale
    raise InputError(
        f"The values of {name} run from {low:.3g} to {high:.3g}, but affinities lie in 0-1 or 0-255. "
        "Choose the affinities, and if they are logits, apply a sigmoid first."
    )


def _differ_within_objects(samples: Sequence[np.ndarray], full_scale: float) -> bool:
    """Whether the two channels of `samples` are far apart over whole areas, and not only along lines."""
    solid = 0
    for first, second in samples:
        differs = np.abs(first.astype(np.float32) - second) > full_scale / 2
        solid += scipy.ndimage.minimum_filter(differs, _SOLID_WIDTH, mode="constant", axes=(-2, -1)).sum()
    return solid > _MAX_SOLID_SHARE * sum(part[0].size for part in samples)


def _evident_polarity(values: np.ndarray, offsets: Sequence[Shape]) -> str | None:
    """A longer edge crosses a boundary more often, whatever the background is. Only edges within planes compare."""
    in_plane = [(np.abs(o).sum(), row) for o, row in zip(offsets, values, strict=True) if not any(o[:-2])]
    near, far = [row for length, row in in_plane if length == 1], [row for length, row in in_plane if length > 2]
    if not (far and values.size) or abs(change := np.mean(far) - np.mean(near)) < _TELLING:
        return None
    return "boundary" if change > 0 else "inside"
