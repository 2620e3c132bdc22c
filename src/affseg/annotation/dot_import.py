"""Dots from a table or an array: reading them in the image's voxels, and deciding where they are complete."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from affseg.annotation.dot_survey import Dotted, likeness
from affseg.annotation.dots import DottedPicture, as_dot, as_points, in_mask
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import UNIT_SYMBOLS, Box
from affseg.ops.dots import nearest_voxels
from affseg.progress import Monitor
from affseg.store.image import Image
from affseg.store.point_tables import PointTable, read_point_table
from affseg.text import counted

_NAPARI_COLUMNS = tuple(f"axis-{n}" for n in range(5))
_COLUMNS = ("sample", "z", "y", "x", "slice", "frame", *_NAPARI_COLUMNS)
#: With fewer dots than this, neither their places nor the image around them says anything.
_MIN_TO_JUDGE = 8
#: Dots that lie anywhere have a `likeness` below this, divided by the root of their number.
_CHANCE_LIKENESS = 0.2
#: Another reading of the table is believed if its likeness is so many times as large.
_CLEARLY_BETTER = 2.5
#: Dots that span less than this share of a picture, and are that unlikely to do so by chance, cover a part of it.
_MAX_PART, _MAX_CHANCE = 0.6, 1e-4
#: With so many dots on each plane that has any, a plane without one has been skipped.
_DOTS_PER_PLANE = 5


@dataclass(frozen=True)
class ImportedDots:
    """The dots of an image that are not in the project yet. They are complete in their boxes, and in any `mask`."""

    raw: Image
    pictures: Mapping[int, DottedPicture]
    mask: PlacedLabels | None = None

    @property
    def dotted(self) -> list[Dotted]:
        return [(self.raw, n, as_points(each.dots, len(self.raw.shape))) for n, each in self.pictures.items()]


def import_dots(source: Any, raw: Image, mask: PlacedLabels | None, monitor: Monitor) -> ImportedDots:
    """Read the dots of `raw` from a CSV file, a pandas table or an array (n, axes).

    A picture without any dot is taken not to have been done, whatever the `mask` says.
    """
    table = _open_table(source, raw)
    if not len(table):
        raise InputError(f"{table.name} holds no dot. Give a row for each object, with its position in pixels.")
    dotted = _in_voxels(table, raw, monitor)
    if mask:
        dotted = _inside_mask(dotted, mask, table.name, monitor)
    if undone := raw.samples - len(dotted):
        monitor.notice(f"Left out, for lack of any dot: {undone:,} of the {raw.samples:,} pictures of {raw.name}.")
    pictures = {}
    for _, sample, points in dotted:
        boxes = [] if mask else complete_boxes(points, raw.box)
        if boxes and boxes != [raw.box]:
            place = f"picture {sample} of {raw.name}" if raw.samples > 1 else raw.name
            share = sum(box.size for box in boxes) / raw.box.size
            monitor.notice(
                f"The dots cover only {share:.0%} of {place}, so the rest is not learned from. "
                "If that is empty, give a mask (--mask) of all that you have looked through."
            )
        pictures[sample] = DottedPicture(frozenset(map(as_dot, points)), frozenset(boxes))
    return ImportedDots(raw, pictures, mask)


def complete_boxes(points: np.ndarray, picture: Box) -> list[Box]:
    """Where `points` are taken to be complete: in all of the `picture`, unless they keep to a part or to a few planes.

    Objects that were never dotted would be learned as background, which is far worse than leaving out an empty part.
    """
    voxels = nearest_voxels(points)
    if len(voxels) < _MIN_TO_JUDGE:
        return [picture]
    plane = Box.of_shape(picture.shape[-2:])
    spanned = Box.at(voxels[:, -2:].min(0), np.ptp(voxels[:, -2:], axis=0) + 1)
    spanned = spanned.grow(math.ceil(math.sqrt(spanned.size / len(voxels)) / 2)) & plane
    share = spanned.size / plane.size
    part = spanned if share < _MAX_PART and share ** len(voxels) < _MAX_CHANCE else plane
    if len(picture.shape) == 2:
        return [part]
    planes, depth = np.unique(voxels[:, 0]), picture.shape[0]
    is_skipping = len(voxels) >= _DOTS_PER_PLANE * len(planes) and len(planes) < _MAX_PART * depth
    runs = np.split(planes, np.flatnonzero(np.diff(planes) > 1) + 1) if is_skipping else [np.arange(depth)]
    return [Box.at((run[0], *part.start), (len(run), *part.shape)) for run in runs]


def _open_table(source: Any, raw: Image) -> PointTable:
    """A table with the columns (sample,) (z,) y, x."""
    if isinstance(source, str | os.PathLike):
        needed = ("sample", *raw.space) if raw.samples > 1 else tuple(raw.space)
        return _with_own_columns(read_point_table(Path(source), needed, also=_COLUMNS), raw)
    wanted = f"Give the dots as a CSV file, or as an array with a row of ({', '.join(raw.space)}) for each."
    try:
        if hasattr(source, "columns"):
            names = {str(name).casefold(): name for name in source.columns}
            columns = {name: np.asarray(source[names[name]], float) for name in _COLUMNS if name in names}
        else:
            columns = dict(zip(raw.space, np.asarray(source, float).T, strict=True))
    except (TypeError, ValueError):
        raise InputError(f"The dots do not fit {raw.name}, which is {raw.describe()}. {wanted}") from None
    if not columns or any(column.ndim != 1 for column in columns.values()):
        raise InputError(f"The dots are not a table of positions. {wanted}")
    return _with_own_columns(PointTable("the table of dots", columns), raw)


def _with_own_columns(table: PointTable, raw: Image) -> PointTable:
    """Translate the columns of napari's points, and those of Fiji's results, which count from 1."""
    columns = dict(table.columns)
    if axes := [name for name in _NAPARI_COLUMNS if name in columns]:
        layouts = ("s" * (raw.samples > 1) + raw.space, raw.axes.replace("c", ""), raw.axes)
        letters = next((layout for layout in layouts if len(layout) == len(axes)), None)
        if letters is None:
            raise InputError(
                f"{table.name} holds points with {len(axes)} axes, but {raw.name} is {raw.describe()}. "
                "Choose the image that they were set on, or set its axes."
            )
        names = ("sample" if letter == "s" else letter for letter in letters)
        columns = dict(zip(names, map(columns.__getitem__, axes), strict=True)) | columns
    if "frame" in columns and raw.samples > 1:
        columns.setdefault("sample", columns["frame"] - 1)
    if "slice" in columns and ("z" in raw.space or raw.samples > 1):
        columns.setdefault("z" if "z" in raw.space else "sample", columns["slice"] - 1)
    return replace(table, columns=columns)


def _in_voxels(table: PointTable, raw: Image, monitor: Monitor) -> list[Dotted]:
    """The dots by sample. Fiji measures in the image's unit without saying so, so the image decides which it is."""
    x, y = table.values(("x", "y")).T
    pixel_y, pixel_x = raw.voxel_size[-2:]
    in_units = {"y": y / pixel_y, "x": x / pixel_x}
    if "z" in raw.space and "z" in table.columns and "slice" not in table.columns:
        in_units["z"] = table.columns["z"] / raw.voxel_size[0]
    if len(table) < _MIN_TO_JUDGE:
        return _by_sample(table, raw)
    as_given = _likeness_of(table, raw)
    chance = _CHANCE_LIKENESS / math.sqrt(len(table))
    to_beat = _CLEARLY_BETTER * max(as_given, chance)
    converted = replace(table, columns=table.columns | in_units)
    if (pixel_y, pixel_x) != (1, 1) and _likeness_of(converted, raw) > to_beat:
        unit = UNIT_SYMBOLS.get(raw.unit or "", "the unit of the voxel size")
        monitor.notice(f"The positions in {table.name} fit the objects if they are in {unit}, so they are read so.")
        return _by_sample(converted, raw)
    if _likeness_of(replace(table, columns=table.columns | {"y": x, "x": y}), raw) > to_beat:
        raise InputError(
            f"The dots of {table.name} lie on the objects of {raw.name} only if y and x are swapped. "
            "Swap them: y runs downwards and x to the right, and in an array y comes first."
        )
    dotted = _by_sample(table, raw)
    if as_given < chance:
        monitor.notice(
            f"The dots of {table.name} seem not to lie on anything in {raw.name}. "
            "Check that they belong to this image, and that they are in pixels."
        )
    return dotted


