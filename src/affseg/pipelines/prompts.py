"""The prompts of `affseg outline` and `affseg.outline`, from a CSV file or from arrays."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from affseg.errors import InputError
from affseg.geometry import Box, format_shape
from affseg.inference.outline import Prompt
from affseg.store.image import Image
from affseg.store.point_tables import PointTable, read_point_table

_CLICK, _BOX, _PLANES = ("y", "x"), ("y0", "x0", "y1", "x1"), ("z0", "z1")
#: The columns of an array of boxes, by the image's axes and the array's width.
_BOX_COLUMNS: dict[int, dict[int, tuple[str, ...]]] = {
    2: {4: _BOX},
    3: {5: ("z", *_BOX), 6: ("z0", "y0", "x0", "z1", "y1", "x1")},
}


class PromptRow(NamedTuple):
    place: str  #: such as "Line 7 of prompts.csv"
    sample: int
    prompt: Prompt


def read_prompts(path: Path, image: Image) -> list[PromptRow]:
    """A prompt for each row of a CSV file: a click, a box, or a box with a click in it."""
    table = read_point_table(path, ("sample", "z", *_CLICK, *_BOX, *_PLANES))
    if not len(table):
        raise InputError(f"{path} has a header, but no prompts. Add a row for each object.")
    return _prompts_of(table, image, table.samples(image))


def prompts_of_arrays(image: Image, points: ArrayLike | None, boxes: ArrayLike | None, sample: int) -> list[PromptRow]:
    """A prompt for each row of `points`, and then of `boxes`."""
    if not isinstance(sample, int | np.integer) or not 0 <= sample < image.samples:
        raise InputError(f"{image.name} has samples 0 to {image.samples - 1}, and no sample {sample!r}.")
    if points is None and boxes is None:
        raise InputError("There is nothing to outline. Give points, boxes, or both.")
    ndim = len(image.shape)
    tables = [
        _table_of(values, name, columns, image)
        for values, name, columns in (
            (points, "points", {ndim: tuple(image.space)}),
            (boxes, "boxes", _BOX_COLUMNS[ndim]),
        )
        if values is not None
    ]
    return [row for table in tables for row in _prompts_of(table, image, np.full(len(table), sample))]


def _table_of(values: ArrayLike, name: str, columns: dict[int, tuple[str, ...]], image: Image) -> PointTable:
    """An array as a table. `columns` holds their names for each width that it may have."""
    forms = " or ".join(f"({', '.join(names)})" for names in columns.values())
    advice = f"{image.name} is {len(image.shape)}D, so each row of {name} is {forms}"
    # A data frame is read by its columns' names, since tables usually put x first.
    named = {str(column).strip().casefold(): column for column in getattr(values, "columns", ())}
    if names := next((names for names in columns.values() if set(names) <= named.keys()), None):
        values = values[[named[name] for name in names]]  # type: ignore[index, call-overload]
    try:
        array = np.atleast_2d(np.asarray(values, float))
    except (TypeError, ValueError):
        raise InputError(f"{advice}, in numbers.") from None
    if not array.size:
        array = np.empty((0, min(columns)))
    if array.ndim != 2 or array.shape[1] not in columns:
        raise InputError(f"{advice}. The array's shape is {format_shape(array.shape)}.")
    return PointTable(name, dict(zip(columns[array.shape[1]], array.T, strict=True)))


def _prompts_of(table: PointTable, image: Image, samples: np.ndarray) -> list[PromptRow]:
    has_click, has_box = (_has_any(table, names) for names in (_CLICK, _BOX))
    for row in np.flatnonzero(~has_click & ~has_box)[:1]:
        raise InputError(f"{table.place(row)} has neither y and x for a click, nor y0, x0, y1 and x1 for a box.")
    clicks = iter(table.rows(has_click).voxels(image).tolist() if has_click.any() else ())
    boxes = iter(_boxes_of(table.rows(has_box), image) if has_box.any() else ())
    rows = []
    for row, sample in enumerate(samples.tolist()):
        inside = (tuple(next(clicks)),) if has_click[row] else ()
        rows.append(PromptRow(table.place(row), sample, Prompt(inside, box=next(boxes) if has_box[row] else None)))
    return rows


def _has_any(table: PointTable, names: tuple[str, ...]) -> np.ndarray:
    """Whether each row has a number in any of the columns `names`."""
    values = np.array([table.columns.get(name, np.full(len(table), np.nan)) for name in names])
    return np.isfinite(values).sum(0) > 0


def _boxes_of(table: PointTable, image: Image) -> list[Box]:
    """The box of each row, cut to the image. Its corners may come in any order, as a drag gives them."""
    corners = np.floor(table.values(_BOX) + 0.5).reshape(-1, 2, 2)
    if len(image.shape) == 2:
        table.refuse_planes(image)
    else:
        is_thick = table.columns.keys() & set(_PLANES)
        planes = table.values(_PLANES) if is_thick else table.values(["z"]) + np.array([0, 1])
        corners = np.concatenate([np.floor(planes + 0.5)[..., None], corners], axis=2)
    corners = np.sort(corners, axis=1).clip(0, image.shape).astype(int)
    boxes = [Box(tuple(start), tuple(stop)) for start, stop in corners.tolist()]
    for row, box in enumerate(boxes):
        if not box.size:
            raise InputError(
                f"{table.place(row)} has a box that is empty, or lies outside {image.name}, which is "
                f"{format_shape(image.shape)}. Give its corners in pixels; it ends before y1 and x1."
            )
    return boxes
