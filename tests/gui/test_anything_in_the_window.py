"""Whatever the user does to layers, view and panel. benchmarks/walk.py takes the long walk."""

import warnings

import pytest
from napari.layers._layer_actions import _duplicate_layer
from qtpy.QtCore import QEvent
from qtpy.QtGui import QOpenGLContext
from qtpy.QtWidgets import QApplication
from random_user import RandomUser
from vispy.gloo.context import GLContext

from affseg.pipelines.models import ModelWord
from affseg.training.events import LabelsRead

from helpers import TINY, cells, nuclei


def shows_boxes(viewer):
    return "guides" in viewer.layers and viewer.layers["guides"].data[:, 1].any()


def test_a_short_random_walk_during_training_meets_no_fault(open_robot, tmp_path):
    user = RandomUser(open_robot(first_guess=ModelWord.GENERAL), tmp_path, "3d", seed=0)
    user.walk(25)
    assert not user.faults, "\n".join(f"{kind}\n{account}" for kind, account in user.faults.items())
    assert user.counts["in training"] > 0


def test_the_buffers_of_a_removed_layer_are_freed_in_the_context_that_drew_them(open_robot, monkeypatch):
    robot, contexts = open_robot(), []
    monkeypatch.setattr(GLContext, "finish", lambda _: contexts.append(QOpenGLContext.currentContext()))
    robot.viewer.add_image(cells().raw)
    robot.wait(0.1)
    robot.canvas.doneCurrent()
    robot.viewer.layers.remove_selected()
    assert set(contexts) == {robot.canvas.context()}


def test_a_flat_image_is_trained_on_and_segmented_in_the_3d_view(open_robot):
    robot = open_robot(choices=TINY | {"validation.share": 0})
    robot.viewer.add_image(cells().raw)
    robot.viewer.add_labels(cells().labels.copy())
    robot.wait(0.1)
    robot.viewer.dims.ndisplay = 3
    robot.train_until(lambda: robot.ui.session.preview.segmentation)
    assert robot.segment().shape == cells().raw.shape
    for ndisplay in (2, 3):
        robot.viewer.dims.ndisplay = ndisplay
        robot.viewer.screenshot(flash=False)


def test_nothing_is_left_of_a_closed_panel_that_has_shown_a_table(open_robot):
    robot = open_robot()
    robot.viewer.add_image(cells().raw)
    robot.viewer.add_labels(cells().labels.copy())
    robot.click(robot.ui.results.measure.measure)
    robot.wait_until(lambda: robot.ui.results.measure.dock.isVisible())
    held = robot.panel, robot.ui.results.measure.dock
    robot.close_panel()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert not [widget for widget in QApplication.allWidgets() if widget in held]


def test_what_belongs_to_one_image_is_not_drawn_on_another_that_is_chosen_during_training(open_robot):
    robot = open_robot(choices=TINY | {"validation.share": 0.3})
    ui, viewer = robot.ui, robot.viewer
    viewer.add_image(cells().raw, name="first")
    viewer.add_labels(cells().labels.copy())
    ui.layers.settle()
    robot.train_until(lambda: robot.heard(LabelsRead) and shows_boxes(viewer))

    viewer.add_image(cells(seed=1).raw, name="second")
    viewer.add_labels(cells(seed=1).labels.copy(), name="its labels")
    ui.layers.settle()
    assert not shows_boxes(viewer)

    robot.pick(ui.pictures.picture, "first")
    robot.wait_until(lambda: shows_boxes(viewer))


def test_typed_axes_stay_with_their_image_and_a_duplicate_is_a_plain_copy(open_robot):
    robot = open_robot()
    viewer = robot.viewer
    viewer.add_image(nuclei().raw, name="pictures")
    robot.ui.layers.settle()
    robot.type(robot.ui.images.fields.axes, "syx")
    robot.dab((40, 40))
    viewer.add_image(cells().raw, name="other")
    robot.ui.layers.settle()
    for name, samples in (("other", 1), ("pictures", 12)):
        robot.pick(robot.ui.pictures.picture, name)
        assert robot.ui.context.reference.image.samples == samples

    viewer.layers.selection.active = viewer.layers["your labels"]
    _duplicate_layer(viewer.layers)
    viewer.layers["your labels copy"].data[0, 0, 0] = 1
    assert robot.painted()[0, 0, 0] == 0

    robot.close_panel()
    with pytest.warns(UserWarning, match="Contours"):
        warnings.warn_explicit("Contours are not displayed during 3D", UserWarning, "labels.py", 1, module="napari")
