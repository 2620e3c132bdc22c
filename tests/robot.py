"""A scripted user, whose clicks, keys and strokes reach the window as Qt events. For tests, benchmarks and pictures."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import napari.settings
import numpy as np
from headless import EventLog
from qtpy.QtCore import QEvent, QEventLoop, QPoint, QPointF, Qt, QTimer
from qtpy.QtGui import QImage, QMouseEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QLineEdit, QScrollArea, QWidget
from skimage import measure

from affseg.gui.controls.widgets import ComboBox
from affseg.gui.launch import add_panel
from affseg.gui.panel import Panel
from affseg.gui.project_panel import ProjectPanel

#: A position (y, x) in the raw image's pixels, on the plane in view.
Pixel = Sequence[float]

#: How long to wait for anything, in seconds.
PATIENCE = 90

_LEFT, _NO_BUTTON = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton
_PLAIN = Qt.KeyboardModifier.NoModifier


@contextlib.contextmanager
def scratch_user(folder: Path) -> Iterator[None]:
    """Keep new projects in `folder`, and neither read nor write the napari settings of whoever runs this."""
    with (
        mock.patch("affseg.store.recent.data_directory", return_value=folder),
        mock.patch("napari.settings._SETTINGS", napari.settings.NapariSettings(config_path=None)),
    ):
        napari.settings.get_settings().application.gui_notification_level = "error"
        yield


class Robot:
    """As a context manager, it closes the window at the end."""

    def __init__(self, viewer: Any, panel: Panel, size: tuple[int, int] = (1366, 768)) -> None:
        self.viewer, self.panel = viewer, panel
        self.window: QWidget = panel.window()
        # napari has no public way to its canvas.
        self.canvas: QWidget = viewer.window._qt_viewer.canvas.native
        self._is_closed = False
        self._listen()
        self.window.resize(*size)
        self.window.activateWindow()
        self.wait(0.15)
        viewer.fit_to_view()

    def __enter__(self) -> "Robot":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.viewer.close()
            QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)

    @property
    def ui(self) -> ProjectPanel:
        return self.panel.ui

    def close_panel(self) -> None:
        self.viewer.window.remove_dock_widget(self.panel)

    def open_panel(self) -> None:
        self.panel = add_panel(self.viewer)
        self._listen()

    def wait(self, seconds: float) -> None:
        loop = QEventLoop()
        QTimer.singleShot(round(1000 * seconds), loop.quit)
        loop.exec_()

    def wait_until(self, condition: Callable[[], object], seconds: float = PATIENCE) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"Waited {seconds} s in vain. The panel says: {self.panel.message.text()!r}")
            self.wait(0.02)

    def click(self, button: QWidget) -> None:
        """Click as soon as the button can be clicked, and first on the tab of its page."""
        area = self.open_page_of(button)
        # In a fold that has just opened, a button has no height yet.
        self.wait_until(lambda: button.isVisible() and button.isEnabled() and button.height())
        if area:
            area.ensureWidgetVisible(button)
        QTest.mouseClick(button, _LEFT, pos=QPoint(8, button.height() // 2))

    def open_page_of(self, widget: QWidget) -> QScrollArea | None:
        pages = self.ui.pages
        for index in range(pages.count()):
            if pages.widget(index).isAncestorOf(widget):
                QTest.mouseClick(pages.tabBar(), _LEFT, pos=pages.tabBar().tabRect(index).center())
                return pages.widget(index)
        return None

    def pick(self, choice: ComboBox, title: str) -> None:
        """Choose an entry of a drop-down list, without passing over the others."""
        self.open_page_of(choice)
        index = [choice.itemText(index) for index in range(choice.count())].index(title)
        choice.showPopup()
        choice.view().setCurrentIndex(choice.model().index(index, 0))
        QTest.keyClick(choice.view(), Qt.Key.Key_Return)

    def choose_from_menu(self, text: str) -> None:
        """Choose an entry of the Project menu. A recent project may be named by its folder alone."""
        self.panel.menu.aboutToShow.emit()
        actions = self.panel.menu.actions()
        next(action for action in actions if text in (action.text(), action.text().rpartition(" · ")[2])).trigger()

    def type(self, line: QLineEdit, text: str) -> None:
        line.selectAll()
        QTest.keyClick(line, Qt.Key.Key_Delete)
        QTest.keyClicks(line, text)
        QTest.keyClick(line, Qt.Key.Key_Return)

    def press(self, key: str, *, control: bool = False, shift: bool = False) -> None:
        """Press a letter, wherever the keyboard's focus is."""
        held = Qt.KeyboardModifier.ControlModifier if control else _PLAIN
        held |= Qt.KeyboardModifier.ShiftModifier if shift else _PLAIN
        QTest.keyClick(QApplication.focusWidget() or self.canvas, getattr(Qt.Key, f"Key_{key}"), held)

    def drag(self, *path: Pixel, shift: bool = False) -> None:
        """Press the mouse on the first pixel and release it on the last. With one pixel, this is a click."""
        self.drag_on_canvas(*map(self.on_canvas, path), shift=shift)

    def drag_on_canvas(self, *path: QPointF, shift: bool = False) -> None:
        held = Qt.KeyboardModifier.ShiftModifier if shift else _PLAIN
        self.canvas.setFocus()
        self._press_and_move(path, held)
        self._mouse(QEvent.Type.MouseButtonRelease, path[-1], _LEFT, _NO_BUTTON, held)

    def move_to(self, pixel: Pixel) -> None:
        """Move the mouse, with no button held."""
        self._mouse(QEvent.Type.MouseMove, self.on_canvas(pixel), _NO_BUTTON, _NO_BUTTON)

    @contextlib.contextmanager
    def holding_mouse(self, *path: Pixel) -> Iterator[None]:
        """Drag along `path`, and let go at its end only on leaving. The keyboard's focus stays where it is."""
        points = list(map(self.on_canvas, path))
        self._press_and_move(points)
        yield
        self._mouse(QEvent.Type.MouseButtonRelease, points[-1], _LEFT, _NO_BUTTON)

    def drag_on_to(self, pixel: Pixel) -> None:
        """Move the mouse further while it is held."""
        self._mouse(QEvent.Type.MouseMove, self.on_canvas(pixel), _NO_BUTTON, _LEFT)

    def take_up(self, tool: str) -> None:
        """Press the button of a tool, unless it is in use."""
        if self.ui.teach.tools.tool != tool:
            self.click(self.ui.teach.tools.buttons[tool])

    def use(self, tool: str, *path: Pixel, shift: bool = False) -> None:
        """Click or drag with a tool, and wait until that shows."""
        self.take_up(tool)
        self.drag(*path, shift=shift)
        self.settle()

    def dab(self, *pixels: Pixel) -> None:
        """Paint a small object at each pixel."""
        for pixel in pixels:
            self.use("Brush", pixel)

    def painted(self) -> np.ndarray:
        """The ids that are painted on the current picture."""
        return self.ui.session.data.current.painting.ids[...]

    def settle(self) -> None:
        session = self.ui.session
        self.wait_until(lambda: not (session.objects.is_busy or session.results.agglomerate_job.is_running))

    def draw_around(self, mask: np.ndarray) -> None:
        """Trace the one object in `mask`, (y, x), with the brush."""
        contour = max(measure.find_contours(np.pad(mask, 1), 0.9), key=len) - 1
        self.use("Brush", *measure.approximate_polygon(contour, 0.9))

    def train_until(self, condition: Callable[[], object]) -> None:
        self.click(self.ui.training.train)
        self.wait_until(condition)

    def stop_training(self) -> None:
        self.click(self.ui.training.stop)
        self.wait_until(lambda: not self.ui.session.training.is_running)

    def segment(self, button: QWidget | None = None) -> np.ndarray:
        """Click one of the buttons that segment, by default that for the whole picture, and return the objects."""
        self.click(button or self.ui.results.whole)
        self.wait_until(lambda: not self.ui.session.results.is_replacing)
        self.settle()
        return self.outlines()

    def outlines(self) -> np.ndarray:
        return np.asarray(self.viewer.layers["outlines"].data)

    def plotted_steps(self) -> list[int]:
        """The steps of the loss curve on the Train page."""
        self.open_page_of(self.ui.train)
        self.wait(0.02)
        steps = self.ui.train.plot.own.loss.xData
        return [] if steps is None else steps.tolist()

    def heard(self, kind: type) -> list[Any]:
        """The events and results of one type that the session has delivered so far."""
        return self._log.of(kind)

    def forget_heard(self) -> None:
        """Events hold whole previews and snapshots, which add up in a long run."""
        self._log.entries.clear()

    def see_all(self) -> None:
        """Fit the image into the window, and wait for it to be outlined."""
        self.wait_until(lambda: self.ui.session.preview.segmentation)
        self.viewer.fit_to_view()
        self.wait_for_outlines()

    def wait_for_outlines(self) -> None:
        """Wait until the live outlines are those of what is in view now."""
        self.ui.layers.settle()
        view, objects = self.ui.context.reference.view(self.viewer), self.ui.session.objects
        self.wait_until(
            lambda: (
                (shown := objects.shown)
                and (shown.segmentation.image, shown.segmentation.box) == (view.image, view.box)
            )
        )

    def look_at(self, pixel: Pixel, height: float) -> None:
        """Centre the view on a pixel, with `height` pixels from its top to its bottom."""
        camera = self.viewer.scene.camera
        camera.center = tuple(self._world(pixel))
        camera.zoom = self.viewer.canvas.size[0] / height / self.ui.context.reference.layer.scale[-1]

    def on_canvas(self, pixel: Pixel) -> QPointF:
        camera = self.viewer.scene.camera
        y, x = (self._world(pixel) - camera.center[-2:]) * camera.zoom + np.divide(self.viewer.canvas.size, 2)
        return QPointF(round(x), round(y))

    def screenshot(self) -> np.ndarray:
        """The whole window, as uint8 (y, x, 3)."""
        image = self.window.grab().toImage().convertToFormat(QImage.Format.Format_RGBX8888)
        pixels = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8)
        return pixels.reshape(image.height(), image.width(), 4)[..., :3]

    def _listen(self) -> None:
        self._log = EventLog(self.ui.session.jobs)

    def _world(self, pixel: Pixel) -> np.ndarray:
        self.ui.layers.settle()
        reference = self.ui.context.reference
        if reference is None:
            raise LookupError("There is no raw image to point at.")
        world = reference.layer.data_to_world(reference.to_data((0, *pixel)[-len(reference.image.shape) :], 0))
        return np.array([world[reference.axes.index(axis)] for axis in "yx"])

    def _press_and_move(self, path: Sequence[QPointF], keys: Any = _PLAIN) -> None:
        self._mouse(QEvent.Type.MouseButtonPress, path[0], _LEFT, _LEFT, keys)
        for point in path[1:]:
            self._mouse(QEvent.Type.MouseMove, point, _NO_BUTTON, _LEFT, keys)

    def _mouse(self, kind: QEvent.Type, point: QPointF, changed: Any, held: Any, keys: Any = _PLAIN) -> None:
        on_screen = QPointF(self.canvas.mapToGlobal(point.toPoint()))
        QApplication.sendEvent(self.canvas, QMouseEvent(kind, point, on_screen, changed, held, keys))
        if kind == QEvent.Type.MouseMove:
            # napari hears of moves through a timer.
            self.wait(0.02)
