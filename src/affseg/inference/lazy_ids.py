"""Ids that are worked out as they are read: of fragments from their number within a block, and of objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from affseg.geometry import Box, Shape
from affseg.store.image import StoredArray
from affseg.store.lazy import LazyArray

#: In place of a block's first id, while it has none.
UNNUMBERED = -1


class Numbered(LazyArray):
    """Each block numbers its fragments from 1, so that none waits for another. This adds those that come before.

    `earlier` holds their count for each block: it is (samples, *blocks along each axis). `local` has the standard
    axes, and is coarser than the blocks' voxels by `factors`.
    """

    def __init__(self, local: Any, earlier: np.ndarray, block: Shape, factors: Shape) -> None:
        super().__init__(local.shape, np.uint64, getattr(local, "chunks", None))
        self._local, has_samples = local, self.ndim > len(block)
        self._earlier = earlier if has_samples else earlier[0]
        self._block, self._factors = (1,) * has_samples + block, (1,) * has_samples + factors
        self._extent = Box.of_shape(np.multiply(self._earlier.shape, self._block).tolist())

    def read_box(self, box: Box) -> np.ndarray:
        ids, local = np.zeros(box.shape, np.uint64), np.asarray(self._local[box.slices])
        full_size = Box(*(tuple(np.multiply(corner, self._factors).tolist()) for corner in (box.start, box.stop)))
        for cell in (full_size & self._extent).cells(self._block):
            earlier = self._earlier[tuple(np.floor_divide(cell.start, self._block))]
            if earlier != UNNUMBERED:
                part = Box(*(tuple(-np.floor_divide(np.negative(c), self._factors)) for c in (cell.start, cell.stop)))
                inner = (part & box).within(box)
                np.add(local[inner], np.uint64(earlier), out=ids[inner], where=local[inner] > 0)
        return ids


def numbered(
    like: StoredArray, levels: Sequence[Any], factors: Sequence[Shape], earlier: np.ndarray, block: Shape
) -> StoredArray:
    """Fragments with ids of their own, at every level, placed as `like` is."""
    first, *coarser = (Numbered(level, earlier, block, by) for level, by in zip(levels, factors, strict=False))
    return replace(like, array=first, name="the fragments", coarser_levels=coarser, level_paths=())


class LookedUp:
    """An array-like of `table[fragments]`. The table may be replaced by a longer one."""

    def __init__(self, fragments: Any, table: np.ndarray) -> None:
        self._fragments, self.table = fragments, table
        self.shape, self.ndim, self.size, self.dtype = fragments.shape, fragments.ndim, fragments.size, table.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        fragments = np.asarray(self._fragments[index])
        # numpy looks up signed indices several times as fast.
        return self.table.take(fragments.view(np.int64) if fragments.dtype == np.uint64 else fragments)


def looked_up(fragments: StoredArray, table: np.ndarray) -> StoredArray:
    first, *coarser = (LookedUp(level, table) for level in (fragments.array, *fragments.coarser_levels))
    return replace(fragments, array=first, name="the segmentation", coarser_levels=coarser)
