"""The array in one file, and an LRU cache for pictures that can only be decoded whole."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
from numpy.typing import DTypeLike

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store.formats.read_errors import reading
from affseg.store.lazy import LazyArray, plane_chunks

#: The most that one entry counts for, so that even a larger picture is cached. The cache holds twice as much.
MAX_CACHED_BYTES = 2**28

# One budget for the process, however many files are open.
_cache: Any = cachetools.LRUCache(2 * MAX_CACHED_BYTES, lambda pixels: min(pixels.nbytes, MAX_CACHED_BYTES))
_cache_lock = threading.Lock()


class FileArray(LazyArray):
    """The array in one file. `load` gives an array-like for each read, so that no file is held open between them."""

    def __init__(self, file: Path, shape: Sequence[int], dtype: DTypeLike, load: Callable[[], Any]) -> None:
        super().__init__(shape, dtype, plane_chunks(shape))
        self._file, self._load, self._version = file, load, _version(file)

    def read_box(self, box: Box) -> np.ndarray:
        with reading(str(self._file)):
            if _version(self._file) != self._version:
                raise InputError(f"{self._file} has changed since it was opened. Open it again.")
            return np.array(self._load()[box.slices])


def cached(decode: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    """`decode`, run again only after its result was evicted."""
    return cachetools.cached(_cache, key=lambda: decode, lock=_cache_lock)(decode)


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
