"""The Train step: starting and stopping, the curves, and the verdict."""

import functools
from typing import TYPE_CHECKING

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Choice, Fold, Section, Text, column, form, row, side_by_side
from affseg.gui.data.section import DataSection
from affseg.gui.train.device import DeviceChoice
from affseg.gui.train.effort import EffortChoice
from affseg.gui.train.settings_folds import SettingsFolds
from affseg.gui.train.snapshot_viewer import SnapshotViewer
from affseg.gui.viewer.live_view import LiveView
from affseg.pipelines.messages import describe_pace, describe_profile
from affseg.pipelines.project import starting_point
from affseg.pipelines.status import describe_ending, describe_validation, read_status
from affseg.progress import Progress
from affseg.session.events import EngineReady, ModelReady
from affseg.session.following import Followed
from affseg.session.jobs import Ended
from affseg.session.preview import steps_of
from affseg.store.curves import read_curves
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
_NO_PROFILE = "This is measured while training runs."


class TrainSection(Section):
    def __init__(self, context: Context, data: DataSection, live: LiveView) -> None:
        super().__init__()
        self._context, self._data, self._live = context, data, live
        self._points = read_curves(context.session.project.curves_path)
        self._device_name, self._objects_fill = "", False
        #: Whether training was ended only to make a layer to paint on.
        self._goes_on = False
        self.train = Button("Train", "Learn from the labels, going on from where training last stopped.", self._train)
        self.pause = Button("Pause", "Free the computer for a while. Nothing is lost.", self._pause_or_resume)
        self.stop = Button("Stop", "Score the model once more, and keep the best.", self._stop)
        self.budget = Choice(
            "How long to train. With no limit it stops when it levels off, unless you are annotating.", _BUDGETS
        )
        self.effort = EffortChoice(context)
        self.device = DeviceChoice(context)
        self.status, self.verdict = Text(), Text(read_status(context.session.project.status_path).verdict)
        self.elsewhere, self.outlook = Text(), Text()
        self.snapshots = SnapshotViewer(context)
        self.settings = SettingsFolds(context, column(form({"Device": self.device}), self.device.faults))
        self._figures = row(self.snapshots.thumbnail)
        self.profile = Text(_NO_PROFILE)
        self.timing = Fold("Timing", "Where the time of a training step goes, on average.", self.profile)
        buttons = row(self.train, self.pause, self.stop, self.budget)
        folds = side_by_side(form({"Effort": self.effort}), self.settings.widget, self.timing)
        rows = buttons, self.outlook, self.elsewhere, self._figures, self.verdict, self.snapshots.controls, folds
        self.fill("Train", self.status, *rows)
        self.budget.currentIndexChanged.connect(self._take_budget)
        context.happened.connect(self._follow)
        context.changed.connect(self._update)
        self._draw()

    @functools.cached_property
    def plot(self) -> "CurvePlot":
        """Made when first needed, since its library is slow to load."""
        from affseg.gui.train.curve_plot import CurvePlot

        plot = CurvePlot()
        self._figures.layout().insertWidget(0, plot)
        return plot

    def forget(self) -> None:
        """Clear all that told of a training which has been set aside."""
        self._points = []
        self._draw()
        self.verdict.say("")
        self.status.say("")
        self.profile.say(_NO_PROFILE)
        self.snapshots.forget()

    def _take_budget(self) -> None:
        self._context.session.budget = self.budget.value
        # The default settings follow the time limit.
        self._context.choices_changed.emit()

    def _train(self) -> None:
        self._data.settle()
        if self.train.isEnabled():
            with self._context.reporting():
                self._context.session.train()
                # Over the place where the user paints, a snapshot would hide the image.
                self.snapshots.prepare(visible=not self._data.paint_layers)
                self._live.prepare()
                self._live.come_forward()
                self.status.say("starting...")

    def _pause_or_resume(self) -> None:
        control = self._context.session.control
        if control.paused:
            control.resume()
        else:
            control.pause()
        self._context.changed.emit()

    def _stop(self) -> None:
        self._context.session.control.stop()
        self.status.say("scoring and saving...")
        self._context.changed.emit()

    def _follow(self, kind: str, event: object) -> None:
        control = self._context.session.control
        match event:
            case EngineReady(devices, default):
                # This makes the plot, which is slow, while nothing runs.
                self.plot.draw(self._points, objects_fill=self._objects_fill)
                if not self.status.text():
                    self.status.say(f"on {devices[self._context.session.device or default]}")
            case Progress(task, done, total) if kind == "train":
                self.status.say(f"{task}: {done / total:.0%}")
            case Started(settings, _, _, step, device_name):
                self._device_name, self._objects_fill = device_name, settings.data.objects_fill
                self._points = [point for point in self._points if point.step <= step]
            case Stepped(point, rate, _, seconds_left, profile):
                self.profile.say(describe_profile(profile) or _NO_PROFILE)
                self._points = thinned([*self._points, point])
                self._draw()
                if not (control.stopping or control.paused):
                    self.status.say(describe_pace(point.step, rate, self._device_name, seconds_left))
            case Validated(point=point, settings=settings):
                self._points = thinned([*self._points, point])
                self._objects_fill = settings.data.objects_fill
                self._draw()
                self.verdict.say(describe_validation(event))
            case ModelReady(model):
                self._objects_fill = model.settings.data.objects_fill
                self._draw()
                if kind == "model" and not self._context.session.other_trainer:
                    steps = steps_of(model)
                    self.status.say(
                        "using another program's model" if steps is None else f"using a model of {steps} steps"
                    )
            case Followed(trainer, points, status):
                self._points, self._objects_fill = list(points), status.objects_fill
                self._draw()
                self.verdict.say(status.verdict)
                self.status.say(status.pace if trainer else status.ending or "The other process has ended.")
                self.snapshots.catch_up(visible=not self._data.paint_layers)
                self.elsewhere.say(f"Following {trainer}." if trainer else "")
            case Paused(step):
                self.status.say(f"paused at step {step}")
            case Finished():
                self.status.say(describe_ending(event))
            case Ended() if kind == "train" and event != Ended():
                self.status.say("not training")
                self._goes_on = event == Ended(cancelled=True)
            case Ended(error) if kind == "annotate" and self._goes_on:
                self._goes_on = False
                self._update()
                if not error:
                    self._train()

    def _draw(self) -> None:
        self._figures.setVisible(bool(self._points))
        if self._points:
            self.plot.draw(self._points, objects_fill=self._objects_fill)

    def _outlook(self) -> str:
        """What Train will do, while the model in use is not the project's own."""
        session, name = self._context.session, self._context.session.model.borrowed
        if not (name and session.data.training) or session.training_blocker:
            return ""
        if session.trained:
            other_way = f" To fine-tune {name}: Project > Start training over." * (not session.model.is_foreign)
            return f"Train goes on with this project's own network, which then replaces {name}.{other_way}"
        start = starting_point(session.project, session.start)
        if start and start.path == session.project.loaded_path:
            return f"Train starts from {name}, and fine-tunes it. Project > Start training over returns to it."
        why = "Another program's model cannot be trained here. " * session.model.is_foreign
        return f"{why}Train starts a new network from {start.name if start else 'nothing'}, which then replaces {name}."

    def _update(self) -> None:
        session = self._context.session
        self.outlook.say(self._outlook())
        self.train.block(
            ("Training is running." if session.is_training else None)
            or session.training_blocker
            or ("Pretraining is running. Stop it, or wait." if session.jobs.is_running("pretrain") else None)
            or self._data.problem
            or ("The layer to paint on is being made." if session.jobs.is_running("annotate") else None)
            or (
                None if session.data.training else "Choose labels, or press 'Start annotating' and paint a few objects."
            )
        )
        idle = "Training is not running." if not session.is_training or session.control.stopping else None
        if session.other_trainer:
            idle = f"This training is run by {session.other_trainer}. Stop it there."
        for choice in (self.budget, self.device):
            choice.block("Stop training first." if session.is_training else None)
        self.pause.block(idle)
        self.stop.block(idle)
        self.pause.setText("Resume" if session.control.paused and not idle else "Pause")
