"""The session: one open project, with a controller for each part of the work on it."""

import contextlib
import threading
from pathlib import Path

from affseg.errors import InputError
from affseg.pipelines.datatypes import View
from affseg.pipelines.project import ProjectLock
from affseg.session.all_pictures import AllPicturesController
from affseg.session.checks import TrainingChecks
from affseg.session.count_check import CountCheckController
from affseg.session.counting import CountController
from affseg.session.data import DataController
from affseg.session.dots import DotController
from affseg.session.experiment import ExperimentController
from affseg.session.first_guess import FirstGuessController, Method
from affseg.session.gestures import GestureController
from affseg.session.inspection import InspectionController
from affseg.session.jobs import Job, JobQueue
from affseg.session.kinds import KindController
from affseg.session.measurements import MeasurementController
from affseg.session.model import ModelController
from affseg.session.object_classes import ObjectClassController
from affseg.session.objects import ObjectController
from affseg.session.outlining import OutlineController
from affseg.session.preview import PreviewController
from affseg.session.results import ResultController
from affseg.session.review_questions import QuestionController
from affseg.session.runs import RunController
from affseg.session.saving import ObjectSaver
from affseg.session.settings import UserSettings
from affseg.session.training import TrainingController
from affseg.session.transfer import ProjectTransfer
from affseg.store import recent
from affseg.store.project import Project

#: For the folder of each project that has been left, the thread that waits for its jobs.
_closing: dict[Path, threading.Thread] = {}


