"""Scores of a segmentation against the ground truth, from the table of their overlaps; and of voxel classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from affseg.ops.codes import BACKGROUND, HIDDEN, UNPAINTED

IOU_THRESHOLDS = tuple(round(0.5 + 0.05 * step, 2) for step in range(10))


@dataclass(frozen=True)
class Overlaps:
    """For each pair of a true code (see `codes`) and a segment that meet, the number of voxels they share."""

    truth: np.ndarray
    segment: np.ndarray
    voxels: np.ndarray

    @classmethod
    def count(cls, truth: np.ndarray, segments: np.ndarray, voxels: np.ndarray | None = None) -> Overlaps:
        """Tabulate two arrays of one shape, with ids below 2^31; each element stands for `voxels`, or for one."""
        keys = (truth.ravel().astype(np.int64) << 32) | segments.ravel().astype(np.int64)
        if voxels is None:
            # Labels come in long runs, and sorting only the runs is many times faster.
            starts = np.flatnonzero(np.diff(keys, prepend=~keys[:1]))
            keys, voxels = keys[starts], np.diff(starts, append=len(keys))
        keys, inverse = np.unique(keys, return_inverse=True)
        return cls(keys >> 32, keys & (2**32 - 1), np.bincount(inverse, voxels))

    @classmethod
    def join(cls, parts: Sequence[Overlaps]) -> Overlaps:
        """The table of an image, from those of its blocks."""
        return cls.count(*(np.concatenate(column) for column in zip(*(vars(p).values() for p in parts), strict=True)))

    def merged(self, lut: np.ndarray) -> Overlaps:
        """The overlaps after each segment `i` has become `table[i]`."""
        return Overlaps.count(self.truth, lut[self.segment], self.voxels)


@dataclass(frozen=True)
class Scores:
    """How well a segmentation matches the truth.

    A true object is `found` when a segment overlaps it with an IoU above 0.5, and otherwise `missed`. Of the
    missed, `merged` lie mostly in a segment that takes in other objects, and `split` are covered by several pieces.
    `extra` segments match no object. `ap` maps an IoU threshold to found / (found + missed + extra) at it.
    Those are pooled over samples. The variation of information, in bits, and the adapted Rand error cover the
    voxels of true objects, are averaged over samples, and are 0 at best.
    """

    found: int
    missed: int
    extra: int
    merged: int
    split: int
    ap: dict[float, float]
    voi_split: float
    voi_merge: float
    rand_error: float

    @property
    def objects(self) -> int:
        return self.found + self.missed

    @property
    def ap50(self) -> float:
        return self.ap[0.5]

    @property
    def mean_ap(self) -> float:
        return float(np.mean(list(self.ap.values())))

    @property
    def voi(self) -> float:
        return self.voi_split + self.voi_merge


def score(samples: Sequence[Overlaps]) -> Scores:
    """Score one table for each sample.

    Hidden voxels are left out. Unpainted ones count against a segment that spills onto them from a true object,
    but a segment is extra only if most of it lies on known voxels.
    """
    tallies = [_Tally(table) for table in samples]
    found = np.sum([[(tally.iou > t).sum() for t in IOU_THRESHOLDS] for tally in tallies], axis=0)
    objects, segments = sum(t.objects for t in tallies), sum(t.segments for t in tallies)
    ap = found / np.maximum(objects + segments - found, 1)
    split, merge, rand = np.mean([tally.voxel_errors() for tally in tallies if tally.objects] or [(0, 0, 0)], axis=0)
    return Scores(
        found=int(found[0]),
        missed=int(objects - found[0]),
        extra=int(segments - found[0]),
        merged=sum(tally.merged for tally in tallies),
        split=sum(tally.split for tally in tallies),
        ap=dict(zip(IOU_THRESHOLDS, map(float, ap), strict=True)),
        voi_split=float(split),
        voi_merge=float(merge),
        rand_error=float(rand),
    )


class MatchStatus(IntEnum):
    """What became of a true object, as `Scores` counts it; or, for a segment, that there is no such object."""

    CORRECT = 1
    MERGED = 2
    SPLIT = 3
    MISSED = 4
    EXTRA = 5


@dataclass(frozen=True)
class MatchStatuses:
    """The codes of a sample's true `objects`, in rising order, with the `MatchStatus` of each.

    The `spurious` segments are those extra ones that lie mostly on the background, and so are no piece of anything.
    """

    objects: np.ndarray
    statuses: np.ndarray
    spurious: np.ndarray


def match_statuses(table: Overlaps) -> MatchStatuses:
    return _Tally(table).statuses


def matches_of(table: Overlaps) -> np.ndarray:
    """The true codes and the segments, (2, n), that overlap with an IoU above 0.5."""
    return _Tally(table).matches


class _Tally:
    """The counts of one sample. Its arrays have an entry for each overlap of a true object."""

    def __init__(self, table: Overlaps) -> None:
        ids, column = np.unique(table.segment, return_inverse=True)

        def segment_sizes(where: np.ndarray | bool) -> np.ndarray:
            return np.bincount(column, table.voxels * where, len(ids))

        is_object = table.truth > 0
        objects, row = np.unique(table.truth[is_object], return_inverse=True)
        segment, real = column[is_object], table.segment[is_object] > 0
        self.shared = shared = table.voxels[is_object]
        self.object_size = np.bincount(row, shared)[row]
        self.on_objects = segment_sizes(is_object | (table.truth == UNPAINTED))[segment]
        segment_size = segment_sizes(table.truth != HIDDEN)[segment]
        self.iou = real * shared / (self.object_size + segment_size - shared)

        matched = self.iou > 0.5
        self.matches = np.stack([objects[row[matched]], ids[segment[matched]]])
        is_counted = segment_sizes(table.truth >= 0) > segment_sizes(True) / 2
        is_counted[segment[matched]] = True
        self.objects, self.segments = len(objects), int((is_counted & (ids > 0)).sum())

        unmatched = real & ~np.isin(row, row[matched])
        swallowed = unmatched & (shared > self.object_size / 2) & (self.on_objects > 1.5 * shared)
        piece = unmatched & (shared > segment_size / 2) & ~np.isin(row, row[swallowed])
        covered = np.bincount(row, piece * shared / self.object_size)
        is_split = (np.bincount(row, piece) > 1) & (covered > 0.5)
        self.merged, self.split = int(swallowed.sum()), int(is_split.sum())

        statuses = np.where(is_split, MatchStatus.SPLIT, MatchStatus.MISSED)
        statuses[row[swallowed]] = MatchStatus.MERGED
        statuses[row[matched]] = MatchStatus.CORRECT
        is_spurious = is_counted & (ids > 0) & (segment_sizes(table.truth == BACKGROUND) > segment_sizes(is_object))
        is_spurious[segment[matched]] = False
        self.statuses = MatchStatuses(objects, statuses, ids[is_spurious])

    def voxel_errors(self) -> tuple[float, float, float]:
        """The split and merge VOI, and the adapted Rand error."""
        share = self.shared / self.shared.sum()
        split, merge = (share @ np.log2(size / self.shared) for size in (self.object_size, self.on_objects))
        both, true, predicted = (self.shared @ (size - 1) for size in (self.shared, self.object_size, self.on_objects))
        return split, merge, 1 - 2 * both / (true + predicted) if true + predicted else 0.0


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix: `counts[marked, predicted]` voxels, in the order of the `names`."""

    names: tuple[str, ...]
    counts: np.ndarray

    @classmethod
    def count(cls, names: tuple[str, ...], marked: np.ndarray, predicted: np.ndarray) -> Confusion:
        """Both arrays hold indices into `names`. Voxels in which `marked` is negative are left out."""
        size = len(names)
        pairs = (marked.astype(np.int64) * size + predicted)[marked >= 0]
        return cls(names, np.bincount(pairs, minlength=size**2).reshape(size, size))

    @property
    def iou(self) -> np.ndarray:
        """Intersection over union for each class; NaN for one of which no voxel is marked."""
        right, marked = np.diag(self.counts), self.counts.sum(1)
        return np.where(marked > 0, right / np.maximum(marked + self.counts.sum(0) - right, 1), np.nan)
