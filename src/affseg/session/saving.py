"""Saving the corrected objects to a file: when the user asks, or when a run with a destination is complete."""

from pathlib import Path

from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue
from affseg.session.objects import ObjectController
from affseg.session.results import ResultController, check_destination
from affseg.store.saving import save


class ObjectSaver:
    def __init__(
        self, jobs: JobQueue, data: DataController, results: ResultController, objects: ObjectController
    ) -> None:
        self._data = data
        self._results = results
        self._objects = objects
        self._destination: Path | None = None
        self.job: Job[None] = Job(jobs, "save")
        #: The jobs that decide what the objects are.
        self._upstream: tuple[Job, ...] = (results.segment_job, results.reopen_job, results.agglomerate_job)
        results.replaced.connect(self._note_destination)
        for job in (*self._upstream, objects.job):
            job.ended.connect(self._save_if_complete)

    def save(self, path: Path, *, overwrite: bool) -> None:
        result, objects = self._results.current, self._objects.labels
        if not (result and objects):
            return
        inputs = [*self._data.rasters, result.image]

        def work(monitor: Monitor) -> None:
            check_destination(path, inputs, overwrite=overwrite)
            save(objects, path, monitor)
            monitor.notice(f"Saved the objects to {path}")

        self.job.start(work)

    def _note_destination(self) -> None:
        self._destination = self._results.destination

    def _save_if_complete(self) -> None:
        if self._destination and not (self._objects.is_busy or any(job.is_running for job in self._upstream)):
            self.save(self._destination, overwrite=False)
            self._destination = None
