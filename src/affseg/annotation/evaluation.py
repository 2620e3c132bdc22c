"""Evaluating whole segmentations against the ground truth, block by block."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from affseg.annotation.file_matching import match_images
from affseg.annotation.label_kinds import checked_objects
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box, unit_factor
from affseg.ops.codes import HIDDEN, IdCoder
from affseg.ops.metrics import Overlaps, Scores, matches_of, score
from affseg.ops.surfaces import SurfaceDistances
from affseg.progress import Monitor
from affseg.store.browsing import stacking_note
from affseg.store.formats.outlines import lacks_grid
from affseg.store.opening import as_labels
from affseg.store.saving import blocks_of


@dataclass(frozen=True)
class Evaluation(Scores):
    """The scores, with the one that takes a second pass over the voxels.

    `surface_distance` is the mean symmetric surface distance, averaged over the found objects, or NaN without any.
    It is in `unit`; where that is None, in the numbers of the voxel size, which are 1 unless a file gives them.
    """

    surface_distance: float
    unit: str | None


def compare(prediction: Any, ground_truth: Any, monitor: Monitor) -> Evaluation:
    """The scores over the part of a segmentation that the truth covers. Both are paths, globs, arrays or labels."""
    tables = []
    distances = []
    for match in match_images(prediction, ground_truth, None, monitor):
        comparison = Comparison(match.image, match.labels, monitor)
        for sample, parts in comparison.block_overlaps(monitor):
            table = Overlaps.join(list(parts.values()))
            tables.append(table)
            distances.append((comparison.surface_distances(sample, parts, matches_of(table), monitor), comparison.unit))
    scores = scores_of(tables)
    surface_distance, unit = _mean_distance(distances, monitor)
    return Evaluation(**vars(scores), surface_distance=surface_distance, unit=unit)


def _mean_distance(samples: list[tuple[np.ndarray, str | None]], monitor: Monitor) -> tuple[float, str | None]:
    """The mean of the distances of all samples, each given with its unit, and the unit of that mean: the first."""
    samples = [(distances, unit) for distances, unit in samples if len(distances)]
    if not samples:
        return math.nan, None
    if len({unit is None for _, unit in samples}) > 1:
        monitor.notice("Only some of the images have a unit, so there is no surface distance. Score them separately.")
        return math.nan, None
    first = samples[0][1]
    converted = [distances * unit_factor(unit, first) for distances, unit in samples]
    return float(np.concatenate(converted).mean()), first


def scores_of(tables: list[Overlaps]) -> Scores:
    scores = score(tables)
    if not scores.objects:
        raise InputError("The truth is empty, so there is nothing to compare with. Choose other labels.")
    return scores


class Comparison:
    """A segmentation, with the ground truth placed on its voxels."""

    def __init__(self, prediction: Any, ground_truth: Any, monitor: Monitor) -> None:
        segmentation, truth = as_labels(prediction), as_labels(ground_truth)
        # Whichever of the two names its axes speaks for the other.
        if segmentation.axes_are_guessed or lacks_grid(segmentation):
            segmentation = as_labels(segmentation, like=truth)
        self.segmentation = checked_objects(segmentation, monitor)
        self._note = stacking_note(truth)
        truth = checked_objects(as_labels(truth, like=segmentation), monitor)
        self._truth = PlacedLabels(truth, self.segmentation)
        self._true_ids, self._segment_ids = IdCoder(truth.name), IdCoder(segmentation.name)
        frame = self.segmentation.frame
        # A plain array has no voxel size, but lies on the grid of the truth, which may have one.
        if frame.unit is None and set(frame.voxel_size) == {1}:
            frame = self._truth.labels.frame_along(self.segmentation.space)
        self._voxel_size = np.array(frame.voxel_size, float)
        self.unit = frame.unit

    def codes(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """The codes of the truth, which are hidden where it does not reach, and those of the segments."""
        truth = np.full(box.shape, HIDDEN, np.int32)
        if (covered := box & self._truth.box).size:
            truth[covered.within(box)] = self._true_ids.encode(self._truth.read(covered, sample))
        return truth, np.maximum(self._segment_ids.encode(self.segmentation.read(box, sample)), 0)

    def overlaps(self, monitor: Monitor) -> Iterator[Overlaps]:
        """The overlap table of each sample."""
        for _, parts in self.block_overlaps(monitor):
            yield Overlaps.join(list(parts.values()))

    def block_overlaps(self, monitor: Monitor) -> Iterator[tuple[int, dict[Box, Overlaps]]]:
        """Each sample, with a table for each of its blocks."""
        if self._note:
            monitor.notice(self._note)
        blocks = [(sample, box & self._truth.box) for sample, box in blocks_of(self.segmentation)]
        blocks = [(sample, box) for sample, box in blocks if box.size]
        for sample, numbered in itertools.groupby(enumerate(blocks, 1), key=lambda entry: entry[1][0]):
            parts = {}
            for done, (_, box) in numbered:
                parts[box] = Overlaps.count(*self.codes(box, sample))
                monitor.progress("Comparing", done, len(blocks))
            yield sample, parts

    def surface_distances(
        self, sample: int, parts: dict[Box, Overlaps], matches: np.ndarray, monitor: Monitor
    ) -> np.ndarray:
        """The mean symmetric surface distances, in `unit`, of the `matches` in a sample with the tables `parts`."""
        region = self.segmentation.box & self._truth.box
        contents = {box: (table.truth, table.segment) for box, table in parts.items()}
        distances = SurfaceDistances(partial(self.codes, sample=sample), region, self._voxel_size, matches, contents)
        for done, box in enumerate(parts, 1):
            distances.add(box)
            # A bar for each of many small pictures would only flicker.
            if len(parts) > 1:
                monitor.progress("Comparing surfaces", done, len(parts))
        return distances.means()
