"""The table of measurements, which follows the corrections; the comparison with ground truth; and the report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from affseg.analysis.classes.examples import Classified
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.colouring import overviews
from affseg.analysis.measuring.object_matches import ObjectMatches, compare_objects
from affseg.analysis.measuring.spreadsheet import check_csv_path, write_csv
from affseg.analysis.measuring.tables import MeasurementTable, tabulate
from affseg.annotation.label_kinds import split_mask
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.pipelines.count_check import checked_count
from affseg.progress import Monitor
from affseg.session.count_check import identities_of
from affseg.session.jobs import Job, JobQueue, Policy, Work
from affseg.session.model import ModelController
from affseg.session.object_classes import ObjectClassController
from affseg.store.image import Image, Labels
from affseg.store.project import Project
from affseg.text import counted


@dataclass(frozen=True)
class TruthComparison:
    truth: Labels
    matches: ObjectMatches
    #: The pyramid of `matches.picture`, the finest level first.
    levels: list[Labels]


class MeasurementController:
    def __init__(
        self, project: Project, jobs: JobQueue, model: ModelController, classes: ObjectClassController
    ) -> None:
        self._project = project
        self._model = model
        self._classes = classes
        self._images: Mapping[str, Image] = {}
        #: The table whose sums the next one may reuse.
        self._base: MeasurementTable | None = None
        #: What is being measured.
        self.objects: Labels | Corrected | None = None
        #: The latest table. While `job` runs, it is behind.
        self.table: MeasurementTable | None = None
        self.job: Job[MeasurementTable] = Job(jobs, "measure", self._take_table, policy=Policy.COALESCE)
        self.csv_job: Job[None] = Job(jobs, "save-csv")
        self.compare_job: Job[TruthComparison] = Job(jobs, "compare")
        self.report_job: Job[None] = Job(jobs, "report", needs_torch=True)
        classes.changed.connect(self._update)

    @property
    def is_current(self) -> bool:
        return bool(self.table and self.table.objects is self.objects and not self.job.is_running)

    def measure(self, objects: Labels | Corrected, images: Mapping[str, Image]) -> None:
        """Measure everything anew."""
        self.objects, self._images = objects, images
        self._base = None
        self.job.discard()
        self.job.schedule(self._prepare)

    def follow(self, corrected: Corrected) -> None:
        """Bring the table up to date, if it is of the corrected segmentation."""
        if isinstance(self.objects, Corrected):
            self.objects = corrected
            self._update()

    def forget(self) -> None:
        self.job.discard()
        self.table = self._base = self.objects = None

    def save(self, path: Path, *, afresh: bool) -> None:
        """Write the table, which the user has agreed may replace a file. `afresh` measures the labels again for it."""
        if not (table := self.table):
            return
        check_csv_path(path, [table.sums.labels, *table.sums.images.values()], overwrite=True)

        def work(monitor: Monitor) -> None:
            rows = tabulate(table.objects, table.sums.images, monitor).rows if afresh else table.rows
            write_csv(rows, path, monitor)
            monitor.notice(f"Saved {counted(len(rows), 'object')} to {path}")

        self.csv_job.start(work)

    def compare(self, labels: Labels, truth: Labels) -> None:
        def work(monitor: Monitor) -> TruthComparison:
            matches = compare_objects(labels, truth, monitor)
            return TruthComparison(truth, matches, [matches.picture, *overviews(matches.picture, monitor)])

        self.compare_job.start(work)

    def report(
        self, objects: Labels | Corrected, images: Mapping[str, Image], truth: Labels | None, path: Path
    ) -> None:
        """Write the report, with a comparison if there is a `truth`. The user has agreed that it may replace a file."""
        project, trained = self._project, self._model.trained
        sources = self._model.source, self._model.source_for_any_image
        result = objects.segmentation if isinstance(objects, Corrected) else None
        measure = partial(_measure, objects, images, self._base, self._classes.classified)

        def work(monitor: Monitor) -> None:
            from affseg.pipelines.report import report_on

            table = measure(monitor)
            matches = compare_objects(table.labels, truth, monitor) if truth else None
            checked = checked_count(project, identities_of(result, *sources)) if result and result.folder else None
            report_on(table, matches, project, trained, path, checked)
            monitor.notice(f"Saved the report to {path}")

        self.report_job.start(work)

    def _update(self) -> None:
        if isinstance(self.objects, Corrected):
            self.job.schedule(self._prepare)

    def _prepare(self) -> Work[MeasurementTable] | None:
        if not self.objects:
            return None
        return partial(_measure, self.objects, self._images, self._base, self._classes.classified)

    def _take_table(self, table: MeasurementTable) -> None:
        self.table = self._base = table


def _measure(
    objects: Labels | Corrected,
    images: Mapping[str, Image],
    base: MeasurementTable | None,
    classified: Classified | None,
    monitor: Monitor,
) -> MeasurementTable:
    """The table of `objects`, with the intensities of the images that they lie on, and any classes."""
    import pandas as pd

    labels = objects.objects if isinstance(objects, Corrected) else objects
    if not isinstance(objects, Corrected) and (mask := split_mask(objects)):
        monitor.notice(
            f"{objects.name} is {mask.kind}, so its values are measured, and not its objects. "
            "Choose it as the labels under Images, and press 'Split into pieces'."
        )
    fitting = {}
    for name, image in images.items():
        try:
            PlacedLabels(labels, image)
            fitting[name] = image
        except InputError as error:
            monitor.notice(f"No intensities are taken from '{name}'. {error}")
    table = tabulate(objects, fitting, monitor, base)
    if not (classified and classified.names and isinstance(objects, Corrected)):
        return table
    # At another threshold the ids stand for other objects.
    if classified.corrected.segmentation is not objects.segmentation:
        return table
    return table.joined(pd.DataFrame(classified.columns()))
