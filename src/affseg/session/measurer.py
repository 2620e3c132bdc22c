"""The window's table of measurements, which follows the corrections."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.object_matches import compare_objects
from affseg.analysis.measuring.spreadsheet import check_csv_path, write_csv
from affseg.analysis.measuring.tables import MeasurementTable, tabulate
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.progress import Event, Monitor
from affseg.session.jobs import Ended
from affseg.store.image import Image, Labels

if TYPE_CHECKING:
    import pandas as pd

    from affseg.session.session import Session

MEASURING, WRITING, REPORTING = "measure", "csv", "report"


@dataclass(frozen=True)
class Tabled(Event):
    table: MeasurementTable


class Measurer:
    def __init__(self, session: Session) -> None:
        self._session, self._jobs = session, session.jobs
        #: The latest table. While a job runs, it is behind.
        self.table: MeasurementTable | None = None
        #: What is being measured.
        self.objects: Labels | Corrected | None = None
        self._images: Mapping[str, Image] = {}
        self._extra: pd.DataFrame | None = None
        self._is_due, self._is_anew = False, True
        session.listen(self._follow)

    @property
    def is_current(self) -> bool:
        return bool(self.table and self.table.objects is self.objects and not self._jobs.is_running(MEASURING))

    def measure(self, objects: Labels | Corrected, images: Mapping[str, Image]) -> None:
        """Measure everything anew."""
        self.objects, self._images, self._is_anew = objects, images, True
        self._start()

    def follow(self, corrected: Corrected) -> None:
        """Bring the table up to date, if it is of the corrected segmentation. A running job finishes first."""
        if isinstance(self.objects, Corrected):
            self.objects = corrected
            self._update()

    def add_columns(self, columns: pd.DataFrame | None) -> None:
        """Give the table of the corrected segmentation more `columns`, by `sample` and `id`; or take them away."""
        self._extra = columns
        if isinstance(self.objects, Corrected):
            self._update()

    def forget(self) -> None:
        self._jobs.cancel(MEASURING)
        self.table = self.objects = None
        self._is_due = False

    def save(self, path: Path, *, afresh: bool) -> None:
        """Write the table, which the user has agreed may replace a file. `afresh` measures the labels again for it."""
        if not (table := self.table):
            return
        check_csv_path(path, [table.sums.labels, *table.sums.images.values()], overwrite=True)

        def work(monitor: Monitor) -> None:
            rows = (tabulate(table.objects, table.sums.images, monitor) if afresh else table).rows
            write_csv(rows, path, monitor)
            monitor.notice(f"Saved {len(rows):,} objects to {path}")

        self._jobs.start(WRITING, work)

    def report(
        self, objects: Labels | Corrected, images: Mapping[str, Image], truth: Labels | None, path: Path
    ) -> None:
        """Write the report, with a comparison if there is a `truth`. The user has agreed that it may replace a file."""
        session, tabulating = self._session, self._tabulating(objects, images)
        project, trained = session.project, session.model.trained

        def work(_: object, monitor: Monitor) -> None:
            from affseg.pipelines.report import report_on

            table = tabulating(monitor)
            judgement = compare_objects(table.labels, truth, monitor) if truth else None
            report_on(table, judgement, project, trained, path)
            monitor.notice(f"Saved the report to {path}")

        session.start_job(REPORTING, work)

    def _update(self) -> None:
        self._is_due = True
        if not self._jobs.is_running(MEASURING):
            self._start()

    def _start(self) -> None:
        self._is_due = False
        if self.objects:
            tabulating = self._tabulating(self.objects, self._images)
            self._jobs.start(MEASURING, lambda monitor: monitor.report(Tabled(tabulating(monitor))))

    def _tabulating(
        self, objects: Labels | Corrected, images: Mapping[str, Image]
    ) -> Callable[[Monitor], MeasurementTable]:
        """Work for another thread, which builds on the latest table where it can."""
        before, extra = None if self._is_anew else self.table, self._extra

        def work(monitor: Monitor) -> MeasurementTable:
            table = tabulate(objects, _fitting(images, objects, monitor), monitor, before)
            return table.joined(extra) if extra is not None and isinstance(objects, Corrected) else table

        return work

    def _follow(self, kind: str, event: Event) -> None:
        if isinstance(event, Tabled) and self.objects:
            self.table, self._is_anew = event.table, False
        elif kind == MEASURING and event == Ended() and self._is_due:
            self._update()


def _fitting(images: Mapping[str, Image], objects: Labels | Corrected, monitor: Monitor) -> dict[str, Image]:
    """The images that the objects lie on. The user is told of the others."""
    fitting = {}
    for name, image in images.items():
        try:
            PlacedLabels(objects.objects if isinstance(objects, Corrected) else objects, image)
            fitting[name] = image
        except InputError as error:
            monitor.notice(f"No intensities are taken from '{name}'. {error}")
    return fitting
