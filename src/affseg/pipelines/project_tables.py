"""One table for all a project's pictures, of the objects as the window shows them. torch is loaded only for classes."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from affseg.analysis.classes.examples import ClassExamples, ClassFiles
from affseg.analysis.correcting.journal import Filters
from affseg.analysis.measuring.experiment_tables import (
    NOT_DONE,
    ExperimentTables,
    PictureTable,
    join_tables,
    with_ratio,
)
from affseg.analysis.measuring.spreadsheet import check_csv_path, write_csv
from affseg.analysis.measuring.tables import tabulate
from affseg.analysis.report.contact_sheet import Doubt, Tile, draw_tile, rank_pictures
from affseg.analysis.report.contents import CheckedCount
from affseg.errors import InputError
from affseg.pipelines.kinds import Relating
from affseg.pipelines.measure import Classify, counts_path
from affseg.pipelines.pictures import ProjectPicture, with_all_channels
from affseg.pipelines.project_results import NotSegmented, StoredResults
from affseg.pipelines.result_store import ResultNote
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, Labels
from affseg.store.paths import listing
from affseg.text import counted

_UNFINISHED = "-unfinished"


@dataclass(frozen=True, eq=False)
class MeasuredPicture:
    picture: ProjectPicture
    table: PictureTable
    #: What the table depends on, apart from the picture's name and condition. For one without rows, the reason.
    state: Hashable
    note: ResultNote | None = None
    filters: Filters | None = None


@dataclass(frozen=True, eq=False)
class ProjectTables:
    #: By the names that the tables give them.
    pictures: Mapping[str, MeasuredPicture]
    #: None while no picture has been measured.
    tables: ExperimentTables | None
    #: The measured pictures, in the order of the contact sheet.
    doubts: Sequence[Doubt]
    #: Sentences on what is missing, and on what makes the pictures hard to compare.
    warnings: Sequence[str]
    results: StoredResults

    @property
    def is_finished(self) -> bool:
        return all(each.table.status != NOT_DONE for each in self.pictures.values())

    @property
    def unit(self) -> str:
        """Of all lengths. Empty if the pictures differ in it."""
        units = {doubt.picture.unit for doubt in self.doubts}
        return units.pop() if len(units) == 1 else ""

    @property
    def is_of_one_model(self) -> bool:
        return len({each.note.model for each in self.pictures.values() if each.note}) == 1

    def open_picture(self, name: str) -> tuple[Image, Labels]:
        corrected = self.results.open(self.pictures[name].picture, NO_MONITOR)
        return corrected.segmentation.image, corrected.objects

    def tile(self, name: str, side: int) -> Tile:
        return draw_tile(*self.open_picture(name), self.pictures[name].table, side)


def measure_project(
    pictures: Sequence[ProjectPicture],
    results: StoredResults,
    relating: Relating,
    classes: ClassExamples,
    before: ProjectTables | None,
    monitor: Monitor,
) -> ProjectTables:
    """Measure the pictures whose objects have changed since `before`, which is returned if nothing has."""
    known = {each.picture.place: each for each in before.pictures.values()} if before else {}
    has_classes = ClassFiles(results.project).classifier.exists()
    classifier = cache(partial(_open_classifier, results.project.folder))

    def measure(picture: ProjectPicture) -> MeasuredPicture:
        state = results.state_of(picture), relating, has_classes and classes
        if (earlier := known.get(picture.place)) and earlier.state == state:
            return earlier
        folder, quiet = results.folder_of(picture), monitor.quiet()
        corrected, note = results.open(picture, quiet, folder), ResultNote.read(folder)
        image = corrected.segmentation.image
        table = relating.apply(tabulate(corrected, {"": with_all_channels(image)}, quiet), picture, quiet)
        if has_classes:
            table = replace(table, rows=table.rows.assign(**classifier()(table.labels, image, table.rows, quiet)))
        return MeasuredPicture(picture, PictureTable.of("", "", table, note.voxels), state, note, corrected.filters)

    measured: dict[str, MeasuredPicture] = {}
    for name, picture in zip(_distinct_names(pictures), pictures, strict=True):
        monitor.progress("Measuring", len(measured), len(pictures))
        try:
            each = measure(picture)
        except InputError as error:
            status = NOT_DONE if isinstance(error, NotSegmented) else f"failed: {error}"
            each = MeasuredPicture(picture, PictureTable("", "", status=status), str(error))
        measured[name] = replace(
            each, picture=picture, table=replace(each.table, name=name, condition=picture.condition)
        )
    if before and _outline(measured) == _outline(before.pictures):
        return before
    parts = [each.table for each in measured.values()]
    doubts = rank_pictures(parts, _differences(measured))
    tables = join_tables(parts) if doubts else None
    return ProjectTables(
        measured, tables, doubts, [*_warnings(measured), *(tables.warnings if tables else ())], results
    )


def save_tables(
    measured: ProjectTables, path: Path, plotted: str, checked: CheckedCount | None, monitor: Monitor
) -> list[Path]:
    """Write the objects to `path`, which may be replaced, and the summary and the report beside it. Returns all three.

    The column `plotted` leads the report, and is added if it is a ratio. Unfinished tables get that into their names.
    """
    from affseg.analysis.report.experiment import ExperimentContents, write_experiment_report

    if not measured.tables:
        raise InputError("No picture has objects to save yet. Press 'All pictures' first.")
    is_renamed = not (measured.is_finished or path.stem.endswith(_UNFINISHED))
    may_replace = path.exists() and not is_renamed
    path = path.with_stem(path.stem + _UNFINISHED) if is_renamed else path
    files = [path, counts_path(path), path.with_name(f"{path.stem}-report.html")]
    if not may_replace and (taken := next(filter(Path.exists, files), None)):
        raise InputError(f"{taken} exists already, and would be replaced. Choose another name.")
    check_csv_path(path, [], overwrite=True)
    parts = [each.table for each in measured.pictures.values()]
    parts = [part if part.rows is None else replace(part, rows=with_ratio(part.rows, plotted)) for part in parts]
    tables = replace(join_tables(parts), warnings=measured.warnings)
    # The objects follow the summary, so that they are never found without it.
    write_csv(tables.summary, files[1], monitor)
    write_csv(tables.objects, path, monitor)
    contents = ExperimentContents(
        path.stem,
        parts,
        tables,
        measured.open_picture,
        _differences(measured.pictures),
        notes=["The objects are those that the window shows, with your corrections and filters."],
        columns=[plotted] if plotted in (*tables.objects, *tables.summary) else [],
        checked_count=checked,
    )
    write_experiment_report(contents, files[2], monitor)
    return files


def _open_classifier(project: Path) -> Classify:
    from affseg.analysis.classes.classifier import class_columns

    return class_columns(project)


def _distinct_names(pictures: Sequence[ProjectPicture]) -> Iterator[str]:
    """Rows are grouped by the name of their picture, so two of one name must not be taken for one."""
    taken: set[str] = set()
    for picture in pictures:
        name, number = picture.name, 1
        while name in taken:
            number += 1
            name = f"{picture.name} ({number})"
        taken.add(name)
        yield name


def _outline(measured: Mapping[str, MeasuredPicture]) -> list[Hashable]:
    return [(name, each.table.condition, each.state) for name, each in measured.items()]


def _differences(measured: Mapping[str, MeasuredPicture]) -> dict[str, Sequence[str]]:
    return {name: each.note.differences for name, each in measured.items() if each.note}


def _warnings(measured: Mapping[str, MeasuredPicture]) -> Iterator[str]:
    missing = {name: each for name, each in measured.items() if each.table.rows is None}
    if waiting := [name for name, each in missing.items() if each.table.status == NOT_DONE]:
        share = f"{len(waiting):,} of {counted(len(measured), 'picture')}"
        yield f"Unfinished: {share} not done yet, such as {waiting[0]}. {missing[waiting[0]].state}"
    if failed := [name for name, each in missing.items() if each.table.status != NOT_DONE]:
        yield f"{counted(len(failed), 'picture')} failed, such as {failed[0]}. {missing[failed[0]].state}"
    done = {name: each for name, each in measured.items() if each.note}
    if odd := _odd_ones({name: each.note and each.note.model for name, each in done.items()}):
        yield f"Another model has segmented {listing(odd, 3)}. 'All pictures' treats them all alike."
    if odd := _odd_ones({name: each.filters for name, each in done.items()}):
        yield f"The filters differ in {listing(odd, 3)}. 'Filter all alike' gives all those of the picture in view."


def _odd_ones(values: Mapping[str, Hashable]) -> list[str]:
    """The names whose value is not the commonest."""
    usual = [value for value, _ in Counter(values.values()).most_common(1)]
    return [name for name, value in values.items() if value not in usual]
