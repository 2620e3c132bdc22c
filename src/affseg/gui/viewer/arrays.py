"""Array-likes that present stored arrays to napari without copying them."""

import math
from typing import Any

import numpy as np

from affseg.annotation.paint_cache import PaintCache
from affseg.errors import InputError
from affseg.store.formats.read_errors import reading


class Rearranged:
    """`array`, whose axes are `axes`, seen with the axes `wanted`; those that it lacks have length 1."""

    def __init__(self, array: Any, axes: str, wanted: str, channel: int = 0) -> None:
        """Of an axis that is not wanted the first element is seen, or of the channels `channel`."""
        self._array, self._axes, self._wanted, self._fixed = array, axes, wanted, {"c": channel}
        self.shape = tuple(array.shape[axes.index(axis)] if axis in axes else 1 for axis in wanted)
        self.dtype, self.ndim, self.size = array.dtype, len(wanted), math.prod(self.shape)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self._array, PaintCache) and isinstance(index, int) and index == 0:
            # napari asks for `data[0]` at every touch of the brush, only for its type, so nothing is read yet.
            return Rearranged(self._array, self._axes, self._wanted[1:])
        inner, shown, stored = self._translate(index)
        data = np.asarray(self._array[inner])
        return _reorder(data, stored, shown) if shown else data

    def __setitem__(self, index: Any, values: Any) -> None:
        inner, shown, stored = self._translate(index)
        self._array[inner] = _reorder(np.asarray(values), shown, stored) if shown and np.ndim(values) else values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A layer that napari duplicates gets the values as they are now, and no tie to the project."""
        return np.array(self[()])

    def _translate(self, index: Any) -> tuple[tuple[Any, ...], str, str]:
        """The index into the array; and the axes that slices leave, in our order and in the array's."""
        parts = index if isinstance(index, tuple) else (index,)
        by_axis = dict.fromkeys(self._wanted, slice(None)) | dict(zip(self._wanted, parts, strict=False))
        shown = "".join(axis for axis, part in by_axis.items() if isinstance(part, slice))
        inner = tuple(by_axis.get(axis, self._fixed.get(axis, 0)) for axis in self._axes)
        return inner, shown, "".join(a for a in self._axes if a in shown)


class ReadOnly(Rearranged):
    """A user's file as a layer. Strokes on it would change the file, or through dask would vanish without a word."""

    def __init__(self, array: Any, axes: str, wanted: str, channel: int, name: str) -> None:
        super().__init__(array, axes, wanted, channel)
        self._name = name

    def __getitem__(self, index: Any) -> Any:
        with reading(f"Part of {self._name}"):
            return super().__getitem__(index)

    def __setitem__(self, index: Any, values: Any) -> None:
        raise InputError("These labels are read from their file. The tools of the Teach page work on a copy.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReadOnly":
        """The file may be larger than memory, and nothing changes it."""
        return self


class Deferred:
    """One level of a multiscale layer. napari cuts it in two steps, of which the first must read nothing.

    Unlike a dask array, it costs nothing to make at any size, and keeps no stale copy of what has changed.
    """

    def __init__(self, array: Any, ranges: tuple[range, ...] | None = None) -> None:
        self._array, self._ranges = array, ranges or tuple(map(range, array.shape))
        self.shape = tuple(map(len, self._ranges))
        self.dtype, self.ndim, self.size = array.dtype, len(self.shape), math.prod(self.shape)

    def __getitem__(self, index: Any) -> Any:
        parts = (*(index if isinstance(index, tuple) else (index,)), *[slice(None)] * self.ndim)
        ranges = tuple(along[part] for along, part in zip(self._ranges, parts, strict=False))
        return (
            Deferred(self._array, ranges) if all(isinstance(along, range) for along in ranges) else self._read(ranges)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read(self._ranges), dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Deferred":
        """It may be larger than memory, and a multiscale layer cannot be painted on."""
        return self

    def _read(self, ranges: tuple[range | int, ...]) -> np.ndarray:
        return self._array[tuple(slice(k.start, k.stop, k.step) if isinstance(k, range) else k for k in ranges)]


def rearranged(array: Any, axes: str, wanted: str) -> Any:
    """`array`, whose axes are `axes`, with the axes `wanted`. Nothing is read or copied."""
    if _is_sliceable(array):
        return _reorder(array, axes, wanted)
    return array if axes == wanted else Rearranged(array, axes, wanted)


def sliceable(array: Any) -> Any:
    """A numpy or dask array, which can be cut without reading it."""
    if _is_sliceable(array):
        return array
    # Importing this takes a fifth of the time in which the panel should open.
    from dask.array import from_array

    return from_array(array, chunks=getattr(array, "chunks", "auto"), name=False)


def as_colours(channels: Any, axis: int, count: int) -> Any:
    """The first `count` of the `channels` along `axis`, as red, green and blue on a last axis.

    Two channels become magenta and green, which add up to white and are told apart by colour-blind eyes too.
    """
    picks = [0, 1, 2] if count >= 3 else [0, count - 1, 0]
    return np.stack([sliceable(channels)[(slice(None),) * axis + (pick,)] for pick in picks], axis=-1)


def _is_sliceable(array: Any) -> bool:
    return isinstance(array, np.ndarray) or type(array).__module__.startswith("dask.array")


def _reorder(data: Any, axes: str, wanted: str) -> Any:
    data = data[tuple(slice(None) if axis in wanted else 0 for axis in axes)]
    left = [axis for axis in axes if axis in wanted]
    data = data.transpose([left.index(axis) for axis in wanted if axis in left])
    return data[tuple(slice(None) if axis in left else None for axis in wanted)]
