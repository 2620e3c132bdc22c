"""A folder of pictures as one stack, laid out along the axes that their names count."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, format_shape
from affseg.store.image import FileGroup, Image, ImageSpec, StoredArray
from affseg.store.lazy import LazyArray, Regrouped, Stack
from affseg.store.paths import (
    IMAGE_SUFFIXES,
    PICTURE_SUFFIXES,
    is_hidden,
    is_named_as_labels,
    is_sidecar,
    listing,
    natural_key,
    stem_of,
    without_guid,
)
from affseg.text import counted

#: The axis that a number counts, by the word before it. "p" is a stage position, which is a sample as time is.
_AXIS_WORDS = {
    "z": ("z", "zs", "slice", "plane", "section"),
    "s": ("t", "tp", "time", "timepoint"),
    "c": ("c", "ch", "chan", "channel", "w", "wave", "wavelength"),
    "p": ("pos", "position", "site", "field", "fld", "fov", "xy", "scene", "series", "well"),
}
_COUNTED = {word: axis for axis, words in _AXIS_WORDS.items() for word in words}
#: These count positions only beside another counter. Alone, as in s001.tif, they often count sections.
_SHORT_POSITION_WORDS = ("s", "f", "p", "m")
#: Names in which an instrument uses the letters in its own way: Opera Phenix and Operetta, Cellomics, and ScanR.
_INSTRUMENTS = {
    r"^r\d+c\d+f\d+p\d+-ch\d": {"r": "p", "c": "p", "f": "p", "p": "z", "sk": "s"},
    r"\df\d\dd\d$": {"f": "p", "d": "c"},
    r"--w\d+--p\d+--": {"w": "p", "p": "p"},
}
_WELL = re.compile(r"(?<![^_ -])([a-p])(\d\d)(?=_[swt]\d|f\d\dd)")
_CHANNEL_WORDS = re.compile(
    r"dapi|hoechst|[ecgyrb]{1,2}fp|fitc|tritc|cy\d|mcherry|tdtomato|txred|texasred|phalloidin|bf|brightfield|dic"
    r"|phase|trans|red|green|blue|nuc|nuclei|nucleus|membrane|cyto|cytoplasm|actin|tubulin"
)
LASER_LINES = {350, 355, 405, 440, 445, 458, 470, 488, 514, 515, 532, 543, 546, 555, 561, 568, 594, 633, 640, 647, 750}


class NotOneStack(InputError):
    """The pictures of a folder make no stack. `reason` says why in one sentence, without paths or advice."""

    def __init__(self, files: Sequence[Path], reason: str, remedy: str) -> None:
        super().__init__(files, reason, remedy)
        self.reason = reason

    def __str__(self) -> str:
        files, reason, remedy = self.args
        pattern = files[0].with_name(f"*{files[0].suffix}")
        return f'{reason}. {remedy} If the pictures are independent, give a pattern in quotes, such as "{pattern}".'


def pictures_in(folder: Path) -> list[Path]:
    """The images in natural order, without hidden files. TIFF, PNG and JPEG hide those of other formats."""
    files = [f for f in folder.iterdir() if not (is_hidden(f.name) or is_sidecar(f.name) or f.is_dir())]
    pictures, others = ([f for f in files if f.name.lower().endswith(s)] for s in (PICTURE_SUFFIXES, IMAGE_SUFFIXES))
    return sorted(pictures or others, key=lambda file: natural_key(stem_of(file.name)))


def open_folder(folder: Path, files: Sequence[Path], open_file: Callable[[Path], StoredArray]) -> StoredArray:
    """Planes become a volume, and volumes a time series. Only the headers are read."""
    counters = _counters(files)
    if not any(counter.names or counter.axis == "p" for counter in counters):
        _check_one_series(folder, files)
    parts = [open_file(file) for file in files]
    _check_alike(files, parts)
    stored = _stack(folder, files, parts, counters)
    if any(part.unconverted for part in parts):
        unconverted = _stack(folder, files, [part.unconverted or part for part in parts], counters)
        return replace(stored, unconverted=unconverted)
    return stored


def open_group(files: Sequence[Path], group: FileGroup, open_file: Callable[[Path], StoredArray]) -> StoredArray:
    """The `files` of a `group` as one picture. Refuses files that cannot be what their names were taken for."""
    parts = [open_file(file) for file in files]
    first = Image(parts[0], ImageSpec())
    remedy = "If they are separate pictures, change the grouping, or give a pattern without **."
    for file, part in zip(files, parts, strict=True):
        if part.array.shape != parts[0].array.shape:
            raise InputError(
                f"By their names, {files[0].name} and {file.name} belong to one picture, but their shapes are "
                f"{format_shape(parts[0].array.shape)} and {format_shape(part.array.shape)}. {remedy}"
            )
    # Many programs export each channel in its colour.
    is_in_colour = first.channels == 3 and first.axes.endswith("c")
    has_own = {"z": len(first.shape) == 3, "c": first.channels > 1 and not is_in_colour}
    for axis, things in (("z", "planes"), ("c", "channels")):
        if axis in group.axes and has_own[axis]:
            raise InputError(
                f"By their names, {listing([file.name for file in files], 3)} are the {things} of one picture, "
                f"but each has several {things} itself. {remedy}"
            )
    if "c" in group.axes and is_in_colour:
        parts = [replace(part, array=_Brightest(part.array), channel_names=(), attributes={}) for part in parts]
    numbers = np.arange(len(files)).reshape(group.counts)
    stored = _stack_along(files[0].parent, files, parts, group.axes, numbers, group.channel_names)
    return replace(stored, name=f"{files[0]} (with {counted(len(files) - 1, 'more file')})", files=(), ungrouped=None)


class _Brightest(LazyArray):
    """One channel that was saved in colour: the highest of the three values along the last axis."""

    def __init__(self, array: LazyArray) -> None:
        super().__init__((*array.shape[:-1], 1), array.dtype, (*array.chunks[:-1], 1))
        self._array = array

    def read_box(self, box: Box) -> np.ndarray:
        return self._array[box.slices[:-1]].max(-1, keepdims=True)


@dataclass(frozen=True)
class _Counter:
    """A part of the names that changes from file to file. `axis` is "?" if the names do not say what it counts."""

    axis: str
    values: list[float]
    #: For channels that go by words, such as DAPI: the words in order.
    names: Sequence[str] = ()


def _stack(folder: Path, files: Sequence[Path], parts: Sequence[StoredArray], counters: list[_Counter]) -> StoredArray:
    first = Image(parts[0], ImageSpec())
    own = "".join(axis for axis, n in zip(first.axes, parts[0].array.shape, strict=True) if n > 1 or axis in "yx")
    layout = _layout(files, counters, own)
    if layout is None:
        raise NotOneStack(
            files,
            f"The pictures in {folder.name}, from {files[0].name} to {files[-1].name}, do not make one stack",
            "If they count along several axes, none may be missing, and the names must say which, as in t1_z2_c1.tif.",
        )
    leading, numbers = layout
    names = next((counter.names for counter in counters if counter.names), ())
    notes = _gaps(folder, files, counters)
    if leading in ("s", "c") and "z" not in own:
        kind = "channels" if leading == "c" else "separate pictures"
        notes.append(f"By their names, the pictures in {folder} are {kind}, not planes. If not, set the axes.")
    stored = _stack_along(folder, files, parts, leading, numbers, names, notes)
    positions = set(zip(*(counter.values for counter in counters if counter.axis == "p"), strict=True))
    return replace(stored, positions=stored.positions * max(len(positions), 1))


def _stack_along(
    folder: Path,
    files: Sequence[Path],
    parts: Sequence[StoredArray],
    leading: str,
    numbers: np.ndarray,
    names: Sequence[str],
    notes: Sequence[str] = (),
) -> StoredArray:
    """The `parts` along the axes `leading`, as the array of their `numbers` has them. `names` are the channels'."""
    first = Image(parts[0], ImageSpec())
    ordered = [parts[number] for number in numbers.flat]
    stack = Stack([part.array for part in ordered], numbers.shape)
    array: LazyArray = stack
    axes = leading + first.axes
    if len(set(axes)) < len(axes):
        # Each file has an axis of the kind that the files lie along: of length 1, its own times, or colours.
        groups = {axis: [n for n, other in enumerate(axes) if other == axis] for axis in axes}
        array, axes = Regrouped(stack, list(groups.values())), "".join(groups)
    notes = list(notes)
    if "z" in leading and first.stored.voxel_size is not None:
        notes.append(f"The pictures in {folder} state no distance between planes. Give the voxel size.")
    types = sorted({str(part.array.dtype) for part in parts})
    if len(types) > 1:
        notes.append(f"The pictures in {folder} are a mixture of {listing(types)}. Their values are not rescaled.")
    if len({tuple(np.round(part.voxel_size or (), 6)) for part in parts}) > 1:
        notes.append(f"The pictures in {folder} state different voxel sizes. That of {files[0].name} is used.")
    channel_names = parts[0].channel_names
    if "c" in leading:
        of_channels = np.moveaxis(numbers, leading.index("c"), -1).reshape(-1, numbers.shape[leading.index("c")])[0]
        in_files = [name for number in of_channels for name in parts[number].channel_names]
        channel_names = names or in_files
    space = "".join(axis for axis in axes if axis in first.space)
    frame = first.frame_along(space)
    stored = replace(
        parts[0],
        array=array,
        name=str(folder),
        axes=axes,
        voxel_size=first.stored.voxel_size and frame.voxel_size,
        offset=first.stored.offset and frame.offset,
        coarser_levels=(),
        level_paths=(),
        files=[files[number].name for number in numbers] if len(leading) == 1 else (),
        notes=[*notes, *parts[0].notes],
        is_lossy=any(part.is_lossy for part in parts),
        channel_names=channel_names,
        unconverted=None,
        ungrouped=None,
    )
    return stored if array is stack else replace(stored, ungrouped=replace(stored, array=stack, axes=None))