def _likeness_of(table: PointTable, raw: Image) -> float:
    """As `likeness`, and 0 for dots that do not all lie in the image."""
    try:
        dotted = _by_sample(table, raw)
    except InputError:
        return 0.0
    return likeness(dotted)


def _by_sample(table: PointTable, raw: Image) -> list[Dotted]:
    # Fiji counts from the corner of the first pixel, so its positions reach half a pixel further.
    points = np.minimum(table.points(raw), np.subtract(raw.shape, 0.51))
    samples = table.samples(raw)
    return [(raw, sample, points[samples == sample]) for sample in np.unique(samples).tolist()]


def _inside_mask(dotted: list[Dotted], mask: PlacedLabels, name: str, monitor: Monitor) -> list[Dotted]:
    kept, outside = [], 0
    for raw, sample, points in dotted:
        is_inside = in_mask(mask, sample, points, raw.box)
        outside += int(np.count_nonzero(~is_inside))
        if is_inside.any():
            kept.append((raw, sample, points[is_inside]))
    if not kept:
        raise InputError(f"No dot of {name} lies inside the mask {mask.labels.name}. Check the mask, or leave it out.")
    if outside:
        monitor.notice(f"Left out, for lying outside the mask: {counted(outside, 'dot')} of {name}.")
    return kept
