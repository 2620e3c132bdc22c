"""A zarr array on the disk, whose file names show which parts are empty."""

import functools
import itertools
import math
import operator
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr

from affseg.geometry import Box
from affseg.store.formats.read_errors import check_still_there, reading
from affseg.store.lazy import LazyArray

#: A read of fewer chunks is left to zarr.
_MIN_LISTED_CHUNKS = 64


class FolderArray(LazyArray):
    """A zarr array whose large reads first check which chunks exist, since zarr is slow to find one absent."""

    def __init__(self, array: zarr.Array, folder: Path) -> None:
        super().__init__(array.shape, array.dtype, array.chunks)
        self._array, self._folder = array, folder
        self._grid = array.shards or array.chunks
        self._metadata_file = folder / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")

    def read_box(self, box: Box) -> np.ndarray:
        with reading(f"Part of {self._folder}"):
            values = self._read(box)
            check_still_there(self._metadata_file)
        return values

    def _read(self, box: Box) -> np.ndarray:
        spans = self._spans(box)
        if math.prod(map(len, spans)) < _MIN_LISTED_CHUNKS:
            return np.asarray(self._array[box.slices])
        key_of = self._array.metadata.encode_chunk_key
        present = (place for place in itertools.product(*spans) if _may_exist(f"{self._folder}/{key_of(place)}"))
        parts = [self._cell(place) & box for place in present]
        # Where most are there, one read is quicker, since it decodes them side by side.
        around = functools.reduce(operator.or_, parts) if parts else box
        if math.prod(map(len, self._spans(around))) < 3 * len(parts):
            parts = [around]
        if parts == [box]:
            return np.asarray(self._array[box.slices])
        values = np.full(box.shape, self._array.fill_value or 0, self.dtype)
        for part in parts:
            values[part.within(box)] = self._array[part.slices]
        return values

    def stored_boxes(self) -> list[Box] | None:
        """Boxes outside which the array is 0; None if its absent chunks stand for another value."""
        if self._array.fill_value:
            return None
        keys = [re.sub(r"^c[./]", "", file) for file in _files_in(self._folder, self.ndim)]
        check_still_there(self._metadata_file)
        places = (re.split(r"[./]", key) for key in keys if re.fullmatch(r"\d+([./]\d+)*", key))
        return [self._cell(tuple(map(int, place))) for place in places if len(place) == self.ndim]

    def _spans(self, box: Box) -> list[range]:
        return [range(a // n, -(-b // n)) for a, b, n in zip(box.start, box.stop, self._grid, strict=True)]

    def _cell(self, place: tuple[int, ...]) -> Box:
        return Box.at(map(operator.mul, place, self._grid), self._grid)


def _files_in(folder: Path, deepest: int) -> Iterator[str]:
    """The relative paths of the files below `folder`. Links are followed, so `deepest` ends any cycle."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        parts = Path(parent).relative_to(folder).parts
        if len(parts) >= deepest:
            folders.clear()
        yield from ("/".join((*parts, name)) for name in names)


def _may_exist(file: str) -> bool:
    """Whether `file` may exist. If `lstat` fails for another reason, reading the file will report it."""
    try:
        os.lstat(file)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True