def _check_one_series(folder: Path, files: Sequence[Path]) -> None:
    """Refuse a folder of several series, such as raw and labels, which would be shuffled into one stack."""
    stems = _counted_stems(files)
    series: dict[str, list[str]] = {}
    for file, stem in zip(files, stems, strict=True):
        series.setdefault(re.sub(r"\d+", "#", stem), []).append(file.name)
    examples = [names[0] for names in series.values()] if 1 < len(series) < len(files) else []
    commonest = Counter(stems).most_common(1)[0][0]
    examples = examples or [file.name for file, stem in zip(files, stems, strict=True) if stem == commonest]
    if len(examples) > 1:
        reason = f"{folder.name} holds more than one series of pictures ({listing(examples, 4)})"
        raise NotOneStack(files, reason, "To read it as a stack, give each series a folder of its own.")


def _check_alike(files: Sequence[Path], parts: Sequence[StoredArray]) -> None:
    shapes = [part.array.shape for part in parts]
    usual = Counter(shapes).most_common(1)[0][0]
    for file, shape in zip(files, shapes, strict=True):
        if shape != usual:
            others = f"the other pictures of its folder have {format_shape(usual)}"
            reason = f"{file.name} has the shape {format_shape(shape)}, but {others}, so they cannot be stacked"
            raise NotOneStack(files, reason, "Replace it.")


