"""Measuring every object of some labels, block by block, and again only where they have changed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from affseg.analysis.measuring.columns import Columns, intensity_columns, shape_columns, unit_name
from affseg.analysis.measuring.placed_image import PlacedImage
from affseg.analysis.measuring.second_pass import SecondPass, Wholes
from affseg.analysis.measuring.sums import Checksums, Contacts, Intensities, Moments, Probes, Runs, crossing_weights
from affseg.blockwise.plan import Block, BlockPlan
from affseg.blockwise.runner import ThreadRunner
from affseg.geometry import Box, Frame
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, Labels

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _BlockSums:
    moments: Moments
    contacts: Contacts
    checksums: Checksums
    #: One of each for each image.
    intensities: Sequence[Intensities]
    probes: Sequence[Probes]


class Measurements:
    """The per-block sums of `labels`, from which the table follows. They never change, so threads may share it.

    The keys of `images` go into the names of their intensities' columns.
    """

    def __init__(
        self,
        labels: Labels,
        images: Mapping[str, Image],
        known: Mapping[Block, _BlockSums] | None = None,
        wholes: Mapping[int, Wholes] | None = None,
    ) -> None:
        self.labels, self.images, self._known = labels, images, dict(known or {})
        self.placed = [PlacedImage(labels, image, name) for name, image in images.items()]
        #: For each sample, what the latest table took from the second pass. It only saves time.
        self._wholes = dict(wholes or {})
        self._plan = BlockPlan(labels.shape, labels.samples)

    @functools.cached_property
    def frame(self) -> Frame:
        """The calibration that the user gave the labels; or else that of the first image to have one; or their own."""
        own, ndim = self.labels.frame, len(self.labels.shape)
        theirs = next((placed.labels.frame for placed in self.placed if _has_voxel_size(placed.image.frame)), None)
        if theirs is None or (self.labels.source.voxel_size and _has_voxel_size(own)):
            return own
        return Frame(theirs.voxel_size[-ndim:], theirs.offset[-ndim:], theirs.unit)

    def completed(self, monitor: Monitor) -> Measurements:
        """A copy with the sums of every block."""
        missing = [block for block in self._plan if block not in self._known]
        sums = dict(ThreadRunner().map(self._sum_up, missing, monitor, "Measuring"))
        return Measurements(self.labels, self.images, self._known | sums, self._wholes)

    def changed_to(self, labels: Labels, places: Iterable[tuple[int, Box]]) -> Measurements:
        """A copy for `labels` that differ only in these samples and boxes, whose blocks must be summed again."""
        stale = set(self._plan.meeting([(range(sample, sample + 1), box.grow(1)) for sample, box in places]))
        known = {block: sums for block, sums in self._known.items() if block not in stale}
        return Measurements(labels, self.images, known, self._wholes)

    def table(self, lut: np.ndarray | None = None, monitor: Monitor = NO_MONITOR) -> pd.DataFrame:
        """The table, once `completed`. If the labels are fragments, `lut` maps them to objects.

        Voxels are read only for the medians and the solidity of objects that the previous table did not have.
        """
        # Imported late, so that the panel opens without waiting for it.
        import pandas as pd

        parts = []
        for sample, blocks in itertools.groupby(self._plan, lambda block: block.sample):
            if is_series := self.labels.samples > 1:
                monitor.progress(SecondPass.TITLE, sample, self.labels.samples)
            sums = [self._known[block] for block in blocks]
            parts.append(self._columns(sample, sums, lut, monitor.quiet() if is_series else monitor))
        # The copy gathers the columns into a few arrays. With a hundred apart, pandas warns of each that is added.
        table = pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, copy=True)
        table["unit"] = pd.Categorical.from_codes(np.zeros(len(table), np.int8), [unit_name(self.frame)])
        return table

    def _columns(self, sample: int, blocks: list[_BlockSums], lut: np.ndarray | None, monitor: Monitor) -> Columns:
        parts = [Moments.joined([block.moments], lut) for block in blocks]
        moments = Moments.joined(parts).by_id()
        contacts = Contacts.joined([block.contacts for block in blocks], lut)
        shapes, positions = shape_columns(moments, contacts, self.frame, self.labels.shape)
        objects = moments.where(moments.ids > 0)
        intensities = [
            Intensities.joined(sums, lut).of_objects(objects.ids)
            for sums in zip(*(block.intensities for block in blocks), strict=True)
        ]
        checksums = Checksums.joined([block.checksums for block in blocks], lut).by_id().values[moments.ids > 0]
        second_pass = SecondPass(self.labels, lut, self.placed, sample, parts)
        wholes = second_pass.measure(objects, intensities, checksums, self._wholes.get(sample), monitor)
        self._wholes[sample] = wholes
        shapes["solidity"] = wholes.solidity
        for number, image in enumerate(self.placed):
            background = Probes.joined([block.probes[number] for block in blocks], lut).background()
            shapes |= intensity_columns(intensities[number], wholes.medians[number], background, image.suffixes)
        keys = {"sample": sample, "time": sample % self._time_points}
        return {name: np.full(len(objects.ids), key) for name, key in keys.items()} | shapes | positions

    @functools.cached_property
    def _time_points(self) -> int:
        """Samples are time points, stage position by stage position. Saved labels do not tell the two apart."""
        positions = max(raster.stored.positions for raster in (self.labels, *self.images.values()))
        return max(self.labels.samples // positions, 1)

    def _sum_up(self, block: Block) -> _BlockSums:
        sample, box = block.sample, block.box
        # Beyond the image lies nothing, so an object that is cut off is closed along the edge.
        around = Box(tuple(a or -1 for a in box.start), tuple(b + 1 for b in box.stop))
        inside = around & self.labels.box
        stored = np.zeros(around.shape, self.labels.dtype)
        stored[inside.within(around)] = self.labels.read(inside, sample)
        runs = Runs(stored[box.within(around)], self.labels.name)
        contacts = Contacts.of(Runs(stored, self.labels.name), crossing_weights(self.frame.voxel_size))
        intensities, probes = [], []
        for image in self.placed:
            part = image.read(runs, box, sample)
            intensities.append(Intensities.of(part.runs, part.values) if part else Intensities.empty(image.channels))
            probes.append(Probes.of(*part, image.box) if part else Probes.empty(image.channels))
        checksums = Checksums.of(runs, box.start, self.labels.shape)
        return _BlockSums(Moments.of(runs, box.start), contacts, checksums, intensities, probes)


def _has_voxel_size(frame: Frame) -> bool:
    return unit_name(frame) != "pixel"
