"""Other programs' affinities and maps: resolving their format from hints and values, and converting them to ours."""

from __future__ import annotations

import ast
import operator
import re
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Box, Shape, nearest_offsets, with_z
from affseg.inference.predictor import Prediction, Predictor, jitter
from affseg.inference.probability_maps import MAP_WORDS, affinities_of_maps, are_exclusive_classes, evident_maps
from affseg.network.outputs import WATERSHED_INPUTS, watershed_inputs
from affseg.ops.fragments import insideness
from affseg.settings.choices import Choices, apply, watershed_choices
from affseg.settings.defaults import default_threshold
from affseg.settings.schema import Settings
from affseg.store.image import Image
from affseg.text import counted

FOREGROUND = "foreground"
#: What a high value means: that two voxels lie inside one object, or that a boundary lies between them.
POLARITIES = ("inside", "boundary")

#: Ours and elf's, volara's and gunpowder's, and those of scripts around them.
_OFFSET_KEYS = ("offsets", "neighborhood", "affinity_neighborhood", "affinity_offsets", "mws_offsets")
_MAX_OFFSET = 255
_ENOUGH_VOXELS = 2**18
#: A network without a sigmoid overshoots 0-1 by less than this.
_MAX_OVERSHOOT = 0.3
#: A smaller difference between the means of near and far affinities says nothing about their polarity.
_MIN_POLARITY_EVIDENCE = 0.01
#: Nearest-neighbour affinities of one plane differ only along boundaries, and hardly ever over a square this wide.
_SOLID_WIDTH = 5
_MAX_SOLID_SHARE = 0.01
#: In typed offsets: the word, or numbers in brackets. Only separators may lie between two.
_TYPED_CHANNEL = re.compile("|".join(MAP_WORDS) + r"|[(\[][^()\[\]]*[)\]]")
_SEPARATORS = string.whitespace + ",;'\"()[]"
_NAMING_MAP = f"In the place of the offsets, say which it is: {', '.join(MAP_WORDS)}."
_NAMING_MAPS = 'If they are maps, say what each is high on, as in "foreground boundary".'
#: Returns the values in a box of a sample, (channels, *space), and where they are valid, (*space).
Reader = Callable[[Box, int], tuple[np.ndarray, np.ndarray]]

#: No part of a membrane lies more pixels than this from the inside of an object.
_MEMBRANE_REACH = 5
_MAX_BACKGROUND = 0.08
#: The side of the central crop of a sample that is examined.
_SIDE = 512
_INSIDE = 0.7
#: Per voxel of the outlines. Objects that seldom touch have few such edges, and the mutex watershed is never far wrong.
_MAX_LEAKS = 0.0005
_MIN_OBJECT_SIDE = 4


class NeedsOffsets(InputError):
    """The offsets of the channels are missing or wrong. `reason` does not mention the command line."""

    @property
    def reason(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.reason} On the command line, the option is --offsets."


@dataclass(frozen=True)
class AffinityHints:
    """The stated format of affinities. `channels` has, for each leading channel, its offset or one of `MAP_WORDS`."""

    channels: tuple[Shape | str, ...] = ()
    polarity: str | None = None
    key_name = "Layout"

    @classmethod
    def parse(cls, offsets: Any = None, polarity: str | None = None) -> AffinityHints:
        """Hints from the user. `offsets` is a list, or text such as `foreground (-1, 0) (0, -1)`."""
        if polarity not in (None, *POLARITIES):
            raise InputError(f"The polarity cannot be {polarity!r}. Say where values are high: inside, or boundary.")
        try:
            return cls(_parse_channels(offsets), polarity)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            raise InputError(
                "The offsets cannot be used. Give one for each channel, as (-1, 0), (0, -1), (-9, 0), (0, -9): two or "
                f"three whole numbers up to {_MAX_OFFSET}, not all 0. Put the word foreground for such a channel. "
                f"For maps in the place of affinities, give one word for each channel: {', '.join(MAP_WORDS)}."
            ) from None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> AffinityHints:
        """Hints from an array's attributes or a package's config. Values that are not valid offsets are ignored."""
        polarity, names = metadata.get("polarity"), metadata.get("channel_names")
        polarity = polarity if isinstance(polarity, str) and polarity in POLARITIES else None
        for key in (key for key in _OFFSET_KEYS if key in metadata):
            try:
                channels = list(cls.parse(metadata[key]).channels)
            except InputError:
                continue
            if FOREGROUND not in channels and isinstance(names, list) and FOREGROUND in names[: len(channels) + 1]:
                channels.insert(names.index(FOREGROUND), "foreground")
            return cls(tuple(channels), polarity)
        words = [str(name).lower() for name in names] if isinstance(names, list) else []
        are_maps = set(words) <= set(MAP_WORDS) and len(set(words)) == len(words)
        return cls(tuple(words) if are_maps else (), polarity)

    @property
    def offsets(self) -> tuple[Shape, ...]:
        return tuple(channel for channel in self.channels if not isinstance(channel, str))

    def __or__(self, other: AffinityHints) -> AffinityHints:
        """These hints, with the gaps filled from `other`."""
        return AffinityHints(self.channels or other.channels, self.polarity or other.polarity)

    def __str__(self) -> str:
        return ", ".join(map(str, self.channels))


