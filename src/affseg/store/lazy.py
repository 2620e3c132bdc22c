"""Arrays that are read only where they are indexed."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import DTypeLike

from affseg.geometry import Box, Shape
from affseg.store.limits import past_limit

#: A component may reach anywhere, so a whole picture or volume is labelled at once, in memory.
MAX_COMPONENT_VOXELS = 2**29


class LazyArray(ABC):
    """numpy's basic indexing on top of `read_box`. `chunks` is the shape that is cheapest to read."""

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
        """`boxes` of the underlying array, clipped to this crop and shifted into its coordinates."""
        back = tuple(map(operator.neg, self.box.start))
        return [(box & self.box).shift(back) for box in boxes if (box & self.box).size]


class Squeezed(LazyArray):
    """The `axes` of another lazy array, whose other axes have length 1."""

    def __init__(self, array: LazyArray, axes: Sequence[int]) -> None:
        super().__init__([array.shape[axis] for axis in axes], array.dtype, [array.chunks[axis] for axis in axes])
        self._array, self._axes = array, axes

    def read_box(self, box: Box) -> np.ndarray:
        parts = dict(zip(self._axes, box.slices, strict=True))
        return self._array[tuple(parts.get(axis, 0) for axis in range(self._array.ndim))]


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


class Components(LazyArray):
    """The face-connected components of `mask`, whose axes are `axes`, numbered from 1 in each sample."""

    def __init__(self, mask: Any, axes: str) -> None:
        super().__init__(mask.shape, np.uint32, [1 if a == "s" else n for a, n in zip(axes, mask.shape, strict=True)])
        self._mask, self._sample_axis = mask, axes.find("s")
        self._labelled = functools.lru_cache(max(1, MAX_COMPONENT_VOXELS // math.prod(self.chunks)))(self._label)

    def read_box(self, box: Box) -> np.ndarray:
        parts = [self._labelled(sample)[(sample & box).within(sample)] for sample in box.cells(self.chunks)]
        return np.concatenate(parts, max(self._sample_axis, 0))

    def _label(self, sample: Box) -> np.ndarray:
        if sample.size > MAX_COMPONENT_VOXELS:
            advice = "Give each object an id of its own."
            raise past_limit("The mask", "voxels to number at once", MAX_COMPONENT_VOXELS, advice)
        return scipy.ndimage.label(np.asarray(self._mask[sample.slices]) > 0, output=np.uint32)[0]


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
