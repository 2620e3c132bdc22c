"""The tools of the Teach page, by real clicks and keys."""

import numpy as np
import pytest
import zarr
from fake_results import same_objects
from qtpy.QtCore import QEvent, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication
from skimage.measure import regionprops

import affseg
from affseg.session.model import ModelFile
from affseg.training.events import LabelsRead

from helpers import cells, nuclei, write_zarr


def middle_cells(count):
    """The regions of the cells that are nearest to the middle of `cells()`."""
    regions = sorted(regionprops(cells().labels), key=lambda region: np.abs(np.subtract(region.centroid, 96)).sum())
    return regions[:count]


def on_disk(robot, name="labels"):
    return affseg.open_labels(robot.ui.session.data.current.painting.folder / name).read()


def objects_learned_from(robot):
    return [event.objects for event in robot.heard(LabelsRead)][-1:]


def overlap(first, second):
    return (first & second).sum() / (first | second).sum()


def test_drawing_starts_training_and_its_undoing_reaches_the_disk_and_the_trainer(open_robot):
    robot = open_robot(learns=True)
    viewer = robot.viewer
    viewer.add_image(cells().raw, name="raw", scale=(0.5, 0.5), translate=(30, -12))
    robot.ui.layers.settle()
    before = viewer.scene.camera.center, viewer.scene.camera.zoom, viewer.dims.range, viewer.layers.selection.active
    regions = middle_cells(3)
    for region in regions:
        robot.draw_around(cells().labels == region.label)
    assert overlap(robot.painted() == 2, cells().labels == regions[1].label) > 0.7
    assert np.array_equal(np.asarray(viewer.layers["your labels"].data) > 1, robot.painted() > 0)
    robot.wait_until(lambda: objects_learned_from(robot) == [3] and robot.ui.session.objects.shown)
    camera = viewer.scene.camera
    assert (camera.center, camera.zoom, viewer.dims.range, viewer.layers.selection.active) == before

    robot.press("Z", control=True)
    robot.wait_until(lambda: objects_learned_from(robot) == [2] and on_disk(robot).max() == 2)
    viewer.layers.selection.active = viewer.layers["outlines"]
    viewer.layers.remove("your labels")
    robot.press("Z", control=True, shift=True)
    robot.wait_until(lambda: objects_learned_from(robot) == [3] and on_disk(robot).max() == 3)
    assert np.asarray(viewer.layers["your labels"].data).any()

    robot.close_panel()
    assert [layer.name for layer in viewer.layers] == ["raw"]


def test_keys_choose_tools_which_act_on_the_plane_in_view_and_yield_to_napari(open_robot):
    robot = open_robot()
    viewer, tools = robot.viewer, robot.ui.teach.tools
    viewer.add_image(nuclei().raw, scale=(2, 0.5, 0.5), translate=(10, 5, -5))
    robot.ui.layers.settle()
    expected = np.zeros(nuclei().raw.shape, bool)

    viewer.dims.set_current_step(0, 2)
    robot.canvas.setFocus()
    robot.press("C")
    centre = viewer.scene.camera.center
    robot.drag((10, 20), (30, 30), (40, 60))
    expected[2, 10:41, 20:61] = True
    assert viewer.scene.camera.center == centre

    viewer.dims.set_current_step(0, 9)
    robot.press("G")
    assert [name for name, button in tools.buttons.items() if button.isChecked()] == ["Background"]
    robot.drag((40, 40))
    robot.settle()
    robot.wait_until(lambda: on_disk(robot, "known")[9, 40, 40])
    robot.press("Z", control=True)
    robot.wait_until(lambda: np.array_equal(on_disk(robot, "known") > 0, expected))

    robot.press("X")
    robot.drag((10, 20), (30, 30), (40, 60))
    assert viewer.scene.camera.center != centre
    viewer.add_points(ndim=3).mode = "add"
    assert tools.tool is None


def test_live_outlines_are_corrected_by_each_tool_and_stay_so(open_robot, trained):
    robot = open_robot()
    robot.viewer.add_image(cells().raw, scale=(3, 3), translate=(100, 50))
    robot.ui.session.model.load(ModelFile(trained / "best.safetensors"))
    robot.see_all()
    predicted = robot.outlines()
    regions = middle_cells(5)
    right, wrong, one, other, missed = (tuple(map(round, region.centroid)) for region in regions)

    robot.use("Right", right)
    np.testing.assert_array_equal(robot.painted() > 0, predicted == predicted[right])
    robot.use("Not an object", wrong)
    robot.use("Not an object", missed)
    robot.use("Merge", one)
    robot.use("Merge", other)
    top, left, bottom, far = regions[4].bbox
    robot.use("Outline", (top, left), (bottom, far))
    shown = robot.outlines()
    assert overlap(shown == shown[missed], cells().labels == regions[4].label) > 0.6
    robot.use("Outline", (missed[0], missed[1] + 6), shift=True)
    assert robot.painted()[missed] != robot.painted()[missed[0], missed[1] + 6] == 0

    for labels in (robot.outlines(), robot.segment()):
        assert (labels[wrong], labels[one]) == (0, labels[other])
        np.testing.assert_array_equal(labels == labels[right], predicted == predicted[right])
    for _ in range(6):
        robot.press("Z", control=True)
    robot.settle()
    assert same_objects(robot.outlines(), robot.ui.session.results.current.objects.read())
    assert robot.ui.session.data.training == []


