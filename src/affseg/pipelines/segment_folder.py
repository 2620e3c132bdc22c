"""Segmenting and measuring every picture of an experiment, into outputs, two tables and a report. Loads torch."""

import contextlib
import filecmp
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from affseg.analysis.measuring.experiment_tables import NOT_DONE, ExperimentTables, PictureTable, join_tables
from affseg.analysis.measuring.spreadsheet import write_csv
from affseg.analysis.measuring.tables import tabulate
from affseg.analysis.report.contents import CheckedCount
from affseg.analysis.report.experiment import ExperimentContents, write_experiment_report
from affseg.errors import InputError
from affseg.inference.predictor import AffinityModel
from affseg.pipelines.count_check import checked_count
from affseg.pipelines.datatypes import BatchResult, Failure
from affseg.pipelines.inputs import ExperimentInputs, Roi
from affseg.pipelines.measure import EXPERIMENT_TABLE, counts_path
from affseg.pipelines.pictures import with_all_channels
from affseg.pipelines.segment import Reviewed, segment_and_review
from affseg.progress import NO_MONITOR, Event, Monitor
from affseg.store.atomic import replace_file
from affseg.store.image import Image, Labels
from affseg.store.opening import as_labels
from affseg.store.project import Project, unused_path

_UNFINISHED_TABLE, _REPORT = "measurements-unfinished.csv", "report.html"
#: While a run goes on, writing its tables takes at most this share of its time, and is done at most this often.
_WRITING_SHARE, _MIN_SECONDS = 0.05, 10


@dataclass(frozen=True)
class ExperimentResult(BatchResult):
    """The outputs and failures, with the files of the objects, the summary and the report; none if all failed."""

    files: tuple[Path, ...]


def segment_experiment(
    model: AffinityModel, inputs: ExperimentInputs, monitor: Monitor, project: Project | None = None
) -> ExperimentResult:
    """Write an output for each picture, the tables and the report. The same call does only what is new.

    A bad picture is a `Failure`, and the rest go on. Until all have been tried, the tables are named as unfinished.
    The report states the check of the count that the model's `project` has.
    """
    run = _Tabulation(inputs, monitor)
    try:
        batch = segment_and_review(model, inputs, Monitor(run.on_event, monitor.token))
    except BaseException:
        if run.has_news:
            # The reason for stopping may be the disk, and is the error to tell of.
            with contextlib.suppress(OSError):
                run.write_unfinished()
        raise
    for stem, failure in batch.failures.items():
        run.fail(stem, failure.reason)
    files = run.finish(checked_count(project, {model.identity}) if project else None)
    for warning in run.warnings:
        monitor.notice(warning)
    outputs = {stem: output for stem, output in batch.outputs.items() if stem not in run.failures}
    return ExperimentResult(outputs, run.failures, files)


class _Tabulation:
    """Measures each picture when its objects are written, and keeps the tables beside them up to date."""

    def __init__(self, inputs: ExperimentInputs, monitor: Monitor) -> None:
        self._inputs, self._monitor, self._place = inputs, monitor, inputs.place
        self._matches = {inputs.output_of(match): match for match in inputs.matches}
        self._outputs: dict[str, Path] = {}
        self._differences: dict[str, tuple[str, ...]] = {}
        self._next_write = 0.0
        self._tables = {p.stem: PictureTable(p.name, p.condition, status=NOT_DONE) for p in inputs.pictures}
        self.failures: dict[str, Failure] = {}
        self.warnings: list[str] = []
        #: Whether this run has made any output, so that tables from an earlier one no longer hold.
        self.has_news = False
        for picture in inputs.experiment.incomplete:
            self._tables[picture.stem] = PictureTable(picture.name, picture.condition)
            self.fail(picture.stem, picture.reason)

    def on_event(self, event: Event) -> None:
        self._monitor.report(event)
        # A resumed batch reports its earlier outputs too, so its tables are complete.
        if isinstance(event, Reviewed):
            self.has_news |= not event.is_from_earlier_run
            self._measure(event)
            if self.has_news and time.monotonic() >= self._next_write:
                began = time.monotonic()
                self.write_unfinished()
                self._next_write = began + max((time.monotonic() - began) / _WRITING_SHARE, _MIN_SECONDS)

    def fail(self, stem: str, reason: str) -> None:
        self.failures[stem] = Failure(reason)
        self._tables[stem] = replace(self._tables[stem], status=f"failed: {reason}")

    def write_unfinished(self) -> None:
        self._set_earlier_aside()
        self._write_tables()

    def finish(self, checked: CheckedCount | None) -> tuple[Path, ...]:
        """Give the tables their own names, and write the report. Returns the three files."""
        tables = self._write_tables()
        if tables is None:
            return ()
        new, final = (_with_counts(self._place / name) for name in (_UNFINISHED_TABLE, EXPERIMENT_TABLE))
        if not all(old.is_file() and filecmp.cmp(old, file, False) for old, file in zip(final, new, strict=True)):
            self._set_earlier_aside()
        # The objects go last, so that they are never called finished without their summary.
        for file, name in reversed(list(zip(new, final, strict=True))):
            replace_file(file, name)
        self.warnings += tables.warnings
        experiment, pictures = self._inputs.experiment, list(self._tables.values())
        contents = ExperimentContents(
            experiment.folder.name, pictures, tables, self._open_picture, self._differences, experiment.describe()
        )
        write_experiment_report(replace(contents, checked_count=checked), self._place / _REPORT, self._monitor)
        return *final, self._place / _REPORT

    def _measure(self, written: Reviewed) -> None:
        stem = str(self._matches[written.path].name)
        name, condition = self._tables[stem].name, self._tables[stem].condition
        try:
            roi, labels = self._open(written.path)
            table = tabulate(labels, {"": with_all_channels(roi.image)}, self._monitor.quiet())
            picture = PictureTable.of(name, condition, table, roi.voxels_in_mask())
        except InputError as error:
            self.fail(stem, str(error))
            return
        confidence = np.array(written.confidence)[table.rows["id"].to_numpy()] if written.confidence else np.nan
        table.rows.insert(table.rows.columns.get_loc("neighbours"), "confidence", confidence)
        self._tables[stem], self._outputs[name], self._differences[name] = picture, written.path, written.differences

    def _open(self, output: Path) -> tuple[Roi, Labels]:
        roi = self._inputs.open(self._matches[output], NO_MONITOR)
        return roi, as_labels(output, like=roi.image)

    def _open_picture(self, name: str) -> tuple[Image, Labels]:
        roi, labels = self._open(self._outputs[name])
        return roi.image, labels

    def _write_tables(self) -> ExperimentTables | None:
        if not self._outputs:
            return None
        tables = join_tables(list(self._tables.values()))
        objects, summary = _with_counts(self._place / _UNFINISHED_TABLE)
        write_csv(tables.objects, objects)
        write_csv(tables.summary, summary)
        return tables

    def _set_earlier_aside(self) -> None:
        """The tables of an earlier run may have been worked on since, so they are moved and never replaced."""
        if files := [
            file for file in (*_with_counts(self._place / EXPERIMENT_TABLE), self._place / _REPORT) if file.exists()
        ]:
            folder = unused_path(self._place, "earlier-tables")
            folder.mkdir()
            for file in files:
                replace_file(file, folder / file.name)
            self._monitor.notice(f"The tables and the report of the last run are now in {folder}")


def _with_counts(table: Path) -> tuple[Path, Path]:
    return table, counts_path(table)
