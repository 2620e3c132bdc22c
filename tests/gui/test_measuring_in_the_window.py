import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog
from skimage import measure

from affseg.gui.measure.overlays import CHOSEN, COLOURS
from affseg.gui.measure.truth import LAYER

from helpers import cells

LEFT = Qt.MouseButton.LeftButton


def shown(table, name):
    model, column = table.model(), table.names.index(name)
    return [model.index(line, column).data() for line in range(model.rowCount())]


def click_title(table, name):
    header = table.horizontalHeader()
    middle = header.sectionViewportPosition(table.names.index(name)) + 20
    QTest.mouseClick(header.viewport(), LEFT, pos=QPoint(middle, 5))


def click_line(table, line):
    QTest.mouseClick(table.viewport(), LEFT, pos=table.visualRect(table.model().index(line, 0)).center())


def measured(robot):
    row = robot.ui.results.measure
    robot.wait_until(lambda: row.dock.save.isEnabled() and not robot.ui.session.objects.is_busy)
    robot.wait_until(lambda: robot.ui.session.measurements.is_current)
    return robot.ui.session.measurements.table.rows


@pytest.fixture
def save_as(monkeypatch):
    def click_and_name(robot, button, path):
        monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path.with_suffix("")), ""))
        robot.click(button)
        robot.wait_until(lambda: str(path) in robot.panel.message.text())
        return path

    return click_and_name


def test_any_labels_layer_is_measured_sorted_linked_coloured_and_saved(open_robot, save_as, tmp_path):
    ids, first = np.zeros((60, 80), np.uint64), 2**63
    ids[5:15, 5:15], ids[30:50, 40:70], ids[5:9, 60:64] = first + 1, first + 2, first + 3
    robot, style = open_robot(), {"scale": (0.5, 0.5), "units": "um"}
    viewer, outputs = robot.viewer, robot.ui.context.outputs
    viewer.add_image(np.full(ids.shape, 3.0), name="raw", **style)
    viewer.add_image(np.where(ids == first + 2, 70.0, 10), name="=GFP", blending="additive", **style)
    layer = viewer.add_labels(ids, name="theirs", **style)
    robot.ui.layers.settle()
    robot.click(robot.ui.results.measure.measure)
    dock = robot.ui.results.measure.dock
    assert measured(robot)["area"].tolist() == [25, 150, 4]

    dock.intensities.menu().aboutToShow.emit()
    next(action for action in dock.intensities.menu().actions() if not action.isChecked()).trigger()
    assert measured(robot)[["mean_intensity_raw", "max_intensity_=GFP"]].to_numpy().tolist() == [
        [3, 10],
        [3, 70],
        [3, 10],
    ]

    click_title(dock.table, "area")
    click_title(dock.table, "area")
    assert shown(dock.table, "id") == [str(first + n) for n in (2, 1, 3)]
    click_line(dock.table, 0)
    assert viewer.scene.camera.center[-2:] == pytest.approx((20, 27), abs=0.5)
    assert [outputs.get(CHOSEN).get_value(place, world=True) for place in ((15, 20), (14.5, 20))] == [1, 0]
    viewer.fit_to_view()
    robot.drag((7, 62))
    assert dock.table.currentIndex().row() == 2

    robot.click(dock.colour)
    numbers = np.asarray(outputs.get(COLOURS).data)
    assert 0 == numbers[0, 0] < numbers[7, 62] <= numbers[10, 10] < numbers[40, 50]

    layer.brush_size = 1
    layer.paint((55, 5), 9)
    robot.wait_until(lambda: len(shown(dock.table, "id")) == 4)
    assert shown(dock.table, "id")[dock.table.currentIndex().row()] == str(first + 3)
    layer.undo()
    saved = pd.read_csv(save_as(robot, dock.save, tmp_path / "table.csv"))
    assert (saved["id"].tolist(), set(saved["unit"])) == ([first + n for n in (1, 2, 3)], {"micrometer"})

    viewer.layers.remove(layer)
    robot.wait_until(lambda: outputs.get(COLOURS) is None and not dock.table.names)
    assert not robot.ui.results.measure.measure.isEnabled()


def test_the_table_the_comparison_and_the_report_follow_the_corrections(open_robot, project, save_as, tmp_path):
    robot = open_robot(project, choices={})
    row, outputs = robot.ui.results.measure, robot.ui.context.outputs
    objects = robot.segment()
    robot.click(row.measure)
    rows = measured(robot)
    assert rows["area"].tolist() == [region.area for region in measure.regionprops(objects)]
    robot.click(row.truth.heading)
    robot.wait(0.1)
    robot.click(row.truth.compare)
    robot.wait_until(lambda: row.truth.compared)
    correct = row.truth.compared.matches.scores.found
    assert f" {correct} correct" in next(iter(row.truth.legend.values())).text()

    is_correct = np.asarray(outputs.get(LAYER).data) == 1
    assert not is_correct[cells().labels == 0].any()
    lost = int(np.bincount(objects[is_correct]).argmax())
    robot.ui.session.gestures.reject(0, tuple(np.argwhere(objects == lost)[0].tolist()))
    robot.wait_until(lambda: str(lost) not in shown(row.dock.table, "id"))
    robot.wait_until(lambda: row.truth.compared.matches.scores.found == correct - 1)

    page = save_as(robot, row.report, tmp_path / "report.html").read_text(encoding="utf-8")
    for words in (
        "1 object was deleted",
        f"{len(rows) - 1} objects were measured",
        f"{correct - 1} correct",
        "Loss, by",
    ):
        assert words in page

    click_line(row.dock.table, 0)
    robot.viewer.window.remove_dock_widget(row.dock)
    assert outputs.get(CHOSEN) is None
    robot.click(row.measure)
    assert len(measured(robot)) == len(rows) - 1
