"""The dialog with all settings of training, beside drawings of what they do."""

import contextlib
from pathlib import Path
from typing import Any

from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QDialog, QFileDialog, QPushButton, QScrollArea, QStackedWidget, QTabWidget, QVBoxLayout

from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.widgets import Button, Label, column, row, set_tone
from affseg.gui.train.drawings import AugmentationDrawing, NetworkDrawing, ReachDrawing
from affseg.gui.train.settings import describe_outlook
from affseg.pipelines.datatypes import StepTime, TrainingPlan
from affseg.session.jobs import Ended
from affseg.settings.choices import read_settings_file, settings_file_text
from affseg.settings.schema import Settings
from affseg.store.atomic import write_bytes
from affseg.text import counted
from affseg.training.events import Stepped

_SECTIONS = ("network", "augment", "targets", "training", "data", "validation", "snapshots")
_TOML = "Settings (*.toml)"
#: A step is timed once the settings have stayed the same for this long.
_TIMING_MILLISECONDS = 500


class SettingsDialog(QDialog):
    """It does not block the window. Every change is saved at once, and applies when training next starts."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.window)
        self._context, self._checks = context, context.session.checks
        self._seed, self._speed = 0, ""
        self._timed: object = None
        self.plan: TrainingPlan | None = None
        self.forms = {section: SettingsForm(context, section, explained=section != "augment") for section in _SECTIONS}
        self.tabs = QTabWidget()
        self.network, self.reach, self.augmentation = NetworkDrawing(), ReachDrawing(), AugmentationDrawing()
        self.summary, self.outlook, self.message = Label(), Label(), Label()
        self.another = Button("Another place", "Show this on another part of your data.", self._show_another)
        self.load = Button("Load...", "Replace your settings by those of a TOML file.", self._ask_to_load)
        self.save = Button(
            "Save...", "Save your settings as a TOML file, for affseg train --settings.", self._ask_to_save
        )
        self._figures = QStackedWidget()
        self._timer = QTimer(self, singleShot=True, interval=_TIMING_MILLISECONDS)
        self._lay_out()

        session = context.session
        self._timer.timeout.connect(self._time_step)
        self.tabs.currentChanged.connect(lambda index: self._figures.setCurrentIndex(_SECTIONS[index] == "augment"))
        session.settings.changed.connect(self._replan)
        session.runs.replaced.connect(self._replan)
        self._checks.plan_job.ended.connect(self._show_plan)
        self._checks.timing_job.succeeded.connect(self._show_time)
        session.training.job.started.connect(self._stop_timing)
        session.training.job.on(Stepped, self._show_pace)
        session.training.job.ended.connect(self._replan)
        context.message.connect(self._show_message)
        context.changed.connect(self._update)
        context.on_close(self._close_with_panel)

    def _lay_out(self) -> None:
        self.setWindowTitle("Settings of training")
        self.resize(1000, 620)
        for section, form in self.forms.items():
            form.widget.setContentsMargins(6, 6, 6, 6)
            form.widget.layout().addStretch()
            scroll = QScrollArea(widgetResizable=True, horizontalScrollBarPolicy=Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
            scroll.setWidget(form.widget)
            self.tabs.addTab(scroll, str(Settings.model_fields[section].title))
        self.summary.setAlignment(Qt.AlignmentFlag.AlignHCenter)
        self._figures.addWidget(column(self.network, self.reach))
        self._figures.addWidget(self.augmentation)
        figures = column(self._figures, self.summary, self.another)
        figures.setFixedWidth(440)
        figures.layout().setStretchFactor(self._figures, 1)
        note = Label("Values in bold are yours. The others follow from your data, and rarely need changing.")
        buttons = row(self.load, self.save, note, Button("Close", "Your changes are kept.", self.close))
        buttons.layout().setStretchFactor(note, 1)
        buttons.layout().setSpacing(8)
        set_tone(self.outlook, "news")
        layout = QVBoxLayout(self)
        layout.addWidget(row(self.tabs, figures), stretch=1)
        for part in (self.outlook, self.message, buttons):
            layout.addWidget(part)
        # Otherwise Return, after typing a value, would press one of them.
        for button in self.findChildren(QPushButton):
            button.setAutoDefault(False)

    def showEvent(self, event: Any) -> None:
        self._replan()
        self._update()

    def hideEvent(self, event: Any) -> None:
        self._timer.stop()
        self._timed = None
        self._checks.stop_planning()

    def _close_with_panel(self) -> None:
        # The window may be gone already.
        with contextlib.suppress(RuntimeError):
            self.close()

    def _show_another(self) -> None:
        self._seed += 1
        self._replan()

    def _replan(self) -> None:
        pairs = self._context.session.data.training
        image = self._context.raw or (pairs[0].raw if pairs else None)
        if self.isVisible() and image:
            self._checks.plan(image, self._seed)
        self._describe()

    def _show_plan(self, event: Ended) -> None:
        self.plan = event.result
        for drawing in (self.network, self.reach, self.augmentation):
            drawing.show_plan(self.plan)
        if self._cost != self._timed and not self._context.session.training.is_running:
            self._stop_timing()
            self._timer.start()
        self._describe()

    @property
    def _cost(self) -> object:
        """The settings on which the time of a step depends most."""
        if not self.plan:
            return None
        settings = self.plan.settings
        return settings.network, settings.targets, settings.training, self._context.session.settings.device

    def _stop_timing(self) -> None:
        self._timer.stop()
        self._checks.timing_job.discard()
        self._timed, self._speed = None, ""

    def _time_step(self) -> None:
        if self.plan and not self._context.session.training.other_trainer:
            self._timed, self._speed = self._cost, "Timing a step..."
            self._checks.time_step(self.plan)
            self._describe()

    def _show_time(self, time: StepTime) -> None:
        self._speed = "A step needs too much memory to be tried here."
        if time.seconds:
            self._speed = f"A step takes {1000 * time.seconds:,.0f} ms on the {time.device_name}."
        self._describe()

    def _show_pace(self, event: Stepped) -> None:
        if self.isVisible():
            self._speed = f"In the running training, a step takes {1000 / event.steps_per_second:,.0f} ms."
            self._describe()

    def _describe(self) -> None:
        if not self.plan:
            has_image = self._context.raw or self._context.session.data.training
            waiting = "Reading your data..." if self._checks.plan_job.is_running else "These settings cannot be drawn."
            self.summary.set_text(waiting if has_image else "Open a picture to see the settings drawn on it.")
            return
        assumed = "" if self.plan.has_labels else " Its size will follow the objects that you label."
        parameters = f"A {self.plan.settings.ndim}D U-Net with {self.plan.parameters:,} parameters."
        self.summary.set_text(f"{parameters}{assumed}\n{self._speed}")

    def _ask_to_load(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Load settings", "", f"{_TOML};;All files (*)")[0]:
            with self._context.user_action():
                choices = read_settings_file(Path(name))
                self._context.session.settings.choose(choices)
                self._context.message.emit(f"Loaded {counted(len(choices), 'setting')}. The rest are automatic.", False)

    def _ask_to_save(self) -> None:
        settings = self._context.session.settings
        with self._context.user_action():
            if path := ask_where_to_save(self, "Save settings", "settings.toml", {_TOML: ".toml"}):
                write_bytes(path, settings_file_text(settings.choices, settings.automatic).encode())
                self._context.message.emit(f"Saved the settings to {path}", False)

    def _show_message(self, text: str, is_error: bool) -> None:
        """The dialog may hide the panel's own messages."""
        set_tone(self.message, "error" if is_error else "news")
        self.message.set_text(text if self.isVisible() else "")

    def _update(self) -> None:
        self.outlook.set_text(describe_outlook(self._context.session) if self.isVisible() else "")
        self.another.block(None if self.plan else "Nothing is drawn yet.")
