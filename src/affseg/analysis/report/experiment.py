"""The report on an experiment: its conditions compared, and a contact sheet of the pictures to look at first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

from affseg.analysis.measuring.columns import format_value, title_of
from affseg.analysis.measuring.experiment_tables import ExperimentTables, PictureTable, measured_columns
from affseg.analysis.report.by_condition import ConditionValues, by_condition, plot_by_condition
from affseg.analysis.report.contact_sheet import Doubt, draw_tile, rank_pictures
from affseg.analysis.report.contents import CheckedCount
from affseg.analysis.report.figures import inline_image
from affseg.analysis.report.markup import figure, grid, tag
from affseg.analysis.report.page import COUNT_HEADING, count_section, versions, write_page
from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.store.image import Image, Labels
from affseg.text import counted

_PLOTTED = ("area", "volume", "mean_intensity_", "circularity", "sphericity")
_MAX_PLOTS, _MAX_TILES, _MAX_LISTED = 8, 48, 200


@dataclass(frozen=True)
class ExperimentContents:
    """What the report on an experiment is written from. `tables` are the `pictures` joined."""

    title: str
    pictures: Sequence[PictureTable]
    tables: ExperimentTables
    #: The image and the objects of the picture with that name. Only those on the contact sheet are opened.
    open_picture: Callable[[str], tuple[Image, Labels]]
    #: How each picture is unlike the training data, by its name.
    differences: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Sentences on the data and the model, such as how files were grouped.
    notes: Sequence[str] = ()
    #: Columns to plot before the usual ones.
    columns: Sequence[str] = ()
    checked_count: CheckedCount | None = None


def write_experiment_report(contents: ExperimentContents, path: Path, monitor: Monitor) -> None:
    sections = {
        "Data": _data(contents),
        "Not measured": _not_measured(contents),
        COUNT_HEADING: count_section(contents.checked_count),
        "By condition": _conditions(contents),
        "Contact sheet": _contact_sheet(contents, monitor),
        "Versions": versions(),
    }
    write_page(contents.title, sections, path)


def _data(contents: ExperimentContents) -> Iterator[Element]:
    done = sum(picture.rows is not None for picture in contents.pictures)
    objects = counted(len(contents.tables.objects), "object")
    yield tag("p", f"{objects} in {done:,} of {counted(len(contents.pictures), 'picture')}.")
    yield from (tag("p", warning, class_="warning") for warning in contents.tables.warnings)
    yield tag("ul", *(tag("li", note) for note in contents.notes), class_="note")


def _not_measured(contents: ExperimentContents) -> Iterator[Element]:
    missing = [(picture.name, picture.status) for picture in contents.pictures if picture.rows is None]
    if missing:
        yield grid(missing[:_MAX_LISTED])
    if len(missing) > _MAX_LISTED:
        yield tag("p", f"The summary lists the other {len(missing) - _MAX_LISTED:,}.", class_="note")


def _conditions(contents: ExperimentContents) -> Iterator[Element]:
    tables = contents.tables
    units = {picture.unit for picture in contents.pictures if picture.rows is not None}
    unit = units.pop() if len(units) == 1 else ""
    usual = _usual_columns(tables)
    titles = {name: title_of(name, unit) for name in (*contents.columns, *usual)} | {"objects": "objects in a picture"}
    columns = {name: by_condition(tables, name) for name in titles}
    yield tag("div", *(plot_by_condition(columns[name], titles[name]) for name in titles), class_="figures pair")
    legend = (
        "A dot is an object, and a disc in its colour the mean of its picture. The bar is the mean of the discs. "
        "Of many objects a random part is drawn, and the most extreme lie at the ends of the axis."
    )
    yield tag("p", legend, class_="note")
    lines = (
        (each.condition, f"{len(each.pictures):,}", *(_mean_and_deviation(values[n]) for values in columns.values()))
        for n, each in enumerate(columns["objects"])
    )
    yield tag("div", grid(lines, ("Condition", "Pictures", *titles.values()), "numbers"), class_="wide")
    yield tag("p", "The mean and standard deviation of the pictures' means.", class_="note")


def _usual_columns(tables: ExperimentTables) -> list[str]:
    """Of a channel that is in the table by its number and again by its name, only the latter."""
    objects = tables.objects
    names = [name for name in measured_columns(objects) if name.startswith(_PLOTTED)]
    is_repeated = [any(objects[name].equals(objects[later]) for later in names[n:]) for n, name in enumerate(names, 1)]
    return [name for name, repeated in zip(names, is_repeated, strict=True) if not repeated][:_MAX_PLOTS]


def _mean_and_deviation(values: ConditionValues) -> str:
    return " ± ".join(filter(None, map(format_value, (values.mean, values.deviation))))


def _contact_sheet(contents: ExperimentContents, monitor: Monitor) -> Iterator[Element]:
    doubts = rank_pictures(contents.pictures, contents.differences)
    shown = doubts[:_MAX_TILES]
    which = f"These are the first {len(shown)} of {len(doubts):,}. " if len(shown) < len(doubts) else ""
    order = "Pictures that are unlike the training data or their condition come first, and then the most doubtful."
    yield tag("p", f"{order} {which}The contrast of each is its own.", class_="note")
    tiles = []
    for done, doubt in enumerate(shown):
        monitor.progress("Drawing the contact sheet", done, len(shown))
        tiles.append(_tile(doubt, contents))
    yield tag("div", *tiles, class_="figures")


def _tile(doubt: Doubt, contents: ExperimentContents) -> Element:
    name, concerns = doubt.picture.name, doubt.concerns
    try:
        tile = draw_tile(*contents.open_picture(name), doubt.picture)
        picture, place = inline_image(tile.rgb, name, is_lossy=True), tile.place
    except InputError as error:
        # It has gone since it was measured, which is no reason to lose the report.
        picture, place, concerns = tag("div"), "", (*concerns, str(error))
    figures = "; ".join(filter(None, (doubt.describe(), place)))
    return figure(picture, tag("b", name), tag("div", figures), *(tag("div", c, class_="warning") for c in concerns))
