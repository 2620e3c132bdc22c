"""The controls of training that are always in sight: Train, Pause and Stop, its status, and the verdict."""

from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, ComboBox, Label, column, describe_progress, fill_column, row
from affseg.gui.teach.count_check import CountStatement
from affseg.inference.predictor import LoadedModel
from affseg.pipelines.datatypes import Devices
from affseg.pipelines.messages import describe_pace
from affseg.pipelines.status import describe_ending, describe_validation, read_status
from affseg.progress import Progress
from affseg.session.following import Followed
from affseg.session.jobs import Ended
from affseg.session.objects import Showing
from affseg.training.events import Budget, Finished, Paused, Started, Stepped, Validated

_BUDGETS = {
    "no time limit": Budget(),
    "30 s": Budget(30),
    "2 min": Budget(120),
    "10 min": Budget(600),
    "1 hour": Budget(3600),
}
_NO_LABELS = "There is nothing to learn from yet. Use a tool of the Teach page, or open labels."


class TrainingBar(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._training = context.session.training
        self._device_name = ""
        self.train = Button("Train", "Learn from the labels, resuming where training last stopped.", self._train)
        self.pause = Button("Pause", "Free the computer for a while. Nothing is lost.", self._pause_or_resume)
        self.stop = Button("Stop", "Score the model once more, and keep the best.", self._stop)
        self.budget = ComboBox(
            "How long to train. With no limit it stops when it levels off, unless you are labelling.", _BUDGETS
        )
        self.status, self.verdict = Label(), Label(read_status(context.session.project.status_path).verdict)
        self.elsewhere, self.counts = Label(), CountStatement(context)
        #: The texts, which the panel places apart from the buttons.
        self.news = column(self.status, self.elsewhere, self.verdict, self.counts)
        fill_column(self, row(self.train, self.pause, self.stop, self.budget))

        session, job = context.session, self._training.job
        self.budget.currentIndexChanged.connect(lambda: session.settings.set_budget(self.budget.value))
        session.settings.device_job.succeeded.connect(self._show_device)
        session.model.loaded.connect(self._show_loaded)
        self._training.followed.connect(self._show_followed)
        self._training.started_over.connect(self._forget)
        job.started.connect(lambda: self.status.set_text("Starting to train..."))
        job.on(Progress, lambda event: self.status.set_text(describe_progress(event)))
        job.on(Started, self._note_start)
        job.on(Stepped, self._show_step)
        job.on(Validated, lambda event: self.verdict.set_text(describe_validation(event)))
        job.on(Paused, lambda event: self.status.set_text(f"Paused at step {event.step}"))
        job.on(Finished, lambda event: self.status.set_text(describe_ending(event)))
        job.ended.connect(self._show_end)
        context.changed.connect(self._update)

    def _forget(self) -> None:
        self.verdict.set_text("")
        self.status.set_text("")

    def _train(self) -> None:
        with self._context.user_action():
            # Applying the last change to the layers may have left nothing to train on.
            if self.train.isEnabled():
                self._training.start()
                if self._context.session.objects.showing is Showing.RESULT:
                    self._context.session.objects.show(Showing.LIVE)

    def _pause_or_resume(self) -> None:
        control = self._training.control
        if control.paused:
            control.resume()
        else:
            control.pause()
        self._context.changed.emit()

    def _stop(self) -> None:
        self._training.stop()
        self.status.set_text("Scoring and saving...")
        self._context.changed.emit()

    def _show_device(self, devices: Devices) -> None:
        if not self.status.text():
            device = devices.working[self._context.session.settings.device or devices.default]
            self.status.set_text(f"Ready to train on {device}")

    def _show_loaded(self, model: LoadedModel) -> None:
        if not (self._training.other_trainer or self._training.is_running):
            kind = "another program's model" if model.steps is None else f"a model of {model.steps} steps"
            self.status.set_text(f"Using {kind}")

    def _show_followed(self, event: Followed) -> None:
        self.verdict.set_text(event.status.verdict)
        ending = event.status.ending or "The other process has ended."
        self.status.set_text(event.status.pace if event.trainer else ending)
        self.elsewhere.set_text(f"Following {event.trainer}." if event.trainer else "")

    def _note_start(self, event: Started) -> None:
        self._device_name = event.device_name

    def _show_step(self, event: Stepped) -> None:
        control = self._training.control
        if not (control.stopping or control.paused):
            pace = describe_pace(event.point.step, event.steps_per_second, self._device_name, event.seconds_left)
            self.status.set_text(f"Training: {pace}")

    def _show_end(self, event: Ended) -> None:
        if event.exception and not self._training.is_running:
            self.status.set_text("Not training")

    def _update(self) -> None:
        session, training = self._context.session, self._training
        self.train.block(
            ("Training is running." if training.is_running else None)
            or session.network_blocker
            or ("The model is being loaded." if session.model.import_job.is_running else None)
            or (None if session.data.training else _NO_LABELS)
        )
        idle = None if training.is_running and not training.control.stopping else "Training is not running."
        if training.other_trainer:
            idle = f"This training is run by {training.other_trainer}. Stop it there."
        self.budget.block("Stop training first." if training.is_running else None)
        self.pause.block(idle)
        self.stop.block(idle)
        self.pause.setText("Resume" if training.control.paused and not idle else "Pause")
