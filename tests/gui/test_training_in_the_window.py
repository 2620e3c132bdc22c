import numpy as np
import pytest
import zarr
from qtpy.QtWidgets import QFileDialog

import affseg
from affseg.pipelines.datatypes import LabelCheck
from affseg.progress import Notice
from affseg.store.curves import read_curves
from affseg.training.events import Paused, Started, Stepped, Validated

from helpers import TINY, cells, nuclei, write_zarr


def show_cells(robot, **placement):
    raw = robot.viewer.add_image(cells().raw, name="raw", **placement)
    robot.viewer.add_labels(cells().labels.copy(), name="labels", **placement)
    return raw


def steps(robot):
    return max((event.point.step for event in robot.heard(Stepped)), default=0)


def test_open_train_pause_resume_segment_and_save(open_robot, tmp_path, monkeypatch):
    for name, array in (("raw", cells().raw), ("labels", cells().labels)):
        zarr.open_group(tmp_path / "cells.zarr", zarr_format=2)
        write_zarr(tmp_path / "cells.zarr" / name, array, resolution=[4, 4], offset=[40, 80])
    robot = open_robot(choices=TINY | {"network.width": 12})
    viewer, ui = robot.viewer, robot.ui
    viewer.open(tmp_path / "cells.zarr", plugin="napari-affseg")

    robot.open_page_of(ui.train)
    robot.train_until(lambda: steps(robot) >= 200)
    assert " found" in ui.training.verdict.text()
    assert ui.train.plot.own.loss.yData[-1] < ui.train.plot.own.loss.yData[0]

    robot.click(ui.training.pause)
    robot.wait_until(lambda: robot.heard(Paused))
    paused_at = steps(robot)
    robot.wait(0.7)
    assert (steps(robot), ui.training.pause.text()) == (paused_at, "Resume")
    robot.click(ui.training.pause)
    robot.wait_until(lambda: steps(robot) > paused_at)
    robot.stop_training()

    objects = robot.segment()
    assert affseg.evaluate(objects, cells().labels).ap50 > 0.5
    robot.pick(ui.train.output.channel, "Nearest affinities")
    for name in ("outlines", "Nearest affinities"):
        np.testing.assert_allclose(viewer.layers[name].extent.world, ui.context.reference.layer.extent.world)
    assert viewer.layers["Nearest affinities"].metadata["offsets"] == [[-1, 0], [0, -1]]

    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "out"), "OME-Zarr (*.zarr)"))
    robot.click(ui.results.save)
    robot.wait_until(lambda: "Saved" in robot.panel.message.text())
    saved = affseg.open_labels(tmp_path / "out.zarr")
    np.testing.assert_array_equal(saved.read(), objects)
    assert (saved.voxel_size, saved.offset) == ((4, 4), (40, 80))


def test_a_volume_is_previewed_on_the_plane_in_view_and_segmented_in_3d(open_robot):
    robot = open_robot()
    viewer, ui, placement = robot.viewer, robot.ui, {"scale": (2, 0.5, 0.5), "translate": (10, -7, 3)}
    raw = viewer.add_image(nuclei().raw, **placement)
    viewer.add_labels(nuclei().labels.copy(), **placement)
    viewer.dims.set_current_step(0, 3)
    planes = viewer.dims.range[0]
    robot.train_until(lambda: ui.session.preview.segmentation and robot.heard(Validated))
    viewer.dims.set_current_step(0, 8)
    robot.see_all()
    np.testing.assert_allclose(viewer.layers["outlines"].data_to_world((0, 0, 0)), raw.data_to_world((8, 0, 0)))
    robot.pick(ui.train.output.channel, "Affinity 1 plane back")
    live = viewer.layers["Affinity 1 plane back"]
    np.testing.assert_allclose(live.data_to_world((0, 0, 0)), raw.data_to_world((8, 0, 0)))
    robot.click(ui.train.inspect)
    robot.click((inspector := ui.train.inspector).take)
    robot.wait_until(lambda: inspector.places.currentText() == "Near your view")
    assert inspector.shown.place.box.contains((8, 40, 40))
    robot.stop_training()

    assert robot.segment().shape == nuclei().raw.shape
    robot.pick(ui.train.output.channel, "Foreground")
    assert viewer.layers["Foreground"].data.shape == nuclei().raw.shape
    assert viewer.dims.range[0] == planes
    robot.pick(ui.objects.showing, "live outlines")
    robot.click(inspector.open_layers)

    viewer.dims.ndisplay = 3
    robot.wait_until(lambda: ui.session.preview.segmentation.box.shape[0] > 1)
    assert not robot.panel.message.text()