def _counted_stems(files: Sequence[Path]) -> list[str]:
    """The files' names in lower case, in which a well such as B02 has become a number."""
    stems = [without_guid(stem_of(file.name)).casefold() for file in files]
    stems = [_WELL.sub(lambda well: f"well{ord(well[1])}{well[2]}", stem) for stem in stems]
    # MetaMorph puts the name of the illumination after the number of the wavelength.
    shortened = [re.sub(r"(?<=_w\d)[^_\d][^_]*", "", stem) for stem in stems]
    return shortened if len(set(shortened)) == len(set(stems)) else stems


def _counters(files: Sequence[Path]) -> list[_Counter]:
    """What changes from name to name. Empty unless the names have one form, apart from numbers and channels."""
    stems = _counted_stems(files)
    rows = [re.findall(r"(?<![a-z])cy\d(?!\d)|[^\W\d_]+|\d+", stem) for stem in stems]
    if len(set(map(len, rows))) > 1:
        return []
    columns = list(zip(*rows, strict=True))
    words = dict(_COUNTED)
    if any(word in _COUNTED and after.isdecimal() for word, after in zip(rows[0], rows[0][1:], strict=False)):
        words |= dict.fromkeys(_SHORT_POSITION_WORDS, "p")
    words |= next((own for pattern, own in _INSTRUMENTS.items() if re.search(pattern, stems[0])), {})
    counters = []
    for word, column in zip(["", *rows[0]], columns, strict=False):
        distinct = sorted(set(column))
        if len(distinct) == 1:
            continue
        if all(map(str.isdecimal, distinct)):
            values = list(map(float, column))
            axis = words.get(word, "c" if set(values) <= LASER_LINES else "?")
            counters.append(_Counter(axis, values))
        elif any(map(_CHANNEL_WORDS.fullmatch, distinct)) and not any(map(is_named_as_labels, distinct)):
            counters.append(_Counter("c", list(map(distinct.index, column)), distinct))
        else:
            return []
    return [counter for counter in counters if len(set(counter.values)) > 1]


