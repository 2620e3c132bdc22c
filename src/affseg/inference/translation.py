"""Affinities in another program's convention, as a source to segment from."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.affinity_format import AffinityFormat
from affseg.inference.source import Prediction
from affseg.inference.stored import jitter
from affseg.network.outputs import WATERSHED_INPUTS, watershed_inputs
from affseg.ops.fragments import insideness
from affseg.settings.choices import Choices, apply, watershed_choices
from affseg.settings.defaults import default_threshold
from affseg.settings.schema import Settings
from affseg.store.image import Image

#: Gives the values in a box of a sample, (channels, *space), and where they are valid, (*space).
Reader = Callable[[Box, int], tuple[np.ndarray, np.ndarray]]

#: No part of a membrane lies more pixels than this from the inside of an object.
_MEMBRANE_REACH = 5
_MAX_BACKGROUND = 0.08
#: Of the middle of a sample, which is all that is looked at.
_SIDE = 512
_INSIDE = 0.7
#: Per voxel of the outlines. Objects that seldom touch have few such edges, and the mutex watershed is never far wrong.
_MAX_LEAKS = 0.0005
_SMALLEST_SIDE = 4


class Translated:
    """An `AffinitySource`."""

    def __init__(self, image: Image, read: Reader, convention: AffinityFormat, settings: Settings) -> None:
        self.image, self._read, self._convention = image, read, convention
        ndim = len(image.shape)
        is_thick = convention.ndim == 3 and image.voxel_size[0] > 3 * image.voxel_size[-1]
        self.settings = apply(settings, {"data.by_plane": convention.ndim < ndim, "data.thick_planes": is_thick})
        self.offsets = tuple((0, *offset)[-ndim:] for offset in settings.offsets)
        self.outputs = watershed_inputs(self.settings.offsets)

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        convention = self._convention

        is_shifted = any(sum(offset) > 0 for offset in list(convention.offsets.values())[: convention.ndim])
        rim = (0, *[int(is_shifted or convention.foreground is None)] * convention.ndim)[-len(box.shape) :]
        context = box.grow(rim) & self.image.box
        stored, valid = self._read(context, sample)
        noise = jitter(context) if stored.dtype == np.uint8 and convention.full_scale == 255 else 0
        values, valid = translate(stored, convention, noise)[:, *box.within(context)], valid[box.within(context)]
        return Prediction(box, self.offsets, self.outputs, values * valid, valid)


def translate(stored: np.ndarray, convention: AffinityFormat, noise: np.ndarray | float = 0) -> np.ndarray:
    """(channels, *space) to our affinities and foreground in 0-1. The outermost voxels lack their neighbours' say."""
    channels = [*convention.offsets, convention.foreground or 0]
    values = np.nan_to_num(stored[channels].astype(np.float32, copy=False), copy=False)
    values += noise
    values /= convention.full_scale
    np.clip(values, 0, 1, out=values)
    if convention.inverted:
        np.subtract(1, values[:-1], out=values[:-1])
    if convention.foreground is None:
        values[-1] = 0
    for number, offset in enumerate(list(convention.offsets.values())[: convention.ndim]):
        edges, foreground = (np.moveaxis(values[n], number - convention.ndim, 0) for n in (number, -1))
        if sum(offset) > 0:
            # The same edge, as it is seen from its other end.
            edges[1:] = edges[:-1].copy()
        if convention.foreground is None:
            # A voxel lies in an object if it is joined to any of its neighbours.
            for ends in (foreground[1:], foreground[:-1]):
                np.maximum(ends, edges[1:], out=ends)
    return values


def watershed_for(convention: AffinityFormat, samples: Sequence[np.ndarray], choices: Choices) -> Settings:
    """Settings for affinities that nothing was tuned for. `samples` are some boxes of their values."""
    if refused := sorted(choices.keys() - watershed_choices(choices).keys()):
        raise InputError(
            f"The setting {refused[0]} has no effect on another program's affinities. "
            "They take data.objects_fill and the settings that start with 'segment.'"
        )
    # Where there is nothing at all, nothing may have been predicted.
    parts = [translate(middle, convention) for middle in map(_middle, samples) if middle.any()]
    fills = choices.get("data.objects_fill", _objects_fill(parts) if parts else convention.foreground is None)
    derived = {
        "network.stem": (1,) * convention.ndim,
        "targets.long_offsets": list(convention.offsets.values())[convention.ndim :],
        "data.objects_fill": fills,
        "segment.seeds": "distance" if _boundaries_are_wide(parts, convention.ndim) else "mutex",
        "segment.min_size": _SMALLEST_SIDE**convention.ndim,
        "segment.threshold": default_threshold(fills),
    }
    return apply(Settings(), derived | choices)


def announce(name: str, convention: AffinityFormat, settings: Settings) -> str:
    """What was assumed, so that the user can tell if it is wrong."""
    where = "at boundaries" if convention.inverted else "inside objects"
    foreground = "" if convention.foreground is None else f", and the foreground in channel {convention.foreground}"
    objects = "fill the image" if settings.data.objects_fill else "lie on a background"
    return (
        f"{name} is read as {len(convention.offsets)} affinities that are high {where}{foreground}. "
        f"Its objects are taken to {objects}."
    )


def _middle(part: np.ndarray) -> np.ndarray:
    whole = Box.of_shape(part.shape[1:])
    return part[:, *(Box.around(whole.centre, (4, _SIDE, _SIDE)[1 - part.ndim :]) & whole).slices]


def _objects_fill(translated: Sequence[np.ndarray]) -> bool:
    """Membranes lie close to an object; a true background does not."""
    near = (scipy.ndimage.maximum_filter(part[-1] > 0.5, 2 * _MEMBRANE_REACH + 1, axes=(-2, -1)) for part in translated)
    return bool(1 - np.mean([part.mean() for part in near]) < _MAX_BACKGROUND)


def _boundaries_are_wide(translated: Sequence[np.ndarray], ndim: int) -> bool:
    """Whether the insides of neighbours lie apart, and are not just cut by an edge. Seeds by distance need that."""
    around = through = 0
    for part in translated:
        offsets = [(0, -1, 0)[1 - part.ndim :], (0, 0, -1)[1 - part.ndim :]]
        inside = insideness(part[ndim - 2 : ndim], offsets, in_plane=True) > _INSIDE
        for axis in (-2, -1):
            cores, edges = np.moveaxis(inside, axis, 0), np.moveaxis(part[ndim + axis], axis, 0)
            around += int((cores[1:] != cores[:-1]).sum())
            through += int((cores[1:] & cores[:-1] & (edges[1:] < 1 - _INSIDE)).sum())
    return through < _MAX_LEAKS * around
