"""One window, several images: what is seen, measured and saved is always of the chosen one."""

import numpy as np
import pytest
import tifffile
from skimage.measure import regionprops

from helpers import cells


def in_sight(robot):
    """The visible layers from the topmost image up."""
    shown = [layer for layer in robot.viewer.layers if layer.visible]
    lowest = max(number for number, layer in enumerate(shown) if hasattr(layer, "rgb"))
    return [layer.name for layer in shown[lowest:]]


def choose(robot, name):
    robot.pick(robot.ui.data.raw, name)
    robot.ui.data.settle()


def table(robot):
    robot.wait_until(lambda: robot.ui.session.measurements.is_current)
    return robot.ui.session.measurements.table.rows


@pytest.fixture
def robot(open_robot, project):
    robot = open_robot(project, choices={})
    robot.see_all()
    robot.segment(robot.ui.segment.whole)
    robot.wait_until(robot.ui.review.shown)
    return robot


def test_the_chosen_image_is_seen_and_measured_with_its_own_objects_only(robot):
    ui, layers, first = robot.ui, robot.viewer.layers, np.asarray(robot.viewer.layers["objects"].data)
    robot.viewer.add_image(cells(seed=2).raw, name="stain")
    robot.click(ui.measure.measure)
    menu = ui.measure.dock.intensities.menu()
    menu.aboutToShow.emit()
    menu.actions()[1].trigger()
    assert {"mean_intensity_raw", "mean_intensity_stain"} <= set(table(robot))
    robot.click(ui.measure.truth.heading)
    robot.click(ui.measure.truth.compare)
    robot.wait_until(lambda: ui.measure.truth.compared)

    robot.viewer.add_image(cells(seed=1).raw, name="second")
    choose(robot, "second")
    robot.wait_until(lambda: in_sight(robot) == ["second", "live outlines"])
    assert (ui.session.measurements.table, ui.measure.truth.compared) == (None, None)
    for button in (ui.measure.measure, ui.measure.report, ui.measure.dock.save, ui.segment.save):
        assert not button.isEnabled()
    assert robot.panel.title.text() == "second · project"

    regions = regionprops(robot.segment(ui.segment.whole), cells(seed=1).raw)
    assert in_sight(robot) == ["second", "live outlines", "objects"]
    means = table(robot).filter(like="mean_intensity")
    assert list(means) == ["mean_intensity_second"]
    np.testing.assert_allclose(means.iloc[:, 0], [region.intensity_mean for region in regions], rtol=1e-5)

    choose(robot, "raw")
    robot.wait_until(lambda: ui.review.shown() and "live outlines" in in_sight(robot))
    assert (in_sight(robot)[0], in_sight(robot)[-1]) == ("raw", "objects")
    np.testing.assert_array_equal(layers["objects"].data, first)

    robot.viewer.add_image(cells(seed=2).raw, name="only opened")
    robot.segment(ui.segment.view)
    assert (in_sight(robot)[0], in_sight(robot)[-1]) == ("raw", "objects")


def test_the_table_and_the_classes_put_any_tool_down(robot):
    ui, count = robot.ui, robot.ui.review.shown().count
    pixel = regionprops(np.asarray(robot.viewer.layers["objects"].data))[count // 2].centroid
    for opener in (ui.object_classes.heading, ui.measure.measure):
        robot.click(ui.review.tools.buttons["Delete"])
        assert ui.review.tools.tool == "Delete"
        robot.click(opener)
        robot.wait(0.1)
        assert ui.review.tools.tool is None
    table(robot)
    robot.drag(pixel)
    assert ui.measure.dock.table.currentIndex().row() == count // 2
    assert (ui.session.review.is_busy, ui.review.shown().count) == (False, count)

    robot.start_annotating()
    assert robot.viewer.layers["annotation"].mode != "pan_zoom"
    robot.click(ui.measure.measure)
    assert robot.viewer.layers["annotation"].mode == "pan_zoom"


def test_an_annotation_is_shown_only_with_its_image_and_names_outlast_the_window(open_robot, tmp_path):
    for seed, name in enumerate(("nuc", "other")):
        tifffile.imwrite(tmp_path / f"{name}.tif", cells(seed).raw)
    robot = open_robot(tmp_path / "project")
    robot.viewer.open(tmp_path / "nuc.tif")
    robot.start_annotating()
    robot.ui.data.opener.open([tmp_path / "other.tif"])
    choose(robot, "other")
    assert in_sight(robot) == ["other"]
    robot.start_annotating()
    robot.viewer.layers["other"].name = "DAPI"
    choose(robot, "nuc")
    assert in_sight(robot) == ["nuc", "background", "annotation"]
    robot.close()

    robot = open_robot()
    robot.choose_from_menu("nuc · project")
    assert in_sight(robot) == ["nuc", "background", "annotation"]
    choose(robot, "DAPI")
    assert in_sight(robot) == ["DAPI", "background 2", "annotation 2"]