NO_HINTS = AffinityHints()


@dataclass(frozen=True)
class AffinityFormat:
    """The resolved format of affinities. Offsets that never leave their plane have two numbers."""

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


@dataclass(frozen=True)
class MapFormat(AffinityFormat):
    """Boundary or foreground maps, from which affinities for the nearest neighbours are made."""

    #: The channel of each of the `MAP_WORDS` that there is a map of.
    maps: Mapping[str, int]
    key_name = "MapFormat"


def resolve_format(
    hints: AffinityHints,
    count: int,
    samples: Sequence[np.ndarray],
    name: str,
    ndim: int,
    *,
    default_polarity: str = "inside",
) -> AffinityFormat:
    """The format of `count` channels over `ndim` axes. `samples` are boxes of their values, each (channels, *space).

    A polarity that is not in `hints` is read from the values, and failing that is the `default_polarity` one.
    """
    if not hints.offsets and (maps := _resolve_maps(hints, count, samples, name, ndim)):
        return maps
    _check_count(hints, count, name)
    offsets = {number: channel for number, channel in enumerate(hints.channels) if not isinstance(channel, str)}
    if not any(offset[0] for offset in offsets.values() if len(offset) == 3):
        offsets = {number: offset[-2:] for number, offset in offsets.items()}
    offsets = _nearest_first(offsets, name)
    values = _thinned(samples, list(offsets))
    full_scale = _full_scale(values, samples, name)
    if are_exclusive_classes([values / full_scale]) or (count == 2 and _differ_within_objects(samples, full_scale)):
        raise InputError(
            f"The channels of {name} differ over whole objects, as a foreground and a boundary map do and affinities "
            "do not. Leave the offsets out."
        )
    polarity = hints.polarity or _evident_polarity(values / full_scale, list(offsets.values())) or default_polarity
    foreground = hints.channels.index(FOREGROUND) if FOREGROUND in hints.channels else None
    return AffinityFormat(offsets, foreground, polarity == "boundary", full_scale)


def _resolve_maps(
    hints: AffinityHints, count: int, samples: Sequence[np.ndarray], name: str, ndim: int
) -> MapFormat | None:
    """None unless the hints or the values show that the channels are maps."""
    if len(hints.channels) > count:
        raise NeedsOffsets(
            f"{name} has {counted(count, 'channel')}, but {hints} were named. Correct that, or the axes."
        )
    if not hints.channels and count > len(MAP_WORDS):
        return None
    full_scale = _full_scale(_thinned(samples, list(range(len(hints.channels) or count))), samples, name)
    scaled = [np.nan_to_num(part / np.float32(full_scale)) for part in samples]
    if hints.channels:
        maps = {str(word): channel for channel, word in enumerate(hints.channels)}
    elif count == 1 and hints.polarity:
        maps = {"boundary" if hints.polarity == "boundary" else FOREGROUND: 0}
    elif count == 1:
        if scaled and all((part > 0.5).all() for part in scaled):
            raise NeedsOffsets(f"{name} is high everywhere, so it does not show what it is a map of. {_NAMING_MAP}")
        # Without any values to go by: nearly all published models with one output give boundaries.
        maps = evident_maps(scaled, 1) or {FOREGROUND if samples else "boundary": 0}
    elif are_exclusive_classes(scaled) or (count == 2 and _differ_within_objects(scaled, 1)):
        maps = evident_maps(scaled, count)
    else:
        return None
    nearest = dict(enumerate(nearest_offsets(ndim)))
    return MapFormat(nearest, maps.get(FOREGROUND), False, full_scale, maps) if maps else None


