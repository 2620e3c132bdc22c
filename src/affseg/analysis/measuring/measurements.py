"""Measuring every object of some labels, block by block, and again only where they have changed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from affseg.analysis.measuring.columns import Columns, intensity_columns, shape_columns, unit_name
from affseg.analysis.measuring.sums import Contacts, Intensities, Moments, Runs, crossing_weights
from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.plan import Block, BlockPlan
from affseg.blockwise.runner import ThreadRunner
from affseg.geometry import Box, Frame
from affseg.progress import Monitor
from affseg.store.image import Image, Labels

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _BlockSums:
    moments: Moments
    contacts: Contacts
    #: One for each image.
    intensities: tuple[Intensities, ...]


class Measurements:
    """The per-block sums of `labels`, from which the table follows. It is immutable, so threads may share it.

    The keys of `images` go into the names of their intensities' columns.
    """

    def __init__(
        self, labels: Labels, images: Mapping[str, Image], known: Mapping[Block, _BlockSums] | None = None
    ) -> None:
        self.labels, self.images, self._known = labels, images, dict(known or {})
        self._placed = [(image, PlacedLabels(labels, image)) for image in images.values()]
        self._plan = BlockPlan(labels.shape, labels.samples)

    @functools.cached_property
    def frame(self) -> Frame:
        """The calibration that the user gave the labels; or else that of the first image to have one; or their own."""
        own, ndim = self.labels.frame, len(self.labels.shape)
        theirs = next((placed.frame for image, placed in self._placed if _has_voxel_size(image.frame)), None)
        if theirs is None or (self.labels.source.voxel_size and _has_voxel_size(own)):
            return own
        return Frame(theirs.voxel_size[-ndim:], theirs.offset[-ndim:], theirs.unit)

    def completed(self, monitor: Monitor) -> Measurements:
        """A copy with the sums of every block."""
        missing = [block for block in self._plan if block not in self._known]
        sums = dict(ThreadRunner().map(self._sum_up, missing, monitor, "Measuring"))
        return Measurements(self.labels, self.images, self._known | sums)

    def changed_to(self, labels: Labels, places: Iterable[tuple[int, Box]]) -> Measurements:
        """A copy for `labels` that differ only in these samples and boxes, whose blocks must be summed again."""
        stale = set(self._plan.meeting([(range(sample, sample + 1), box.grow(1)) for sample, box in places]))
        return Measurements(labels, self.images, {b: sums for b, sums in self._known.items() if b not in stale})

    def table(self, lut: np.ndarray | None = None) -> pd.DataFrame:
        """The table, once `completed`. If the labels are fragments, `lut` maps them to objects. No voxel is read."""
        # Imported late, so that the panel opens without waiting for it.
        import pandas as pd

        samples = itertools.groupby(self._plan, lambda block: block.sample)
        parts = [self._columns(sample, [self._known[b] for b in blocks], lut) for sample, blocks in samples]
        # The copy gathers the columns into a few arrays. With a hundred apart, pandas warns of each that is added.
        table = pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, copy=True)
        table["unit"] = pd.Categorical.from_codes(np.zeros(len(table), np.int8), [unit_name(self.frame)])
        return table

    def _columns(self, sample: int, blocks: list[_BlockSums], lut: np.ndarray | None) -> Columns:
        moments = Moments.joined([block.moments for block in blocks], lut).by_id()
        contacts = Contacts.joined([block.contacts for block in blocks], lut)
        shapes, positions = shape_columns(moments, contacts, self.frame, self.labels.shape)
        for number, (name, image) in enumerate(self.images.items()):
            sums = Intensities.joined([block.intensities[number] for block in blocks], lut).by_id()
            shapes |= intensity_columns(sums, shapes["id"], _channel_names(name, image))
        return {"sample": np.full(len(shapes["id"]), sample), **shapes, **positions}

    def _sum_up(self, block: Block) -> _BlockSums:
        sample, box = block.sample, block.box
        # Beyond the image lies nothing, so an object that is cut off is closed along the edge.
        around = Box(tuple(a or -1 for a in box.start), tuple(b + 1 for b in box.stop))
        inside = around & self.labels.box
        stored = np.zeros(around.shape, self.labels.dtype)
        stored[inside.within(around)] = self.labels.read(inside, sample)
        runs = Runs(stored[box.within(around)], self.labels.name)
        contacts = Contacts.of(Runs(stored, self.labels.name), crossing_weights(self.frame.voxel_size))
        intensities = tuple(self._intensities(image, placed, runs, sample, box) for image, placed in self._placed)
        return _BlockSums(Moments.of(runs, box.start), contacts, intensities)

    def _intensities(self, image: Image, placed: PlacedLabels, runs: Runs, sample: int, box: Box) -> Intensities:
        """The intensity sums over the image's own voxels, which may be finer or coarser than those of the labels."""
        part = placed.to_image(box) & image.box
        if not (part.size and len(runs.ids)):
            return Intensities.empty(image.channels)
        if (part.shape, placed.box.shape) != (box.shape, self.labels.shape):
            runs = Runs(placed.read(part, sample), self.labels.name)
        return Intensities.of(runs, image.read(part, sample))


def _has_voxel_size(frame: Frame) -> bool:
    return unit_name(frame) != "pixel"


def _channel_names(name: str, image: Image) -> list[str]:
    if name and image.channels == 1:
        return [name]
    prefix = f"{name}_" if name else ""
    return [f"{prefix}{channel}" for channel in image.source.channels or range(image.channels)]
