"""The table of any labels, or of a corrected segmentation, which is kept up to date at little cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.columns import unit_name
from affseg.analysis.measuring.measurements import Measurements
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.geometry import Box
from affseg.progress import Monitor
from affseg.store.image import Image, Labels

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class MeasurementTable:
    """Objects with their `rows`, sorted by sample and id. For a `Corrected`, `sums` are those of its fragments."""

    objects: Labels | Corrected
    sums: Measurements
    rows: pd.DataFrame
    #: The source of the column `confidence`.
    queue: ReviewQueue | None = None

    @property
    def labels(self) -> Labels:
        return self.objects.objects if isinstance(self.objects, Corrected) else self.objects

    @property
    def unit(self) -> str:
        return unit_name(self.sums.frame)

    def joined(self, columns: pd.DataFrame) -> MeasurementTable:
        """This table with the other `columns` of one that has `sample` and `id`; empty for objects that it lacks."""
        keyed = columns.astype({"sample": np.int64, "id": np.uint64})
        return replace(self, rows=self.rows.merge(keyed, "left", ["sample", "id"], validate="1:1"))

    def find(self, sample: int, label: int) -> int | None:
        """The row of an object."""
        first, last = np.searchsorted(self.rows["sample"].to_numpy(), [sample, sample + 1])
        ids = self.rows["id"].to_numpy()[first:last]
        place = int(np.searchsorted(ids, np.uint64(max(label, 0))))
        return int(first) + place if place < len(ids) and int(ids[place]) == label else None

    def voxel(self, row: int, column: str) -> np.ndarray:
        """A position, such as the `centroid`, in the voxels of the labels."""
        world = [self.rows[f"{column}_{axis}"].iat[row] for axis in self.labels.space]
        return np.subtract(world, self.sums.frame.offset) / self.sums.frame.voxel_size

    def box(self, row: int) -> Box:
        start, stop = (self.voxel(row, corner).round() for corner in ("box_start", "box_stop"))
        return Box.at(start, stop - start)


def tabulate(
    objects: Labels | Corrected, images: Mapping[str, Image], monitor: Monitor, before: MeasurementTable | None = None
) -> MeasurementTable:
    """Measure all objects. With the table from `before` some corrections, only blocks that they changed are read.

    That table must be of the same `images`.
    """
    if isinstance(objects, Labels):
        sums = Measurements(objects, images).completed(monitor)
        return MeasurementTable(objects, sums, sums.table(None, monitor))
    boxes = objects.patched_since(before.queue.corrected) if before and before.queue is not None else None
    if before and before.queue is not None and boxes is not None:
        sums, queue = before.sums.changed_to(objects.fragments, boxes), before.queue.updated_for(objects)
    else:
        sums, queue = Measurements(objects.fragments, images), ReviewQueue(objects)
    sums = sums.completed(monitor)
    rows = sums.table(objects.lut, monitor)
    rows.insert(rows.columns.get_loc("neighbours"), "confidence", queue.confidence()[rows["id"].to_numpy()])
    return MeasurementTable(objects, sums, rows, queue)