def _thinned(samples: Sequence[np.ndarray], channels: list[int]) -> np.ndarray:
    """(channels, voxels): enough of the values in `samples`."""
    stride = sum(part[0].size for part in samples) // _ENOUGH_VOXELS + 1
    parts = (part.reshape(len(part), -1)[channels, ::stride] for part in samples)
    return np.nan_to_num(np.concatenate([np.empty((len(channels), 0), np.float32), *parts], axis=1))


def _parse_channels(offsets: Any) -> tuple[Any, ...]:
    if isinstance(offsets, str):
        text = offsets.lower().replace("\N{MINUS SIGN}", "-")
        if any(between.strip(_SEPARATORS) for between in _TYPED_CHANNEL.split(text)):
            raise ValueError
        offsets = [word if word in MAP_WORDS else ast.literal_eval(word) for word in _TYPED_CHANNEL.findall(text)]
    entries = () if offsets is None else offsets
    channels = tuple(e if isinstance(e, str) and e in MAP_WORDS else tuple(map(operator.index, e)) for e in entries)
    shapes = [channel for channel in channels if not isinstance(channel, str)]
    words = [channel for channel in channels if isinstance(channel, str)]
    if not shapes and len(set(words)) == len(words):
        return channels
    are_offsets = {len(shape) for shape in shapes} in ({2}, {3}) and words in ([], [FOREGROUND])
    if not (are_offsets and all(0 < np.abs(shape).max() <= _MAX_OFFSET for shape in shapes)):
        raise ValueError
    return channels


def _check_count(hints: AffinityHints, count: int, name: str) -> None:
    if count == 1:
        raise NeedsOffsets(
            f"{name} has one channel, as a boundary map has, but affinities have one for each axis. Leave the offsets "
            "out; or if the channels of an array were taken for something else, set the axes (such as czyx)."
        )
    if not hints.channels:
        raise NeedsOffsets(
            f"{name} does not say which neighbour each of its {count} channels is for. Give the offsets, "
            f'one for each channel, as in "(-1, 0), (0, -1)". {_NAMING_MAPS}'
        )
    if len(hints.channels) > count:
        raise NeedsOffsets(
            f"{name} has {counted(count, 'channel')}, but the offsets are for {len(hints.channels)}. Correct the "
            "offsets, or if its channels were taken for something else, set the axes (such as czyx)."
        )
    if count == len(hints.channels) + 1 and FOREGROUND not in hints.channels:
        raise NeedsOffsets(
            f"{name} has one channel more than offsets. If that is the foreground, give the offsets with "
            f'that word in its place, as in "{hints}, foreground". If not, leave that channel out (--channels).'
        )


def _nearest_first(offsets: Mapping[int, Shape], name: str) -> dict[int, Shape]:
    ndim = len(next(iter(offsets.values())))
    nearest = {}
    for axis, letter in enumerate("zyx"[-ndim:]):
        found = [(o[axis], number) for number, o in offsets.items() if abs(o[axis]) == np.abs(o).sum() == 1]
        if not found:
            raise NeedsOffsets(
                f"No offset of {name} is the nearest neighbour along {letter}, which the watershed needs. "
                "Correct the offsets, or choose other affinities."
            )
        _, channel = min(found)
        nearest[channel] = offsets[channel]
    return nearest | dict(offsets)


def _full_scale(values: np.ndarray, samples: Sequence[np.ndarray], name: str) -> float:
    are_bytes = any(part.dtype == np.uint8 for part in samples)
    if not values.any():
        return 255.0 if are_bytes else 1.0
    low, high = np.percentile(values[values != 0], (0.1, 99.9))
    # gunpowder's own targets are bytes of 0 and 1.
    for scale in (1.0, 255.0, 65535.0):
        is_likely = scale == 1 or are_bytes or high > scale / 2
        if is_likely and -_MAX_OVERSHOOT * scale <= low <= high <= (1 + _MAX_OVERSHOOT) * scale:
            return scale
    raise InputError(
        f"The values of {name} run from {low:.3g} to {high:.3g}, but affinities and maps lie in 0-1 or 0-255. "
        "Choose a network's output, and if they are logits, apply a sigmoid first."
    )


