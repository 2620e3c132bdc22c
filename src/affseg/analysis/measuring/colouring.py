"""Colouring objects by a measurement or a match status: histogram bins, lookup tables and lazy label images."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from affseg.geometry import Box, Shape
from affseg.progress import Monitor
from affseg.store.image import ImageSpec, Labels, standard_shape, stored_like
from affseg.store.lazy import LazyArray
from affseg.store.saving import blocks_of
from affseg.store.zarr_write import default_chunks

if TYPE_CHECKING:
    import pandas as pd

_BINS = 32
#: Categories beyond this many share the last bin.
_MAX_CATEGORIES = 20
#: This share of the values at either end falls into the outermost bins, so that a few giants do not decide the scale.
_OUTLIER_SHARE = 0.005
#: Values that differ by less than this share differ only by the rounding of their sums.
_ROUNDING = 1e-9
#: Labels of more voxels than the first get a pyramid, which ends with planes that are no wider than the second.
_MAX_VOXELS_IN_MEMORY, _COARSEST_SIDE = 2**24, 1024


@dataclass(frozen=True)
class Bins:
    """The values of a column, sorted into the bars of a histogram. Numbers have `edges`, and all else has `names`."""

    #: The bin of each row, from 1; 0 where there is no value.
    number: np.ndarray
    counts: np.ndarray
    edges: np.ndarray | None = None
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, column: pd.Series) -> Bins:
        if column.dtype.kind == "b":
            return cls._from_numbers(column.to_numpy() + 1, 2, names=("no", "yes"))
        if column.dtype.kind not in "iuf":
            codes, found = column.factorize(sort=True)
            names = [str(name) for name in found]
            if len(names) > _MAX_CATEGORIES:
                names[_MAX_CATEGORIES - 1 :] = ["others"]
            return cls._from_numbers(np.minimum(codes + 1, len(names)), len(names), names=tuple(names))
        values = column.to_numpy(float)
        is_known = np.isfinite(values)
        edges = _edges(values[is_known], is_integer=column.dtype.kind in "iu")
        return cls._from_numbers(is_known * (np.searchsorted(edges[1:-1], values, "right") + 1), len(edges) - 1, edges)

    @classmethod
    def _from_numbers(cls, number: np.ndarray, size: int, edges: np.ndarray | None = None, names: tuple = ()) -> Bins:
        return cls(number.astype(np.uint8), np.bincount(number, minlength=size + 1)[1:], edges, names)


def _edges(values: np.ndarray, *, is_integer: bool) -> np.ndarray:
    if not len(values):
        return np.array([0.0, 1.0])
    low = np.quantile(values, _OUTLIER_SHARE, method="lower")
    high = np.quantile(values, 1 - _OUTLIER_SHARE, method="higher")
    if high - low <= _ROUNDING * abs(high):
        return low + np.array([-1, 1]) * max(0.5, _ROUNDING * abs(high))
    if is_integer and high - low < _BINS:
        return low - 0.5 + np.arange(high - low + 2)
    return np.linspace(low, high, int(np.clip(2 * np.sqrt(len(values)), 4, _BINS)) + 1)


class ObjectLut:
    """A lookup table (LUT) from sample and id, both in rising order, to a small number. Other objects get 0."""

    def __init__(self, samples: np.ndarray, ids: np.ndarray, numbers: np.ndarray) -> None:
        self._samples, self._ids, self._numbers = samples, ids.astype(np.uint64), numbers.astype(np.uint8)

    def __call__(self, labels: np.ndarray, sample: int) -> np.ndarray:
        rows = slice(*np.searchsorted(self._samples, [sample, sample + 1]))
        ids, numbers = self._ids[rows], self._numbers[rows]
        if not len(ids):
            return np.zeros(labels.shape, np.uint8)
        # Negative and undefined values become ids that no object has.
        wanted = np.where(labels > 0, labels, 0).astype(np.uint64, copy=False)
        places = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
        return numbers[places] * (ids[places] == wanted)


def derived_labels(like: Labels, name: str, read: Callable[[Box, int], np.ndarray]) -> Labels:
    """Lazy uint8 labels on the grid of `like`, whose values `read` returns for a box of a sample."""
    return Labels(stored_like(_Derived(like, read), like, name), ImageSpec())


def overviews(labels: Labels, monitor: Monitor) -> list[Labels]:
    """The coarser levels of a pyramid for large `derived_labels`: every so many rows and columns, held in memory."""
    shape = standard_shape(labels)
    step = 1
    while math.prod(_downsampled(shape, step)) > _MAX_VOXELS_IN_MEMORY and step < max(shape[-2:]):
        step *= 2
    if step == 1:
        return []
    levels = [np.zeros(_downsampled(shape, step), np.uint8)]
    blocks = list(blocks_of(labels))
    for done, (sample, box) in enumerate(blocks):
        monitor.progress("Drawing", done, len(blocks))
        coarse = [slice(-(-part.start // step), -(-part.stop // step)) for part in box.slices[-2:]]
        rows, columns = (slice(-start % step, None, step) for start in box.start[-2:])
        leading = [sample] if labels.samples > 1 else []
        place: tuple[int | slice, ...] = (*leading, *box.slices[:-2], *coarse)
        levels[0][place] = labels.read(box, sample)[..., rows, columns]
    while max(levels[-1].shape[-2:]) > _COARSEST_SIDE:
        levels.append(levels[-1][..., ::2, ::2])
    return [Labels(replace(labels.stored, array=level), labels.source) for level in levels]


def _downsampled(shape: Shape, step: int) -> Shape:
    return (*shape[:-2], *(math.ceil(n / step) for n in shape[-2:]))


class _Derived(LazyArray):
    def __init__(self, like: Labels, read: Callable[[Box, int], np.ndarray]) -> None:
        self._leading, self._read = int(like.samples > 1), read
        super().__init__(standard_shape(like), np.uint8, (1,) * self._leading + default_chunks(len(like.shape)))

    def read_box(self, box: Box) -> np.ndarray:
        if not self._leading:
            return self._read(box, 0)
        space = Box(box.start[1:], box.stop[1:])
        return np.stack([self._read(space, sample) for sample in range(box.start[0], box.stop[0])])
