"""Converting another program's affinities to our format, and choosing watershed settings for them."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Box, with_z
from affseg.inference.affinity_format import AffinityFormat
from affseg.inference.predictor import Prediction, Predictor, jitter
from affseg.network.outputs import WATERSHED_INPUTS, watershed_inputs
from affseg.ops.fragments import insideness
from affseg.settings.choices import Choices, apply, watershed_choices
from affseg.settings.defaults import default_threshold
from affseg.settings.schema import Settings
from affseg.store.image import Image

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
        rim = int(is_shifted or stated.foreground is None)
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
    channels = [*affinity_format.offsets, affinity_format.foreground or 0]
    values = np.nan_to_num(stored[channels].astype(np.float32, copy=False), copy=False)
    values += noise
    values /= affinity_format.full_scale
    np.clip(values, 0, 1, out=values)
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
        "segment.threshold": default_threshold(fills),
    }
    return apply(Settings(), derived | choices)


def describe_format(name: str, affinity_format: AffinityFormat, settings: Settings) -> str:
    """A notice of the assumed format, so that the user can see if it is wrong."""
    where = "at boundaries" if affinity_format.inverted else "inside objects"
    foreground = (
        "" if affinity_format.foreground is None else f", and the foreground in channel {affinity_format.foreground}"
    )
    objects = "fill the image" if settings.data.objects_fill else "lie on a background"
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
