from html import escape

import numpy as np
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtGui import QImage, QWheelEvent
from qtpy.QtWidgets import (
    QAbstractButton,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QLabel,
    QLineEdit,
    QSlider,
    QTabBar,
    QTableView,
)

from affseg.gui.controls.widgets import Collapsible
from affseg.settings.choices import FIELDS
from affseg.training.events import SnapshotTaken, Validated

from helpers import TINY, cells, nuclei


def controls(robot):
    found = robot.panel.findChildren((QAbstractButton, QComboBox, QLineEdit, QSlider, QAbstractSpinBox))
    return [control for control in found if not isinstance(control.parent(), QAbstractSpinBox | QTableView | QTabBar)]


def unexplained(robot):
    """The controls that have no tooltip, or are disabled and still have their usual one."""
    return [
        control
        for control in controls(robot)
        if not control.toolTip()
        or (not control.isEnabled() and escape(getattr(control, "explanation", "")) in control.toolTip())
    ]


def texts(holder):
    found = holder.findChildren((QLabel, QAbstractButton))
    return [widget for widget in found if widget.isVisible() and widget.text().strip()]


def cut_off(robot):
    def is_cut(widget):
        if isinstance(widget, QLabel) and widget.wordWrap():
            return widget.heightForWidth(widget.width()) > widget.height()
        return widget.fontMetrics().horizontalAdvance(widget.text()) > widget.width() and "<" not in widget.text()

    return [widget.text() for widget in texts(robot.ui) if is_cut(widget)]


def faint(page):
    """The enabled texts whose darkest and lightest pixels have a contrast, as WCAG defines it, below 3."""
    image = page.grab().toImage().convertToFormat(QImage.Format.Format_RGBX8888)
    pixels = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8).reshape(image.height(), -1, 4)
    light = (pixels[..., :3] / 255) ** 2.2 @ (0.2126, 0.7152, 0.0722) + 0.05

    def contrast(widget):
        corner = widget.mapTo(page, QPoint())
        box = corner.y(), corner.y() + widget.height(), corner.x(), corner.x() + widget.width()
        top, bottom, left, right = (round(edge * image.devicePixelRatio()) for edge in box)
        return (own := light[top:bottom, left:right]).max() / own.min()

    return [widget.text() for widget in texts(page) if widget.isEnabled() and contrast(widget) < 3]


def test_every_page_fits_a_laptop_screen_and_can_be_read_in_both_themes(open_robot):
    robot = open_robot(choices=TINY | {"snapshots.interval": 5, "validation.interval": 20})
    robot.window.resize(1366, 768)
    ui = robot.ui
    assert not any(control.isEnabled() for control in (ui.training.train, ui.results.whole, ui.results.slider))
    assert unexplained(robot) == []

    labels = cells().labels.copy()
    labels[150, 30] = 999
    robot.viewer.add_image(cells().raw)
    robot.viewer.add_labels(labels)
    robot.wait_until(ui.teach.checks.fold.isVisible)
    robot.train_until(lambda: robot.heard(Validated) and robot.heard(SnapshotTaken))
    assert unexplained(robot) == []
    robot.stop_training()
    assert ui.pages.currentWidget().widget() is ui.teach
    robot.segment()

    for index in range(ui.pages.count()):
        ui.pages.setCurrentIndex(index)
        robot.wait(0.05)
        assert ui.pages.currentWidget().verticalScrollBar().maximum() == 0, ui.pages.tabText(index)

    for fold in ui.findChildren(Collapsible):
        fold.heading.setChecked(True)
    ui.teach.checks.question.show()
    for theme in ("dark", "light"):
        robot.viewer.theme = theme
        for index in range(ui.pages.count()):
            ui.pages.setCurrentIndex(index)
            robot.wait(0.1)
            area = ui.pages.currentWidget()
            assert (cut_off(robot), faint(area.widget()), unexplained(robot)) == ([], [], [])
            assert area.horizontalScrollBar().maximum() == 0, ui.pages.tabText(index)
        assert (ui.width() < 420, robot.window.width(), robot.window.height()) == (True, 1366, 768)


def test_every_setting_but_pretrainings_has_a_field_which_the_wheel_does_not_change(open_robot):
    robot = open_robot(choices={})
    forms = [*robot.ui.train.settings.forms.values(), robot.ui.results.form]
    fields = {key: field.native for form in forms for key, field in form.fields.items()}
    assert fields.keys() == {key for key in FIELDS if not key.startswith("pretrain.")}
    plain = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier, Qt.ScrollPhase.NoScrollPhase, False
    for field in fields.values():
        QApplication.sendEvent(field, QWheelEvent(QPointF(), QPointF(), QPoint(), QPoint(0, -120), *plain))
    assert robot.ui.session.settings.choices == {}


def test_axes_and_voxel_size_reach_the_session(open_robot):
    robot = open_robot()
    viewer, fields, data = robot.viewer, robot.ui.images.fields, robot.ui.session.data
    raw, labels = viewer.add_image(nuclei().raw, name="<b>raw</b>"), viewer.add_labels(nuclei().labels.copy())
    robot.ui.layers.settle()
    robot.type(fields.voxel_size, "2, 0.5, 0.5")
    assert tuple(raw.scale) == tuple(labels.scale) == data.training[0].raw.voxel_size == (2, 0.5, 0.5)
    robot.type(fields.axes, "syx")
    assert (data.training[0].raw.samples, data.training[0].raw.shape) == (12, (80, 80))
    robot.type(fields.axes, "yx")
    assert "axes" in robot.panel.message.text()
    assert data.training[0].raw.samples == 12
