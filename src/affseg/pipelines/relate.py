"""Adding to a table what lies inside each object and around it: other labels, dots, and a ring."""

import math
import numbers
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.columns import Columns
from affseg.analysis.measuring.relations import Dots, child_columns, dot_columns, ring_columns
from affseg.analysis.measuring.tables import MeasurementTable
from affseg.annotation.label_kinds import checked_objects
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.store.formats.dispatch import separate_images
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.opening import as_labels
from affseg.store.paths import TABLE_SUFFIXES, expand_glob, listing, pair_by_name, stem_of
from affseg.store.point_tables import PointTable, read_point_table, read_text_column

#: In pixels. Each block is read with a margin of the ring's width.
_MAX_RING = {2: 500, 3: 50}
_DOT_COLUMNS = ("sample", "z", "y", "x")

Kind = PlacedLabels | Dots


def relate(
    table: MeasurementTable, inside: Mapping[str, Any], ring: float | None, monitor: Monitor
) -> MeasurementTable:
    """`table` with columns for each kind of object `inside` its own, by name, and for a `ring` of that width in pixels.

    A kind is a `Corrected`, labels in any form, or dots: a CSV file, a pandas table or an array (n, axes), in the
    voxels of the table's first image or else of its labels. The columns are not kept up to date by `tabulate`.
    """
    labels, raw = table.labels, next(iter(table.sums.images.values()), None)
    check_ring(ring, labels)
    columns: Columns = {}

    def add(new: Columns) -> None:
        if taken := next((name for name in new if name in columns or name in table.rows), None):
            raise InputError(f"There would be two columns {taken}. Give the kind of object another name.")
        columns.update(new)

    for name, data in inside.items():
        kind = open_kind(name, data, labels, raw, monitor)
        if isinstance(kind, Dots):
            add(dot_columns(table, name, kind, monitor))
        else:
            add(child_columns(table, name, kind, monitor))
    if ring is not None:
        add(ring_columns(table, ring, monitor))
    return replace(table, rows=pd.concat([table.rows, pd.DataFrame(columns, table.rows.index)], axis=1))


def check_ring(width: Any, labels: Labels) -> None:
    widest = _MAX_RING[len(labels.shape)]
    is_number = isinstance(width, numbers.Real) and not isinstance(width, bool)
    if width is not None and not (is_number and 1 <= width <= widest):
        raise InputError(f"A ring cannot be {width!r} wide. Give its width in pixels, from 1 to {widest}.")


def open_kind(name: str, data: Any, parents: Labels, raw: Image | None, monitor: Monitor) -> Kind:
    """The labels or the dots that `data` stands for, on `parents`. Refuses those that do not fit."""
    if not (isinstance(name, str) and name.strip()):
        raise InputError(
            f"{name!r} is no name for a kind of object. Give one such as nucleus, as in nucleus=nuclei.tif"
        )
    if isinstance(data, Kind):
        return data
    if are_dots(data, parents):
        image = raw or parents
        table = _point_table(data, f"the table of '{name}'", image.space)
        # Dots count from the corner of the whole image, also if only a box of it was segmented.
        if raw is None and parents.origin:
            whole = np.broadcast_to(np.uint8(0), (parents.samples, *parents.origin.image_shape))
            image = as_labels(whole, ImageSpec(axes="s" + parents.space))
        return Dots(image, table.samples(image), table.voxels(image))
    if isinstance(data, Corrected):
        children = data.objects
    else:
        children = checked_objects(as_labels(data, like=raw or parents), monitor)
    placed = PlacedLabels(children, parents)
    if placed.box & parents.box != parents.box:
        monitor.notice(f"{children.name} covers only a part of {parents.name}. Objects beyond it hold no '{name}'.")
    if placed.box.size < math.prod(children.shape):
        monitor.notice(
            f"{children.name} is read at the coarser voxels of {parents.name}, which may miss small objects."
        )
    return placed


