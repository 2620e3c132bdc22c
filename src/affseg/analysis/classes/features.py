"""Object features: one vector for each object, from its shape, its intensities and a frozen network."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from scipy import ndimage

from affseg.analysis.classes.last_layer import Population
from affseg.analysis.measuring.sums import Intensities, Moments, Runs
from affseg.annotation.placement import PlacedLabels
from affseg.annotation.survey import block_grid
from affseg.geometry import Box, with_z
from affseg.inference.normalise import NormalisedImage
from affseg.progress import Monitor
from affseg.store.image import Image, Labels

#: The outer pixels of an object are dimmed by blur, and hardly count for its brightness and contrast.
_RIM, _RIM_WEIGHT = 2, 0.02
#: The weight of all of a network's maps together, against all the plain features.
_MAPS_WEIGHT = 0.6
_MAX_POPULATION = 600


@dataclass(frozen=True)
class SampleObjects:
    """The objects of one sample: their `ids` in rising order, and their boxes in the voxels of the raw image."""

    labels: PlacedLabels
    sample: int
    ids: np.ndarray
    boxes: list[Box]

    def rows_in(self, box: Box) -> np.ndarray:
        """Each voxel's index into `ids`, or -1, with the shape of `box`."""
        rows, part = np.full(box.shape, -1), box & self.labels.box
        ids = np.nan_to_num(self.labels.read(part, self.sample)).clip(0).astype(np.uint64)
        places = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        rows[part.within(box)] = np.where(self.ids[places] == ids, places, -1)
        return rows


class Extractor(Protocol):
    #: Differs between any two networks that give other features.
    fingerprint: str

    def prepare(self, raw: Image) -> NormalisedImage:
        """Normalise `raw` for the network. Raises for an image that it cannot take."""

    def extract(self, raw: NormalisedImage, objects: SampleObjects, on_progress: Callable[[float], None]) -> np.ndarray:
        """The features, (objects, features). `on_progress` is called with the share of the work that is done."""


@dataclass(frozen=True)
class ObjectFeatures:
    """One row for each object: `samples` (objects,), uint64 `ids` (objects,), float32 `values` (objects, features)."""

    samples: np.ndarray
    ids: np.ndarray
    values: np.ndarray

    @classmethod
    def join(cls, parts: list[ObjectFeatures]) -> ObjectFeatures:
        filled = [vars(part).values() for part in parts if len(part.ids)]
        if not filled:
            return cls(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty((0, 0), np.float32))
        return cls(*map(np.concatenate, zip(*filled, strict=True)))

    def where(self, chosen: np.ndarray) -> ObjectFeatures:
        return ObjectFeatures(self.samples[chosen], self.ids[chosen], self.values[chosen])

    def row_of(self, sample: int, label: int) -> int | None:
        rows = np.flatnonzero((self.ids == label) & (self.samples == sample))
        return int(rows[0]) if len(rows) else None

    def population(self, channels: int) -> Population:
        """A sample of the objects, standardised for classifying. The image has so many `channels`."""
        values = self.values[:: math.ceil(len(self.values) / _MAX_POPULATION)]
        plain = 2 + 2 * channels
        spread = values.std(0, dtype=float)
        # A map that hardly ever responds would otherwise be blown up to noise.
        spread[plain:] += 0.1 * spread[plain:].mean()
        # The few plain features would be drowned by hundreds of maps, so each kind is given a share as a whole.
        spread[:plain] *= np.sqrt(plain)
        spread[plain:] *= np.sqrt(len(spread) - plain) / _MAPS_WEIGHT
        return Population.of(values, np.maximum(spread, 1e-3))


def describe_objects(
    extractor: Extractor,
    raw: NormalisedImage,
    labels: Labels,
    monitor: Monitor,
    only: Collection[tuple[int, int, Box]] | None = None,
) -> ObjectFeatures:
    """The features of all objects; or `only` of some, listed by the id, sample and box in `raw` of each part.

    A row starts with what a mean of maps hardly shows: size, elongation, and each channel's brightness and contrast.
    """
    placed = PlacedLabels(labels, raw.image)
    parts = []
    samples = range(raw.image.samples) if only is None else sorted({sample for _, sample, _ in only})
    for done, sample in enumerate(samples):
        wanted = [(label, box) for label, where, box in only or () if where == sample]
        moments, powers = _sums(placed, raw, sample, wanted, monitor)
        if not len(moments.ids):
            continue
        boxes = list(map(Box, map(tuple, moments.start.T.tolist()), map(tuple, moments.stop.T.tolist())))
        objects = SampleObjects(placed, sample, moments.ids, boxes)
        embeddings = extractor.extract(raw, objects, partial(_report_progress, monitor, done, len(samples)))
        columns = [_shapes(moments, raw.image), _intensities(powers), embeddings]
        parts.append(ObjectFeatures(np.full(len(boxes), sample), moments.ids, np.hstack(columns, dtype=np.float32)))
    return ObjectFeatures.join(parts)


def _report_progress(monitor: Monitor, done: int, total: int, share: float) -> None:
    monitor.progress("Looking at the objects", round(100 * (done + share)), 100 * total)


def _sums(
    labels: PlacedLabels, raw: NormalisedImage, sample: int, wanted: list[tuple[int, Box]], monitor: Monitor
) -> tuple[Moments, Intensities]:
    """The moments of the `wanted` objects, or of all, and the weighted powers 0, 1 and 2 of each channel."""
    region = labels.box & raw.image.box
    wanted_ids, boxes = zip(*wanted or [(0, region)], strict=True)
    rim = with_z((_RIM, _RIM), len(region.shape), z=0)
    window = [2 * reach + 1 for reach in rim]
    moments, powers = [], []
    for cell in sorted({cell for box in boxes for cell in (box & region).cells(block_grid(len(rim)))}):
        monitor.check()
        block, context = cell & region, cell.grow(rim) & region
        ids = labels.read(context, sample)
        # scipy filters in floats, which cannot tell large ids apart.
        numbers = Runs(ids, labels.labels.name).numbered()[1]
        is_inner = ndimage.maximum_filter(numbers, window) == ndimage.minimum_filter(numbers, window)
        ids, values = ids[block.within(context)], raw.read(block, sample)[0]
        runs = Runs(ids * np.isin(ids, wanted_ids) if wanted else ids, labels.labels.name)
        weights = np.where(is_inner[block.within(context)], np.float32(1), np.float32(_RIM_WEIGHT))
        moments.append(Moments.of(runs, block.start))
        powers.append(Intensities.of(runs, np.concatenate([weights * values**power for power in range(3)])))
    return Moments.joined(moments).by_id(), Intensities.joined(powers).by_id()


def _intensities(powers: Intensities) -> np.ndarray:
    """(objects, 2 x channels): the mean, and the standard deviation relative to it."""
    weight, first, second = np.split(powers.total, 3)
    mean = first / weight
    return np.vstack([mean, np.sqrt((second / weight - mean**2).clip(0)) / (np.abs(mean) + 0.05)]).T


def _shapes(moments: Moments, raw: Image) -> np.ndarray:
    """(objects, 2): the logarithms of size and elongation. Sizes are in voxels."""
    mean, voxel = moments.first / moments.count, np.array(raw.voxel_size)
    # A voxel has a spread of its own, which keeps that of the thinnest object above 0.
    covariance = (moments.second / moments.count - mean[:, None] * mean).T + np.eye(len(voxel)) / 12
    spreads = np.linalg.eigvalsh(covariance * np.outer(voxel, voxel))
    return np.log(np.column_stack([moments.count, np.sqrt(spreads[:, -1] / spreads[:, 0])]))
