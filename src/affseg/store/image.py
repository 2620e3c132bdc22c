"""Lazy images and labels: samples x channels x space, whatever order the array behind them has."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from affseg.errors import InputError
from affseg.geometry import NANOMETERS, UNIT_SYMBOLS, Box, Frame, Shape, format_shape
from affseg.store import limits
from affseg.store.axes import guess_axes, parse_axes
from affseg.store.components import Components
from affseg.store.formats.read_errors import reading
from affseg.store.lazy import Cropped, LazyArray, native

#: Characters in the name of a channel.
MAX_NAME_LENGTH = 100
#: The attribute that holds an `Origin`.
ORIGIN = "made_from"
#: In nanometres, the sizes of a pixel that are likely in each unit. Others are seldom a microscope's.
_LIKELY_PIXELS = {"picometer": (1e-3, 1e5), "angstrom": (1e-3, 1e5), "nanometer": (1e-3, 1e5), "millimeter": (0.1, 2e7)}
_LIKELY_PIXELS_OTHERWISE = (0.1, 1e5)
_MAX_ANISOTROPY = 500


class FileGroup(BaseModel):
    """The files that are the times, planes and channels of one picture."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: The axes that the files lie along, and the number of files along each.
    axes: str = Field(pattern="^s?z?c?$", min_length=1)
    counts: tuple[PositiveInt, ...]
    #: In raster order, and relative to the folder of the first, so that they may all move together.
    paths: tuple[str, ...]
    channel_names: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_counts(self) -> FileGroup:
        if len(self.counts) != len(self.axes) or math.prod(self.counts) != len(self.paths):
            raise ValueError("the files do not fill their axes")
        return self

    def beside(self, first: Path) -> list[Path]:
        """The files, if the first of them is at `first`."""
        return [Path(os.path.normpath(first.parent / path)) for path in self.paths]


class ImageSpec(BaseModel):
    """How to open an image: its path, and the user's overrides of the file's metadata."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str | None = None
    axes: str | None = None
    voxel_size: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
    unit: str | None = None
    channels: tuple[int, ...] | None = None
    #: Whether each connected component of a binary mask is an object.
    components: bool | None = None
    #: The value of that mask's background, if it is not 0.
    background: int | None = None
    #: For a picture that is made of several files, of which `path` is the first.
    files: FileGroup | None = None

    @model_serializer(mode="wrap")
    def _without_later_fields(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A spec without them is written and hashed as it always was, so that its jobs and results are found again."""
        later = ("background", "files")
        return {name: value for name, value in serialise(self).items() if name not in later or value is not None}


class Origin(BaseModel):
    """The voxels of an image that a result was made from, by which it is laid on that image whatever their sizes."""

    model_config = ConfigDict(frozen=True)

    image_shape: Shape
    start: Shape
    shape: Shape
    #: The user's correction of the image's voxel size.
    voxel_size: tuple[float, ...] | None = None


@dataclass(frozen=True)
class StoredArray:
    """An array-like with its file's metadata. `voxel_size` and `offset` cover its spatial axes, in order."""

    array: Any
    name: str
    axes: str | None = None
    voxel_size: Sequence[float] | None = None
    offset: Sequence[float] | None = None
    unit: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    coarser_levels: Sequence[Any] = ()
    #: The path that opens each level of the pyramid, from this one on.
    level_paths: Sequence[str] = ()
    #: OME places the centre of the first voxel; the others, its corner. This matters between grids of unequal size.
    offset_is_centre: bool = False
    #: The names of the pictures along the first axis, if it was stacked from a folder.
    files: Sequence[str] = ()
    #: How many stage positions the samples are of. Those of each position are its time points.
    positions: int = 1
    #: Sentences about the file that the user should read.
    notes: Sequence[str] = ()
    is_lossy: bool = False
    #: Where the file names only some axes: their letters, with "?" for the others.
    known_axes: str | None = None
    #: It is 3D even if it has one plane, having been cut from a volume.
    is_volume: bool = False
    #: What the file calls its channels, where that is not among its `attributes`.
    channel_names: Sequence[str] = ()
    #: The name of the napari layer that the array came from, if it did.
    layer_name: str | None = None
    #: The values before a palette was applied or the grey inverted. Labels are read from these.
    unconverted: StoredArray | None = None
    #: The array before its several axes of samples, or of channels, were flattened into one.
    ungrouped: StoredArray | None = None


