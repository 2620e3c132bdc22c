import numpy as np
import pytest
import zarr
from skimage.measure import regionprops

import affseg
from affseg.session.model import ModelFile
from affseg.training.events import LabelsRead, Stepped

from helpers import cells, nuclei, write_zarr


def middle_cells(count):
    """The regions of the cells that are nearest to the middle of `cells()`."""
    regions = sorted(regionprops(cells().labels), key=lambda region: np.abs(np.subtract(region.centroid, 96)).sum())
    return regions[:count]


def on_disk(robot, name):
    return affseg.open_labels(robot.ui.session.data.paintings[0].folder / name).read()


def objects_learned_from(robot):
    return [event.objects for event in robot.heard(LabelsRead)][-1:]


def annotating(open_robot, raw, **placement):
    robot = open_robot()
    robot.viewer.add_image(raw, name="raw", **placement)
    robot.start_annotating()
    robot.viewer.fit_to_view()
    return robot


def test_strokes_and_their_undoing_reach_the_disk_and_the_running_trainer(open_robot):
    robot = annotating(open_robot, cells().raw, scale=(0.5, 0.5), translate=(30, -12))
    viewer, ids = robot.viewer, robot.viewer.layers["annotation"]
    ids.mode = "polygon"
    *first, last = middle_cells(3)
    for region in first:
        robot.outline(cells().labels == region.label)
        robot.press("N")
    assert ids.mode == "polygon"
    painted, true = np.asarray(ids.data) == 2, cells().labels == first[1].label
    assert (painted & true).sum() > 0.75 * (painted | true).sum()

    camera = viewer.scene.camera
    before = camera.center, camera.zoom, viewer.dims.range, viewer.layers.selection.active, ids.mode
    robot.train_until(lambda: robot.ui.session.preview.segmentation)
    assert (camera.center, camera.zoom, viewer.dims.range, viewer.layers.selection.active, ids.mode) == before
    assert objects_learned_from(robot) == [2]

    robot.outline(cells().labels == last.label)
    robot.press("N")
    robot.wait_until(lambda: objects_learned_from(robot) == [3] and on_disk(robot, "labels").max() == 3)
    robot.press("Z", control=True)
    robot.wait_until(lambda: objects_learned_from(robot) == [2] and on_disk(robot, "labels").max() == 2)
    robot.press("Z", control=True, shift=True)
    robot.wait_until(lambda: objects_learned_from(robot) == [3] and on_disk(robot, "labels").max() == 3)

    robot.viewer.layers.remove(ids)
    steps = len(robot.heard(Stepped))
    robot.wait_until(lambda: len(robot.heard(Stepped)) > steps)
    robot.press("N")
    assert np.asarray(viewer.layers["annotation"].data).max() == 3


def test_background_is_brushed_or_declared_by_box_or_plane_on_the_plane_in_view(open_robot):
    robot = annotating(open_robot, nuclei().raw, scale=(2, 0.5, 0.5), translate=(10, 5, -5))
    annotate, dims, known = robot.ui.annotate, robot.viewer.dims, robot.viewer.layers["background"]
    expected = np.zeros(nuclei().raw.shape, np.uint8)

    dims.set_current_step(0, 2)
    robot.click(annotate.complete_box)
    centre = robot.viewer.scene.camera.center
    robot.drag((10, 20), (30, 30), (40, 60))
    expected[2, 10:41, 20:61] = 1
    assert robot.viewer.scene.camera.center == centre
    assert not annotate.complete_box.isChecked()

    dims.set_current_step(0, 7)
    robot.wait_until(lambda: robot.ui.context.view.box.start[0] == 7)
    robot.click(annotate.complete_plane)
    expected[7] = 1
    np.testing.assert_array_equal(known.data, expected)

    dims.set_current_step(0, 9)
    robot.press("G")
    robot.drag((40, 40))
    robot.wait_until(lambda: on_disk(robot, "known")[9, 40, 40])
    robot.press("Z", control=True)
    robot.wait_until(lambda: np.array_equal(on_disk(robot, "known"), expected))
    assert not on_disk(robot, "labels").any()