def _layout(files: Sequence[Path], counters: list[_Counter], own: str) -> tuple[str, np.ndarray] | None:
    """The axes that the files lie along, and an array with those axes of the files' numbers; None if they do not fit.

    `own` are the axes that each file has.
    """
    # Positions come before time, so that the frames of each position stay together.
    named = sorted((counter for counter in counters if counter.axis != "?"), key=lambda counter: counter.axis != "p")
    axes = "".join(dict.fromkeys(c.axis.replace("p", "s") for c in counters if c.axis != "?"))
    if "z" in axes and "z" in own:
        # Volumes cannot be planes, whatever they are called.
        return ("s", np.arange(len(files))) if axes == "z" and len(counters) == 1 else None
    if not axes:
        return _unnamed_layout(files, counters, own)
    # A counter without a name, such as a running number, does no harm if the named ones tell all the files apart.
    along = [np.transpose([c.values for c in named if c.axis.replace("p", "s") == axis]) for axis in axes]
    places = [np.unique(values, axis=0, return_inverse=True)[1].ravel() for values in along]
    counts = [int(place.max()) + 1 for place in places]
    if math.prod(counts) != len(files):
        return None
    numbers = np.full(counts, -1)
    numbers[tuple(places)] = np.arange(len(files))
    return (axes, numbers) if numbers.min() >= 0 else None


def _unnamed_layout(files: Sequence[Path], counters: list[_Counter], own: str) -> tuple[str, np.ndarray] | None:
    counts = [len(set(counter.values)) for counter in counters]
    if len(counts) > 1 and math.prod(counts) == len(files):
        return None
    # Names that differ only in their words have no order in depth.
    stems = _counted_stems(files)
    is_numbered = len({tuple(re.findall(r"\d+", stem)) for stem in stems}) > 1
    is_lettered = len({stem[:-2] for stem in stems}) == 1
    axis = "z" if "z" not in own and (is_numbered or is_lettered) else "s"
    return axis, np.arange(len(files))


def _gaps(folder: Path, files: Sequence[Path], counters: list[_Counter]) -> list[str]:
    notes = []
    for counter in counters:
        if counter.axis == "z" or (len(counters) == 1 and counter.axis in "s?"):
            values, first = np.unique(counter.values, return_index=True)
            steps = np.diff(values)
            if after := [files[number].name for number in first[:-1][steps > steps.min()]]:
                notes.append(f"The numbers in {folder} skip after {listing(after, 4)}, so pictures may be missing.")
    return notes
