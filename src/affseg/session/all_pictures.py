"""Work on all the project's pictures in turn: segmenting them, correcting them alike, and saving their objects."""

import contextlib
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit, Filters
from affseg.analysis.correcting.seeds import AlreadySeeded
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.kinds import OtherKind
from affseg.pipelines.pictures import ProjectPicture
from affseg.pipelines.project import ProjectLock
from affseg.pipelines.project_results import (
    PictureEdit,
    PicturesCounted,
    StoredResults,
    edit_all,
    save_all,
    undo_all,
)
from affseg.progress import Event, Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue
from affseg.session.model import ModelController
from affseg.session.objects import ObjectController, Showing
from affseg.session.results import ResultController
from affseg.session.settings import UserSettings
from affseg.store.project import Project
from affseg.text import counted

#: Does something to each picture, and returns why that failed for any, by name.
_Pass = Callable[[Sequence[ProjectPicture], StoredResults, Monitor], Mapping[str, str]]


@dataclass(frozen=True)
class Outcome:
    """A sentence on what has been done to all pictures, and why that failed for any, by name."""

    text: str
    failures: Mapping[str, str]


class AllPicturesController:
    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        data: DataController,
        settings: UserSettings,
        model: ModelController,
        results: ResultController,
        objects: ObjectController,
    ) -> None:
        self._project = project
        self._lock = lock
        self._data = data
        self._settings = settings
        self._model = model
        self._results = results
        self._objects = objects
        self._keys: dict[Hashable, str] = {}
        #: The name of the edit that was last made in all pictures, while it can be undone.
        self._last_edit: str | None = None
        self.job: Job[Outcome] = Job(jobs, "all-pictures", needs_torch=True)
        self.job.on(PicturesCounted, self._take_counts)

    @property
    def can_undo(self) -> bool:
        return self._last_edit is not None

    def snapshot(self) -> tuple[list[ProjectPicture], StoredResults]:
        """The pictures and their results as they are now, for a job to hold."""
        results = StoredResults(self._project, self._settings.choices, self._keys)
        return list(map(replace, self._data.pictures)), results

    def segment(self, options: RunOptions) -> None:
        """Segment all pictures with the model in use. Those that it has done already are passed over."""
        # The slider is left out of the run, so that moving it does not make this another one.
        source = self._model.source_for_any_image.without_threshold()

        def segment(pictures: Sequence[ProjectPicture], results: StoredResults, monitor: Monitor) -> dict[str, str]:
            from affseg.pipelines.segment_interactive import segment_all

            return segment_all(source.require(), pictures, results, options, monitor)

        # Files may have been replaced since they were last read.
        self._keys = {}
        self._last_edit = None
        self._start(segment, "Found {objects} in {pictures}. 'Measure all' makes one table of them.")

    def filter(self, filters: Filters) -> None:
        def make_edit(_: ProjectPicture, corrected: Corrected, monitor: Monitor) -> Edit | None:
            return edits.set_filters(filters) if corrected.filters != filters else None

        self._edit("filter", make_edit)

    def seed(self, nuclei: OtherKind) -> None:
        """Give each of the `nuclei` one object."""

        def make_edit(picture: ProjectPicture, corrected: Corrected, monitor: Monitor) -> Edit | None:
            with contextlib.suppress(AlreadySeeded):
                return nuclei.seed(picture, corrected, monitor)
            return None

        self._edit("seed", make_edit)

    def undo(self) -> None:
        if name := self._last_edit:
            self._start(partial(undo_all, name), "Undone. There are {objects} in {pictures}.")
            self._last_edit = None

    def save(self, folder: Path, suffix: str) -> None:
        """Write a file with this suffix for each picture, into a new folder."""
        self._start(partial(save_all, folder, suffix), "Saved {objects} of {pictures} in {folder}", folder=folder)

    def _edit(self, name: str, make_edit: PictureEdit) -> None:
        name = f"{name} all {uuid.uuid4().hex[:8]}"
        self._start(partial(edit_all, make_edit, name), "There are now {objects} in {pictures}.")
        self._last_edit = name

    def _start(self, run: _Pass, sentence: str, **words: object) -> None:
        self._lock.take()
        pictures, results = self.snapshot()

        def work(monitor: Monitor) -> Outcome:
            counts: dict[Hashable, int] = {}

            def report(event: Event) -> None:
                counts.update(event.counts if isinstance(event, PicturesCounted) else {})
                monitor.report(event)

            failures = run(pictures, results, Monitor(report, monitor.token))
            done = counted(len(pictures), "picture")
            done = done if len(counts) == len(pictures) else f"{len(counts):,} of {done}"
            objects = counted(sum(counts.values()), "object")
            return Outcome(sentence.format(objects=objects, pictures=done, **words), failures)

        self._objects.show(Showing.RESULT)
        self.job.start(work)

    def _take_counts(self, event: PicturesCounted) -> None:
        self._data.set_counts(event.counts)
        if self._data.current and self._data.current.place in event.counts:
            self._results.reopen_latest()
