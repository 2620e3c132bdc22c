"""Pictures that can only be decoded whole: they are read when first indexed, and the latest are kept."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store.formats.read_errors import reading
from affseg.store.lazy import LazyArray, plane_chunks

#: What all decoded pictures together may keep in memory, beyond the latest.
MAX_KEPT_BYTES = 2**28

_kept: OrderedDict[object, np.ndarray] = OrderedDict()
_keeping = threading.Lock()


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


def kept(decode: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    """`decode`, run again only if other pictures have pushed its result out."""

    def load() -> np.ndarray:
        with _keeping:
            pixels = _kept.get(load)
        pixels = decode() if pixels is None else pixels
        with _keeping:
            _kept[load] = pixels
            _kept.move_to_end(load)
            excess = sum(other.nbytes for other in _kept.values()) - pixels.nbytes - MAX_KEPT_BYTES
            while excess > 0:
                excess -= _kept.popitem(last=False)[1].nbytes
        return pixels

    return load


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