def are_dots(data: Any, parents: Labels) -> bool:
    """An array is dots if it has a column for each axis, unless it has the very shape of the labels."""
    if isinstance(data, np.ndarray):
        return not data.size or (data.ndim == 2 and data.shape[1] <= 3 and data.shape != parents.shape)
    return isinstance(data, pd.DataFrame | PointTable | list | tuple) or _is_table_file(data)


def shares_of(data: Any, pictures: Sequence[str]) -> list[Any]:
    """What belongs to each of the `pictures`, by their names, of a glob or of a table of dots with a column `file`."""
    if tables := _is_table_file(data) and expand_glob(data, tables=True):
        files: dict[str, str] | None = {name.rpartition(".")[0]: path for name, path in tables.items()}
    else:
        files = separate_images(data)
    if files:
        partners = _paired(pictures, files)
        if lone := [name for name in pictures if name not in partners]:
            raise InputError(f"{data} has nothing for {listing(lone)}. Name each file as its picture is named.")
        return [files[partners[name]] for name in pictures]
    column = _file_column(data)
    if len(pictures) == 1 and len(set(column or ())) <= 1:
        return [data]
    if column is None:
        raise InputError(
            f"There are {len(pictures)} files of labels, so what lies inside them must be a pattern too, such as "
            '"nuclei/*.tif", or a table of dots with a column file.'
        )
    names = {file: "_".join(map(stem_of, re.split(r"[/\\]", file))) for file in set(column)}
    partners = _paired(pictures, set(names.values()))
    if column and not partners:
        raise InputError(
            f"The column file of the dots names none of the pictures ({listing(pictures, 3)}). Correct it."
        )
    table, of_rows = _point_table(data, "the table of dots", ""), np.array([names[file] for file in column], object)
    # A picture without any dot has no row.
    return [table.rows(of_rows == partners.get(name)) for name in pictures]


def _paired(pictures: Collection[str], others: Collection[str]) -> dict[str, str]:
    """By name; or else without the words that all of a side have, as in a_cells and a_nuclei."""
    direct = pair_by_name(list(pictures), list(others)).pairs
    left, right = _without_shared_words(pictures), _without_shared_words(others)
    by_rest = {left[ours]: right[theirs] for ours, theirs in pair_by_name(list(left), list(right)).pairs.items()}
    return max(direct, by_rest, key=len)


def _without_shared_words(names: Collection[str]) -> dict[str, str]:
    words = {name: re.findall(r"\d+|[^\W\d_]+", name) for name in names}
    shared = {word for own in words.values() for word in own if not word.isdecimal()}.intersection(*words.values())
    rests = {"_".join(word for word in own if word not in shared): name for name, own in words.items()}
    return rests if len(rests) == len(names) > 1 else {name: name for name in names}


def _is_table_file(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and str(data).lower().endswith(TABLE_SUFFIXES)


def _file_column(data: Any) -> list[str] | None:
    if isinstance(data, pd.DataFrame):
        return list(map(str, data["file"])) if "file" in data else None
    return read_text_column(Path(data), "file") if _is_table_file(data) else None


def _point_table(data: Any, name: str, axes: str) -> PointTable:
    """`axes` name the columns of an array."""
    if isinstance(data, PointTable):
        return data
    if _is_table_file(data):
        return read_point_table(Path(data))
    try:
        if isinstance(data, pd.DataFrame):
            columns = {str(title).strip().lower(): column for title, column in data.items()}
            # Without any of the columns, it is left to the table to say which it needs.
            wanted = {
                title: columns[title].to_numpy(float, na_value=np.nan) for title in _DOT_COLUMNS if title in columns
            }
            return PointTable(name, wanted or {"": np.zeros(len(data))})
        values = np.asarray(data, float) if len(data) else np.empty((0, len(axes)))
        return PointTable(name, dict(zip(axes, np.atleast_2d(values).T, strict=True)))
    except (TypeError, ValueError):
        raise InputError(
            f"The dots in {name} cannot be used. Each needs a number for each of {', '.join(axes or 'yx')}."
        ) from None