def _differ_within_objects(samples: Sequence[np.ndarray], full_scale: float) -> bool:
    """Whether the two channels of `samples` are far apart over whole areas, and not only along lines."""
    solid = 0
    for first, second in samples:
        differs = np.abs(first.astype(np.float32) - second) > full_scale / 2
        solid += scipy.ndimage.minimum_filter(differs, _SOLID_WIDTH, mode="constant", axes=(-2, -1)).sum()
    return solid > _MAX_SOLID_SHARE * sum(part[0].size for part in samples)


def _evident_polarity(values: np.ndarray, offsets: Sequence[Shape]) -> str | None:
    """The polarity, if the values show it: a longer in-plane edge crosses a boundary more often than a short one."""
    in_plane = [(np.abs(o).sum(), row) for o, row in zip(offsets, values, strict=True) if not any(o[:-2])]
    near = [row for length, row in in_plane if length == 1]
    far = [row for length, row in in_plane if length > 2]
    if not (far and values.size):
        return None
    change = np.mean(far) - np.mean(near)
    if abs(change) < _MIN_POLARITY_EVIDENCE:
        return None
    return "boundary" if change > 0 else "inside"


class ConvertingPredictor(Predictor):
    """Reads affinities in another format, and gives them in ours."""

    def __init__(self, image: Image, read: Reader, affinity_format: AffinityFormat, settings: Settings) -> None:
        self.image, self._read, self._format = image, read, affinity_format
        ndim = len(image.shape)
        is_thick = affinity_format.ndim == 3 and image.voxel_size[0] > 3 * image.voxel_size[-1]
        self.settings = apply(settings, {"data.by_plane": affinity_format.ndim < ndim, "data.thick_planes": is_thick})
        self.offsets = tuple(with_z(offset, ndim, 0) for offset in settings.offsets)
        self.outputs = watershed_inputs(self.settings.offsets)

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        stated = self._format
        is_shifted = any(sum(offset) > 0 for offset in list(stated.offsets.values())[: stated.ndim])
        rim = int(is_shifted or stated.foreground is None or isinstance(stated, MapFormat))
        context = box.grow(with_z([rim] * stated.ndim, len(box.shape), 0)) & self.image.box
        stored, valid = self._read(context, sample)
        noise = jitter(context) if stored.dtype == np.uint8 and stated.full_scale == 255 else 0
        values = translate(stored, stated, noise)[:, *box.within(context)]
        valid = valid[box.within(context)]
        return Prediction(box, self.offsets, self.outputs, values * valid, valid)


def translate(stored: np.ndarray, affinity_format: AffinityFormat, noise: np.ndarray | float = 0) -> np.ndarray:
    """Convert (channels, *space) to our affinities, then the foreground, in 0-1.

    Values that are derived from a neighbour are inexact in the outermost voxels.
    """
    is_map = isinstance(affinity_format, MapFormat)
    channels = range(len(stored)) if is_map else [*affinity_format.offsets, affinity_format.foreground or 0]
    values = np.nan_to_num(stored[list(channels)].astype(np.float32, copy=False), copy=False)
    values += noise
    values /= affinity_format.full_scale
    np.clip(values, 0, 1, out=values)
    if isinstance(affinity_format, MapFormat):
        return affinities_of_maps(values, affinity_format.maps, affinity_format.ndim)
    affinities, foreground = values[: len(affinity_format.offsets)], values[len(affinity_format.offsets)]
    if affinity_format.inverted:
        np.subtract(1, affinities, out=affinities)
    if affinity_format.foreground is None:
        foreground[...] = 0
    ndim = affinity_format.ndim
    for axis, offset in enumerate(list(affinity_format.offsets.values())[:ndim]):
        edges, voxels = (np.moveaxis(array, axis - ndim, 0) for array in (affinities[axis], foreground))
        if sum(offset) > 0:
            # The same edge, as it is seen from its other end.
            edges[1:] = edges[:-1].copy()
        if affinity_format.foreground is None:
            # A voxel lies in an object if it is joined to any of its neighbours.
            for ends in (voxels[1:], voxels[:-1]):
                np.maximum(ends, edges[1:], out=ends)
    return values


