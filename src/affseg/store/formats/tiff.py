"""Reading TIFF: plain, ImageJ, OME, and the kinds that microscopes and slide scanners write."""

import contextlib
import itertools
import math
import operator
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from affseg.geometry import Box
from affseg.store import limits
from affseg.store.cache import Decoder, grouped_chunks
from affseg.store.formats import colours, tiff_metadata
from affseg.store.formats.file_array import CompressedArray, mapped_array
from affseg.store.formats.read_errors import reading
from affseg.store.formats.scenes import Scene, SceneFile
from affseg.store.lazy import Cropped, LazyArray, Stack, with_unit_axes
from affseg.store.paths import natural_key

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DESCRIPTION = 270
_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG)
#: What tifffile calls the pictures that slide scanners store beside the slide.
_PREVIEWS = ("Thumbnail", "Label", "Macro", "Map", "Overview", "Probability")
#: The writers in whose files a palette is a LUT over measured values.
_MICROSCOPY = {"imagej", "ome", "lsm", "stk", "metaseries", "fluoview", "micromanager", "nih", "sis"}
_MAX_LIKELY_CHANNELS = 4
_MICROMANAGER_TAG_BYTES = 162


class TiffFile(SceneFile):
    """With `whole_data_set`, a file stands for the stage positions in its sibling files too."""

    def __init__(self, path: Path, *, whole_data_set: bool = False) -> None:
        super().__init__(path)
        self._whole_data_set = whole_data_set
        self._file = tifffile.TiffFile(path)
        if self._file.is_mmstack and not _has_micromanagers_layout(self._file):
            self._file.close()
            self._file = tifffile.TiffFile(path, is_mmstack=False)

    def close(self) -> None:
        self._file.close()

    def file_names(self) -> set[str]:
        """The names of the files over which the first image is spread."""
        _check_chain(self._file)
        return {page.parent.filename for page in self._file.series[0] if page is not None}

    def titles(self) -> dict[int, str]:
        _check_chain(self._file)
        titles = {n: series.name for n, series in enumerate(self._file.series) if not _is_preview(series)}
        return titles or {0: ""}

    def has_scene(self, number: int) -> bool:
        return number < len(self._file.series)

    def joined(self) -> Scene | None:
        """A stack that was written in a loop has a series for each plane. Other series may be anything."""
        if self._file.is_micromanager:
            return super().joined()
        all_series = self._file.series
        kinds = {(series.shape, series.dtype, len(series)) for series in all_series}
        if self._file.is_ome or len(kinds) > 1 or len(all_series[0]) > 1:
            return None
        planes = Stack([_array(self.path, series) for series in all_series], [len(all_series)])
        first = self._as_stored(0)
        return self._as_shown(replace(first, levels=[planes], axes="?" + first.axes), all_series[0])

    def scene(self, number: int) -> Scene:
        series = self._file.series[number]
        scene = self._as_stored(number)
        if "R" in series.axes and series.is_multifile and not self._whole_data_set:
            scene = replace(scene, levels=[self._own_positions(series, scene.levels[0])])
        return self._as_shown(scene, series)

    def _as_stored(self, number: int) -> Scene:
        series = self._file.series[number]
        axes = tiff_metadata.axes_of(series)
        calibration, notes = ({}, []) if _is_preview(series) else tiff_metadata.calibration_of(self._file, number)
        if axes == "cyx" and series.shape[0] > _MAX_LIKELY_CHANNELS:
            count = series.shape[0]
            notes.append(f"{self.path.name} says it has {count} channels. If they are planes, set the axes to zyx.")
        return Scene(
            [_array(self.path, level) for level in series.levels],
            axes,
            calibration,
            tiff_metadata.channel_names(self._file, number),
            notes,
            tiff_metadata.own_attributes(self._file) or {},
            is_lossy=series.keyframe.compression in _JPEG,
        )

    def _own_positions(self, series: Any, array: LazyArray) -> LazyArray:
        """Only this file's stage positions. Otherwise a glob would count each once for every file."""
        axis = series.axes.index("R")
        is_own = np.reshape([page.parent.filename == self._file.filename for page in series], _page_axes(series))
        own = np.nonzero(is_own)[axis]
        slices = [slice(own.min(), own.max() + 1) if n == axis else slice(None) for n in range(array.ndim)]
        return Cropped(array, Box.of_slices(slices, array.shape))

    def _as_shown(self, scene: Scene, series: Any) -> Scene:
        page = series.keyframe
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and page.samplesperpixel == 1:
            is_lut = bool(self._file.flags & _MICROSCOPY)
            return colours.through_palette(scene, self.path.name, _palette(page), is_lut=is_lut)
        axis = series.axes.find("S") - len(series.axes)
        if "S" in series.axes and scene.axes[axis] == "c":
            axis += len(scene.axes)
            if page.photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel == 4 and page.dtype.kind == "u":
                return colours.from_cmyk(scene, axis)
            if _has_alpha(page, scene.levels[0], axis):
                scene = colours.without_alpha(scene, axis, page.samplesperpixel - 1)
        # Without the tag, tifffile reports white as zero too.
        if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
            if page.dtype.kind in "bu":
                return colours.inverted(scene, self.path.name, 2**page.bitspersample - 1)
            note = f"{self.path.name} asks viewers to show it inverted, with white as 0. The stored values are read."
            return replace(scene, notes=[*scene.notes, note])
        return scene


