"""Scoring and measuring a segmentation."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from affseg.annotation.evaluation import Evaluation, compare
from affseg.api.arguments import LOGGING, PathLike, path_or_none
from affseg.errors import InputError
from affseg.pipelines.open_pairs import reading_options

if TYPE_CHECKING:
    import pandas as pd


def evaluate(segmentation: Any, truth: Any) -> Evaluation:
    """Score a segmentation against the truth, over the part of it that the truth covers."""
    return compare(segmentation, truth, LOGGING)


def measure(
    labels: Any,
    out: PathLike | None = None,
    *,
    raw: Any = None,
    classes: PathLike | None = None,
    overwrite: bool = False,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> pd.DataFrame:
    """A table with a row for each object: its size, shape, position and neighbours, and its intensities in `raw`.

    Lengths are in the unit that the column `unit` names. A glob gives one table for all its files. With `out`, the
    table is written there as CSV too. `axes` and `voxel_size` describe `raw`, or without it the labels.
    `classes` is a project in which classes of objects were taught, and adds the columns `class` and `class_confidence`.
    """
    from affseg.pipelines.measure import measure_all

    if not isinstance(out, str | os.PathLike | None):
        raise InputError("The second argument is the path of a CSV file. Give the image as raw=...")
    path, project = path_or_none(out, "out"), path_or_none(classes, "classes")
    options = reading_options(axes, voxel_size, channels)
    return measure_all(
        labels, raw, path, classes=project, overwrite=overwrite, options=options, monitor=LOGGING
    ).objects
