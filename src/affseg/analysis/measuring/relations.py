"""Columns that relate each object to those of another kind within it, to dots, and to a ring around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from affseg.analysis.measuring.columns import Columns, size_name
from affseg.analysis.measuring.placed_image import PlacedImage
from affseg.analysis.measuring.sums import Groups, Intensities, Runs
from affseg.analysis.measuring.tables import MeasurementTable
from affseg.analysis.overlaps import ChildOverlaps, object_ids, placed_ids
from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.plan import BlockPlan
from affseg.blockwise.runner import ThreadRunner
from affseg.geometry import Box
from affseg.progress import Monitor
from affseg.store.image import Labels, Raster

#: The ids of the objects whose region each voxel of a box of a sample belongs to.
_ReadRegions = Callable[[Box, int], np.ndarray]


@dataclass(frozen=True)
class Dots:
    """The sample (n,) and the voxel (n, axes) of each dot, in `image`."""

    image: Raster
    samples: np.ndarray
    voxels: np.ndarray


def child_columns(table: MeasurementTable, name: str, children: PlacedLabels, monitor: Monitor) -> Columns:
    """How many `children` each object holds, how much of it they cover, and its intensities there and elsewhere.

    They are placed on the table's labels.
    """
    labels, counts = table.labels, []
    for sample, ids in enumerate(_ids_by_sample(table)):
        overlaps = ChildOverlaps.count(labels, children, sample, monitor)
        counts.append(_tally(ids, overlaps.parents[overlaps.homes()]))

    def read(box: Box, sample: int, *, covered: bool) -> np.ndarray:
        return labels.read(box, sample) * ((placed_ids(children, box, sample) > 0) == covered)

    columns = {f"{name}_count": np.concatenate(counts)}
    columns |= _region_columns(table, name, partial(read, covered=True), monitor)
    if table.sums.images:
        columns |= _region_columns(table, f"outside_{name}", partial(read, covered=False), monitor, with_size=False)
    return columns


def dot_columns(table: MeasurementTable, name: str, dots: Dots, monitor: Monitor) -> Columns:
    """How many `dots` lie in each object."""
    labels = PlacedLabels(table.labels, dots.image)
    plan = BlockPlan(dots.image.shape, dots.image.samples)
    owners = np.zeros(len(dots.samples), np.uint64)
    blocks = Groups(np.ravel_multi_index((dots.samples, *(dots.voxels // plan.block).T), plan.grid)).members()
    for done, members in enumerate(blocks):
        monitor.progress("Counting dots", done, len(blocks))
        voxels = dots.voxels[members]
        box = Box.at(voxels.min(0), np.ptp(voxels, axis=0) + 1)
        owners[members] = placed_ids(labels, box, int(dots.samples[members[0]]))[tuple((voxels - box.start).T)]
    counts = [_tally(ids, owners[dots.samples == sample]) for sample, ids in enumerate(_ids_by_sample(table))]
    return {f"{name}_count": np.concatenate(counts)}


def ring_columns(table: MeasurementTable, width: float, monitor: Monitor) -> Columns:
    """The size and intensities of the background within `width` of each object, and nearer to it than to any other.

    `width` is in pixels along the finest axis, and is the same length along the others.
    """
    voxel_size = np.array(table.sums.frame.voxel_size)
    return _region_columns(table, "ring", partial(_rings, table.labels, width, voxel_size / voxel_size.min()), monitor)


def _rings(labels: Labels, width: float, spacing: np.ndarray, box: Box, sample: int) -> np.ndarray:
    around = box.grow(np.ceil(width / spacing).astype(int).tolist()) & labels.box
    ids, inner = object_ids(labels.read(around, sample), labels.name), box.within(around)
    if not ids.any():
        return ids[inner]
    nearest = scipy.ndimage.distance_transform_edt(ids == 0, spacing, return_distances=False, return_indices=True)
    nearest = nearest[:, *inner]
    squares = sum(
        ((there - here) * step) ** 2 for there, here, step in zip(nearest, np.ogrid[inner], spacing, strict=True)
    )
    # Voxel sizes such as 0.3 and 0.1 have no exact ratio.
    return ids[tuple(nearest)] * ((squares > 0) & (squares <= width**2 * (1 + 1e-9)))


class _Regions(Labels):
    """Labels that are placed as others are, and hold a region for each of their objects."""

    def __init__(self, labels: Labels, read: _ReadRegions) -> None:
        super().__init__(labels.stored, labels.source)
        self._read_regions = read

    def read(self, box: Box | Sequence[slice] | None = None, sample: int = 0) -> np.ndarray:
        return self._read_regions(box if isinstance(box, Box) else self.box_of(box) if box else self.box, sample)


def _region_columns(
    table: MeasurementTable, name: str, read: _ReadRegions, monitor: Monitor, *, with_size: bool = True
) -> Columns:
    """The size of a region for each object, and its mean intensities, which are NaN where it is empty."""
    regions = _Regions(table.labels, read)
    images = [PlacedImage(regions, image, title) for title, image in table.sums.images.items()]
    boxes = [block.box for block in BlockPlan(regions.shape)]

    def sum_up(sample: int, box: Box) -> list[Intensities]:
        runs = Runs(read(box, sample), regions.name)
        parts = (image.read(runs, box, sample) if len(runs.ids) else None for image in images)
        sums = [
            Intensities.of(part.runs, part.values) if part else Intensities.empty(image.channels)
            for image, part in zip(images, parts, strict=True)
        ]
        # The count of a blank channel is the size, also where no image lies.
        return [Intensities.of(runs, np.zeros((1, *box.shape), bool)), *sums]

    samples = []
    for sample, ids in enumerate(_ids_by_sample(table)):
        blocks = dict(ThreadRunner().map(partial(sum_up, sample), boxes, monitor, "Relating"))
        samples.append([Intensities.joined(sums).of_objects(ids) for sums in zip(*map(blocks.get, boxes), strict=True)])
    sizes, *intensities = map(Intensities.joined, zip(*samples, strict=True))
    size = sizes.count[0] * np.prod(table.sums.frame.voxel_size)
    columns = {f"{name}_{size_name(len(regions.shape))}": size} if with_size else {}
    for image, sums in zip(images, intensities, strict=True):
        columns |= {f"{name}_mean_intensity_{end}": sums.mean[channel] for end, channel in image.suffixes.items()}
    return columns


def _ids_by_sample(table: MeasurementTable) -> list[np.ndarray]:
    starts = np.searchsorted(table.rows["sample"].to_numpy(), np.arange(1, table.labels.samples))
    return np.split(table.rows["id"].to_numpy(), starts)


def _tally(ids: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """How often each of `ids`, in rising order, occurs among `owners`."""
    return np.bincount(np.searchsorted(ids, owners[np.isin(owners, ids)]), minlength=len(ids))