@pytest.mark.parametrize("closed", ["window", "dock"])
def test_closing_during_training_saves_a_checkpoint(open_robot, closed):
    robot = open_robot()
    show_cells(robot)
    robot.train_until(lambda: steps(robot))
    project, reached = robot.ui.session.project, steps(robot)
    robot.close() if closed == "window" else robot.viewer.window.remove_dock_widget(robot.panel)
    robot.wait_until(lambda: project.model_path.exists())

    again = open_robot(project.folder)
    again.train_until(lambda: again.ui.session.model.trained and again.heard(Started))
    assert again.heard(Started)[0].step >= reached


def test_training_goes_on_when_every_layer_is_removed(open_robot):
    robot = open_robot(choices=TINY | {"snapshots.interval": 0.5})
    show_cells(robot)
    robot.click(robot.ui.train.inspect)
    robot.train_until(lambda: robot.ui.session.preview.segmentation and robot.ui.train.inspector.shown)
    robot.click(robot.ui.train.inspector.open_layers)
    robot.viewer.layers.clear()
    reached = steps(robot)
    robot.wait_until(lambda: steps(robot) > reached + 20)
    robot.stop_training()
    assert not robot.viewer.layers
    assert read_curves(robot.ui.session.project.curves_path)[-1].step > reached
    assert list(robot.ui.session.project.checkpoints.iterdir())


def test_the_first_gesture_on_opened_labels_does_not_end_training(open_robot):
    robot = open_robot()
    show_cells(robot)
    robot.train_until(lambda: steps(robot))
    robot.use("Eraser", (96, 96))
    robot.wait_until(lambda: len(robot.heard(Started)) == 2)
    assert robot.heard(Started)[1].step > 0
    (painting,) = robot.ui.session.data.paintings
    assert list(robot.ui.session.data.training) == [painting.pair]
    np.testing.assert_array_equal(painting.pair.labels.read()[:50], cells().labels[:50])


def test_bad_input_is_explained_and_leaves_the_panel_usable(open_robot):
    robot = open_robot()
    viewer, ui, message = robot.viewer, robot.ui, robot.panel.message
    viewer.add_image(cells().raw)
    labels = viewer.add_labels(np.ones((3, 50, 50), int))
    ui.layers.settle()
    assert not ui.training.train.isEnabled()

    viewer.layers.remove(labels)
    labels = viewer.add_labels(np.zeros_like(cells().labels))
    robot.train_until(lambda: "empty" in message.text())

    labels.data = cells().labels.copy()
    patch = ui.train.settings.forms["training"].fields["training.patch"].native
    robot.type(patch, "5, 5, 5, 5")
    robot.train_until(lambda: "patch" in message.text() and not ui.session.training.is_running)
    assert not ui.session.project.checkpoints.exists()

    robot.type(patch, "64, 64")
    robot.train_until(lambda: robot.heard(Started))
    assert robot.heard(Started)[0].settings.training.patch == (64, 64)


def test_the_effort_follows_the_time_limit_until_it_is_chosen(open_robot):
    robot = open_robot(sample="epithelium", choices={"snapshots.interval": 0})
    train, session = robot.ui.train, robot.ui.session
    robot.pick(robot.ui.training.budget, "1 hour")
    assert (train.effort.value, session.settings.choices.get("network.effort")) == ("thorough", None)
    robot.wait_until(lambda: train.settings.forms["network"].fields["network.effort"].value == "thorough", 40)
    robot.pick(train.effort, "quick")
    assert session.settings.choices["network.effort"] == "quick"
    robot.wait_until(lambda: robot.heard(LabelCheck)[-1].settings.network.effort == "quick")
    robot.click(train.timing.heading)
    robot.train_until(lambda: "backward" in train.profile.text())
    assert train.profile.isVisible()
    assert robot.heard(Started)[0].settings.network == robot.heard(LabelCheck)[-1].settings.network
    assert not train.effort.isEnabled()


def test_the_preview_resamples_for_another_voxel_size_and_says_so_once(open_robot):
    raw, labels = (affseg.open_image(cells().raw, voxel_size=(2, 2)), affseg.open_labels(cells().labels))
    robot = open_robot(raw=raw, labels=labels)
    robot.train_until(lambda: robot.ui.session.preview.segmentation)
    robot.viewer.add_image(cells().raw, name="finer")
    robot.viewer.layers["finer"].scale = (0.5, 0.5)
    robot.stop_training()
    robot.ui.layers.settle()
    robot.ui.session.data.show(robot.ui.session.data.pictures[-1])
    for centre in (60, 120):
        robot.look_at((centre, centre), 80)
        robot.wait_for_outlines()
    assert sum("sees it resampled" in notice.text for notice in robot.heard(Notice)) == 1