class Raster:
    """The base of images and labels. `shape`, `voxel_size` and `offset` are spatial, in (z,) y, x order."""

    _is_labels = False

    def __init__(self, stored: StoredArray, source: ImageSpec) -> None:
        stored = _with_axes(stored, source.axes)
        self.stored, self.source = stored, source
        self.name, self.layer_name = stored.name, stored.layer_name
        self.dtype = native(stored.array.dtype)
        shape = tuple(int(n) for n in stored.array.shape)
        if self.dtype.kind not in "buif" or 0 in shape:
            raise InputError(f"{self.name} is empty, or holds {self.dtype} and not plain numbers. Choose an image.")
        limits.check_shape(self.name, shape)
        self.axes, self.axes_are_guessed = self._resolve_axes(shape)
        sizes = dict(zip(self.axes, shape, strict=True))
        #: The letters of the spatial axes. A single plane is a 2D picture.
        self.space = "zyx" if sizes.get("z", 1) > 1 or (stored.is_volume and "z" in sizes) else "yx"
        self.shape: Shape = tuple(sizes[axis] for axis in self.space)
        self.samples = sizes.get("s", 1)
        self._stored_channels = sizes.get("c", 1)
        self.frame = self.frame_along(self.space)
        self.voxel_size, self.offset, self.unit = self.frame.voxel_size, self.frame.offset, self.frame.unit
        self._validate()

    @property
    def channels(self) -> int:
        return len(self.source.channels) if self.source.channels else self._stored_channels

    @property
    def box(self) -> Box:
        return Box.of_shape(self.shape)

    @property
    def notes(self) -> list[str]:
        """Sentences that the user should read: on the file, and on a voxel size that is unlikely to be right."""
        size = f"{format_shape(float(f'{v:.4g}') for v in self.voxel_size)} {UNIT_SYMBOLS.get(self.unit or '', '')}"
        smallest, largest = _LIKELY_PIXELS.get(self.unit or "", _LIKELY_PIXELS_OTHERWISE)
        is_absurd = self.unit and not smallest <= self.voxel_size[-1] * NANOMETERS[self.unit] <= largest
        if is_absurd or max(self.voxel_size) > _MAX_ANISOTROPY * min(self.voxel_size):
            doubt = f"The voxel size of {self.name}, {size.strip()}, is unlikely. If it is wrong, give the right one."
            return [*self.stored.notes, doubt]
        return list(self.stored.notes)

    @property
    def origin(self) -> Origin | None:
        """None unless it is one of our results on a box, or with a corrected voxel size, and has not been cut since."""
        with contextlib.suppress(KeyError, ValueError):
            origin = Origin.model_validate(self.stored.attributes[ORIGIN])
            if origin.shape == self.shape and len(origin.start) == len(self.shape):
                return origin
        return None

    def is_same_image(self, other: Raster) -> bool:
        """Whether both are the same open array with the same axes. Calibration and chosen channels may differ."""
        return self.stored is other.stored and self.axes == other.axes

    def frame_along(self, space: str) -> Frame:
        """The frame for the axes `space`, which may include the z of a single plane."""
        source, stored = self.source, self.stored
        return Frame(
            self._per_axis("voxel size", space, source.voxel_size, stored.voxel_size, 1.0),
            self._per_axis("offset", space, source.offset, stored.offset, 0.0),
            source.unit or stored.unit,
        )

    def box_of(self, slices: Sequence[slice]) -> Box:
        """The voxels that one slice for each spatial axis picks."""
        fits = isinstance(slices, Sequence) and len(slices) == len(self.shape)
        if not fits or not all(isinstance(part, slice) and part.step in (None, 1) for part in slices):
            raise InputError(
                f"{self.name} is {len(self.shape)}D, so a box of it needs {len(self.shape)} ranges "
                f"({', '.join(self.space)}), as slices without steps."
            )
        return Box.of_slices(slices, self.shape)

    def split_box(self, box: Box) -> tuple[range, Box]:
        """The samples and the spatial box that a box over all the axes of the stored array stands for."""
        start, stop = (dict(zip(self.axes, corner, strict=True)) for corner in (box.start, box.stop))
        space = Box(tuple(start[axis] for axis in self.space), tuple(stop[axis] for axis in self.space))
        return range(start.get("s", 0), min(stop.get("s", 1), self.samples)), space

    def describe(self) -> str:
        shape = f"{format_shape(self.shape)} ({len(self.shape)}D)"
        parts = [f"{self.samples} pictures of {shape}" if self.samples > 1 else shape]
        if not self._is_labels:
            parts.append(f"{self.channels} channels" if self.channels > 1 else "1 channel")
        if self.frame.calibrated:
            size = format_shape(float(f"{v:.4g}") for v in self.voxel_size)
            parts.append(f"voxel size {size} {UNIT_SYMBOLS.get(self.unit or '', '')}".strip())
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.describe()}>"

    def _resolve_axes(self, shape: Shape) -> tuple[str, bool]:
        """The axes, and whether they are a guess."""
        stored, source = self.stored, self.source
        if source.axes or stored.axes:
            return parse_axes(source.axes or stored.axes or "", shape, self.name), False
        # A file that names some axes has a number for every axis, which is no evidence about the unnamed ones.
        stated = None if stored.known_axes and stored.known_axes.strip("?") else stored.voxel_size or stored.offset
        spatial = len(stated or source.voxel_size or ()) or None
        axes = guess_axes(shape, self.name, labels=self._is_labels, spatial=spatial, known=stored.known_axes)
        return axes, len(shape) > 2 and not len(shape) == spatial == 3

    def _validate(self) -> None:
        if not all(math.isfinite(size) and size > 0 for size in self.voxel_size):
            raise InputError(f"The voxel size of {self.name} is {format_shape(self.voxel_size)}. Give one above 0.")
        if not all(abs(start) < 2**53 * size for start, size in zip(self.offset, self.voxel_size, strict=True)):
            raise InputError(f"The offset of {self.name} is {format_shape(self.offset)}. Correct it in the file.")
        if self.unit and self.unit not in NANOMETERS:
            raise InputError(f"The unit of {self.name} cannot be {self.unit!r}. Give one of: {', '.join(NANOMETERS)}.")
        advice = f"Its axes are read as {self.axes}: if that is wrong, set them."
        if max(self._stored_channels, self.channels) > limits.MAX_CHANNELS:
            raise limits.past_limit(self.name, "channels", limits.MAX_CHANNELS, advice)
        if self.samples > limits.MAX_SAMPLES:
            raise limits.past_limit(self.name, "separate pictures", limits.MAX_SAMPLES, advice)

    def _per_axis(
        self, what: str, space: str, override: Sequence[float] | None, stated: Sequence[float] | None, default: float
    ) -> tuple[float, ...]:
        # The file's numbers follow the file's own idea of its axes, which the user may have corrected.
        has_all = len(stated or ()) == len(self.axes)
        places = [i for i, axis in enumerate(self.stored.axes or self.axes) if has_all or axis in "zyx"]
        by_place = dict(zip(reversed(places), reversed(stated or ()), strict=False))
        values = [by_place.get(self.axes.index(axis), default) for axis in space]
        if override is not None and len(override) not in (len(self.space), 2 + ("z" in self.axes)):
            raise InputError(
                f"{self.name} is {len(self.space)}D, so its {what} needs {len(self.space)} numbers "
                f"({', '.join(self.space)}), not {len(override)}."
            )
        return tuple(map(float, (*values, *(override or ()))[-len(space) :]))

    def _read(self, box: Box | Sequence[slice] | None, sample: int) -> np.ndarray:
        if box is None:
            box = self.box
        elif not isinstance(box, Box):
            box = self.box_of(box)
        if not 0 <= sample < self.samples:
            raise InputError(f"{self.name} has samples 0 to {self.samples - 1}, and no sample {sample}.")
        cuts = {"s": sample, "z": 0, "c": slice(None)} | dict(zip(self.space, box.slices, strict=True))
        with reading(f"Part of {self.name}"):
            data = np.asarray(self.stored.array[tuple(cuts[axis] for axis in self.axes)], dtype=self.dtype)
        left = [axis for axis in self.axes if isinstance(cuts[axis], slice)]
        if "c" not in left:
            data, left = data[None], ["c", *left]
        data = data.transpose([left.index(axis) for axis in "c" + self.space])
        return data[list(self.source.channels)] if self.source.channels else data


