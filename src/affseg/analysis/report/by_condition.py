"""A column of an experiment by condition, with each object and each picture's mean: the data, and their plot as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from affseg.analysis.measuring.columns import format_value
from affseg.analysis.measuring.experiment_tables import ExperimentTables
from affseg.analysis.report.markup import figure, tag
from affseg.errors import InputError, did_you_mean

#: Okabe and Ito's colours, which tell a condition's pictures apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_WIDTH, _LEFT, _RIGHT, _AXIS_HEIGHT = 420, 104, 404, 24
_MAX_DOTS, _MAX_LABEL = 2000, 15
#: The axis leaves out this share of the objects at either end, so that one clump of debris does not flatten the rest.
_OUTLIERS = 0.002
_INK, _GRID = "#1c2126", "#dde1e6"


@dataclass(frozen=True, eq=False)
class ConditionValues:
    """The finite values of one column in one condition."""

    condition: str
    #: The name, the sample and the mean of each picture that has a value.
    pictures: Sequence[tuple[str, int]]
    picture_means: np.ndarray
    #: For each object: its value, its picture's place in `pictures`, and its row of the table.
    values: np.ndarray
    picture_of: np.ndarray
    rows: np.ndarray

    @property
    def mean(self) -> float:
        """Over the pictures, and not the objects, so that a crowded picture counts once."""
        return float(self.picture_means.mean()) if self.pictures else math.nan

    @property
    def deviation(self) -> float:
        """The standard deviation of the pictures' means."""
        return float(self.picture_means.std(ddof=1)) if len(self.pictures) > 1 else math.nan


def by_condition(tables: ExperimentTables, column: str) -> list[ConditionValues]:
    """A `column` of the objects, in each condition. One that only the summary has gives pictures, and no objects."""
    is_of_objects = column in tables.objects
    table = tables.objects if is_of_objects else tables.summary
    if column not in table or table[column].dtype.kind not in "biuf":
        hint = did_you_mean(column, [name for name in (*tables.objects, *tables.summary) if name != column])
        raise InputError(f"There is no column of numbers named '{column}'.{hint}")
    values = table[column].to_numpy(float, na_value=np.nan)
    rows = np.flatnonzero(np.isfinite(values))
    known = table.iloc[rows]
    places = known.groupby("condition", observed=True).indices
    conditions = []
    for condition in tables.summary["condition"].unique():
        own = rows[places.get(condition, np.empty(0, np.intp))]
        keys = table[["file", "sample"]].iloc[own]
        numbers = keys.groupby(["file", "sample"], observed=True, sort=False).ngroup().to_numpy(np.intp)
        pictures = [(str(name), int(sample)) for name, sample in keys.drop_duplicates().itertuples(index=False)]
        means = np.bincount(numbers, values[own]) / np.bincount(numbers)
        shown = slice(None if is_of_objects else 0)
        conditions.append(ConditionValues(condition, pictures, means, values[own][shown], numbers[shown], own[shown]))
    return conditions


def plot_by_condition(conditions: Sequence[ConditionValues], title: str) -> Element:
    """A row for each condition: a dot for each object, a disc for each picture, and a bar at the discs' mean."""
    ticks = _ticks(*_limits(conditions))
    pitch = min(max(400 // len(conditions), 16), 84)
    bottom = pitch * len(conditions)

    def to_x(values: np.ndarray | float) -> np.ndarray:
        return np.round(np.interp(values, (ticks[0], ticks[-1]), (_LEFT, _RIGHT)), 1)

    parts = []
    for tick in ticks:
        parts.append(tag("path", d=f"M{to_x(tick)},0V{bottom}", stroke=_GRID))
        parts.append(tag("text", format_value(tick), x=to_x(tick), y=bottom + 15, text_anchor="middle"))
    rng = np.random.default_rng(0)
    for number, each in enumerate(conditions):
        middle = pitch * (number + 0.5)
        label = each.condition if len(each.condition) <= _MAX_LABEL else f"…{each.condition[1 - _MAX_LABEL :]}"
        parts.append(
            tag("g", tag("title", each.condition), tag("text", label, x=_LEFT - 10, y=middle + 4, text_anchor="end"))
        )
        drawn = rng.permutation(len(each.values))[: max(_MAX_DOTS // len(conditions), 20)]
        heights = np.round(middle + 0.4 * pitch * rng.uniform(-1, 1, len(drawn)), 1)
        parts += _dots(to_x(each.values[drawn]), heights, each.picture_of[drawn])
        spread = 0.25 * pitch * np.linspace(-1, 1, len(each.pictures) + 2)[1:-1]
        parts += _discs(each, to_x(each.picture_means), np.round(middle + spread, 1), min(pitch / 6, 5))
        if each.pictures:
            bar = f"M{to_x(each.mean)},{middle - 0.42 * pitch:.1f}v{0.84 * pitch:.1f}"
            parts.append(tag("path", d=bar, stroke=_INK, stroke_width=2))
    box = f"0 0 {_WIDTH} {bottom + _AXIS_HEIGHT}"
    return figure(tag("svg", *parts, viewBox=box, font_size=11, role="img", aria_label=title), title)


def _dots(x: np.ndarray, y: np.ndarray, pictures: np.ndarray) -> Iterator[Element]:
    for number, colour in enumerate(COLOURS):
        is_own = pictures % len(COLOURS) == number
        if path := "".join(f"M{a},{b}h.1" for a, b in zip(x[is_own], y[is_own], strict=True)):
            yield tag("path", d=path, stroke=colour, stroke_width=3, stroke_linecap="round", stroke_opacity=0.4)


def _discs(values: ConditionValues, x: np.ndarray, y: np.ndarray, radius: float) -> Iterator[Element]:
    for number, ((name, _), mean) in enumerate(zip(values.pictures, values.picture_means, strict=True)):
        colour, tooltip = COLOURS[number % len(COLOURS)], tag("title", f"{name}: {format_value(mean)}")
        yield tag("circle", tooltip, cx=x[number], cy=y[number], r=f"{radius:.1f}", fill=colour, stroke=_INK)


def _limits(conditions: Sequence[ConditionValues]) -> tuple[float, float]:
    ends = [end for each in conditions for end in each.picture_means]
    values = np.concatenate([each.values for each in conditions])
    if len(values):
        ends += [np.quantile(values, _OUTLIERS, method="lower"), np.quantile(values, 1 - _OUTLIERS, method="higher")]
    else:
        # Counts from 19 to 23 would fill the axis, and look far apart.
        ends.append(0)
    low, high = min(ends, default=0), max(ends, default=1)
    margin = (0.1 * abs(high) or 1) if high - low <= 1e-9 * abs(high) else 0
    return low - margin, high + margin


def _ticks(low: float, high: float) -> np.ndarray:
    """A few round numbers that enclose `low` and `high`."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return step * np.arange(math.floor(low / step), math.ceil(high / step) + 1)
