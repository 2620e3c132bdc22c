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
    """numpy's basic indexing on top of `read_box`. `chunks` is the shape that is cheapest to read."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, chunks: Sequence[int] | None = None) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), native(dtype)
        self.chunks = tuple(map(int, chunks or shape))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @abstractmethod
    def read_box(self, box: Box) -> np.ndarray:
        """The values in a box over all axes, which is not empty and lies within the array."""

    def stored_boxes(self) -> list[Box] | None:
        """Boxes outside which the array is 0; None if only reading it would show that."""
        return None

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
        """`boxes` of the underlying array, clipped to this crop and shifted into its coordinates."""
        back = tuple(map(operator.neg, self.box.start))
        return [(box & self.box).shift(back) for box in boxes if (box & self.box).size]


class Regrouped(LazyArray):
    """Another lazy array, each of whose `groups` of axes is flattened into one axis.

    An empty group makes an axis of length 1. An axis that is in no group must have length 1.
    """

    def __init__(self, array: LazyArray, groups: Sequence[Sequence[int]]) -> None:
        shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
        super().__init__(shape, array.dtype, [array.chunks[group[0]] if len(group) == 1 else 1 for group in groups])
        self._array, self._groups = array, groups

    def read_box(self, box: Box) -> np.ndarray:
        values = np.empty(box.shape, self.dtype)
        plain = [group[0] for group in self._groups if len(group) == 1]
        order = np.argsort(np.argsort(plain))
        # Along a flattened axis, each position is a read of its own.
        for part in box.tiles([self.shape[n] if len(group) == 1 else 1 for n, group in enumerate(self._groups)]):
            index: dict[int, Any] = {}
            for group, span in zip(self._groups, part.slices, strict=True):
                if len(group) == 1:
                    index[group[0]] = span
                elif group:
                    index.update(
                        zip(group, np.unravel_index(span.start, [self._array.shape[a] for a in group]), strict=True)
                    )
            data = self._array[tuple(index.get(axis, 0) for axis in range(self._array.ndim))]
            values[part.within(box)] = data.transpose(order).reshape(part.shape)
        return values


def with_unit_axes(array: LazyArray, shape: Sequence[int]) -> Regrouped:
    """`array` in a `shape` that differs from its own only by axes of length 1."""
    if [n for n in shape if n > 1] != [n for n in array.shape if n > 1]:
        raise ValueError("its planes do not have the shape that it states")
    axes = (axis for axis, n in enumerate(array.shape) if n > 1)
    return Regrouped(array, [[next(axes)] if n > 1 else [] for n in shape])


class Stack(LazyArray):
    """Array-likes of one shape, laid in raster order along new first axes of the lengths `counts`."""

    def __init__(self, parts: Sequence[Any], counts: Sequence[int]) -> None:
        dtype = np.result_type(*{part.dtype for part in parts})
        super().__init__((*counts, *parts[0].shape), dtype, (*(1 for _ in counts), *parts[0].chunks))
        self._parts, self._numbers = parts, np.arange(len(parts)).reshape(counts)

    def read_box(self, box: Box) -> np.ndarray:
        values = np.empty(box.shape, self.dtype)
        leading = self._numbers.ndim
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