class Image(Raster):
    """Intensities, or the outputs of a network."""

    def __init__(self, stored: StoredArray, source: ImageSpec) -> None:

        super().__init__(stored, source)
        for channel in source.channels or ():
            if not 0 <= channel < self._stored_channels:
                raise InputError(
                    f"{self.name} has no channel {channel}: its channels are 0 to {self._stored_channels - 1}."
                )

    @property
    def stored_channel_names(self) -> tuple[str, ...] | None:
        """The names of all the file's channels; None unless each has a distinct one."""
        attributes = self.stored.attributes
        names = self.stored.channel_names or attributes.get("channel_names") or _omero_labels(attributes)
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name.strip() for name in names):
            return None
        names = tuple(name.strip()[:MAX_NAME_LENGTH] for name in names)
        return names if len(names) == len(set(names)) == self._stored_channels else None

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """The names of the selected channels."""
        names = self.stored_channel_names
        return names and tuple(names[channel] for channel in self.source.channels or range(len(names)))

    def read(self, box: Box | Sequence[slice] | None = None, sample: int = 0) -> np.ndarray:
        """The stored values, (channels, *space), in `box`: one slice for each spatial axis."""
        return self._read(box, sample)


class Labels(Raster):
    """Object ids, with 0 where there is no object; or a mask."""

    _is_labels = True

    def __init__(self, stored: StoredArray, source: ImageSpec) -> None:
        super().__init__(stored.unconverted or stored, source)
        if self.channels not in (1, 3):
            raise _in_colour(self.name, self.channels)
        if stored.is_lossy:
            raise InputError(f"{self.name} is compressed as JPEG, which garbles ids. Save the labels as PNG or TIFF.")
        if self.channels == 3:
            self._replace_array(_Grey(self.stored.array, self.axes.index("c"), self.name))
            # Most pictures in colour show that at once. The others are refused where they are read.
            self.read(Box.around(self.box.centre, (1, 1024, 1024)[-len(self.shape) :]) & self.box)
        if source.components and not isinstance(self.stored.array, Components):
            self._replace_array(Components(self.stored.array, self.axes, source.background))

    def _replace_array(self, array: LazyArray) -> None:
        self.stored = replace(self.stored, array=array, coarser_levels=(), level_paths=(), ungrouped=None)
        self.dtype = array.dtype
        self._stored_channels = 1

    def read(self, box: Box | Sequence[slice] | None = None, sample: int = 0) -> np.ndarray:
        """The stored ids, (*space), in `box`: one slice for each spatial axis."""
        return self._read(box, sample)[0]


