"""What objects look like to a frozen network: one row of numbers for each."""

from __future__ import annotations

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
from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.progress import Monitor
from affseg.store.image import Image, Labels

#: The outer pixels of an object are dimmed by blur, and hardly count for its brightness and contrast.
_RIM, _WEIGHT_OF_RIM = 2, 0.02
#: All of a network's maps together, against all the plain features.
_WEIGHT_OF_MAPS = 0.6
_MAX_IN_POPULATION = 600


@dataclass(frozen=True)
class Found:
    """The objects of one sample: their `ids` in rising order, and their boxes in the voxels of the raw image."""

    labels: PlacedLabels
    sample: int
    ids: np.ndarray
    boxes: list[Box]

    def rows_in(self, box: Box) -> np.ndarray:
        """(*box.shape): each voxel's place among `ids`, or -1."""
        rows, part = np.full(box.shape, -1), box & self.labels.box
        ids = np.nan_to_num(self.labels.read(part, self.sample)).clip(0).astype(np.uint64)
        places = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        rows[part.within(box)] = np.where(self.ids[places] == ids, places, -1)
        return rows


class Extractor(Protocol):
    #: Differs between any two networks that give other features.
    fingerprint: str

    def prepare(self, raw: Image) -> NormalisedImage:
        """`raw` as the network reads it. Refuses an image that it cannot."""

    def extract(self, raw: NormalisedImage, found: Found, tell: Callable[[float], None]) -> np.ndarray:
        """(objects, features). It tells of the share of the work that is done."""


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
        """A sample of the objects, which lie on an image that was read with so many `channels`."""
        values, plain = self.values[:: -(-len(self.values) // _MAX_IN_POPULATION)], 2 + 2 * channels
        spread = values.std(0, dtype=float)
        # A map that hardly ever responds would otherwise be blown up to noise.
        spread[plain:] += 0.1 * spread[plain:].mean()
        # The few plain features would be drowned by hundreds of maps, so each kind is given a share as a whole.
        spread[:plain] *= np.sqrt(plain)
        spread[plain:] *= np.sqrt(len(spread) - plain) / _WEIGHT_OF_MAPS
        return Population.of(values, np.maximum(spread, 1e-3))


def describe_objects(
    extractor: Extractor,
    raw: NormalisedImage,
    labels: Labels,
    monitor: Monitor,
    only: Collection[tuple[int, int, Box]] | None = None,
) -> ObjectFeatures:
    """Of all objects on `raw`; or `only` of some, given as the id, sample and box in `raw` of each of their parts.

    A row starts with what a mean of maps hardly tells: size, elongation, and each channel's brightness and contrast.
    """
    placed, parts = PlacedLabels(labels, raw.image), []
    samples = range(raw.image.samples) if only is None else sorted({sample for _, sample, _ in only})
    for done, sample in enumerate(samples):
        wanted = [(label, box) for label, where, box in only or () if where == sample]
        moments, powers = _sums(placed, raw, sample, wanted, monitor)
        if not len(moments.ids):
            continue
        boxes = list(map(Box, map(tuple, moments.start.T.tolist()), map(tuple, moments.stop.T.tolist())))
        found, watching = Found(placed, sample, moments.ids, boxes), partial(_tell, monitor, done, len(samples))
        columns = [_shapes(moments, raw.image), _intensities(powers), extractor.extract(raw, found, watching)]
        parts.append(ObjectFeatures(np.full(len(boxes), sample), moments.ids, np.hstack(columns, dtype=np.float32)))
    return ObjectFeatures.join(parts)


def _tell(monitor: Monitor, done: int, total: int, share: float) -> None:
    monitor.progress("Looking at the objects", round(100 * (done + share)), 100 * total)


def _sums(
    labels: PlacedLabels, raw: NormalisedImage, sample: int, wanted: list[tuple[int, Box]], monitor: Monitor
) -> tuple[Moments, Intensities]:
    """Of the `wanted` objects, or of all. The intensities are the weighted powers 0, 1 and 2 of each channel."""
    region, ndim = labels.box & raw.image.box, len(raw.image.shape)
    names, boxes = zip(*wanted or [(0, region)], strict=True)
    rim, moments, powers = (0, _RIM, _RIM)[-ndim:], [], []
    for cell in sorted({cell for box in boxes for cell in (box & region).cells(block_grid(ndim))}):
        monitor.check()
        block, context = cell & region, cell.grow(rim) & region
        ids, window = labels.read(context, sample), [2 * reach + 1 for reach in rim]
        # scipy filters in floats, which cannot tell large ids apart.
        numbers = Runs(ids, labels.labels.name).numbered()[1]
        is_inner = ndimage.maximum_filter(numbers, window) == ndimage.minimum_filter(numbers, window)
        ids, values = ids[block.within(context)], raw.read(block, sample)[0]
        runs = Runs(ids * np.isin(ids, names) if wanted else ids, labels.labels.name)
        weights = np.where(is_inner[block.within(context)], np.float32(1), np.float32(_WEIGHT_OF_RIM))
        moments.append(Moments.of(runs, block.start))
        powers.append(Intensities.of(runs, np.concatenate([weights * values**power for power in range(3)])))
    return Moments.joined(moments, None).by_id(), Intensities.joined(powers, None).by_id()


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
