"""Reading TIFF: plain, ImageJ and OME. Inside a file, `/1` is its second image and `/1/2` a level of that."""

import functools
import operator
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr

from affseg.errors import InputError
from affseg.store import limits
from affseg.store.formats.file_array import MAX_CACHED_BYTES, FileArray, cached
from affseg.store.formats.read_errors import reading
from affseg.store.formats.tiff_metadata import channel_names, metadata_from_tiff, own_attributes
from affseg.store.formats.tree import Key
from affseg.store.image import StoredArray
from affseg.store.lazy import Stack
from affseg.store.paths import listing

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DESCRIPTION = 270
_JPEG = (tifffile.COMPRESSION.OJPEG, tifffile.COMPRESSION.JPEG)


def tiff_images(path: Path) -> list[Key]:
    """The inner paths of the images in a file."""
    with reading(f"The TIFF {path}"), tifffile.TiffFile(path) as file:
        numbers = _image_numbers(file)
        return [()] if len(numbers) == 1 or _is_written_by_plane(file) else [(str(n),) for n in numbers]


def other_parts(path: Path) -> set[str]:
    """The names of the files over which an OME-TIFF is spread, if it is."""
    with reading(f"The TIFF {path}"), tifffile.TiffFile(path) as file:
        is_spread = file.is_ome and file.series[0].is_multifile
        return {page.parent.filename for page in file.series[0] if page is not None} if is_spread else set()


def open_tiff(path: Path, inner: Key = ()) -> StoredArray:
    with reading(f"The TIFF {path}"), tifffile.TiffFile(path) as file:
        _check_chain(file)
        if not inner and _is_written_by_plane(file):
            planes = [_array(path, file, number, 0) for number in range(len(file.series))]
            stated = metadata_from_tiff(file, 0)
            return replace(stated, axes=f"?{stated.axes}").attach(Stack(planes, (len(planes),)), str(path))
        number, level = _choose(path, file, inner)
        series = file.series[number]
        stated = metadata_from_tiff(file, number)
        arrays = [_array(path, file, number, n) for n in range(level, len(series.levels))]
        if level:
            factors = np.round(np.divide(series.shape, arrays[0].shape))
            stated = replace(stated, size=(factors * (stated.size or 1)).tolist())
        name = str(path.joinpath(*inner))
        return stated.attach(
            arrays[0],
            name,
            attributes=own_attributes(file),
            channel_names=channel_names(file, number),
            coarser_levels=arrays[1:],
            level_paths=[name, *(str(path / f"{number}/{n}") for n in range(level + 1, len(series.levels)))],
            is_lossy=series.keyframe.compression in _JPEG,
        )


def _image_numbers(file: tifffile.TiffFile) -> list[int]:
    """The series that are not thumbnails."""
    return [n for n, series in enumerate(file.series) if not series.keyframe.is_reduced] or [0]


def _is_written_by_plane(file: tifffile.TiffFile) -> bool:
    """Whether the file is a stack that was written in a loop, and so has one series for each plane."""
    kinds = {(series.shape, series.dtype, len(series)) for series in file.series}
    return not file.is_ome and len(file.series) > 1 and len(kinds) == 1 and len(file.series[0]) == 1


def _choose(path: Path, file: tifffile.TiffFile, inner: Key) -> tuple[int, int]:
    numbers = _image_numbers(file)
    choices = {(str(n), str(level)): (n, level) for n in numbers for level in range(len(file.series[n].levels))}
    wanted = (str(numbers[0]),) if not inner and len(numbers) == 1 else inner
    wanted = (*wanted, "0") if len(wanted) == 1 else wanted
    if wanted in choices:
        return choices[wanted]
    names = listing([f"{n} ({file.series[n].name})" if file.series[n].name else str(n) for n in numbers])
    fault = f"{path.joinpath(*inner)} does not exist. {path} contains" if inner else f"{path} contains several images"
    raise InputError(f"{fault}: {names}. Name one: {path / str(numbers[0])}")


def _check_chain(file: tifffile.TiffFile) -> None:
    """Refuse a truncated file, of which tifffile would log a line and return the planes that it has."""
    promised = (file.imagej_metadata or {}).get("images", 0)
    if not file.pages or promised > file.series[0].size // file.series[0].keyframe.size:
        raise ValueError(f"it ends before its {promised or 'first'} planes do")
    if _DESCRIPTION in _tag_codes(file) and _DESCRIPTION not in file.pages.first.tags:
        raise ValueError("its description is cut off")
    end = file.pages.next_page_offset
    # ScanImage and LSM files past 2 and 4 GB have offsets that wrap around.
    if end is not None and not (file.is_scanimage or file.is_lsm):
        file.filehandle.seek(end)
        if struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0]:
            raise ValueError(f"it breaks off after {len(file.pages)} planes")


def _tag_codes(file: tifffile.TiffFile) -> list[int]:
    """The tags that the first page lists, among them any that tifffile dropped as unreadable."""
    form, handle = file.tiff, file.filehandle
    handle.seek(file.pages.first.offset)
    (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
    return [struct.unpack_from(f"{form.byteorder}H", handle.read(form.tagsize))[0] for _ in range(count)]


def _array(path: Path, file: tifffile.TiffFile, number: int, level: int) -> FileArray:
    series = file.series[number].levels[level]
    limits.check_shape(str(path), series.shape)
    return FileArray(path, series.shape, series.dtype, _loader(path, series, {"series": number, "level": level}))


def _loader(path: Path, series: Any, which: dict[str, Any]) -> Callable[[], Any]:
    start = None if series.is_multifile else series.dataoffset
    if start is not None:
        if start + series.nbytes > path.stat().st_size:
            raise ValueError("it is shorter than its planes")
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        return functools.partial(np.memmap, path, dtype, "r", start, series.shape)
    limits.check_chunks(str(path), series.keyframe.chunks, series.dtype.itemsize)
    for page in series:
        if page is None:
            raise ValueError("some of its planes, or the files that hold them, are missing")
        if max(map(operator.add, page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
            raise ValueError("it is shorter than its planes")
    if series.nbytes <= MAX_CACHED_BYTES // 2:
        return cached(lambda: tifffile.imread(path, **which))
    return functools.cache(lambda: zarr.open_array(tifffile.imread(path, aszarr=True, **which), mode="r"))
