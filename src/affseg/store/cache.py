"""Arrays whose pieces are costly to decode, and the cache that lets each piece be decoded about once."""

import contextlib
import math
import shutil
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

import cachetools
import numpy as np
from numpy.typing import DTypeLike

from affseg.geometry import Box, Shape
from affseg.store.lazy import LazyArray

#: The budget of the whole process. A larger piece counts for half of it, so that even that one is cached.
MAX_CACHED_BYTES = 2**28
#: Smaller pieces cost more to look up than to decode.
_MIN_PIECE_VOXELS = 2**16

#: Returns the values of a piece, in any shape of the right size.
Decoder = Callable[[Any], np.ndarray]


class PiecewiseArray(LazyArray):
    """An array that is stored in pieces, such as compressed planes or tiles, which can only be decoded whole."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, chunks: Sequence[int]) -> None:
        super().__init__(shape, dtype, chunks)
        self._cache_key = object()
        # Threads on neighbouring blocks need the same pieces at the same time.
        self._lock = threading.Lock()

    @abstractmethod
    def decoder(self) -> AbstractContextManager[Decoder]:
        """Open whatever decoding needs. It is closed again after each read."""

    def pieces(self, box: Box) -> Iterable[tuple[Hashable, Box]]:
        """What the decoder is asked for to read `box`, and where each piece lies. By default, cells of `chunks`."""
        whole = Box.of_shape(self.shape)
        return [(cell & whole,) * 2 for cell in box.cells(self.chunks)]

    def read_box(self, box: Box) -> np.ndarray:
        values = np.zeros(box.shape, self.dtype)
        decode = None
        with self._lock, contextlib.ExitStack() as opened:
            for piece, place in self.pieces(box):
                part = place & box
                pixels = _cache.find((self._cache_key, piece), part.size)
                if pixels is None:
                    decode = decode or opened.enter_context(self.decoder())
                    pixels = decode(piece).reshape(place.shape)
                    _cache.add((self._cache_key, piece), _Entry(pixels, pixels.size - part.size, weakref.ref(self)))
                values[part.within(box)] = pixels[part.within(place)]
        return values


class CachedChunks(PiecewiseArray):
    """Another lazy array, read a whole chunk at a time."""

    def __init__(self, array: LazyArray) -> None:
        super().__init__(array.shape, array.dtype, array.chunks)
        self._array = array

    def decoder(self) -> AbstractContextManager[Decoder]:
        return contextlib.nullcontext(self._array.read_box)

    def stored_boxes(self) -> list[Box] | None:
        return self._array.stored_boxes()


def grouped_chunks(chunks: Sequence[int], shape: Sequence[int], axes: Iterable[int]) -> Shape:
    """`chunks`, multiplied along each of `axes` in turn until they are worth caching."""
    grouped = list(chunks)
    for axis in axes:
        wanted = math.ceil(_MIN_PIECE_VOXELS / math.prod(grouped))
        grouped[axis] = min(grouped[axis] * wanted, shape[axis])
    return tuple(grouped)


@dataclass
class _Entry:
    pixels: np.ndarray
    #: The voxels that are still to be read before the decoding has been used in full.
    unread: int
    owner: weakref.ref


class _Cache(cachetools.LRUCache):
    """An LRU cache that moves a piece to a temporary file if it is evicted before it was used in full.

    Blocks cut across planes, so a row of blocks needs more large planes at once than any memory holds.
    """

    def __init__(self, budget: int) -> None:
        super().__init__(budget, lambda entry: min(entry.pixels.nbytes, budget // 2))
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._room = 0
        self._spilled: dict[Hashable, tuple[int, np.dtype, Shape]] = {}

    def find(self, key: Hashable, voxels: int) -> np.ndarray | None:
        """The piece `key`, of which the caller is about to read so many `voxels`."""
        with self._lock:
            if entry := self.get(key):
                entry.unread -= voxels
                return entry.pixels
            if self._file and key in self._spilled:
                offset, dtype, shape = self._spilled[key]
                return np.memmap(self._file, dtype, "r", offset, shape)
        return None

    def add(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            self[key] = entry

    def popitem(self) -> tuple[Hashable, _Entry]:
        key, entry = super().popitem()
        if entry.unread > 0 and entry.owner() is not None:
            try:
                self._spill(key, entry.pixels)
            except OSError:
                # Without room on the disk, pieces are decoded again.
                self._close_file()
        return key, entry

    def _spill(self, key: Hashable, pixels: np.ndarray) -> None:
        if self._file is None or pixels.nbytes > self._room:
            room = shutil.disk_usage(tempfile.gettempdir()).free // 4
            if pixels.nbytes > room:
                return
            self._close_file()
            self._room = room
            self._file = tempfile.TemporaryFile(prefix="affseg-")  # noqa: SIM115 - it lasts as long as the process.
        self._room -= pixels.nbytes
        offset = self._file.seek(0, 2)
        self._file.write(np.ascontiguousarray(pixels).data)
        self._file.flush()
        self._spilled[key] = offset, pixels.dtype, pixels.shape

    def _close_file(self) -> None:
        file, self._file = self._file, None
        self._spilled.clear()
        if file:
            with contextlib.suppress(OSError):
                file.close()


_cache = _Cache(MAX_CACHED_BYTES)