class Session:
    """Makes and owns the controllers. Each knows only those made before it, and alone writes its own fields.

    One thread calls their commands, which leave all that is slow to jobs, and calls `poll`, which emits their signals.
    """

    def __init__(self, folder: Path | None = None) -> None:
        """Open the project in `folder`. Without one, a project starts in the user's data directory when needed."""
        self.project = project = Project(folder or recent.new_project_folder())
        _wait_until_closed(project.folder)
        project.check_parts()
        self.jobs = jobs = JobQueue()
        self._lock = lock = ProjectLock(project)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lock.release)
            on_failure.callback(jobs.join)
            on_failure.callback(jobs.close)
            # Before reading, or the last strokes of a window that is just closing would be missed and overwritten.
            if folder:
                lock.take()
                project.reload()
                project.pin_copies()
            self.data = data = DataController(project, lock, jobs)
            self.settings = settings = UserSettings(project, jobs, data.autosave)
            self.first_guess = FirstGuessController(jobs, settings)
            self.model = model = ModelController(project, lock, jobs, settings, self.first_guess)
            self.checks = TrainingChecks(project, jobs, data, settings, model)
            self.training = training = TrainingController(project, lock, jobs, data, settings, model)
            self.transfer = ProjectTransfer(project, lock, jobs, data, settings, model, training)
            self.runs = runs = RunController(project, lock, jobs, settings, model, training)
            self.inspection = InspectionController(project, jobs, data, model, training, runs)
            self.preview = PreviewController(jobs, data, self.first_guess, model, training)
            self.results = results = ResultController(project, lock, jobs, data, settings, model)
            self.objects = objects = ObjectController(jobs, data, self.preview, results)
            self.outlining = OutlineController(jobs, settings, self.first_guess, model, self.checks)
            self.gestures = gestures = GestureController(project, lock, data, training, objects, self.outlining)
            self.questions = QuestionController(jobs, results, objects, gestures)
            self.counting = CountController(jobs, data, model, training, gestures)
            self.dots = DotController(data, gestures, self.counting)
            self.count_check = CountCheckController(
                project, jobs, data, self.first_guess, model, training, self.preview, objects, gestures
            )
            self.saver = ObjectSaver(jobs, data, results, objects)
            self.object_classes = classes = ObjectClassController(project, lock, jobs, settings, results, objects)
            self.kinds = kinds = KindController(project, lock, data, settings)
            self.measurements = MeasurementController(project, jobs, data, model, classes, kinds)
            self.all_pictures = AllPicturesController(project, lock, jobs, data, settings, model, results, objects)
            self.experiment = ExperimentController(jobs, data, model, objects, classes, kinds, self.all_pictures)
            on_failure.pop_all()
        data.current_changed.connect(self._follow_picture)
        if not data.pictures:
            results.reopen_last()
        if project.exists:
            recent.remember(project.folder)

    @property
    def is_closed(self) -> bool:
        return self.jobs.is_closed

    @property
    def network_blocker(self) -> str | None:
        """Why the project's network cannot be trained, replaced or copied now."""
        if self.transfer.is_running:
            return "Wait for the copying to end."
        return self.training.blocker

    @property
    def segmenting_jobs(self) -> tuple[Job, ...]:
        results = self.results
        return results.segment_job, results.reopen_job, self.all_pictures.job, self.saver.job

    @property
    def segmenting_blocker(self) -> str | None:
        """Why nothing more can be segmented or saved now."""
        return "Wait for it to finish, or cancel it." if any(job.is_running for job in self.segmenting_jobs) else None

    def check_can_leave(self) -> None:
        """Raise an InputError if closing now would cut a file short, or lose strokes."""
        measurements = self.measurements
        tables = (measurements.csv_job, measurements.report_job, self.experiment.save_job, self.counting.save_job)
        writing = (self.saver.job, self.model.export_job, *tables)
        if self.all_pictures.job.is_running:
            raise InputError("All pictures are being worked on. Wait for that to end, or cancel it under Results.")
        if self.transfer.is_running or any(job.is_running for job in writing):
            raise InputError("A file is still being written. Wait for that to end, or cancel it.")
        if self.objects.is_busy and self.objects.job.progress:
            raise InputError("Your last gesture is still being carried out. Wait for that to end, or cancel it.")
        self.data.autosave.check_saved()

    def poll(self) -> bool:
        """Emit the signals of all that the jobs have reported, and return whether there was anything."""
        has_news = self.jobs.poll()
        self._follow_picture()
        self.preview.sync()
        self.results.sync()
        self.count_check.sync()
        self.training.rest_if_idle()
        return has_news

    def warm_up(self, first_guess: Method) -> None:
        """Load torch, try the devices, and begin to guess. That slows other threads, so draw the window first."""
        self.settings.probe_devices()
        self.first_guess.set_method(first_guess)

    def _follow_picture(self) -> None:
        """The current picture's stored result is reopened, and without a model it gets a first guess."""
        if image := self.data.image:
            self.results.set_image(image)
        self.first_guess.set_image(None if self.model.is_expected else image)

    def look_at(self, view: View | None) -> None:
        """Say what the user sees: snapshots are taken near it, and unless a result is shown, it is segmented."""
        self.training.focus_on(view)
        self.counting.look_at(view)
        if self.dots.is_alone:
            self.preview.withdraw()
        can_outline = self.model.can_segment and not self.dots.is_alone
        self.preview.look_at(view if self.objects.is_live and can_outline else None)

    def close(self, *, waits: bool = True) -> None:
        """Stop every job. Training saves a checkpoint first, and no stroke is lost that the disk will take.

        Unless it `waits` for that, a thread of its own does, and the project stays locked until then.
        """
        if not self.is_closed:
            try:
                # At once, since whoever tires of waiting for the jobs may kill the process.
                self.data.autosave.finish()
            finally:
                self.jobs.close()
                _closing[self.project.folder] = threading.Thread(target=self._finish, name="affseg-close")
                _closing[self.project.folder].start()
        if waits:
            _wait_until_closed(*_closing)

    def _finish(self) -> None:
        try:
            self.jobs.join()
            # A gesture may have been under way.
            self.data.autosave.finish()
        finally:
            self._lock.release()


def _wait_until_closed(*folders: Path) -> None:
    for folder in folders:
        if thread := _closing.pop(folder, None):
            thread.join()
