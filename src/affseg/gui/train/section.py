"""The Train step: starting and stopping, the curves, and the verdict."""

import functools
from typing import TYPE_CHECKING

from affseg.gui.context import Context
from affseg.gui.controls.widgets import (
    Button,
    Collapsible,
    ComboBox,
    Label,
    Section,
    column,
    describe_progress,
    form,
    row,
    side_by_side,
)
from affseg.gui.data.section import DataSection
from affseg.gui.train.settings import DeviceChoice, EffortChoice, SettingsGroups
from affseg.gui.train.snapshot_viewer import SnapshotViewer
from affseg.gui.viewer.live_view import LiveView
from affseg.inference.predictor import LoadedModel
from affseg.pipelines.datatypes import Devices
from affseg.pipelines.messages import describe_pace, describe_profile
from affseg.pipelines.status import describe_ending, describe_validation, read_status
from affseg.progress import Progress
from affseg.session.following import Followed
from affseg.session.jobs import Ended
from affseg.store.curves import CurvePoint, read_curves
from affseg.training.events import Budget, Finished, Paused, Started, Stepped, Validated
from affseg.training.recorder import thinned

if TYPE_CHECKING:
    from affseg.gui.train.curve_plot import CurvePlot

_BUDGETS = {
    "no time limit": Budget(),
    "30 s": Budget(30),
    "2 min": Budget(120),
    "10 min": Budget(600),
    "1 hour": Budget(3600),
}
_NO_LABELS = "Choose labels, or press 'Start annotating' and paint a few objects."
_NO_PROFILE = "This is measured while training runs."


