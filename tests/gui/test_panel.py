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
    QScrollArea,
    QSlider,
    QTableView,
)

from affseg.gui.controls.widgets import Collapsible
from affseg.pipelines.datatypes import AugmentedPatches
from affseg.session.model import ModelFile
from affseg.settings.choices import FIELDS
from affseg.training.events import SnapshotTaken, Validated

from helpers import TINY, cells, nuclei


def controls(robot):
    found = robot.panel.findChildren((QAbstractButton, QComboBox, QLineEdit, QSlider, QAbstractSpinBox))
    return [control for control in found if not isinstance(control.parent(), QAbstractSpinBox | QTableView)]


def unexplained(robot):
    """The controls that have no tooltip, or are disabled and still have their usual one."""
    return [
        control
        for control in controls(robot)
        if not control.toolTip()
        or (not control.isEnabled() and escape(getattr(control, "explanation", "")) in control.toolTip())
    ]


def texts(robot):
    found = robot.ui.findChildren((QLabel, QAbstractButton))
    return [widget for widget in found if widget.isVisible() and widget.text().strip()]


def cut_off(robot):
    def is_cut(widget):
        if isinstance(widget, QLabel) and widget.wordWrap():
            return widget.heightForWidth(widget.width()) > widget.height()
        return widget.fontMetrics().horizontalAdvance(widget.text()) > widget.width() and "<" not in widget.text()

    return [widget.text() for widget in texts(robot) if is_cut(widget)]


def faint(robot):
    """The enabled texts whose darkest and lightest pixels have a contrast, as WCAG defines it, below 3."""
    image = robot.ui.grab().toImage().convertToFormat(QImage.Format.Format_RGBX8888)
    pixels = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8).reshape(image.height(), -1, 4)
    light = (pixels[..., :3] / 255) ** 2.2 @ (0.2126, 0.7152, 0.0722) + 0.05

    def contrast(widget):
        corner = widget.mapTo(robot.ui, QPoint())
        box = corner.y(), corner.y() + widget.height(), corner.x(), corner.x() + widget.width()
        top, bottom, left, right = (round(edge * image.devicePixelRatio()) for edge in box)
        return (own := light[top:bottom, left:right]).max() / own.min()

    return [widget.text() for widget in texts(robot) if widget.isEnabled() and contrast(widget) < 3]


def test_the_panel_fits_a_laptop_screen_and_can_be_read_in_both_themes(open_robot):
    robot = open_robot(choices=TINY | {"snapshots.interval": 5, "validation.interval": 20})
    robot.window.resize(1366, 768)
    ui, area = robot.ui, robot.panel.findChild(QScrollArea)
    steps = ui.steps.sections
    assert not any(control.isEnabled() for control in (ui.training.train, ui.results.whole, ui.results.slider))
    assert unexplained(robot) == []

    def fits():
        return (area.horizontalScrollBar().maximum(), area.verticalScrollBar().maximum()) == (0, 0)

    labels = cells().labels.copy()
    labels[150, 30] = 999
    robot.viewer.add_image(cells().raw)
    robot.viewer.add_labels(labels)
    robot.click(ui.data.fold.heading)
    robot.start_annotating()
    assert ui.data.fold.body.isHidden()
    robot.wait_until(ui.annotate.checks.isVisible)
    robot.click(ui.data.fold.heading)
    robot.train_until(lambda: robot.heard(Validated) and robot.heard(SnapshotTaken))
    assert ui.data.fold.body.isHidden()
    robot.wait_until(fits)
    assert [step.is_unfolded for step in steps[1:]] == [True, True, True, False]
    assert unexplained(robot) == []
    ui.results.fold_up()
    robot.stop_training()
    robot.wait_until(lambda: ui.results.is_unfolded and fits())
    assert ui.annotate.new_object.isChecked()
    robot.segment()
    assert robot.viewer.layers["annotation"].mode == "pan_zoom"
    robot.wait_until(lambda: ui.session.objects.result and fits())
    assert [step.is_unfolded for step in steps[3:]] == [True, True]
    robot.click(ui.data.whole_step.heading)
    robot.wait(0.1)
    robot.wait_until(fits)
    assert ui.data.is_unfolded

    for fold in ui.findChildren(Collapsible):
        fold.heading.setChecked(True)
    ui.annotate.question.show()
    for theme in ("dark", "light"):
        robot.viewer.theme = theme
        robot.wait(0.1)
        for step in steps:
            step.whole_step.body.show()
        robot.wait_until(lambda: area.verticalScrollBar().isVisible() and ui.width() <= area.viewport().width())
        robot.wait(0.1)
        assert (cut_off(robot), faint(robot), unexplained(robot)) == ([], [], [])
        assert (area.width() < 420, robot.window.width(), robot.window.height()) == (True, 1366, 768)


