"""How the objects of two kinds overlap, such as cells and nuclei, and which parent each child belongs to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.plan import BlockPlan
from affseg.blockwise.runner import ThreadRunner
from affseg.geometry import Box
from affseg.ops.codes import IdCoder
from affseg.ops.labels import pair_starts, run_starts
from affseg.progress import Monitor
from affseg.store.image import Labels


@dataclass(frozen=True)
class ChildOverlaps:
    """The voxels that each child shares with each parent, sorted by child and parent. Parent 0 is the background."""

    children: np.ndarray
    parents: np.ndarray
    voxels: np.ndarray

    @classmethod
    def summed(cls, children: np.ndarray, parents: np.ndarray, voxels: np.ndarray) -> ChildOverlaps:
        """One entry for each pair that occurs."""
        order = np.lexsort((parents, children))
        children, parents = children[order], parents[order]
        firsts = pair_starts(children, parents)
        return cls(children[firsts], parents[firsts], np.add.reduceat(voxels[order], firsts))

    @classmethod
    def count(cls, parents: Labels, children: PlacedLabels, sample: int, monitor: Monitor) -> ChildOverlaps:
        """The overlaps in one sample, in the voxels of `parents`, on which `children` are placed."""
        boxes = [block.box for block in BlockPlan(parents.shape)]
        blocks = ThreadRunner().map(partial(_in_box, parents, children, sample), boxes, monitor, "Relating")
        return cls.summed(*map(np.concatenate, zip(*(vars(part).values() for _, part in blocks), strict=True)))

    def child_sizes(self) -> np.ndarray:
        """For each entry, all the voxels of its child."""
        numbers = np.unique(self.children, return_inverse=True)[1]
        return np.bincount(numbers, self.voxels)[numbers]

    def homes(self) -> np.ndarray:
        """The index of each child's entry with the parent that holds most of it, and of equals the lowest.

        A child that lies mostly on the background has none.
        """
        outside = self.children[(self.parents == 0) & (2 * self.voxels > self.child_sizes())]
        entries = np.flatnonzero((self.parents > 0) & ~np.isin(self.children, outside))
        entries = entries[np.lexsort((-self.voxels[entries], self.children[entries]))]
        return entries[run_starts(self.children[entries])]


def placed_ids(labels: PlacedLabels, box: Box, sample: int) -> np.ndarray:
    """The ids in any box of the image, with 0 beyond the labels and where they are unlabelled."""
    ids, part = np.zeros(box.shape, labels.labels.dtype), box & labels.box
    if part.size:
        ids[part.within(box)] = object_ids(labels.read(part, sample), labels.labels.name)
    return ids


def object_ids(stored: np.ndarray, name: str) -> np.ndarray:
    """The `stored` values of the labels `name`, with 0 in place of those that mean unlabelled."""
    return np.where(IdCoder(name).encode(stored) > 0, stored, stored.dtype.type(0))


def _in_box(parents: Labels, children: PlacedLabels, sample: int, box: Box) -> ChildOverlaps:
    inner = placed_ids(children, box, sample)
    is_child = inner > 0
    inner = inner[is_child]
    outer = object_ids(parents.read(box, sample)[is_child], parents.name) if len(inner) else inner
    starts = pair_starts(inner, outer)
    lengths = np.diff(starts, append=len(inner))
    return ChildOverlaps.summed(inner[starts].astype(np.uint64), outer[starts].astype(np.uint64), lengths)
