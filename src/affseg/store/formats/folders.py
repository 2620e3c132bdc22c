"""A folder of pictures as one stack."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from affseg.errors import InputError
from affseg.geometry import format_shape
from affseg.store.formats.tiff import other_parts
from affseg.store.image import Image, ImageSpec, StoredArray
from affseg.store.lazy import Stack
from affseg.store.paths import is_hidden, listing, natural_key, stem_of

_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg")
_COUNTED = {"z": "z", "slice": "z", "plane": "z", "t": "s", "time": "s", "c": "c", "ch": "c", "channel": "c", "w": "c"}
_AS_GLOB = 'If the pictures are independent, give a pattern in quotes, such as "{}".'


def pictures_in(folder: Path) -> list[Path]:
    """In natural order, without hidden files and those of other kinds."""
    files = [f for f in folder.iterdir() if f.suffix.lower() in _SUFFIXES and not is_hidden(f.name) and not f.is_dir()]
    return sorted(files, key=lambda file: natural_key(stem_of(file.name)))


def open_folder(folder: Path, files: Sequence[Path], open_file: Callable[[Path], StoredArray]) -> StoredArray:
    """Planes become a volume, and volumes a time series. Only the headers are read."""
    is_tiff = files[0].suffix.lower() in (".tif", ".tiff")
    if len(files) == 1 or (is_tiff and other_parts(files[0]) >= {file.name for file in files}):
        return open_file(files[0])
    advice = _AS_GLOB.format(folder / f"*{files[0].suffix}")
    _check_one_series(folder, files, advice)
    parts = [open_file(file) for file in files]
    _check_alike(files, parts, advice)
    first = Image(parts[0], ImageSpec())
    numbers = _counters(files)
    leading, counts = _leading_axes(folder, files, numbers, first.axes, advice)
    notes = []
    if "z" in leading and first.stored.voxel_size is not None:
        notes.append(f"The pictures in {folder} state no distance between planes. Give the voxel size.")
    if leading in ("s", "c") and "z" not in first.axes:
        notes.append(f"By their names, the pictures in {folder} are not planes. If they are, set the axes.")
    types = sorted({str(part.array.dtype) for part in parts})
    if len(types) > 1:
        notes.append(f"The pictures in {folder} are a mixture of {listing(types)}. Their values are not rescaled.")
    return replace(
        parts[0],
        array=Stack([part.array for part in parts], counts),
        name=str(folder),
        axes=leading + first.axes,
        voxel_size=first.stored.voxel_size and first.voxel_size,
        offset=first.stored.offset and first.offset,
        coarser_levels=(),
        level_paths=(),
        files=[file.name for file in files] if len(leading) == 1 else (),
        notes=[*notes, *parts[0].notes, *_gaps(folder, files, numbers)],
        is_lossy=any(part.is_lossy for part in parts),
    )


def _check_one_series(folder: Path, files: Sequence[Path], advice: str) -> None:
    """Refuse a folder of several series, such as raw and labels, which would be shuffled into one stack."""
    stems = [stem_of(file.name).casefold() for file in files]
    series: dict[str, list[str]] = {}
    for file, stem in zip(files, stems, strict=True):
        series.setdefault(re.sub(r"\d+", "#", stem), []).append(file.name)
    examples = [names[0] for names in series.values()] if 1 < len(series) < len(files) else []
    commonest = Counter(stems).most_common(1)[0][0]
    examples = examples or [file.name for file, stem in zip(files, stems, strict=True) if stem == commonest]
    if len(examples) > 1:
        raise InputError(
            f"{folder} holds more than one series of pictures ({listing(examples, 4)}). "
            f"To read it as a stack, give each series a folder of its own. {advice}"
        )


def _check_alike(files: Sequence[Path], parts: Sequence[StoredArray], advice: str) -> None:
    shapes = [part.array.shape for part in parts]
    usual = Counter(shapes).most_common(1)[0][0]
    for file, shape in zip(files, shapes, strict=True):
        if shape != usual:
            raise InputError(
                f"{file} has the shape {format_shape(shape)}, but the other pictures of its folder have "
                f"{format_shape(usual)}, so they cannot be stacked. Replace it. {advice}"
            )


def _counters(files: Sequence[Path]) -> list[tuple[str, np.ndarray]]:
    """Each number in the names that changes from file to file, with the letters before it."""
    found = [re.findall(r"([a-z]*)[-_= ]?(\d+)", stem_of(file.name).lower()) for file in files]
    if len({len(numbers) for numbers in found}) > 1:
        return []
    columns = [(column[0][0], np.array([float(n) for _, n in column])) for column in zip(*found, strict=True)]
    return [(word, values) for word, values in columns if len(set(values)) > 1]


def _leading_axes(
    folder: Path, files: Sequence[Path], counters: list[tuple[str, np.ndarray]], own: str, advice: str
) -> tuple[str, tuple[int, ...]]:
    """The axes that the files are laid along, and their lengths."""
    letters = "".join(_COUNTED.get(word, "?") for word, _ in counters)
    counts = tuple(len(set(values)) for _, values in counters)
    is_grid = len(counts) > 1 and math.prod(counts) == len(files)
    is_named = bool(letters) and "?" not in letters and len(set(letters + own)) == len(letters + own)
    if is_named and math.prod(counts) == len(files):
        return letters, counts
    free = [axis for axis in "zs" if axis not in own]
    if is_grid or not free or (len(counts) > 1 and max(counts) < len(files) and "?" not in letters[:-1]):
        raise InputError(
            f"The pictures in {folder}, from {files[0].name} to {files[-1].name}, do not make one stack. If they count "
            f"along several axes, none may be missing, and the names must say which, as in t1_z2_c1.tif. {advice}"
        )
    return free[0], (len(files),)


def _gaps(folder: Path, files: Sequence[Path], counters: list[tuple[str, np.ndarray]]) -> list[str]:
    steps = np.diff(counters[0][1]) if len(counters) == 1 else np.ones(1)
    after = [file.name for file, step in zip(files, steps, strict=False) if step > steps.min()]
    return [f"The numbers in {folder} skip after {listing(after, 4)}, so pictures may be missing."] if after else []
