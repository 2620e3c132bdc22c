"""Arrays that are read only where they are indexed."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.geometry import Box, Shape


class LazyArray(ABC):
    """Gives numpy's basic indexing to anything that can read a box. `chunks` is the piece that is cheapest to read."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, chunks: Sequence[int] | None = None) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), native(dtype)
        self.chunks = tuple(map(int, chunks or shape))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @abstractmethod
    def read_box(self, box: Box) -> np.ndarray:
        """The values in a box over all axes, which is not empty and lies within the array."""

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = expand_ellipsis(index if isinstance(index, tuple) else [index], self.ndim)
        picks = [range(n)[part] for n, part in zip(self.shape, parts, strict=True)]
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        if not all(spans):
            return np.empty([len(pick) for pick in picks if isinstance(pick, range)], self.dtype)
        box = Box(tuple(min(span[0], span[-1]) for span in spans), tuple(max(span[0], span[-1]) + 1 for span in spans))
        steps = tuple(slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        return np.asarray(self.read_box(box), self.dtype)[steps]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


class Cropped(LazyArray):
    """A box, over all its axes, of another array-like."""

    def __init__(self, array: Any, box: Box) -> None:
        # dask lists the size of every chunk, where the others give one for each axis.
        chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
        super().__init__(box.shape, array.dtype, chunks and tuple(map(min, chunks, box.shape)))
        self.array, self.box = array, box

    def read_box(self, box: Box) -> np.ndarray:
        return self.array[box.shift(self.box.start).slices]

    def boxes_within(self, boxes: Sequence[Box]) -> list[Box]:
        """The parts in this window of boxes of the array behind it, in the window's own voxels."""
        back = tuple(map(operator.neg, self.box.start))
        return [part.shift(back) for box in boxes if (part := box & self.box).size]


class Squeezed(LazyArray):
    """The axes `kept` of another lazy array, whose other axes have length 1."""

    def __init__(self, array: LazyArray, kept: Sequence[int]) -> None:
        super().__init__([array.shape[axis] for axis in kept], array.dtype, [array.chunks[axis] for axis in kept])
        self._array, self._kept = array, kept

    def read_box(self, box: Box) -> np.ndarray:
        parts = dict(zip(self._kept, box.slices, strict=True))
        return self._array[tuple(parts.get(axis, 0) for axis in range(self._array.ndim))]


class Stack(LazyArray):
    """Array-likes of one shape, laid in raster order along new first axes of the lengths `counts`."""

    def __init__(self, parts: Sequence[Any], counts: Sequence[int]) -> None:
        dtype = np.result_type(*{part.dtype for part in parts})
        super().__init__((*counts, *parts[0].shape), dtype, (*(1 for _ in counts), *parts[0].chunks))
        self._parts, self._numbers = parts, np.arange(len(parts)).reshape(counts)

    def read_box(self, box: Box) -> np.ndarray:
        values, leading = np.empty(box.shape, self.dtype), self._numbers.ndim
        for place, number in np.ndenumerate(self._numbers[box.slices[:leading]]):
            values[place] = self._parts[int(number)][box.slices[leading:]]
        return values


def expand_ellipsis(index: Sequence[Any], ndim: int) -> list[Any]:
    """One index for each of `ndim` axes: `...`, or else the missing last axes, become full slices."""
    gap = next((axis for axis, part in enumerate(index) if part is ...), len(index))
    before, after = index[:gap], index[gap + 1 :]
    return [*before, *[slice(None)] * (ndim - len(before) - len(after)), *after]


def native(dtype: DTypeLike) -> np.dtype:
    """`dtype` in this computer's byte order."""
    stated = np.dtype(dtype)
    return stated if stated.isnative else stated.newbyteorder("=")


def plane_chunks(shape: Sequence[int]) -> Shape:
    """Chunks for an array that is stored in one piece: a plane, or the last axes that are as large as a small one."""
    chunks, size = [1] * len(shape), 1
    for axis in reversed(range(len(shape))):
        if size < 2**16 or axis >= len(shape) - 2:
            chunks[axis] = min(shape[axis], 4096)
            size *= chunks[axis]
    return tuple(chunks)