class TrainSection(Section):
    def __init__(self, context: Context, data: DataSection, live: LiveView) -> None:
        super().__init__()
        self._context, self._data, self._live = context, data, live
        self._points = read_curves(context.session.project.curves_path)
        self._device_name, self._objects_fill = "", False
        self.train = Button("Train", "Learn from the labels, resuming where training last stopped.", self._train)
        self.pause = Button("Pause", "Free the computer for a while. Nothing is lost.", self._pause_or_resume)
        self.stop = Button("Stop", "Score the model once more, and keep the best.", self._stop)
        self.budget = ComboBox(
            "How long to train. With no limit it stops when it levels off, unless you are annotating.", _BUDGETS
        )
        self.effort = EffortChoice(context)
        self.device = DeviceChoice(context)
        self.status, self.verdict = Label(), Label(read_status(context.session.project.status_path).verdict)
        self.elsewhere, self.outlook = Label(), Label()
        self.snapshots = SnapshotViewer(context)
        self.settings = SettingsGroups(context, column(form({"Device": self.device}), self.device.faults))
        self._figures = row(self.snapshots.thumbnail)
        self.profile = Label(_NO_PROFILE)
        self.timing = Collapsible("Timing", "Where the time of a training step goes, on average.", self.profile)
        buttons = row(self.train, self.pause, self.stop, self.budget)
        folds = side_by_side(form({"Effort": self.effort}), self.settings.widget, self.timing)
        rows = buttons, self.outlook, self.elsewhere, self._figures, self.verdict, self.snapshots.controls, folds
        self.fill("Train", self.status, *rows)
        session, job = context.session, context.session.training.job
        self.budget.currentIndexChanged.connect(lambda: session.settings.set_budget(self.budget.value))
        session.settings.device_job.succeeded.connect(self._show_device)
        session.model.loaded.connect(self._show_loaded)
        session.training.followed.connect(self._show_followed)
        session.training.started_over.connect(self._forget)
        job.started.connect(self._show_starting)
        job.on(Progress, lambda event: self.status.set_text(describe_progress(event)))
        job.on(Started, self._show_start)
        job.on(Stepped, self._show_step)
        job.on(Validated, self._show_validation)
        job.on(Paused, lambda event: self.status.set_text(f"paused at step {event.step}"))
        job.on(Finished, self._show_finish)
        job.ended.connect(self._show_end)
        context.changed.connect(self._update)
        self._draw()

    @functools.cached_property
    def plot(self) -> "CurvePlot":
        """The plot of the curves. It is made when first needed, since its library is slow to load."""
        from affseg.gui.train.curve_plot import CurvePlot

        plot = CurvePlot()
        self._figures.layout().insertWidget(0, plot)
        return plot

    def _forget(self) -> None:
        """Clear the curves, texts and snapshots of a training that has been set aside."""
        self._points = []
        self._draw()
        self.verdict.set_text("")
        self.status.set_text("")
        self.profile.set_text(_NO_PROFILE)
        self.snapshots.forget()

    def _train(self) -> None:
        with self._context.user_action():
            # Applying the last change to the data may have left nothing to train on.
            if self.train.isEnabled():
                self._context.session.training.start()
                self._live.show_for_training()

    def _pause_or_resume(self) -> None:
        control = self._context.session.training.control
        if control.paused:
            control.resume()
        else:
            control.pause()
        self._context.changed.emit()

    def _stop(self) -> None:
        self._context.session.training.control.stop()
        self.status.set_text("scoring and saving...")
        self._context.changed.emit()

    def _show_device(self, devices: Devices) -> None:
        # This makes the plot, which is slow, while nothing runs.
        self.plot.draw(self._points, objects_fill=self._objects_fill)
        if not self.status.text():
            self.status.set_text(f"on {devices.working[self._context.session.settings.device or devices.default]}")

    def _show_loaded(self, model: LoadedModel) -> None:
        self._objects_fill = model.settings.data.objects_fill
        self._draw()
        if not self._context.session.training.other_trainer:
            kind = "another program's model" if model.steps is None else f"a model of {model.steps} steps"
            self.status.set_text(f"using {kind}")

    def _show_followed(self, event: Followed) -> None:
        self._points = list(event.points)
        self._objects_fill = event.status.objects_fill
        self._draw()
        self.verdict.set_text(event.status.verdict)
        ending = event.status.ending or "The other process has ended."
        self.status.set_text(event.status.pace if event.trainer else ending)
        self.snapshots.catch_up(visible=not self._data.paint_layers)
        self.elsewhere.set_text(f"Following {event.trainer}." if event.trainer else "")

    def _show_starting(self) -> None:
        # Over the place where the user paints, a snapshot would hide the image.
        self.snapshots.prepare(visible=not self._data.paint_layers)
        self._live.prepare()
        self.status.set_text("starting...")

    def _show_start(self, event: Started) -> None:
        self._device_name = event.device_name
        self._objects_fill = event.settings.data.objects_fill
        self._points = [point for point in self._points if point.step <= event.step]

    def _show_step(self, event: Stepped) -> None:
        self.profile.set_text(describe_profile(event.profile) or _NO_PROFILE)
        self._add_point(event.point)
        control = self._context.session.training.control
        if not (control.stopping or control.paused):
            pace = describe_pace(event.point.step, event.steps_per_second, self._device_name, event.seconds_left)
            self.status.set_text(pace)

    def _show_validation(self, event: Validated) -> None:
        self._objects_fill = event.settings.data.objects_fill
        self._add_point(event.point)
        self.verdict.set_text(describe_validation(event))

    def _show_finish(self, event: Finished) -> None:
        self._objects_fill = event.settings.data.objects_fill
        self._draw()
        self.status.set_text(describe_ending(event))

    def _show_end(self, event: Ended) -> None:
        if event.exception:
            self.status.set_text("not training")

    def _add_point(self, point: CurvePoint) -> None:
        self._points = thinned([*self._points, point])
        self._draw()

    def _draw(self) -> None:
        self._figures.setVisible(bool(self._points))
        if self._points:
            self.plot.draw(self._points, objects_fill=self._objects_fill)

    def _outlook(self) -> str:
        """What Train will do, while the model in use is not the project's own."""
        session, name = self._context.session, self._context.session.model.imported_name
        if not (name and session.data.training) or session.network_blocker:
            return ""
        if session.model.trained:
            other_way = "" if session.model.is_foreign else f" To fine-tune {name}: Project > Start training over."
            return f"Train continues this project's own network, which then replaces {name}.{other_way}"
        start = session.model.starting_point
        if start and start.path == session.project.loaded_path:
            return f"Train starts from {name}, and fine-tunes it. Project > Start training over returns to it."
        why = "Another program's model cannot be trained here. " if session.model.is_foreign else ""
        return f"{why}Train starts a new network from {session.checks.start_name or 'nothing'}, which replaces {name}."

    def _update(self) -> None:
        session = self._context.session
        self.outlook.set_text(self._outlook())
        self.train.block(
            ("Training is running." if session.training.is_running else None)
            or session.network_blocker
            or ("The model is being loaded." if session.model.import_job.is_running else None)
            or self._data.problem
            or ("The layer to paint on is being made." if session.data.painting_job.is_running else None)
            or (None if session.data.training else _NO_LABELS)
        )
        is_active = session.training.is_running and not session.training.control.stopping
        idle = None if is_active else "Training is not running."
        if session.training.other_trainer:
            idle = f"This training is run by {session.training.other_trainer}. Stop it there."
        for choice in (self.budget, self.device):
            choice.block("Stop training first." if session.training.is_running else None)
        self.pause.block(idle)
        self.stop.block(idle)
        self.pause.setText("Resume" if session.training.control.paused and not idle else "Pause")
