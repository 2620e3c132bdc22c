"""What a new user meets on the way through the tutorial's jobs."""

import shutil

import h5py
import numpy as np
import pytest
import tifffile
from qtpy.QtWidgets import QFileDialog
from skimage.measure import regionprops

import affseg
from affseg.training.events import LabelsRead

from helpers import cells, flat_nuclei, nuclei


def write_pictures(folder, pictures):
    folder.mkdir()
    for number, picture in enumerate(pictures, 1):
        tifffile.imwrite(folder / f"well {number}.tif", picture)
    return folder


def visible(robot):
    return [layer.name for layer in robot.viewer.layers if layer.visible]


def test_the_picture_that_is_opened_is_the_one_that_is_seen_and_gets_no_labels_of_another(open_robot, tmp_path):
    folder = write_pictures(tmp_path / "plate", [cells().raw, cells(1).raw, cells(2).raw, cells().raw[:90]])
    robot = open_robot()
    data = robot.ui.session.data
    robot.ui.pictures.opener.open([folder])
    assert visible(robot) == ["well 1"]
    assert "adds all 4 pictures" in robot.panel.message.text()
    assert "\nwell 4.tif has the shape 90 x 192" in robot.panel.message.text()

    robot.viewer.add_labels(cells().labels.copy(), name="first labels")
    robot.ui.layers.settle()
    robot.ui.pictures.opener.open([folder / "well 2.tif", folder / "well 3.tif"])
    assert (visible(robot), data.current.name, data.current.pair) == (["well 2"], "well 2", None)
    robot.pick(robot.ui.pictures.picture, "well 1")
    robot.ui.layers.settle()
    assert (visible(robot), robot.ui.images.labels.currentText()) == (["well 1", "first labels"], "first labels")


def test_background_is_asked_for_until_enough_is_marked_also_while_training(open_robot, monkeypatch):
    # As where the objects look just like their background.
    monkeypatch.setattr("affseg.annotation.survey._MIN_RESEMBLANCE", 0)
    monkeypatch.setattr("affseg.annotation.survey._MIN_COVER", 0)
    specimen, robot = flat_nuclei(), open_robot()
    robot.viewer.add_image(specimen.raw)
    checks = robot.ui.teach.checks
    robot.dab(*(region.centroid for region in regionprops(specimen.labels)[:3]))
    robot.wait_until(checks.question.isVisible)

    robot.train_until(lambda: robot.heard(LabelsRead))
    robot.click(checks.yes)
    assert robot.ui.teach.tools.tool == "Background"
    robot.drag((2, 2), (2, 125), (125, 125), (125, 2), (4, 2))
    robot.wait_until(lambda: not checks.question.isVisible())
    robot.click(robot.ui.teach.tools.undo)
    robot.click(checks.no)
    heard = len(robot.heard(LabelsRead))
    robot.click(robot.ui.teach.tools.undo)
    robot.wait_until(lambda: len(robot.heard(LabelsRead)) > heard)
    assert not checks.question.isVisible()


def test_an_array_in_a_file_that_has_moved_is_found_by_its_file(open_robot, tmp_path, monkeypatch):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file["volumes/raw"], file["volumes/other"] = cells().raw, cells(1).raw
    robot = open_robot(tmp_path / "project", raw=affseg.open_image(tmp_path / "old.h5" / "volumes" / "raw"))
    robot.dab((50, 50))
    folder = robot.ui.session.project.folder
    robot.panel.open_project(None)
    moved = shutil.copytree(folder, tmp_path / "elsewhere" / "project")
    manifest = moved / "project.json"
    manifest.write_text(manifest.read_text("utf-8").replace("old.h5", "gone.h5"), "utf-8")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(tmp_path / "old.h5"), ""))
    robot.panel.open_project(moved)
    robot.click(robot.panel.locate)
    assert robot.ui.session.project.folder == moved
    np.testing.assert_array_equal(robot.ui.session.data.training[0].raw.read()[0], cells().raw)


def test_the_view_fits_an_image_that_is_opened_or_picked(open_robot, tmp_path):
    folder = write_pictures(tmp_path / "plate", [cells().raw, cells(1).raw[:60, :40], cells(2).raw[:60, :40]])
    robot = open_robot()
    camera = robot.viewer.scene.camera
    robot.viewer.add_image(nuclei().raw)
    for number in (1, 2, 3):
        robot.ui.pictures.opener.open([folder / f"well {number}.tif"])
    assert camera.center[-2:] == (29.5, 19.5)
    assert camera.zoom == pytest.approx(0.95 * min(np.divide(robot.viewer.canvas.size, (60, 40))))
    robot.pick(robot.ui.pictures.picture, "well 1")
    assert camera.center[-2:] == (95.5, 95.5)


def test_a_typed_voxel_size_keeps_its_unit_and_the_plane_in_view(open_robot, tmp_path):
    tifffile.imwrite(tmp_path / "em.tif", nuclei().raw)
    robot = open_robot()
    viewer = robot.viewer
    robot.ui.pictures.opener.open([tmp_path / "em.tif"])
    # As when napari has connected the layer to a copy of its list.
    viewer.layers[0].events.disconnect(viewer.layers._reemit_child_event)
    viewer.dims.set_point(0, 7)
    robot.type(robot.ui.images.fields.voxel_size, "30, 6, 6 miles")
    assert "cannot be 'miles'" in robot.panel.message.text()
    robot.type(robot.ui.images.fields.voxel_size, "1, 1, 1um")
    assert robot.ui.context.reference.image.unit == "micrometer"
    robot.type(robot.ui.images.fields.voxel_size, "30, 6, 6 nm")
    assert viewer.dims.point[0] == pytest.approx(7 * 30)
    assert viewer.scene.camera.center[-2:] == pytest.approx((6 * 39.5, 6 * 39.5))
    robot.dab((50, 50))
    image = affseg.open_labels(robot.ui.session.data.paintings[0].folder / "labels")
    assert (image.voxel_size, image.unit) == ((30, 6, 6), "nanometer")