def _with_axes(stored: StoredArray, axes: str | None) -> StoredArray:
    """The form of `stored` that has as many axes as the user, or a project, names: by default, `stored` itself."""
    count = sum(map(str.isalpha, axes or ""))
    forms = filter(None, (stored, stored.ungrouped, stored.unconverted))
    return next((form for form in forms if len(form.array.shape) == count), stored)


class _Grey(LazyArray):
    """The first channel of an array whose channels, along `axis`, must all be equal: grey that was saved as RGB."""

    def __init__(self, array: Any, axis: int, name: str) -> None:
        super().__init__([1 if place == axis else n for place, n in enumerate(array.shape)], array.dtype)
        self._array, self._axis, self._name = array, axis, name

    def read_box(self, box: Box) -> np.ndarray:
        index = (*box.slices[: self._axis], slice(None), *box.slices[self._axis + 1 :])
        colours = np.asarray(self._array[index])
        grey = colours.take([0], self._axis)
        if (colours != grey).any():
            raise _in_colour(self._name, colours.shape[self._axis])
        return grey


def _in_colour(name: str, channels: int) -> InputError:
    return InputError(
        f"{name} has {channels} channels, like an RGB colour picture. Labels have one, with a whole number for each "
        "object, and a mask is black and white: choose such an image instead, or set the axes."
    )