def watershed_for(affinity_format: AffinityFormat, samples: Sequence[np.ndarray], choices: Choices) -> Settings:
    """Settings for affinities that nothing was tuned for. `samples` are some boxes of their values."""
    if refused := sorted(choices.keys() - watershed_choices(choices).keys()):
        raise InputError(
            f"The setting {refused[0]} has no effect on another program's affinities. "
            "They take data.objects_fill and the settings that start with 'segment.'"
        )
    # Where there is nothing at all, nothing may have been predicted.
    parts = [translate(middle, affinity_format) for middle in map(_middle, samples) if middle.any()]
    foregrounds = [part[len(affinity_format.offsets)] for part in parts]
    seems_full = _objects_fill(foregrounds) if parts else affinity_format.foreground is None
    fills = choices.get("data.objects_fill", seems_full)
    derived = {
        "network.stem": (1,) * affinity_format.ndim,
        "targets.long_offsets": list(affinity_format.offsets.values())[affinity_format.ndim :],
        "data.objects_fill": fills,
        "segment.seeds": "distance" if _boundaries_are_wide(parts, affinity_format.ndim) else "mutex",
        "segment.min_size": _MIN_OBJECT_SIDE**affinity_format.ndim,
        # A map says nothing of a neck but how likely it is to lie in an object.
        "segment.threshold": 0.5 if isinstance(affinity_format, MapFormat) else default_threshold(fills),
    }
    return apply(Settings(), derived | choices)


def describe_format(name: str, affinity_format: AffinityFormat, settings: Settings) -> str:
    """A notice of the assumed format, so that the user can see if it is wrong."""
    objects = "fill the image" if settings.data.objects_fill else "lie on a background"
    if isinstance(affinity_format, MapFormat):
        maps = " and ".join(f"a {kind} map in channel {channel}" for kind, channel in affinity_format.maps.items())
        return (
            f"{name} is read as {maps}, in {affinity_format.ndim}D. Its objects are taken to {objects}. "
            "If that is wrong, say what each channel holds in the place of the offsets."
        )
    where = "at boundaries" if affinity_format.inverted else "inside objects"
    foreground = (
        "" if affinity_format.foreground is None else f", and the foreground in channel {affinity_format.foreground}"
    )
    return (
        f"{name} is read as {len(affinity_format.offsets)} affinities that are high {where}{foreground}. "
        f"Its objects are taken to {objects}."
    )


def _middle(part: np.ndarray) -> np.ndarray:
    whole = Box.of_shape(part.shape[1:])
    return part[:, *(Box.around(whole.centre, with_z((_SIDE, _SIDE), part.ndim - 1, 4)) & whole).slices]


def _objects_fill(foregrounds: Sequence[np.ndarray]) -> bool:
    """Whether objects fill the image. Membranes lie close to an object; a true background does not."""
    near = (scipy.ndimage.maximum_filter(part > 0.5, 2 * _MEMBRANE_REACH + 1, axes=(-2, -1)) for part in foregrounds)
    return bool(1 - np.mean([part.mean() for part in near]) < _MAX_BACKGROUND)


def _boundaries_are_wide(translated: Sequence[np.ndarray], ndim: int) -> bool:
    """Whether the insides of neighbours lie apart, and are not just cut by an edge. Seeds by distance need that."""
    around = through = 0
    for part in translated:
        offsets = [with_z(offset, part.ndim - 1, 0) for offset in ((-1, 0), (0, -1))]
        inside = insideness(part[ndim - 2 : ndim], offsets, in_plane=True) > _INSIDE
        for axis in (-2, -1):
            cores, edges = np.moveaxis(inside, axis, 0), np.moveaxis(part[ndim + axis], axis, 0)
            around += int((cores[1:] != cores[:-1]).sum())
            through += int((cores[1:] & cores[:-1] & (edges[1:] < 1 - _INSIDE)).sum())
    return through < _MAX_LEAKS * around
