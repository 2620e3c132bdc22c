"""A user who does anything at all in the real window while it trains, and notes whatever goes wrong.

The seed fixes the kinds of action and their order. What each one meets also depends on how far the jobs have come.
"""

import collections
import contextlib
import gc
import logging
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tifffile
import zarr
from napari.layers import Layer
from napari.layers._layer_actions import _duplicate_layer
from napari.utils.notifications import NotificationSeverity, notification_manager
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt, QTimer
from qtpy.QtGui import QDesktopServices
from qtpy.QtTest import QTest
from qtpy.QtWidgets import (
    QAbstractButton,
    QApplication,
    QComboBox,
    QFileDialog,
    QLineEdit,
    QMenu,
    QPushButton,
    QSlider,
    QSpinBox,
    QStackedWidget,
    QTableView,
    QWidget,
)
from robot import Robot

from affseg.annotation.painting import Painting
from affseg.errors import explain
from affseg.gui.controls.widgets import Collapsible
from affseg.session.gestures import Step
from affseg.store.project import Project, is_project
from affseg.training.events import Stepped

from helpers import TINY, cells, nuclei

SAMPLES = {"2d": lambda seed=0: cells(seed, (128, 128)), "3d": lambda seed=0: nuclei(seed, (8, 64, 64))}

_CHOICES = TINY | {"snapshots.interval": 3, "snapshots.keep": 3}
_UNEXPECTED = explain(Exception()).partition("(")[0]
_NAMES = ("outlines", "your labels", "raw", "guides", "<b>x</b> & y", "Zellkerne [1]", "µ/α: 2", " ")  # noqa: RUF001
_CONTROL, _SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier
_PLAIN = Qt.KeyboardModifier.NoModifier
_KEYS = [(key, _PLAIN) for key in (*"ORXMSCBEGJYN", "Escape", "PageUp", "PageDown")]
_UNDO_KEYS = [("Z", _CONTROL), ("Z", _CONTROL), ("Z", _CONTROL | _SHIFT), ("Y", _CONTROL)]
#: Where napari raises for any labels layer, if the brush is beyond its planes, or beyond its faces in the 3D view.
_PAINTING_OUTSIDE = ("self._validate_non_painted_coord(", "self.data[tuple(np.round(c)")
_MAX_LAYERS = 16
#: After this many actions in a row without a training step, the user gives up and starts again from the sample.
_MAX_IDLE = 60


