"""A write-back cache that lets napari paint on a zarr array at the speed of numpy."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from affseg.geometry import Box, Shape
from affseg.store.zarr_read import stored_boxes

_MEMORY_BUDGET = 2**28


class PaintCache:
    """An array-like over `stored`. Writes stay in memory until `flush`, and any thread may read or flush.

    Every edit passes through `__setitem__`, undo and redo included, for which napari itself sends no event.
    """

    def __init__(self, stored: Any, on_edit: Callable[[Box, np.ndarray], object]) -> None:
        """`on_edit` is given a box around each change, over all the array's axes, and the new values."""
        self._stored, self._on_edit = stored, on_edit
        self.shape: Shape = stored.shape
        self.dtype, self.ndim, self.size = stored.dtype, stored.ndim, stored.size
        self._grid: Shape = stored.chunks
        self._whole = Box.of_shape(self.shape)
        self._occupied = set(stored_boxes(stored) or ())
        self._chunks: dict[Box, np.ndarray] = {}
        self._unsaved: set[Box] = set()
        self._lock, self._flushing = threading.RLock(), threading.Lock()

    def __getitem__(self, index: Any) -> np.ndarray:
        with self._lock:
            if points := self._as_points(index):
                values = np.zeros(points[0].shape, self.dtype)
                for cell, chosen, local in self._by_chunk(points):
                    values[chosen] = self._chunk(cell)[local]
                return values
            box, rest = self._as_box(index)
            return self._read(box)[rest]

    def __setitem__(self, index: Any, values: Any) -> None:
        values = np.asarray(values, self.dtype)
        with self._lock:
            if points := self._as_points(index):
                if not points[0].size:
                    return
                for cell, chosen, local in self._by_chunk(points):
                    self._writable(cell)[local] = np.broadcast_to(values, points[0].shape)[chosen]
                box = Box(tuple(int(p.min()) for p in points), tuple(int(p.max()) + 1 for p in points))
            else:
                box, rest = self._as_box(index)
                before = self._read(box)
                after = before.copy()
                after[rest] = values
                values = after[after != before]
                for cell in box.cells(self._grid):
                    part = cell & box
                    self._writable(cell)[part.within(cell)] = after[part.within(box)]
        self._on_edit(box, values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def stored_boxes(self) -> list[Box]:
        with self._lock:
            return list(self._occupied)

    def flush(self) -> None:
        """Write the changed chunks, each atomically. Painting goes on meanwhile."""
        with self._flushing:
            with self._lock:
                cells = list(self._unsaved)
            for cell in cells:
                with self._lock:
                    content = self._chunks[cell].copy()
                self._stored[(cell & self._whole).slices] = content
                with self._lock:
                    if np.array_equal(content, self._chunks[cell]):
                        self._unsaved.discard(cell)

    def _read(self, box: Box) -> np.ndarray:
        values = np.zeros(box.shape, self.dtype)
        for cell in self._occupied.intersection(box.cells(self._grid)):
            part = cell & box
            values[part.within(box)] = self._chunk(cell)[part.within(cell)]
        return values

    def _chunk(self, cell: Box) -> np.ndarray:
        if (chunk := self._chunks.pop(cell, None)) is None:
            inside = cell & self._whole
            chunk = self._stored[inside.slices] if cell in self._occupied else np.zeros(inside.shape, self.dtype)
            if len(self._chunks) * cell.size * self.dtype.itemsize > _MEMORY_BUDGET:
                self._chunks.pop(next((old for old in self._chunks if old not in self._unsaved), cell), None)
        # Put back at the end, so that the dictionary runs from the least to the most recently used.
        self._chunks[cell] = chunk
        return chunk

    def _writable(self, cell: Box) -> np.ndarray:
        chunk = self._chunk(cell)
        self._unsaved.add(cell)
        self._occupied.add(cell)
        return chunk

    def _as_points(self, index: Any) -> list[np.ndarray] | None:
        """The coordinates, if `index` lists single voxels."""
        if isinstance(index, np.ndarray) and index.dtype == bool:
            return list(np.nonzero(index))
        if not (isinstance(index, tuple) and any(np.ndim(part) for part in index)):
            return None
        return [_wrapped(along, n) for along, n in zip(np.broadcast_arrays(*index), self.shape, strict=True)]

    def _by_chunk(self, points: list[np.ndarray]) -> Iterator[tuple[Box, np.ndarray, tuple[np.ndarray, ...]]]:
        counts = [-(-n // size) for n, size in zip(self.shape, self._grid, strict=True)]
        numbers = np.ravel_multi_index([p // size for p, size in zip(points, self._grid, strict=True)], counts)
        for number in np.unique(numbers):
            cell, chosen = (
                Box.at(np.multiply(np.unravel_index(number, counts), self._grid), self._grid),
                numbers == number,
            )
            yield cell, chosen, tuple(p[chosen] - start for p, start in zip(points, cell.start, strict=True))

    def _as_box(self, index: Any) -> tuple[Box, tuple[Any, ...]]:
        """The box that integers and slices span, and the index that is left to apply to it."""
        parts = list(index) if isinstance(index, tuple) else [index]
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - len(parts) + (gap < len(parts)))
        start, stop, rest = [], [], []
        for part, n in zip(parts, self.shape, strict=True):
            picked = range(n)[part]
            if isinstance(picked, int):
                low, high = picked, picked + 1
            else:
                low, high = (min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1) if picked else (0, 0)
            start.append(low)
            stop.append(high)
            rest.append(0 if isinstance(picked, int) else slice(None, None, picked.step))
        return Box(tuple(start), tuple(stop)), tuple(rest)


def _wrapped(coordinates: np.ndarray, length: int) -> np.ndarray:
    if coordinates.size and not -length <= coordinates.min() <= coordinates.max() < length:
        raise IndexError(f"An index is out of bounds for an axis of size {length}")
    return coordinates % length
