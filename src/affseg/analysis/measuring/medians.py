"""The median intensity of objects, from histograms that add up over blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from affseg.analysis.measuring.sums import Runs, Sums
from affseg.ops.labels import pair_starts

#: An object of more voxels has its values rounded, to so many steps in a standard deviation or up to twice as many.
_MAX_EXACT_VOXELS, _STEPS = 2**20, 2**12
#: A median lies within one standard deviation of the mean. The rest is a margin for rounding.
_REACH = 1.01


@dataclass(frozen=True)
class Binning(Sums):
    """For each object, the range of values that holds its median, and the width of its bins; 0 for no rounding."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    #: The most bins that its histogram can fill.
    size: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, count: np.ndarray, mean: np.ndarray, std: np.ndarray, dtype: np.dtype) -> Binning:
        """For one channel of the type `dtype`, in which the objects have `count` finite values."""
        mean, std = np.nan_to_num(mean), np.nan_to_num(std)
        # A power of two does not depend on how the sums were rounded, and leaves whole numbers as they are.
        power_of_two = np.ldexp(0.5, np.frexp(std / _STEPS)[1])
        step = np.where((count > _MAX_EXACT_VOXELS) & (std > 0), power_of_two, 0)
        if dtype.kind != "f":
            step = step.clip(1)
        bins = np.divide(2 * _REACH * std, step, out=count.copy(), where=step > 0) + 2
        return cls(ids, mean - _REACH * std, mean + _REACH * std, step, np.minimum(count, bins))

    def binned(self, objects: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The bins of `values`, which belong to the `objects` of these indices."""
        values, step = values.clip(self.low[objects], self.high[objects]), self.step[objects]
        is_rounded = step > 0
        values[is_rounded] = np.round(values[is_rounded] / step[is_rounded]) * step[is_rounded]
        return values


@dataclass(frozen=True)
class Histograms(Sums):
    """How often each value occurs in each object. Ids are indices of objects, and the order is by id and value."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, runs: Runs, channel: np.ndarray, binning: Binning) -> Histograms:
        """The histograms of the finite values of a `channel`, which has the shape of the block."""
        values, ids = runs.pick(channel), np.repeat(runs.ids, runs.lengths)
        if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
            levels, codes = np.arange(2**16), values
        else:
            levels, codes = np.unique(values, return_inverse=True)
        keys, counts = np.unique(ids * len(levels) + codes, return_counts=True)
        ids, codes = np.divmod(keys, len(levels))
        found = cls(ids, levels[codes].astype(float), counts).where(np.isfinite(levels)[codes])
        return cls(found.ids, binning.binned(found.ids, found.values), found.counts)._without_repeats()

    @classmethod
    def empty(cls) -> Histograms:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))

    def by_id(self) -> Histograms:
        """Restore the order, after several have been joined."""
        order = np.argsort(self.ids, kind="stable")
        ids, values = self.ids[order], self.values[order]
        # Only objects that lie in several blocks need to be sorted by value.
        is_mixed = np.isin(ids, ids[1:][(ids[1:] == ids[:-1]) & (values[1:] < values[:-1])])
        order[is_mixed] = order[is_mixed][np.lexsort((values[is_mixed], ids[is_mixed]))]
        return self.where(order)._without_repeats()

    def medians(self, objects: int) -> np.ndarray:
        """The median of each of so many objects; NaN for one without values."""
        totals = np.bincount(self.ids, self.counts, objects).astype(np.int64)
        before, has_values = totals.cumsum() - totals, totals > 0
        middles = (before + np.stack([totals - 1, totals]) // 2)[:, has_values]
        medians = np.full(objects, np.nan)
        medians[has_values] = self.values[np.searchsorted(self.counts.cumsum(), middles, "right")].mean(0)
        return medians

    def _without_repeats(self) -> Histograms:
        firsts = pair_starts(self.ids, self.values)
        return Histograms(self.ids[firsts], self.values[firsts], np.add.reduceat(self.counts, firsts))