def written_attributes(path: Path) -> dict[str, Any] | None:
    """The attributes of a TIFF as we wrote it. None for any other file, even one that Fiji saved from ours."""
    with reading(str(path)), tifffile.TiffFile(path) as file:
        is_ours = len(file.series) == 1 and file.pages.first.software.startswith("tifffile")
        return tiff_metadata.own_attributes(file) if is_ours else None


def _has_micromanagers_layout(file: tifffile.TiffFile) -> bool:
    """tifffile takes it on trust that each plane but the first follows its tags, where Micro-Manager puts it."""
    return all(page.dataoffsets[0] == page.offset + _MICROMANAGER_TAG_BYTES for page in file.pages[1:2])


def _is_preview(series: Any) -> bool:
    return series.keyframe.is_reduced or (series.name in _PREVIEWS and series.kind not in ("ome", "shaped"))


def _palette(page: Any) -> np.ndarray:
    """(entries, RGB). TIFF holds 16 bits a colour, of which some writers fill the lower 8, and most the upper."""
    palette = page.colormap.T
    if page.bitspersample > 8:
        return palette
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)


def _has_alpha(page: Any, array: LazyArray, axis: int) -> bool:
    """Whether the last sample of each pixel is its opacity."""
    if tuple(page.extrasamples) not in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)):
        return False
    if not page.software.startswith("tifffile"):
        return True
    # tifffile calls the last of any four channels alpha, so the values must look like it: constant, or mostly extreme.
    middle = Box.around(Box.of_shape(array.shape).centre, [min(n, 512) for n in array.chunks])
    index: list[Any] = list(middle.slices)
    index[axis] = -1
    values = array[tuple(index)]
    opaque = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    is_constant = values.min() == values.max() != 0
    return bool(is_constant or ((values == opaque).any() and np.isin(values, (0, opaque)).mean() > 0.5))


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


def _array(path: Path, series: Any) -> LazyArray:
    limits.check_shape(str(path), series.shape)
    if not series.is_multifile and series.dataoffset is not None and series.transform is None:
        return mapped_array(path, series.dataoffset, series.shape, series.dtype.newbyteorder(series.parent.byteorder))
    return with_unit_axes(_Pages(path, series), series.shape)


def _page_axes(series: Any) -> tuple[int, ...]:
    """The lengths of the first axes of a series, along which its pages lie."""
    counts = itertools.accumulate(series.shape, operator.mul, initial=1)
    return series.shape[: list(counts).index(series.size // series.keyframe.size)]


def _pages_of(series: Any) -> list[Any]:
    """The pages in C order. NDTiff's named positions are sorted, as its own reader sorts them, and not as acquired."""
    names = tiff_metadata.ndtiff_names(series, "position")
    if len(names) < 2:
        return list(series)
    order = sorted(range(len(names)), key=lambda position: natural_key(names[position]))
    numbers = np.arange(len(series)).reshape(_page_axes(series)).take(order, series.axes.index("R"))
    return [series[number] for number in numbers.ravel().tolist()]


class _Pages(CompressedArray):
    """The pages of a series, each (separate samples, depth, rows, columns, interleaved samples), read by segment."""

    def __init__(self, path: Path, series: Any) -> None:
        self._pages, self._transform = _pages_of(series), series.transform
        for page in self._pages:
            if page is None or (series.kind == "mmstack" and not page.databytecounts[0]):
                raise ValueError("some of its planes, or the files that hold them, are missing")
            if max(map(operator.add, page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
                raise ValueError("it is shorter than its planes")
        first = series.keyframe
        # A JPEG's decoder is chosen by the file's bytes, and so must be made while that is open.
        self._decode_segment = first.decode
        _, _, rows, columns, samples = first.shaped
        if first.is_tiled:
            self._segment = (1, first.tiledepth, first.tilelength, first.tilewidth, samples)
        else:
            self._segment = (1, 1, min(first.rowsperstrip, rows), columns, samples)
        self._counts = [math.ceil(n / length) for n, length in zip(first.shaped, self._segment, strict=True)]
        leading = _page_axes(series)
        chunks = [1] * len(leading) + list(grouped_chunks(self._segment, first.shaped, axes=[3, 2]))
        super().__init__(path, (*leading, *first.shaped), series.dtype, chunks)

    @contextlib.contextmanager
    def decoder(self) -> Iterator[Decoder]:
        yield self._decode

    def _decode(self, piece: Box) -> np.ndarray:
        page = self._pages[np.ravel_multi_index((0, *piece.start[:-5]), (1, *self.shape[:-5]))]
        tables = {"jpegtables": page.jpegtables, "jpegheader": page.keyframe.jpegheader}
        box = Box(piece.start[-5:], piece.stop[-5:])
        values = np.full(box.shape, page.keyframe.nodata, self.dtype)
        with Path(page.parent.filehandle.path).open("rb") as file:
            for cell in box.cells(self._segment):
                number = int(np.ravel_multi_index(tuple(np.floor_divide(cell.start, self._segment)), self._counts))
                # A segment that was never written has no offset.
                if page.dataoffsets[number] and page.databytecounts[number]:
                    file.seek(page.dataoffsets[number])
                    segment = self._decode_segment(file.read(page.databytecounts[number]), number, **tables)[0]
                    part = cell & box
                    pixels = segment[None][part.within(cell)]
                    values[part.within(box)] = self._transform(pixels) if self._transform else pixels
        return values
