"""Solidity and median intensities, which no sums of a fixed size give. They take a second pass over the voxels.

It reads only objects that were not measured before, and so few at a time that memory does not grow with the image.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from affseg.analysis.measuring.hulls import Corners
from affseg.analysis.measuring.medians import Binning, Histograms
from affseg.analysis.measuring.placed_image import PlacedImage
from affseg.analysis.measuring.sums import Groups, Intensities, Moments, Runs
from affseg.blockwise.runner import ThreadRunner
from affseg.geometry import Box
from affseg.progress import Monitor
from affseg.store.image import Labels

#: The corners and the bins of histograms that one batch of objects may have, at about 30 bytes each.
_MAX_ENTRIES = 2**21
#: About how many corners an object has in each of its planes, or in 2D its rows, while they are gathered.
_CORNERS = {2: 4, 3: 32}


@dataclass(frozen=True)
class Wholes:
    """What is measured on whole objects. They are known by their checksums, since the slider changes their ids."""

    checksums: np.ndarray
    solidity: np.ndarray
    #: (channels, n) for each image.
    medians: Sequence[np.ndarray]


@dataclass(frozen=True)
class _Gathered:
    corners: Corners
    #: One for each channel of each image.
    histograms: Sequence[Histograms]

    @classmethod
    def joined(cls, parts: Sequence[_Gathered]) -> _Gathered:
        if len(parts) == 1:
            return parts[0]
        channels = zip(*(part.histograms for part in parts), strict=True)
        corners = Corners.joined([part.corners for part in parts]).by_id()
        return cls(corners, [Histograms.joined(channel).by_id() for channel in channels])

    @property
    def entries(self) -> int:
        return sum(len(sums.ids) for sums in (self.corners, *self.histograms))


@dataclass(frozen=True)
class SecondPass:
    """The pass over one `sample`. `parts` are the moments of each of its blocks, with their ids mapped by `lut`."""

    labels: Labels
    lut: np.ndarray | None
    images: Sequence[PlacedImage]
    sample: int
    parts: Sequence[Moments]
    TITLE = "Measuring shapes"

    def measure(
        self,
        objects: Moments,
        intensities: Sequence[Intensities],
        checksums: np.ndarray,
        before: Wholes | None,
        monitor: Monitor,
    ) -> Wholes:
        """Measure all `objects`, which have these `intensities` in each image, except those that are in `before`."""
        binnings = [
            Binning.of(sums.ids, *channel, placed.image.dtype)
            for placed, sums in zip(self.images, intensities, strict=True)
            for channel in zip(sums.count, sums.mean, sums.std, strict=True)
        ]
        # The solidity, and then the median of each channel.
        values = np.full((1 + len(binnings), len(checksums)), np.nan)
        if before:
            _, ours, theirs = np.intersect1d(checksums, before.checksums, return_indices=True)
            values[:, ours] = np.vstack([before.solidity, *before.medians])[:, theirs]
        batches = self._batches(objects, np.flatnonzero(np.isnan(values[0])), binnings)
        done, total = 0, sum(len(boxes) for _, boxes in batches)
        for rows, boxes in batches:
            gather = functools.partial(self._gather, objects.ids[rows], [binning.where(rows) for binning in binnings])
            parts: list[_Gathered] = []
            for _, part in ThreadRunner().map(gather, boxes, monitor.quiet(), self.TITLE):
                parts.append(part)
                if sum(part.entries for part in parts[1:]) > _MAX_ENTRIES:
                    parts = [_Gathered.joined(parts)]
                monitor.progress(self.TITLE, done := done + 1, total)
            whole = _Gathered.joined(parts)
            solidity = np.minimum(objects.count[rows] / whole.corners.hull_sizes(monitor), 1)
            values[:, rows] = [solidity, *(histograms.medians(len(rows)) for histograms in whole.histograms)]
        ends = np.cumsum([1, *(image.channels for image in self.images)])
        return Wholes(checksums, values[0], np.split(values, ends)[1:-1])

    def _batches(
        self, objects: Moments, wanted: np.ndarray, binnings: Sequence[Binning]
    ) -> list[tuple[np.ndarray, list[Box]]]:
        """The rows `wanted` in batches of neighbours, each with the box around its objects in every block."""
        parts = Moments.joined(self.parts)
        blocks = np.repeat(np.arange(len(self.parts)), [len(part.ids) for part in self.parts])
        is_wanted = np.isin(parts.ids, objects.ids[wanted])
        parts, blocks = parts.where(is_wanted), blocks[is_wanted]
        owners = Groups(parts.ids)
        entries = _CORNERS[len(self.labels.shape)] * (objects.stop[0] - objects.start[0])
        entries = entries + sum(binning.size for binning in binnings)
        order = np.argsort(owners.reduce(np.minimum, blocks), kind="stable")
        batch_of = np.empty(len(wanted), np.int64)
        batch_of[order] = entries[wanted[order]].cumsum() // _MAX_ENTRIES
        batches = []
        for members in Groups(batch_of[owners.number]).members():
            by_block = Groups(blocks[members])
            starts = by_block.reduce(np.minimum, parts.start[:, members]).T
            stops = by_block.reduce(np.maximum, parts.stop[:, members]).T
            batches.append((wanted[np.unique(owners.number[members])], list(map(Box.at, starts, stops - starts))))
        return batches

    def _gather(self, ids: np.ndarray, binnings: Sequence[Binning], box: Box) -> _Gathered:
        runs = Runs(self.labels.read(box, self.sample), self.labels.name)
        histograms: list[Histograms] = []
        for image in self.images:
            if part := image.read(runs, box, self.sample):
                wanted, own = part.runs.only(ids, self.lut), binnings[len(histograms) :]
                histograms += map(functools.partial(Histograms.of, wanted), part.values, own)
            else:
                histograms += [Histograms.empty()] * image.channels
        return _Gathered(Corners.of(runs.only(ids, self.lut), box.start), histograms)
