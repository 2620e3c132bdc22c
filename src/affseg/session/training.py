"""Training in the background: starting, stopping and starting over, and following another process that trains."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from psygnal import Signal

from affseg.annotation.pair import Pair
from affseg.pipelines.datatypes import TrainingRequest, View
from affseg.pipelines.project import ProjectLock, back_up_loaded_model, training_lock
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.following import Followed, Follower, ModelSaved
from affseg.session.jobs import Ended, Job, JobQueue
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings
from affseg.settings.choices import fixed_changes
from affseg.store import recent
from affseg.store.image import Image
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import SnapshotTaken, Started, Validated

if TYPE_CHECKING:
    from affseg.inference.predictor import LoadedModel

#: Training that a gesture has started stops this long after the last one, so that the computer gets a rest.
_IDLE_SECONDS = 60.0
#: How long a thread waits for Python's lock before it asks for it. The default is 0.005.
_SWITCH_SECONDS = 0.0002


class TrainingController:
    """The events of `affseg.training.events` are reported by `job`."""

    #: By this window's training, or by another process.
    snapshot_taken = Signal(SnapshotTaken)
    followed = Signal(Followed)
    started_over = Signal()

    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        data: DataController,
        settings: UserSettings,
        model: ModelController,
    ) -> None:
        self._project = project
        self._lock = lock
        self._data = data
        self._settings = settings
        self._model = model
        self._pairs: Sequence[Pair] = ()
        self._learns_objects = False
        self._resumes_at_end = self._is_held = False
        #: When a training that a gesture has started is to stop.
        self._rests_at: float | None = None
        #: Pauses, stops and takes snapshots.
        self.control = TrainingControl()
        #: The process, other than this window, that is training the project.
        self.other_trainer: str | None = None
        self.job: Job[LoadedModel] = Job(jobs, "train", needs_torch=True)
        self.job.on(Started, self._take_start)
        self.job.on(Validated, lambda event: settings.set_automatic(event.settings))
        self.job.on(SnapshotTaken, self.snapshot_taken.emit)
        self.job.ended.connect(self._end)
        self._follow_job: Job[None] = Job(jobs, "follow")
        self._follow_job.on(ModelSaved, self._take_saved_model)
        self.follow_events_of(self._follow_job)
        data.pairs_changed.connect(self._take_other_pairs)
        self.start_following()

    @property
    def is_running(self) -> bool:
        return self.job.is_running

    @property
    def blocker(self) -> str | None:
        """Why the project's network cannot be replaced or copied now."""
        if self.other_trainer:
            return f"This project is being trained by {self.other_trainer}. Wait for that to end."
        return "Stop training first." if self.is_running else None

    @property
    def raws(self) -> list[Image]:
        """The images that training knows by their numbers. A running one keeps to those that it started with."""
        return [pair.raw for pair in (self._pairs if self.is_running else self._data.training)]

    def start(self) -> None:
        """Resume the project's training, or begin it. Settings that its network cannot take begin a new run."""
        if self.is_running:
            return
        self._lock.take()
        if self._model.trained and fixed_changes(self._model.trained, self._settings.choices):
            self.start_over()
        self._rests_at = None
        self.stop_following()
        self.other_trainer = None
        data, settings = self._data, self._settings
        request = TrainingRequest(
            data.pairs,
            settings.choices,
            settings.budget,
            settings.device,
            data.copy_limit,
            paintings=tuple(data.paintings),
            start=self._model.start,
            classes=data.classes,
            dots=data.dots,
        )
        self._learns_objects = data.has_objects
        self._pairs = request.data.training
        self.control = TrainingControl()
        self._model.follow_training(self.control)
        self.job.start(partial(_train, self._project, request, self.control))

    def learn_from_gesture(self) -> None:
        """Start training for a while, if there is anything to learn from, or let such a training go on for longer."""
        is_barred = self._is_held or self.other_trainer or self._model.is_foreign or self._model.import_job.is_running
        if is_barred or not (self._data.has_objects or self._data.can_learn_dots):
            return
        if self.is_running and self.control.stopping:
            self._resumes_at_end = True
        elif self.is_running and self._rests_at is None:
            return
        self.start()
        self._rests_at = time.monotonic() + _IDLE_SECONDS

    def follow_kind_of_labels(self) -> None:
        """A run on dots alone is of another kind than one on objects, so the first or the last object ends it."""
        if self._data.can_learn_dots and self._data.has_objects != self._learns_objects:
            self._take_other_pairs()

    def rest_if_idle(self) -> None:
        if self.is_running and self._rests_at and time.monotonic() > self._rests_at and not self.control.paused:
            self.control.stop()

    def stop(self) -> None:
        """Score the model once more, and keep the best."""
        self._resumes_at_end = False
        self.control.stop()

    def hold(self, is_held: bool) -> None:
        """Stop training, and let no gesture start it again, until the hold is lifted."""
        self._is_held = is_held
        if is_held:
            self.stop()

    def start_over(self) -> None:
        """Set the project's network aside."""
        self.stop_following()
        try:
            with training_lock(self._project):
                self._project.archive_training()
        finally:
            self.start_following()
        self.started_over.emit()
        self._model.forget_own()

    def focus_on(self, view: View | None) -> None:
        """Have snapshots taken at the labels nearest to `view`."""
        raws = self.raws
        self.control.focus = (raws.index(view.image), view.sample, view.box) if view and view.image in raws else None

    def start_following(self) -> None:
        """From now on, report what other processes do to the project's network."""
        self._follow_job.start(Follower(self._project).run)

    def stop_following(self) -> None:
        """Before this window writes the network's files, which would be taken for another's work."""
        self._follow_job.discard()

    def follow_events_of(self, job: Job) -> None:
        """Pass on what a `Follower` reports in `job`."""
        job.on(Followed, self._take_followed)
        job.on(SnapshotTaken, self.snapshot_taken.emit)

    def _take_start(self, event: Started) -> None:
        self._model.note_trained(event.settings)
        self._settings.save_again()
        self._data.save_again()
        recent.remember(self._project.folder)

    def _end(self, event: Ended) -> None:
        self._model.end_training(event.result)
        self.start_following()
        resumes, self._resumes_at_end = self._resumes_at_end, False
        if resumes and self._data.training:
            rests_at = self._rests_at
            self.start()
            self._rests_at = rests_at

    def _take_other_pairs(self) -> None:
        """A run keeps to the pictures that it started with, so it is ended, and resumed with the new ones."""
        if self.is_running and not self.control.stopping:
            self._resumes_at_end = not self.control.paused
            self.job.cancel()

    def _take_followed(self, event: Followed) -> None:
        self.other_trainer = event.trainer
        self._settings.reload()
        self.followed.emit(event)

    def _take_saved_model(self, event: ModelSaved) -> None:
        # The trainer deletes the record of a loaded model once its own has taken that one's place.
        if not (self._model.imported_name and self._project.manifest.loaded):
            self._model.load_own()


def _train(project: Project, request: TrainingRequest, control: TrainingControl, monitor: Monitor) -> LoadedModel:
    from affseg.inference.own_model import OwnModel
    from affseg.pipelines.train import train

    # A packed project has no backup yet, and the choice of a start may have changed since loading.
    back_up_loaded_model(project)
    with _switching_threads_often():
        return OwnModel(train(project, request, control, monitor))


@contextlib.contextmanager
def _switching_threads_often() -> Iterator[None]:
    """Each of a step's thousand calls to torch gives up Python's lock, and must get it back from the busy window."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(_SWITCH_SECONDS, usual))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