class RandomUser:
    """`faults` gives the first account of each distinct thing that went wrong. All files stay within `folder`."""

    def __init__(self, robot: Robot, folder: Path, sample: str, seed: int) -> None:
        self._robot, self._viewer, self._folder, self._sample, self._seed = robot, robot.viewer, folder, sample, seed
        self._random = random.Random(seed)
        self.faults: dict[str, str] = {}
        #: How often each kind of action was taken, and under "in training" how many of them were during that.
        self.counts: collections.Counter[str] = collections.Counter()
        self._recent: collections.deque[str] = collections.deque(maxlen=12)
        #: The paintings that gestures have changed, by their folders.
        self._painted: dict[Path, Painting] = {}
        self._heard_ui: object = None
        self._idle = 0
        self._weights: dict[Callable[[], object], int] = {
            self._rename_layer: 3,
            self._move_layer: 3,
            self._hide_layer: 3,
            self._select_layer: 2,
            self._duplicate_layer: 2,
            self._delete_layer: 4,
            self._add_layer: 3,
            self._switch_3d: 3,
            self._turn_axes: 4,
            self._switch_grid: 2,
            self._step_through_planes: 3,
            self._zoom_and_pan: 4,
            self._switch_theme: 1,
            self._paint: 8,
            self._use_mouse: 5,
            self._undo: 3,
            self._press_key: 5,
            self._press_button: 20,
            self._choose: 6,
            self._type: 3,
            self._change_setting: 4,
            self._segment: 3,
            self._correct: 6,
            self._use_table: 1,
            self._reopen_panel: 1,
        }

    def walk(self, count: int, tell: Callable[[str], object] = lambda _: None) -> None:
        """Take `count` actions, of which `tell` hears, and close the panel."""
        self._write_files()
        with self._catching_faults(), self._answering_dialogs():
            self._start_from_sample(annotate=True)
            for number in range(count):
                self._random = random.Random(f"{self._seed}, {number}")
                (action,) = self._random.choices(list(self._weights), list(self._weights.values()))
                self._attempt(self._keep_training)
                self._recent.append(f"{number} {action.__name__.strip('_')}")
                self.counts.update(
                    [action.__name__.strip("_"), *["in training"] * self._robot.ui.session.training.is_running]
                )
                self._attempt(action)
                self._robot.wait(self._random.choice((0, 0.01, 0.05, 0.12)))
                tell(self._recent[-1])
            self._attempt(self._close_panel)

    # The viewer

    def _rename_layer(self) -> None:
        if (layer := self._any_layer()) is not None:
            layer.name = self._pick(_NAMES)

    def _move_layer(self) -> None:
        if (layer := self._any_layer()) is not None:
            layers = self._viewer.layers
            layers.move(layers.index(layer), self._random.randint(0, len(layers)))

    def _hide_layer(self) -> None:
        if (layer := self._any_layer()) is not None:
            layer.visible = not layer.visible

    def _select_layer(self) -> None:
        self._viewer.layers.selection.active = self._any_layer()

    def _duplicate_layer(self) -> None:
        self._select_layer()
        layer = self._viewer.layers.selection.active
        # Also without any plugin, napari's 3D view fails on a flat picture in colour that is added out of sight.
        if not (getattr(layer, "rgb", False) and not layer.visible and layer.ndim < self._viewer.dims.ndisplay):
            _duplicate_layer(self._viewer.layers)

    def _delete_layer(self) -> None:
        layers = self._viewer.layers
        self._select_layer()
        if self._random.random() < 0.05:
            layers.select_all()
        layers.remove_selected()
        while len(layers) > _MAX_LAYERS:
            layers.remove(self._any_layer())

    def _add_layer(self) -> None:
        viewer, specimen = self._viewer, SAMPLES[self._pick([self._sample] * 3 + list(SAMPLES))](self._pick((0, 1)))
        raw = specimen.raw.copy()
        ways = {
            "image": lambda: viewer.add_image(raw, rgb=False),
            "placed": lambda: viewer.add_image(raw, rgb=False, scale=[0.5] * raw.ndim, translate=[9] * raw.ndim),
            "colours": lambda: viewer.add_image(np.stack([raw] * 3, -1), rgb=True),
            "pyramid": lambda: viewer.add_image([raw, raw[..., ::2, ::2]], rgb=False),
            "labels": lambda: viewer.add_labels(specimen.labels.copy()),
            "mask": lambda: viewer.add_labels((specimen.labels > 0).astype(np.uint8)),
            "points": lambda: viewer.add_points(ndim=viewer.dims.ndim),
            "file": lambda: viewer.open(self._pick(sorted(self._folder.glob("*/*.tif"))), plugin="napari"),
        }
        ways[self._pick(list(ways))]()

    def _switch_3d(self) -> None:
        self._viewer.dims.ndisplay = self._pick((2, 2, 3))

    def _turn_axes(self) -> None:
        dims = self._viewer.dims
        if (way := self._pick(("transpose", "roll", "back"))) == "back":
            dims.order = tuple(range(dims.ndim))
        else:
            getattr(dims, way)()

    def _switch_grid(self) -> None:
        self._viewer.canvas.grid.enabled = self._pick((False, False, False, True))

    def _step_through_planes(self) -> None:
        for axis in (dims := self._viewer.dims).not_displayed:
            dims.set_current_step(axis, self._random.randrange(dims.nsteps[axis]))

    def _zoom_and_pan(self) -> None:
        self._viewer.fit_to_view()
        camera = self._viewer.scene.camera
        camera.zoom *= self._pick((0.02, 0.5, 1, 1, 2, 4, 100))
        camera.center = tuple(at + self._pick((0, 0, 0, 0, 0, -20, 20, 20, 500)) for at in camera.center)

    def _switch_theme(self) -> None:
        self._viewer.theme = "light" if self._viewer.theme == "dark" else "dark"

    # The mouse and the keys

    def _paint(self) -> None:
        self._send_key(self._pick("BBBGEOC"), _PLAIN)
        self._use_mouse()

    def _use_mouse(self) -> None:
        size = self._robot.canvas.width(), self._robot.canvas.height()
        path = [QPointF(*(round(self._random.gauss(n / 2, n / 6)) for n in size)) for _ in range(self._pick((1, 2)))]
        self._robot.drag_on_canvas(*path)

    def _undo(self) -> None:
        self._send_key(*self._pick(_UNDO_KEYS))

    def _press_key(self) -> None:
        self._send_key(*self._pick(_KEYS))

    def _send_key(self, key: str, held: Any) -> None:
        QTest.keyClick(self._robot.canvas, getattr(Qt.Key, f"Key_{key}"), held)

    # The panel

    def _press_button(self) -> None:
        # Among the settings, a tick is a change of setting; a heading is pressed on the way to what it hides.
        settings = [form.widget for form in self._robot.ui.train.settings.forms.values()]
        headings = [fold.heading for fold in self._robot.panel.findChildren(Collapsible)]
        buttons = [
            button
            for button in self._controls(QAbstractButton)
            if not any(fold.isAncestorOf(button) for fold in (*settings, self._robot.ui.teach.sam))
            and (button not in headings or self._random.random() < 0.2)
        ]
        self._press(self._pick(buttons))

    def _press(self, button: QAbstractButton) -> None:
        if not self._reach(button):
            return
        if isinstance(button, QPushButton) and (menu := button.menu()):
            self._choose_from(menu)
        else:
            QTest.mouseClick(button, Qt.MouseButton.LeftButton, pos=QPoint(8, button.height() // 2))

    def _choose_from(self, menu: QMenu) -> None:
        menu.aboutToShow.emit()
        if actions := [
            action
            for action in menu.actions()
            if action.isEnabled() and action.text() and "Download" not in action.text()
        ]:
            self._pick(actions).trigger()

    def _choose(self) -> None:
        ui = self._robot.ui
        # The other networks would be downloaded.
        lists = [control for control in self._controls(QComboBox) if control is not ui.results.object_classes.network]
        self._nudge(self._pick([*lists, *self._controls(QSlider), *[ui.pictures.picture, ui.images.labels] * 2]))

    def _nudge(self, control: QWidget) -> None:
        if self._reach(control):
            key = getattr(Qt.Key, "Key_" + self._pick(("Up", "Down")))
            for _ in range(10 if isinstance(control, QSlider) else self._pick((1, 1, 2))):
                QTest.keyClick(control, key)

    def _type(self) -> None:
        """Only in the fields that are listed here: that for a cluster would have the window reach for the network."""
        ui = self._robot.ui
        texts = {
            ui.images.fields.axes: ("", "", "", "yx", "zyx", "cyx", "syx", "xy", "q"),
            ui.images.fields.voxel_size: ("1, 1", "2, 0.5", "2, 1, 1", "0, 1", "nan, 1", "wide"),
            ui.images.fields.channels: ("", "", "", "0", "0, 2", "inf", "-1"),
            ui.teach.voxel_classes.name: ("glia", "other", "<b>&"),
            ui.results.object_classes.name: ("round", "long", "<b>&"),
            ui.results.large.box: ("", "", "0:40, 9:50", ":, 0:40, 9:50", "900:999, :", "all"),
            ui.results.affinities.fields.offsets: ("(-1, 0), (0, -1)", "(-1, 0, 0), (0, -1, 0), (0, 0, -1)", "near"),
        }
        if self._reach(line := self._pick(list(texts))):
            self._robot.type(line, self._pick(texts[line]))

    def _change_setting(self) -> None:
        ui = self._robot.ui
        form = self._pick([*ui.train.settings.forms.values(), ui.results.form, ui.results.form])
        if form is not ui.results.form:
            self._press(ui.train.open_settings)
        field = form.fields[self._pick(list(form.fields))].native
        if isinstance(field, QLineEdit) and self._reach(field):
            self._robot.type(field, self._pick(("0.5", "0.1", "1", "2, 2", "32, 32", "", "many")))
        elif isinstance(field, QComboBox | QSpinBox):
            self._nudge(field)
        elif isinstance(field, QAbstractButton):
            self._press(field)

    def _segment(self) -> None:
        segment = self._robot.ui.results
        self._press(self._pick((segment.whole, segment.whole, segment.view)))

    def _correct(self) -> None:
        review, tools = self._robot.ui.teach.doubts, self._robot.ui.teach.tools
        if not self._robot.ui.session.objects.shown:
            self._press(self._robot.ui.results.whole)
        elif self._random.random() < 0.4:
            self._press(self._pick((review.yes, review.no)) if review.yes.isEnabled() else review.next)
        else:
            self._press(self._pick(list(tools.buttons.values())))
            self._use_mouse()
            self._use_mouse()

    def _use_table(self) -> None:
        measure = self._robot.ui.results.measure
        if not (measure.dock and measure.dock.isVisible()):
            self._press(measure.measure)
        elif self._random.random() < 0.3:
            self._viewer.window.remove_dock_widget(measure.dock)
        else:
            table = measure.dock.findChild(QTableView)
            QTest.mouseClick(self._pick((table, table.horizontalHeader())).viewport(), Qt.MouseButton.LeftButton)

    def _controls(self, kind: type) -> list[Any]:
        """Those that are enabled, and are in sight or only folded away."""
        docks = self._robot.ui.results.measure.dock, self._robot.ui.train.inspector
        holders = [self._robot.panel, *(dock for dock in docks if dock and dock.isVisible())]
        return [control for holder in holders for control in holder.findChildren(kind) if _is_usable(control)]

    def _reach(self, control: QWidget) -> bool:
        """Open the folds around it."""
        self._note(getattr(control, "text", str)() or control.toolTip()[3:40])
        if _is_usable(control):
            self._robot.open_page_of(control)
            for fold in reversed([part for part in _lineage(control) if isinstance(part, Collapsible)]):
                if control is not fold.heading and fold.body.isAncestorOf(control):
                    fold.heading.setChecked(True)
        return control.isVisible() and control.isEnabled()

    # Projects

    def _keep_training(self) -> None:
        ui = self._robot.ui
        if ui is not self._heard_ui:
            self._heard_ui = ui
            ui.context.message.connect(self._note_message)
            ui.session.gestures.stepped.connect(self._note_painting)
            ui.session.training.job.on(Stepped, self._note_step)
        self._robot.forget_heard()
        self._idle += 1 if ui.session.training.is_running else _MAX_IDLE // 10
        if self._idle > _MAX_IDLE:
            del ui
            self._close_panel()
            self._viewer.layers.clear()
            self._robot.open_panel()
            self._start_from_sample(annotate=self._random.random() < 0.6)
        elif not ui.session.training.is_running:
            ui.training.train.click()
        elif ui.session.training.control.paused and self._random.random() < 0.3:
            ui.training.pause.click()

    def _start_from_sample(self, *, annotate: bool) -> None:
        robot, specimen = self._robot, SAMPLES[self._sample]()
        self._recent.append("start from the sample")
        robot.ui.configure(_CHOICES, "cpu")
        if self._random.random() < 0.5:
            robot.ui.pictures.opener.open([self._folder / part / "0.tif" for part in ("images", "labels")])
        else:
            self._viewer.add_image(specimen.raw.copy(), name="raw", rgb=False)
            self._viewer.add_labels(specimen.labels.copy(), name="labels")
        self._viewer.dims.ndisplay, self._viewer.canvas.grid.enabled = 2, False
        self._viewer.fit_to_view()
        robot.ui.layers.settle()
        if annotate:
            robot.ui.session.gestures.start_labelling()
        robot.train_until(lambda: robot.heard(Stepped))
        self._idle = 0

    def _reopen_panel(self) -> None:
        project = self._robot.ui.session.project.folder
        try:
            self._close_panel()
        finally:
            self._robot.open_panel()
        if is_project(project) and self._random.random() < 0.8:
            self._robot.panel.open_project(project)
        self._robot.ui.configure(_CHOICES, "cpu")

    def _close_panel(self) -> None:
        """Nothing of it may be left: no thread, no widget, and no claim on the mouse."""
        self._robot.close_panel()
        self._robot.panel = self._heard_ui = None
        for _ in range(2):
            self._robot.wait(0.01)
            QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
            gc.collect()
        self._check_paintings()
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("affseg")]
        things = [*QApplication.allWidgets(), *(getattr(c, "__self__", c) for c in self._viewer.mouse_drag_callbacks)]
        if left := sorted(
            {*threads, *(type(it).__name__ for it in things if type(it).__module__.startswith("affseg"))}
        ):
            self._fail(f"Left after the panel was closed: {', '.join(left)}")

    # What was painted

    def _note_painting(self, step: Step) -> None:
        if painting := step.picture.painting:
            self._painted[painting.folder] = painting
            self.counts["steps of the history"] += 1

    def _check_paintings(self) -> None:
        """Once its panel is closed, each painting is part of its project, and stored as it is in memory."""
        while self._painted:
            folder, painting = self._painted.popitem()
            project = Project(next(filter(is_project, folder.parents)))
            if not painting.is_blank and folder not in map(project.painting_of, project.manifest.pairs):
                self._fail("A painting is no longer part of its project", str(folder))
            stored = zarr.open_group(folder / "labels", mode="r")["0"][...]
            if lost := np.count_nonzero(stored != painting.ids[...]):
                self._fail("Painted voxels were lost", f"{lost} in {folder}")

    # Files and dialogs

    def _write_files(self) -> None:
        for seed in range(2):
            specimen = SAMPLES[self._sample](seed)
            for name, values in (("images", specimen.raw), ("labels", specimen.labels.astype(np.uint32))):
                (self._folder / name).mkdir(parents=True, exist_ok=True)
                axes = {"axes": "ZYX"[-values.ndim :]}
                tifffile.imwrite(self._folder / name / f"{seed}.tif", values, ome=True, metadata=axes)

    @contextlib.contextmanager
    def _answering_dialogs(self) -> Iterator[None]:
        def existing(*_: Any) -> str:
            kinds = ("*/*.tif", "*/*/*/*.safetensors", "*.safetensors", "*.zip")
            return str(self._pick(["", *sorted(self._folder.glob(self._pick(kinds)))]))

        def folder(*_: Any) -> str:
            return str(self._pick(["", *sorted(filter(Path.is_dir, self._folder.iterdir()))]))

        def new(parent: Any, title: str, name: str, filters: str = "") -> tuple[str, str]:
            typed = self._pick(("", *(str(self._folder / f"saved {n}") for n in range(12))))
            return typed, self._pick(filters.split(";;"))

        def answer() -> None:
            if dialog := QApplication.activeModalWidget():
                self._pick([button for button in dialog.findChildren(QPushButton) if button.isEnabled()]).click()

        timer = QTimer(interval=100)
        timer.timeout.connect(answer)
        timer.start()
        dialogs = {
            "getOpenFileName": lambda *_: (existing(), ""),
            "getOpenFileNames": lambda *_: (list(filter(None, [existing()])), ""),
            "getExistingDirectory": folder,
            "getSaveFileName": new,
        }
        # No other program is opened.
        with mock.patch.multiple(QFileDialog, **dialogs), mock.patch.object(QDesktopServices, "openUrl"):
            yield
        timer.stop()

    # Faults

    @contextlib.contextmanager
    def _catching_faults(self) -> Iterator[None]:
        """In slots, threads and finalisers, in the log, and in napari's notifications."""

        def note_record(record: logging.LogRecord) -> None:
            if record.exc_info:
                self._note_error(record.exc_info[1])
            elif record.levelno >= logging.ERROR:
                self._fail(f"Logged: {record.getMessage()}")

        def note_notification(notification: Any) -> None:
            if notification.severity == NotificationSeverity.ERROR:
                self._note_error(getattr(notification, "exception", None) or Exception(notification.message))

        handler = logging.Handler()
        handler.emit = note_record
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch("sys.excepthook", lambda _, error, __: self._note_error(error)))
            for module, hook in ((sys, "unraisablehook"), (threading, "excepthook")):
                stack.enter_context(mock.patch.object(module, hook, lambda told: self._note_error(told.exc_value)))
            logging.root.addHandler(handler)
            stack.callback(logging.root.removeHandler, handler)
            notification_manager.notification_ready.connect(note_notification)
            stack.callback(notification_manager.notification_ready.disconnect, note_notification)
            yield

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self._note_error(error)

    def _note_error(self, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, IndexError) and any(code in frame.line for frame in frames for code in _PAINTING_OUTSIDE):
            return
        ours = [frame for frame in frames if "affseg" in Path(frame.filename).parts[-4:]]
        places = ", ".join(f"{Path(frame.filename).name}:{frame.name}" for frame in frames[-1:] + ours[-1:])
        self._fail(f"{type(error).__name__} in {places}", "".join(traceback.format_exception(error)))

    def _note_message(self, text: str, is_error: bool) -> None:
        if text.startswith(_UNEXPECTED):
            self._fail(text[:100])
        elif is_error:
            self._note(f"[{text[:100]}]")

    def _note_step(self, event: Stepped) -> None:
        self._idle = 0

    def _fail(self, kind: str, details: str = "") -> None:
        self.faults.setdefault(kind, "\n".join(["After:", *self._recent, details]))

    def _any_layer(self) -> Layer | None:
        return self._pick(list(self._viewer.layers) or [None])

    def _pick(self, options: Any) -> Any:
        chosen = self._random.choice(options)
        if not isinstance(chosen, QWidget):
            self._note(chosen.text() if hasattr(chosen, "trigger") else getattr(chosen, "name", chosen))
        return chosen

    def _note(self, detail: object) -> None:
        if self._recent:
            self._recent[-1] += f" | {str(detail)[:110]}"


def _lineage(widget: QWidget) -> list[QWidget]:
    """The widget and those that hold it, from the inside out."""
    return [widget, *_lineage(parent)] if (parent := widget.parentWidget()) else [widget]


def _is_usable(control: QWidget) -> bool:
    def is_put_away(part: QWidget) -> bool:
        holder = part.parentWidget()
        return isinstance(holder, QStackedWidget) or (isinstance(holder, Collapsible) and part is holder.body)

    return control.isEnabled() and all(not part.isHidden() or is_put_away(part) for part in _lineage(control))
