"""The Train page: the curves, the main choices, and the way to the inspector, the settings and the runs."""

import functools
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Collapsible, Label, column, fill_page, form, row, set_tone
from affseg.gui.train.output_layers import OutputChooser, SnapshotLayers
from affseg.gui.train.settings import DeviceChoice, EffortChoice, StartChoice, describe_outlook
from affseg.pipelines.messages import describe_profile
from affseg.training.events import Stepped

if TYPE_CHECKING:
    from affseg.gui.train.curve_plot import CurvePlot
    from affseg.gui.train.inspector import Inspector
    from affseg.gui.train.runs_dialog import RunsDialog
    from affseg.gui.train.settings_dialog import SettingsDialog

_NO_PROFILE = "This is measured while training runs."


class TrainPage(QWidget):
    """Its plot, dock and dialogs are made when they are first needed, since the panel should open at once."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, session = context, context.session
        self._snapshot_layers = SnapshotLayers(context)
        self._curves = column()
        self.inspect = Button(
            "Inspect",
            "See what the network predicts beside what it should, step by step. A click on the curves opens it too.",
            lambda: self.inspector.open(),
        )
        self.open_settings = Button(
            "Settings", "The network, its augmentation and all the rest.", lambda: _raise(self.settings)
        )
        self.open_runs = Button(
            "Runs", "Compare this training with earlier ones, and go back to one.", lambda: _raise(self.runs)
        )
        self.new_run = Button("New run", "Set the network aside under Runs, so that Train begins anew.", self._new_run)
        self.output = OutputChooser(context, self._snapshot_layers)
        self.start, self.effort, self.device = StartChoice(context), EffortChoice(context), DeviceChoice(context)
        self.outlook, self.profile = Label(), Label(_NO_PROFILE)
        set_tone(self.outlook, "news")
        self.timing = Collapsible("Timing", "Where the time of a training step goes, on average.", column(self.profile))
        buttons = row(self.inspect, self.open_settings, self.open_runs, self.new_run)
        choices = form({"Start from": self.start, "Effort": self.effort, "Device": self.device})
        fill_page(self, self._curves, buttons, self.output, choices, self.outlook, self.device.faults, self.timing)
        self._curves.setMinimumHeight(190)
        self._curves.setMaximumHeight(420)
        self.layout().setStretchFactor(self._curves, 100)
        session.runs.curves_changed.connect(self._draw)
        session.inspection.snapshots_changed.connect(self._draw)
        session.settings.automatic_changed.connect(self._draw)
        session.runs.replaced.connect(lambda: self.profile.set_text(_NO_PROFILE))
        session.training.job.on(Stepped, self._show_profile)
        context.changed.connect(self._update)
        # The chooser and the inspector tell which of their layers are open.
        context.listen(context.viewer.layers.events.removed, lambda: context.soon(context.changed.emit))

    @functools.cached_property
    def plot(self) -> "CurvePlot":
        from affseg.gui.train.curve_plot import CurvePlot

        plot = CurvePlot()
        plot.clicked.connect(lambda step: self.inspector.open(step))
        self._curves.layout().addWidget(plot)
        return plot

    @functools.cached_property
    def inspector(self) -> "Inspector":
        from affseg.gui.train.inspector import Inspector

        return Inspector(self._context, self._snapshot_layers)

    @functools.cached_property
    def settings(self) -> "SettingsDialog":
        from affseg.gui.train.settings_dialog import SettingsDialog

        return SettingsDialog(self._context)

    @functools.cached_property
    def runs(self) -> "RunsDialog":
        from affseg.gui.train.runs_dialog import RunsDialog

        return RunsDialog(self._context)

    def showEvent(self, event: Any) -> None:
        self._context.soon(self._draw)

    def _draw(self) -> None:
        session = self._context.session
        if self.isVisible():
            objects_fill = session.settings.automatic.data.objects_fill
            self.plot.draw(session.runs.points, session.inspection.steps, objects_fill=objects_fill)

    def _show_profile(self, event: Stepped) -> None:
        self.profile.set_text(describe_profile(event.profile) or _NO_PROFILE)

    def _new_run(self) -> None:
        with self._context.user_action():
            self._context.session.training.start_over()

    def _update(self) -> None:
        session = self._context.session
        self.outlook.set_text(describe_outlook(session))
        self.new_run.block(session.network_blocker or (None if session.model.trained else "Nothing is trained yet."))


def _raise(dialog: QWidget) -> None:
    dialog.show()
    dialog.raise_()
    dialog.activateWindow()
