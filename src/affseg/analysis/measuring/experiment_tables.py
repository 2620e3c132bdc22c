"""Joining the tables of an experiment's pictures into one table of objects, and a summary of the pictures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from affseg.analysis.measuring.columns import KEY_COLUMNS
from affseg.store.paths import listing

if TYPE_CHECKING:
    import pandas as pd

    from affseg.analysis.measuring.tables import MeasurementTable

DONE = "done"
_POSITIONS = ("centroid_", "box_")


@dataclass(frozen=True, eq=False)
class PictureTable:
    """The objects of one picture. One without `rows` has not been measured, and its `status` says why."""

    name: str
    condition: str
    rows: pd.DataFrame | None = None
    #: For each sample, the area or the volume in which objects were looked for, in `unit`.
    areas: Sequence[float] = ()
    unit: str = ""
    status: str = DONE

    @classmethod
    def of(cls, name: str, condition: str, table: MeasurementTable, voxels: Sequence[int] = ()) -> PictureTable:
        """From a picture's `table`. `voxels` are those within a mask, for each sample; by default, all."""
        voxels = voxels or [table.labels.box.size] * table.labels.samples
        voxel = math.prod(table.sums.frame.voxel_size)
        return cls(name, condition, table.rows, [count * voxel for count in voxels], table.unit)


@dataclass(frozen=True, eq=False)
class ExperimentTables:
    """`objects` has a row for each object. `summary` has one for each picture or time point, measured or not."""

    objects: pd.DataFrame
    summary: pd.DataFrame
    #: Sentences on what makes the pictures hard to compare.
    warnings: Sequence[str]


def join_tables(pictures: Sequence[PictureTable]) -> ExperimentTables:
    """The tables of an experiment, in the order of its `pictures`, of which at least one must have rows."""
    import pandas as pd

    measured = [(picture, picture.rows) for picture in pictures if picture.rows is not None]
    objects = pd.concat([rows for _, rows in measured], ignore_index=True)
    counts = [len(rows) for _, rows in measured]
    for place, (column, field) in enumerate((("file", "name"), ("condition", "condition"))):
        # As categories, pictures and conditions without any object still show up in `groupby`.
        categories = list(dict.fromkeys(getattr(picture, field) for picture in pictures))
        values = pd.Categorical([getattr(picture, field) for picture, _ in measured], categories)
        objects.insert(place, column, values.repeat(counts))
    return ExperimentTables(objects, _summary(pictures, objects), _warnings(measured))


def measured_columns(table: pd.DataFrame) -> list[str]:
    """The columns of numbers that can be averaged: not those that say which object it is, or where and when."""
    numbers = (str(name) for name, column in table.items() if column.dtype.kind in "iuf")
    return [name for name in numbers if name not in (*KEY_COLUMNS, "time") and not name.startswith(_POSITIONS)]


def _summary(pictures: Sequence[PictureTable], objects: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd

    lines: list[dict[str, object]] = []
    for picture in pictures:
        shared: dict[str, object] = {"file": picture.name, "condition": picture.condition, "status": picture.status}
        if picture.rows is None:
            lines.append(shared)
            continue
        size = "volume" if "volume" in picture.rows else "area"
        counts = np.bincount(picture.rows["sample"].to_numpy(np.intp), minlength=len(picture.areas))
        for sample, (count, area) in enumerate(zip(counts, picture.areas, strict=True)):
            sizes = {f"picture_{size}": area, f"objects_per_{size}": count / area if area else np.nan}
            lines.append({**shared, "sample": sample, "objects": count, **sizes, "unit": picture.unit})
    summary = pd.DataFrame(lines).astype({"sample": "Int64", "objects": "Int64"})
    keys = ["file", "sample"]
    each = objects.groupby(keys, observed=True)
    figures = each[measured_columns(objects)].mean().add_suffix("_mean")
    if "time" in objects:
        figures.insert(0, "time", each["time"].first())
    classes = sorted(set(objects["class"].dropna()) - {""}) if "class" in objects else []
    for name in classes:
        figures[f"class {name}"] = (objects["class"] == name).groupby([objects[k] for k in keys], observed=True).sum()
    summary = summary.merge(figures.reset_index().astype({"file": str, "sample": "Int64"}), "left", keys)
    for name in classes:
        summary[f"class {name}"] = summary[f"class {name}"].fillna(0).where(summary["objects"].notna()).astype("Int64")
    # The counts of `affseg measure` start with the same three columns.
    first = ["file", "sample", "objects", "condition", "status"]
    return summary[[*first, *(name for name in summary if name not in first)]]


def _warnings(measured: Sequence[tuple[PictureTable, pd.DataFrame]]) -> list[str]:
    units = {picture.unit: picture.name for picture, _ in reversed(measured)}
    kinds = {tuple(rows.columns): picture.name for picture, rows in reversed(measured)}
    warnings = []
    if len(units) > 1:
        examples = listing([f"{unit} in {name}" for unit, name in sorted(units.items())])
        warnings.append(f"Sizes cannot be compared, since their units differ: {examples}. Give the voxel size.")
    if len(kinds) > 1:
        examples = listing(sorted(kinds.values()), 3)
        warnings.append(f"Some columns are empty for some pictures, whose channels or axes differ: {examples}.")
    return warnings
