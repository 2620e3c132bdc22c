"""The project's runs of training: the curves of the current one, comparing it with earlier ones, and going back."""

from dataclasses import dataclass

from psygnal import Signal

from affseg.errors import InputError
from affseg.pipelines.datatypes import Run
from affseg.pipelines.project import ProjectLock, training_lock
from affseg.progress import Event, Monitor
from affseg.session.following import Followed
from affseg.session.jobs import Job, JobQueue
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings
from affseg.session.training import TrainingController
from affseg.settings.choices import changed_choices
from affseg.store.atomic import remove
from affseg.store.curves import CurvePoint, read_curves
from affseg.store.project import Project, read_split
from affseg.training.events import Started, Stepped, Validated
from affseg.training.recorder import thinned


@dataclass(frozen=True)
class RunsCompared(Event):
    """The runs, the oldest first, with the scores that are known so far."""

    runs: tuple[Run, ...]


class RunController:
    curves_changed = Signal()
    #: Another run, or none, has taken the place of the current one.
    replaced = Signal()

    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        settings: UserSettings,
        model: ModelController,
        training: TrainingController,
    ) -> None:
        self._project = project
        self._lock = lock
        self._settings = settings
        self._model = model
        self._training = training
        #: The curves of the current run, whichever process trains it.
        self.points = read_curves(project.curves_path)
        #: Reports `RunsCompared`.
        self.compare_job: Job[None] = Job(jobs, "compare-runs", needs_torch=True)
        training.job.on(Started, self._rewind)
        training.job.on(Stepped, lambda event: self._add(event.point))
        training.job.on(Validated, lambda event: self._add(event.point))
        training.followed.connect(self._take_followed)
        training.started_over.connect(self.reload)

    def compare(self) -> None:
        project, device = self._project, self._settings.device

        def work(monitor: Monitor) -> None:
            from affseg.pipelines.runs import compare_runs

            for runs in compare_runs(project, device, monitor):
                monitor.report(RunsCompared(runs))

        self.compare_job.start(work)

    def go_back(self, run: Run) -> None:
        """Make an earlier run the current one, with its settings. The current one is kept in its place."""
        project = self._project
        self._check_is_earlier(run)
        self._lock.take()
        self.compare_job.discard()
        self._training.stop_following()
        try:
            with training_lock(project):
                split = read_split(run.folder)
                project.restore_training(run.folder)
                project.forget_loaded()
                # Its training must not be scored on labels that it has learned from.
                if split and split.has_images_of(project.split) and not split.leaves_unseen(project.split):
                    project.update(held_back=split.held_back)
        finally:
            self._training.start_following()
        choices = self._settings.choices
        others = changed_choices(run.settings, choices)
        self._model.note_trained(run.settings)
        self._settings.choose({key: value for key, value in choices.items() if key not in others})
        self._model.load_own()
        self.reload()

    def delete(self, run: Run) -> None:
        """Delete an earlier run for good."""
        self._check_is_earlier(run)
        self._lock.take()
        self._project.check_parts()
        self.compare_job.discard()
        remove(run.folder)

    def reload(self) -> None:
        """After the project's network and its history have been replaced."""
        self._set_points(read_curves(self._project.curves_path))
        self.replaced.emit()

    def _check_is_earlier(self, run: Run) -> None:
        model = run.folder / self._project.model_path.name
        if run.folder not in self._project.archived_trainings() or model.stat().st_mtime != run.saved_at:
            raise InputError("That run is no longer where it was. Open the list of runs again.")

    def _rewind(self, event: Started) -> None:
        self._set_points([point for point in self.points if point.step <= event.step])

    def _add(self, point: CurvePoint) -> None:
        self._set_points(thinned([*self.points, point]))

    def _take_followed(self, event: Followed) -> None:
        self._set_points(list(event.points))

    def _set_points(self, points: list[CurvePoint]) -> None:
        self.points = points
        self.curves_changed.emit()
