"""The array in one file. No file is held open between reads, and one that changes is refused."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store import limits
from affseg.store.cache import Decoder, PiecewiseArray
from affseg.store.formats.read_errors import reading
from affseg.store.lazy import LazyArray, plane_chunks


class FileArray(LazyArray):
    """An array of which any box is cheap to read. `load` gives an array-like, such as a memory map, for each read."""

    def __init__(
        self, file: Path, shape: Sequence[int], dtype: DTypeLike, load: Callable[[], Any], chunks: Sequence[int] = ()
    ) -> None:
        limits.check_shape(str(file), shape)
        super().__init__(shape, dtype, chunks or plane_chunks(shape))
        self._file, self._load = OpenedFile(file), load

    def read_box(self, box: Box) -> np.ndarray:
        with self._file.reading():
            return np.array(self._load()[box.slices])


class CompressedArray(PiecewiseArray):
    """An array in a file, in pieces of the shape `chunks`."""

    def __init__(self, file: Path, shape: Sequence[int], dtype: DTypeLike, chunks: Sequence[int]) -> None:
        limits.check_shape(str(file), shape)
        super().__init__(shape, dtype, chunks)
        limits.check_chunks(str(file), self.chunks, self.dtype.itemsize)
        self._file = OpenedFile(file)

    def read_box(self, box: Box) -> np.ndarray:
        with self._file.reading():
            return super().read_box(box)


class WholeFileArray(CompressedArray):
    """An array that `decode` can only return whole."""

    def __init__(self, file: Path, shape: Sequence[int], dtype: DTypeLike, decode: Callable[[], np.ndarray]) -> None:
        super().__init__(file, shape, dtype, shape)
        self._decode = decode

    def decoder(self) -> AbstractContextManager[Decoder]:
        return contextlib.nullcontext(lambda _: self._decode())


class OpenedFile:
    """A file as it was when its header was read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = version_of(path)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with reading(str(self.path)):
            if version_of(self.path) != self._version:
                raise InputError(f"{self.path} has changed since it was opened. Open it again.")
            yield


def mapped_array(file: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> FileArray:
    """The uncompressed array in C order that starts at byte `offset` of `file`."""
    array = FileArray(file, shape, dtype, lambda: np.memmap(file, dtype, "r", offset, tuple(shape)))
    if offset + array.size * array.dtype.itemsize > file.stat().st_size:
        raise ValueError("it is shorter than its planes")
    return array


def version_of(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