def channels_are_reordered(names: Sequence[str], expected: Sequence[str]) -> bool:
    """Whether any of the channel `names` is among those `expected`, but in another place. Case is ignored."""
    ours, theirs = ([name.casefold() for name in each] for each in (names, expected))
    return any(name != other and name in theirs for name, other in zip(ours, theirs, strict=True))


def _omero_labels(attributes: Mapping[str, Any]) -> list[Any]:
    """The names of the channels of an OME-Zarr."""
    try:
        return [channel["label"] for channel in attributes["omero"]["channels"]]
    except (KeyError, TypeError):
        return []


def cropped(image: Image, box: Box, sample: int | None = None) -> Image:
    """A lazy crop of one sample of `image`, or of all, that keeps its place in the world."""
    cuts: dict[str, slice] = dict(zip(image.space, box.slices, strict=True))
    cuts["s"] = slice(None) if sample is None else slice(sample, sample + 1)
    window = Box.of_slices([cuts.get(axis, slice(None)) for axis in image.axes], image.stored.array.shape)
    array = Cropped(image.stored.array, window)
    attributes = origin_attributes(image, box)
    is_volume = image.space == "zyx"
    stored = StoredArray(array, image.name, attributes=attributes, is_volume=is_volume, layer_name=image.layer_name)
    placement = asdict(image.frame.starting_at(box.start))
    source = image.source.model_copy(update={"path": None, "files": None, "axes": image.axes, **placement})
    return Image(stored, source)


def origin_attributes(image: Raster, box: Box | None = None) -> dict[str, Any]:
    """The attributes that record the `Origin` of a result on `box` of `image`. Empty where its shape says as much."""
    box = box or image.box
    # The frame of a crop, or of a layer, is given in the same way as a correction, but has no file to correct.
    correction = image.source.voxel_size if image.source.path else None
    whole = Origin(image_shape=image.shape, start=image.box.start, shape=image.shape, voxel_size=correction)
    outer = image.origin or whole
    if outer.image_shape == box.shape and not outer.voxel_size:
        return {}
    origin = outer.model_copy(update={"start": box.shift(outer.start).start, "shape": box.shape})
    return {ORIGIN: origin.model_dump(mode="json", exclude_none=True)}


def standard_axes(like: Raster, *, channels: bool = False) -> str:
    """The axes, (s,) (c,) (z,) y, x, of an array that we make to go with `like`."""
    samples = "s" if like.samples > 1 else ""
    return f"{samples}c{like.space}" if channels else samples + like.space


def standard_shape(like: Raster, channels: int = 0) -> Shape:
    return (*sample_index(like, like.samples), *([channels] if channels else []), *like.shape)


def sample_index(like: Raster, sample: int) -> Shape:
    """The start of an index into an array of the standard axes, which has no sample axis for a single picture."""
    return (sample,) if like.samples > 1 else ()


def standard_index(like: Raster, box: Box, sample: int) -> tuple[Any, ...]:
    """The index of a box, with all its channels, in an array of the standard axes."""
    return (*sample_index(like, sample), ..., *box.slices)


def stored_like(array: Any, like: Raster, name: str, **attributes: Any) -> StoredArray:
    """An array of the standard axes, placed in the world as `like` is."""
    axes = standard_axes(like, channels=array.ndim > len(standard_shape(like)))
    attributes |= origin_attributes(like)
    return StoredArray(array, name, axes, **asdict(like.frame), attributes=attributes, is_volume=like.space == "zyx")