@pytest.mark.parametrize("are_blank", [False, True])
def test_existing_labels_are_the_start_and_their_file_is_left_alone(open_robot, tmp_path, are_blank):
    labels = cells().labels * (not are_blank)
    path = write_zarr(tmp_path / "labels.zarr", labels)
    raw = affseg.open_image(write_zarr(tmp_path / "raw.zarr", cells().raw))
    robot = open_robot(raw=raw, labels=affseg.open_labels(path))
    robot.use("Brush", (50, 50), (50, 60))
    robot.wait_until(lambda: on_disk(robot)[50, 60] == (labels[50, 50] or 1))
    np.testing.assert_array_equal(on_disk(robot)[70:], labels[70:])
    np.testing.assert_array_equal(zarr.open_array(path), labels)
    assert [layer.name for layer in robot.viewer.layers if layer.visible][:2] == ["raw", "your labels"]


def test_a_finding_leads_to_its_place(open_robot):
    labels = cells().labels.copy()
    labels[150, 30] = 999
    robot = open_robot()
    robot.viewer.add_image(cells().raw, scale=(2, 2))
    robot.viewer.add_labels(labels, scale=(2, 2))
    checks = robot.ui.teach.checks
    robot.click(checks.fold.heading)
    finding, show = next(found for found in checks.findings if found[0].kind == "specks")
    visited = set()
    for _ in finding.places:
        robot.click(show)
        visited.add(robot.viewer.scene.camera.center[-2:])
    assert (300, 60) in visited


def test_the_brush_follows_the_mouse_at_its_true_size_without_changing_a_layer(open_robot):
    robot = open_robot()
    robot.viewer.add_image(np.zeros((100, 100), np.uint8), name="raw", scale=(0.5, 0.5))
    robot.take_up("Brush")
    robot.ui.teach.tools.brush_width.setValue(20)
    changes = []
    robot.ui.context.listen_to_each_layer(lambda event: event.type == "data" and changes.append(event))

    def bright_extent():
        robot.wait(0.1)
        corner = robot.canvas.mapTo(robot.window, robot.canvas.rect().topLeft())
        canvas = robot.screenshot()[corner.y() :, corner.x() :][: robot.canvas.height(), : robot.canvas.width()]
        y, x = np.nonzero(canvas.min(2) > 128)
        return [(y.min(), x.min()), (y.max(), x.max())] if len(y) else None

    for pixel, height in (((30, 60), 100), ((50, 50), 50)):
        robot.look_at((50, 50), height)
        robot.move_to(pixel)
        corners = [robot.on_canvas(np.add(pixel, reach)) for reach in (-10, 10)]
        np.testing.assert_allclose(bright_extent(), [(point.y(), point.x()) for point in corners], atol=3)
    assert not changes
    QApplication.sendEvent(robot.canvas, QEvent(QEvent.Type.Leave))
    assert bright_extent() is None
    robot.move_to((50, 50))
    robot.click(robot.ui.teach.tools.buttons["Brush"])
    assert bright_extent() is None


def test_space_moves_the_picture_and_escape_gives_a_stroke_up(open_robot):
    robot = open_robot()
    robot.viewer.add_image(cells().raw, name="raw")
    robot.take_up("Brush")
    robot.ui.teach.tools.buttons["Brush"].setFocus()
    robot.move_to((50, 50))
    before = robot.viewer.scene.camera.center
    QTest.keyPress(QApplication.focusWidget(), Qt.Key.Key_Space)
    with robot.holding_mouse((50, 50), (60, 70), (80, 90)):
        pass
    QTest.keyRelease(QApplication.focusWidget(), Qt.Key.Key_Space)
    assert robot.viewer.scene.camera.center != before

    with robot.holding_mouse((50, 50), (60, 70), (80, 90)):
        drawn, start = robot.ui.pointer.sketch.lines.elementAt(0), robot.on_canvas((50, 50))
        assert (drawn.x, drawn.y) == pytest.approx((start.x(), start.y()), abs=1)
        robot.press("Escape")
    robot.settle()
    assert robot.ui.pointer.sketch.lines.isEmpty()
    assert robot.ui.session.data.current.painting is None


def test_a_stroke_stays_on_its_pixels_when_the_view_is_zoomed_midway(open_robot):
    robot = open_robot()
    robot.viewer.add_image(cells().raw, name="raw")
    robot.take_up("Brush")
    with robot.holding_mouse((80, 70), (90, 80)):
        before = robot.on_canvas((80, 70))
        robot.look_at((96, 96), 100)
        robot.drag_on_to((100, 110))
        drawn, start = robot.ui.pointer.sketch.lines.elementAt(0), robot.on_canvas((80, 70))
        assert (start - before).manhattanLength() > 20
        assert (drawn.x, drawn.y) == pytest.approx((start.x(), start.y()), abs=2)


def test_no_outlines_are_promised_for_a_picture_that_the_model_cannot_read(open_robot, project):
    robot = open_robot(project)
    robot.viewer.add_image(nuclei().raw, name="volume")
    robot.wait_until(lambda: "The model is for 2D" in robot.panel.message.text())
    assert robot.ui.objects.count.text() == ""
