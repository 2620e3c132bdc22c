"""One window, several images: what is seen, measured and saved is always of the chosen one."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QApplication
from skimage.measure import regionprops

import affseg
from affseg.store.project import Role
from affseg.training.events import LabelsRead

from helpers import cells, write_zarr


def in_sight(robot):
    """The visible layers from the topmost image up."""
    shown = [layer for layer in robot.viewer.layers if layer.visible]
    lowest = max(number for number, layer in enumerate(shown) if hasattr(layer, "rgb"))
    return [layer.name for layer in shown[lowest:]]


def choose(robot, name):
    robot.pick(robot.ui.pictures.picture, name)


def table(robot):
    robot.wait_until(lambda: robot.ui.session.measurements.is_current)
    return robot.ui.session.measurements.table.rows


@pytest.fixture
def robot(open_robot, project):
    robot = open_robot(project, choices={})
    robot.see_all()
    robot.segment()
    robot.wait_until(lambda: robot.ui.session.objects.result)
    return robot


def test_the_chosen_picture_is_seen_and_measured_with_its_own_objects_only(robot):
    ui, measure, first = robot.ui, robot.ui.results.measure, robot.outlines()
    robot.click(measure.measure)
    robot.click(measure.truth.heading)
    robot.click(measure.truth.compare)
    robot.wait_until(lambda: measure.truth.compared)

    robot.viewer.add_image(cells(seed=1).raw, name="second")
    robot.wait_until(lambda: in_sight(robot) == ["second", "outlines"])
    assert (ui.session.measurements.table, measure.truth.compared) == (None, None)
    for button in (measure.measure, measure.report, measure.dock.save, ui.results.save):
        assert not button.isEnabled()

    regions = regionprops(robot.segment(), cells(seed=1).raw)
    means = table(robot).filter(like="mean_intensity_second")
    np.testing.assert_allclose(means.iloc[:, 0], [region.intensity_mean for region in regions], rtol=1e-5)

    robot.click(ui.pictures.previous)
    robot.wait_until(lambda: ui.session.objects.result_here)
    assert (in_sight(robot)[0], in_sight(robot)[-1]) == ("raw", "outlines")
    np.testing.assert_array_equal(robot.outlines(), first)
    assert [picture.count for picture in ui.session.data.pictures] == [len(regionprops(first)), len(regions)]


def test_the_table_and_the_classes_put_any_tool_down(robot):
    ui, count = robot.ui, robot.ui.session.objects.result_here.count
    pixel = regionprops(np.asarray(robot.viewer.layers["outlines"].data))[count // 2].centroid
    for opener in (ui.results.object_classes.heading, ui.results.measure.measure):
        robot.click(ui.teach.tools.buttons["Not an object"])
        assert ui.teach.tools.tool == "Not an object"
        robot.click(opener)
        robot.wait(0.1)
        assert ui.teach.tools.tool is None
    table(robot)
    robot.drag(pixel)
    assert ui.results.measure.dock.table.currentIndex().row() == count // 2
    assert (ui.session.objects.is_busy, ui.session.objects.result_here.count) == (False, count)


def test_any_number_of_pictures_share_a_few_layers_and_their_names_outlast_the_window(open_robot, tmp_path):
    paths = [tmp_path / f"well {seed}.tif" for seed in range(3)]
    for seed, path in enumerate(paths):
        tifffile.imwrite(path, np.stack([cells(seed).raw] * 3, -1), photometric="rgb")
    robot = open_robot(tmp_path / "project")
    robot.ui.pictures.opener.open(paths)
    layer = robot.viewer.layers[0]
    for seed in range(3):
        np.testing.assert_array_equal(np.asarray(layer.data)[..., 0], cells(seed).raw)
        robot.dab((50, 50 + 20 * seed))
        assert in_sight(robot) == [f"well {seed}", "your labels"]
        assert np.asarray(robot.viewer.layers["your labels"].data)[50, 50:91:20].nonzero()[0].tolist() == [seed]
        robot.press("PageDown")
    model = robot.ui.images.table.model()
    model.setData(model.index(1, 0), "DAPI")
    robot.close()

    robot = open_robot()
    robot.choose_from_menu("well 0 · project")
    choose(robot, "DAPI")
    assert in_sight(robot) == ["DAPI", "your labels"]
    assert robot.painted()[50, 70] == 1


def test_the_groups_of_a_container_come_in_their_roles_which_looking_does_not_change(open_robot, tmp_path):
    zarr.open_group(path := tmp_path / "data.zarr", zarr_format=2)
    for seed, part in enumerate(("test", "train", "val")):
        zarr.open_group(path / part, zarr_format=2)
        write_zarr(path / part / "raw", cells(seed).raw)
        write_zarr(path / part / "labels", cells(seed).labels)
    robot = open_robot()
    QTimer.singleShot(0, lambda: QApplication.activeModalWidget().open_button.click())
    robot.ui.pictures.opener.open([path])
    data = robot.ui.session.data
    roles = {"train/raw": Role.LEARN, "val/raw": Role.SCORE, "test/raw": Role.SEGMENT}
    assert {picture.name: picture.role for picture in data.pictures} == roles

    choose(robot, "val/raw")
    assert in_sight(robot) == ["val/raw", "val/labels"]
    robot.train_until(lambda: robot.heard(LabelsRead))
    manifest = robot.ui.session.project.manifest
    assert [Path(pair.raw.key).parent.name for pair in (*manifest.training, *manifest.validation)] == ["train", "val"]
    robot.pick(robot.ui.images.role, "learn from")
    assert (len(data.training), len(data.validation)) == (2, 0)


def test_only_the_latest_of_the_layers_that_controls_ask_for_stay(open_robot):
    robot = open_robot(raw=affseg.open_image(cells().raw))
    context = robot.ui.context
    robot.dab((50, 50))
    for role in "abcde":
        context.outputs.reserve(role, "labels", context.reference)
    assert [layer.name for layer in robot.viewer.layers][1:] == ["your labels", "c", "d", "e"]
    assert context.outputs.is_dismissed("a")


def test_every_labels_layer_without_a_calibration_lies_on_its_picture(open_robot, tmp_path):
    specimen, robot = cells(0, (64, 64)), open_robot()
    tifffile.imwrite(tmp_path / "a.tif", specimen.raw, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    robot.ui.pictures.opener.open([tmp_path / "a.tif"])
    for name in ("first", "second"):
        layer = robot.viewer.add_labels(specimen.labels, name=name)
        robot.ui.layers.settle()
        assert tuple(layer.scale) == (0.5, 0.5), name