def test_teaching_brings_train_and_the_background_question_into_sight(open_robot, trained):
    robot = open_robot(choices={})
    ui, area = robot.ui, robot.panel.findChild(QScrollArea)
    robot.viewer.add_image(cells().raw)
    ui.session.model.load(ModelFile(trained / "best.safetensors"))
    robot.segment()
    for step in (ui.annotate, ui.train):
        step.fold_up()
    robot.click(ui.review.teach)
    robot.wait_until(lambda: ui.data.paint_layers)
    assert ui.train.is_unfolded
    ui.annotate.question.consider(lacks_background=True)
    assert ui.annotate.question.isVisible()
    robot.wait(0.1)
    robot.wait_until(lambda: area.verticalScrollBar().maximum() == 0)
    assert (ui.annotate.is_unfolded, ui.train.is_unfolded) == (True, True)


def test_every_setting_but_pretrainings_has_a_field_which_the_wheel_does_not_change(open_robot):
    robot = open_robot(choices={})
    folds = robot.ui.train.settings
    forms = [*folds.forms.values(), robot.ui.results.form]
    fields = {key: field.native for form in forms for key, field in form.fields.items()}
    assert fields.keys() == {key for key in FIELDS if not key.startswith("pretrain.")}
    plain = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier, Qt.ScrollPhase.NoScrollPhase, False
    for field in fields.values():
        QApplication.sendEvent(field, QWheelEvent(QPointF(), QPointF(), QPoint(), QPoint(0, -120), *plain))
    assert robot.ui.session.settings.choices == {}


def test_the_forms_show_the_network_and_the_augmentation_that_they_set(open_robot):
    robot = open_robot(choices={})
    robot.viewer.add_image(cells().raw)
    robot.viewer.add_labels(cells().labels.copy())
    settings = robot.ui.train.settings
    robot.wait_until(settings.network.text)
    wide = settings.network.text()
    settings.forms["network"].fields["network.width"].value = 4
    robot.wait_until(lambda: settings.network.text() != wide)

    robot.click(settings.widget.heading)
    robot.click(settings.folds["augment"].heading)
    robot.wait_until(settings.examples.isVisible)
    plain, *changed = robot.heard(AugmentedPatches)[-1].raw
    assert not any(np.allclose(plain, patch, atol=1e-3) for patch in changed)
    robot.ui.context.choose({key: False for key in settings.forms["augment"].fields if FIELDS[key].annotation is bool})
    robot.wait_until(lambda: len(robot.heard(AugmentedPatches)) > 1)
    plain, *changed = robot.heard(AugmentedPatches)[-1].raw
    assert all(np.allclose(plain, patch, atol=1e-3) for patch in changed)


def test_axes_voxel_size_and_further_images_reach_the_session(open_robot):
    robot = open_robot()
    viewer, data, session = robot.viewer, robot.ui.data, robot.ui.session
    raw, labels = viewer.add_image(nuclei().raw, name="<b>raw</b>"), viewer.add_labels(nuclei().labels.copy())
    robot.click(data.fold.heading)
    data.settle()
    robot.type(data.voxel_size, "2, 0.5, 0.5")
    data.settle()
    assert tuple(raw.scale) == tuple(labels.scale) == session.data.training[0].raw.voxel_size == (2, 0.5, 0.5)

    viewer.add_image(nuclei(seed=1).raw, name="other", scale=raw.scale)
    viewer.add_labels(nuclei(seed=1).labels.copy(), name="other labels", scale=raw.scale)
    for choice, title in ((data.more.raw, "other"), (data.more.labels, "other labels"), (data.more.use, "validation")):
        robot.pick(choice, title)
    robot.click(data.more.add)
    data.settle()
    np.testing.assert_array_equal(session.data.validation[0].labels.read(), nuclei(seed=1).labels)

    robot.type(data.axes, "syx")
    data.settle()
    assert (session.data.training[0].raw.samples, session.data.training[0].raw.shape) == (12, (80, 80))
    robot.type(data.axes, "yx")
    data.settle()
    assert "axes" in robot.ui.training.train.toolTip()