def test_outlines_are_accepted_by_click_by_box_and_by_key(open_robot, trained):
    robot = annotating(open_robot, cells().raw, scale=(3, 3), translate=(100, 50))
    ui, ids = robot.ui, robot.viewer.layers["annotation"]
    assert "no outlines yet" in ui.annotate.accept.toolTip()
    ui.session.model.load(ModelFile(trained / "best.safetensors"))
    robot.see_all()
    robot.click(ui.annotate.accept)
    outlines = robot.viewer.layers["live outlines"].data
    pixel = tuple(map(round, middle_cells(1)[0].centroid))

    robot.drag(pixel)
    np.testing.assert_array_equal(np.asarray(ids.data) > 0, outlines == outlines[pixel])

    robot.drag((10, 10), (50, 50), (80, 90))
    accepted = np.asarray(ids.data)
    in_box = [r for r in regionprops(outlines) if (outlines[10:81, 10:91] == r.label).sum() > r.area / 2]
    assert {r.label for r in in_box} | {outlines[pixel]} == set(outlines[accepted > 0])
    assert len(np.unique(accepted)) - 1 == len(set(outlines[accepted > 0])) > 3

    robot.press("Z", control=True)
    np.testing.assert_array_equal(np.asarray(ids.data) > 0, outlines == outlines[pixel])
    robot.press("A", shift=True)
    np.testing.assert_array_equal(np.asarray(ids.data) > 0, outlines > 0)
    assert ui.session.data.paintings[0].pair.accepted >= set(np.unique(ids.data)[1:].tolist())


@pytest.mark.parametrize("are_blank", [False, True])
def test_existing_labels_are_the_start_and_their_file_is_left_alone(open_robot, tmp_path, are_blank):
    labels = cells().labels * (not are_blank)
    path = write_zarr(tmp_path / "labels.zarr", labels)
    raw = affseg.open_image(write_zarr(tmp_path / "raw.zarr", cells().raw))
    robot = open_robot(raw=raw, labels=affseg.open_labels(path))
    robot.start_annotating()
    robot.drag((50, 50))
    robot.wait_until(lambda: on_disk(robot, "labels")[50, 50] == labels.max() + 1)
    np.testing.assert_array_equal(on_disk(robot, "labels")[70:], labels[70:])
    np.testing.assert_array_equal(zarr.open_array(path), labels)
    assert on_disk(robot, "known").any() != are_blank


def test_a_finding_leads_to_its_place(open_robot):
    labels = cells().labels.copy()
    labels[150, 30] = 999
    robot = open_robot()
    robot.viewer.add_image(cells().raw, scale=(2, 2))
    robot.viewer.add_labels(labels, scale=(2, 2))
    annotate = robot.ui.annotate
    robot.click(annotate.checks.heading)
    finding, show = next(found for found in annotate.findings if found[0].kind == "specks")
    visited = set()
    for _ in finding.places:
        robot.click(show)
        visited.add(robot.viewer.scene.camera.center[-2:])
    assert (300, 60) in visited


def test_closing_the_panel_leaves_no_layer_on_which_strokes_would_be_lost(open_robot):
    robot = annotating(open_robot, cells().raw)
    robot.drag((50, 50))
    robot.viewer.window.remove_dock_widget(robot.panel)
    assert [layer.name for layer in robot.viewer.layers] == ["raw"]
    assert on_disk(robot, "labels")[50, 50] == 1


def test_the_lit_button_says_what_the_next_stroke_paints(open_robot):
    robot = annotating(open_robot, cells().raw)
    annotate, layers = robot.ui.annotate, robot.viewer.layers

    def lit():
        return [button.text() for button in (annotate.new_object, annotate.background) if button.isChecked()]

    assert lit() == ["New object"]
    for button in (annotate.new_object, annotate.background, annotate.background):
        robot.click(button)
        assert lit() == [button.text()]
    for mode, expected in (("erase", []), ("fill", ["Background"])):
        layers["background"].mode = mode
        assert lit() == expected
    layers.selection.active = layers["raw"]
    assert lit() == []
    layers.selection.active = layers["annotation"]
    layers["annotation"].mode = "polygon"
    assert lit() == ["New object"]
