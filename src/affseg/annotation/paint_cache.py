"""A write-back cache that lets napari paint on a zarr array at the speed of numpy."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from affseg.geometry import Box, Shape
from affseg.ops.labels import box_around
from affseg.store.formats.read_errors import reading
from affseg.store.lazy import expand_ellipsis
from affseg.store.zarr_read import path_of, stored_boxes

_MEMORY_BUDGET = 2**28

_Change = tuple[Box, np.ndarray]


class PaintCache:
    """An array-like over `stored`. Writes stay in memory until `flush`, and any thread may read or flush.

    Every edit passes through `__setitem__`, undo and redo included, for which napari itself sends no event.
    """

    def __init__(self, stored: Any, on_edit: Callable[[Box, np.ndarray], object]) -> None:
        """`on_edit` receives the box around the voxels that an edit changed, over all axes, and their new values."""
        self._stored, self._on_edit, self._folder = stored, on_edit, path_of(stored)
        self.shape: Shape = stored.shape
        self.dtype, self.ndim, self.size = stored.dtype, stored.ndim, stored.size
        self._grid: Shape = stored.chunks
        self._whole = Box.of_shape(self.shape)
        self._occupied = set(stored_boxes(stored) or ())
        self._chunks: dict[Box, np.ndarray] = {}
        self._unsaved: set[Box] = set()
        self._first_plane: np.ndarray | None = None
        self._lock, self._flushing = threading.RLock(), threading.Lock()

    def __getitem__(self, index: Any) -> np.ndarray:
        with self._lock:
            if isinstance(index, int) and index == 0:
                return self._live_first_plane()
            if points := self._as_points(index):
                values = np.zeros(points[0].shape, self.dtype)
                for cell, chosen, local in self._by_chunk(points):
                    values[chosen] = self._chunk(cell)[local]
                return values
            box, rest = self._as_box(index)
            return self._read(box)[rest]

    def __setitem__(self, index: Any, values: Any) -> None:
        with self._lock:
            points = self._as_points(index)
            change = self._write_points(points, values) if points else self._write_box(*self._as_box(index), values)
            if change and self._first_plane is not None and change[0].start[0] == 0:
                part = change[0] & Box.of_shape(self._first_plane.shape)
                self._first_plane[part.slices] = self._read(part)
            # Within the lock, so that whoever finds the edit unsaved also finds what has been noted about it.
            if change:
                self._on_edit(*change)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> np.ndarray:
        """A layer that napari duplicates gets the values as they are now, and no tie to the project."""
        return self[...]

    def stored_boxes(self) -> list[Box]:
        with self._lock:
            return list(self._occupied)

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def flush(self) -> None:
        with self._flushing:
            self.save(self.unsaved())

    def unsaved(self) -> dict[Box, np.ndarray]:
        """The changed chunks as they are now. Later strokes go to copies of them."""
        with self._lock:
            chunks = {cell: self._chunks[cell] for cell in self._unsaved}
            for chunk in chunks.values():
                chunk.flags.writeable = False
            return chunks

    def save(self, chunks: Mapping[Box, np.ndarray]) -> None:
        """Write the chunks from `unsaved`, one at a time. Painting may continue meanwhile, but no other saving."""
        for cell, chunk in chunks.items():
            self._stored[(cell & self._whole).slices] = chunk
            with self._lock:
                if self._chunks.get(cell) is chunk:
                    self._unsaved.discard(cell)

    def write_unsaved(self, copy: Any) -> None:
        """Bring a copy of the stored array up to date."""
        for cell, chunk in self.unsaved().items():
            copy[(cell & self._whole).slices] = chunk

    def _live_first_plane(self) -> np.ndarray:
        """napari reads `data[0]` at every touch of the brush, only for its type. Like numpy, this copies nothing."""
        if self._first_plane is None:
            self._first_plane = self._read(Box.of_shape((1, *self.shape[1:])))
        view = self._first_plane[0]
        view.flags.writeable = False
        return view

    def _write_points(self, points: list[np.ndarray], values: Any) -> _Change | None:
        values = np.broadcast_to(np.asarray(values, self.dtype), points[0].shape)
        changed = np.zeros(values.shape, bool)
        for cell, chosen, local in self._by_chunk(points):
            changed[chosen] = self._chunk(cell)[local] != values[chosen]
            if changed[chosen].any():
                self._writable(cell)[local] = values[chosen]
        if not changed.any():
            return None
        start, stop = zip(*((int(p[changed].min()), int(p[changed].max()) + 1) for p in points), strict=True)
        return Box(start, stop), values[changed]

    def _write_box(self, box: Box, rest: tuple[Any, ...], values: Any) -> _Change | None:
        """napari writes back the whole box around a brush or a fill, of which most chunks may be as they were."""
        before = self._read(box)
        after = before.copy()
        after[rest] = values
        changed = after != before
        if (around := box_around(changed, box)) is None:
            return None
        for cell, in_cell, in_box in self._chunks_in(box):
            if changed[in_box].any():
                self._writable(cell)[in_cell] = after[in_box]
        return around, after[changed]

    def _read(self, box: Box) -> np.ndarray:
        values = np.zeros(box.shape, self.dtype)
        for cell, in_cell, in_box in self._chunks_in(box):
            if cell in self._occupied:
                values[in_box] = self._chunk(cell)[in_cell]
        return values

    def _chunks_in(self, box: Box) -> Iterator[tuple[Box, tuple[slice, ...], tuple[slice, ...]]]:
        """Each chunk that `box` meets, with the slices that cut their overlap from the chunk and from the box."""
        for overlap in itertools.product(*map(_overlaps, box.start, box.stop, self._grid)):
            start, stop, in_cell, in_box = zip(*overlap, strict=True)
            yield Box(start, stop), in_cell, in_box

    def _chunk(self, cell: Box) -> np.ndarray:
        if (chunk := self._chunks.pop(cell, None)) is None:
            inside = cell & self._whole
            chunk = self._load(inside) if cell in self._occupied else np.zeros(inside.shape, self.dtype)
            if len(self._chunks) * cell.size * self.dtype.itemsize > _MEMORY_BUDGET:
                self._chunks.pop(next((old for old in self._chunks if old not in self._unsaved), cell), None)
        # Put back at the end, so that the dictionary runs from the least to the most recently used.
        self._chunks[cell] = chunk
        return chunk

    def _load(self, box: Box) -> np.ndarray:
        with reading(f"The painting in {self._folder}"):
            return self._stored[box.slices]

    def _writable(self, cell: Box) -> np.ndarray:
        if not (chunk := self._chunk(cell)).flags.writeable:
            chunk = self._chunks[cell] = chunk.copy()
        self._unsaved.add(cell)
        self._occupied.add(cell)
        return chunk

    def _as_points(self, index: Any) -> list[np.ndarray] | None:
        """The coordinates, if `index` lists single voxels. They may lie too far apart to read the box around them."""
        parts = _parts(index)
        if len(parts) != self.ndim or not all(map(_is_coordinate, parts)) or not any(map(np.ndim, parts)):
            return None
        return [_wrapped(along, n) for along, n in zip(np.broadcast_arrays(*parts), self.shape, strict=True)]

    def _by_chunk(self, points: list[np.ndarray]) -> Iterator[tuple[Box, np.ndarray, tuple[np.ndarray, ...]]]:
        counts = [-(-n // size) for n, size in zip(self.shape, self._grid, strict=True)]
        numbers = np.ravel_multi_index([p // size for p, size in zip(points, self._grid, strict=True)], counts)
        for number in np.unique(numbers):
            cell = Box.at(np.multiply(np.unravel_index(number, counts), self._grid), self._grid)
            chosen = numbers == number
            yield cell, chosen, tuple(p[chosen] - start for p, start in zip(points, cell.start, strict=True))

    def _as_box(self, index: Any) -> tuple[Box, tuple[Any, ...]]:
        """The box that `index` spans, and the index that is left to apply to it."""
        parts = expand_ellipsis(_parts(index), self.ndim)
        if len(parts) > self.ndim:
            raise IndexError(f"Too many indices for an array with {self.ndim} axes")
        start, stop, rest = zip(*map(_span, parts, self.shape), strict=True)
        return Box(start, stop), rest


def _parts(index: Any) -> list[Any]:
    """One index for each axis that `index` names. Lists become arrays, and masks become coordinates."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list | np.ndarray):
            array = np.asarray(part)
            parts += array.nonzero() if array.dtype == bool else [array.astype(int, copy=False)]
        else:
            parts.append(part)
    return parts


def _is_coordinate(part: Any) -> bool:
    return isinstance(part, int | np.integer | np.ndarray)


def _span(part: Any, length: int) -> tuple[int, int, Any]:
    """The start and stop of what `part` picks along one axis, and the index that picks it from between them."""
    if isinstance(part, slice):
        picked = range(length)[part]
        low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
        return low, high + 1, slice(None, None, picked.step)
    along = _wrapped(np.asarray(part), length)
    low, high = (int(along.min()), int(along.max())) if along.size else (0, -1)
    return low, high + 1, along - low


def _overlaps(start: int, stop: int, size: int) -> Iterator[tuple[int, int, slice, slice]]:
    """`PaintCache._chunks_in` along one axis, whose chunks have this `size`."""
    for first in range(start - start % size, stop, size):
        low, high = max(first, start), min(first + size, stop)
        yield first, first + size, slice(low - first, high - first), slice(low - start, high - start)


def _wrapped(coordinates: np.ndarray, length: int) -> np.ndarray:
    if coordinates.size and not -length <= coordinates.min() <= coordinates.max() < length:
        raise IndexError(f"An index is out of bounds for an axis of size {length}")
    return coordinates % length
