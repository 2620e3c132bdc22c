import shutil

import numpy as np
import pytest
import zarr
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QFileDialog
from scipy import ndimage

import affseg
from affseg.settings.choices import read_settings_file
from affseg.training.events import Budget

from helpers import TINY, cells, write_zarr

LEFT = Qt.MouseButton.LeftButton
OFFSET, TITLE = (0, -7), "Affinity 7 px left"


def target_affinity(labels):
    """Of `OFFSET`, between objects that are eroded by a pixel. NaN where the neighbour is outside."""
    eroded = sum(n * ndimage.binary_erosion(labels == n, border_value=1) for n in np.unique(labels).tolist())
    target = np.full(labels.shape, np.nan)
    target[:, 7:] = (eroded[:, 7:] == eroded[:, :-7]) & (eroded[:, 7:] > 0)
    return target


def train_for(robot, steps):
    robot.ui.session.settings.set_budget(Budget(steps=steps))
    robot.train_until(lambda: not robot.ui.session.training.is_running)


def click_curves_at(robot, step):
    plot = robot.ui.train.plot
    point = plot.mapFromScene(plot.own.loss.getViewBox().mapViewToScene(QPointF(step, 0.1)))
    QTest.mouseClick(plot.viewport(), LEFT, pos=point)


def test_an_earlier_snapshot_shows_the_labels_and_the_weights_of_its_step(open_robot, tmp_path):
    zarr.open_group(tmp_path / "cells.zarr", zarr_format=2)
    for name, array in (("raw", cells().raw), ("labels", cells().labels)):
        write_zarr(tmp_path / "cells.zarr" / name, array, resolution=[4, 4], offset=[40, 80])
    robot = open_robot(choices=TINY | {"snapshots.interval": 1000, "targets.long_offsets": ((-5, 0), OFFSET)})
    viewer, page, session = robot.viewer, robot.ui.train, robot.ui.session
    viewer.open(tmp_path / "cells.zarr", plugin="napari-affseg")
    train_for(robot, 16)
    earlier = shutil.copy(session.project.model_path, tmp_path / "earlier.safetensors")
    robot.click(page.inspect)
    inspector, names = page.inspector, {layer.name for layer in viewer.layers}
    train_for(robot, 8)
    robot.wait_until(lambda: inspector.shown and inspector.shown.step == 24)
    assert {layer.name for layer in viewer.layers} - names <= {"outlines", "guides"}

    robot.pick(inspector.places, "Held back 1")
    robot.pick(inspector.channel, TITLE)
    while inspector.steps.value() > session.inspection.steps.index(16):
        QTest.keyClick(inspector.steps, Qt.Key.Key_Left)
    robot.wait_until(lambda: (inspector.shown.step, inspector.shown.place.kind) == (16, "held back"))
    robot.click(inspector.open_layers)

    box, target = inspector.shown.place.box, target_affinity(cells().labels)
    predicted = affseg.predict(earlier, tmp_path / "cells.zarr" / "raw", device="cpu").read()[3].astype(float)
    predicted /= 255 if predicted.max() > 1 else 1
    for name, whole in {"prediction": predicted, "target": target, "difference": predicted - target}.items():
        layer = viewer.layers[f"{name}, step 16"]
        np.testing.assert_allclose(layer.data, whole[box.slices], atol=3e-3)
        np.testing.assert_allclose(layer.data_to_world((0, 0)), (40, 80) + 4 * np.array(box.start))
        assert (layer.metadata["offsets"], layer.visible) == ([list(OFFSET)], name == "prediction")

    grid, pixel = inspector.grid, (20, 24)
    plain = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier, Qt.ScrollPhase.NoScrollPhase, False
    held, apart = grid.position_of(0, (16, 16)), grid.position_of(2, (17, 16)) - grid.position_of(2, (16, 16))
    QApplication.sendEvent(grid, QWheelEvent(held, held, QPoint(), QPoint(0, 120), *plain))
    assert (grid.position_of(2, (17, 16)) - grid.position_of(2, (16, 16))).y() == pytest.approx(1.25 * apart.y())
    QTest.mouseClick(grid, LEFT, pos=grid.position_of(2, pixel).toPoint())
    y, x = np.add(pixel, box.start)
    assert (grid.pixel, inspector.readout.text().partition(":")[0]) == (pixel, f"y {y}, x {x}")
    shown = [float(panel.describe(pixel)) for panel in grid.panels[1:4]]
    assert shown == pytest.approx([target[y, x], predicted[y, x], predicted[y, x] - target[y, x]], abs=0.01)

    click_curves_at(robot, 60)
    robot.wait_until(lambda: "prediction, step 24" in viewer.layers)
    robot.pick(inspector.places, "Learned from 1")
    robot.wait_until(lambda: inspector.open_layers.text() == "As layers")
    robot.pick(inspector.subject, "Augmented batch")
    robot.wait_until(lambda: inspector.shown.place is None)
    assert np.isnan(grid.panels[1].values[0, :, :7]).all()

    robot.see_all()
    robot.pick(page.output.channel, TITLE)
    robot.pick(page.output.kind, "target")
    robot.wait_until(lambda: f"{TITLE}, target" in viewer.layers)
    np.testing.assert_array_equal(viewer.layers[f"{TITLE}, target"].data, target)
    assert not any("step" in layer.name for layer in viewer.layers)
    viewer.layers.remove(f"{TITLE}, target")
    robot.wait_until(lambda: page.output.channel.value is None)
    assert not robot.panel.message.text()


def test_a_reopened_project_is_searched_and_other_settings_make_a_run_to_go_back_from(
    open_robot, project, tmp_path, monkeypatch
):
    robot = open_robot(project, choices={})
    page, session = robot.ui.train, robot.ui.session
    robot.wait_until(lambda: session.model.trained)
    robot.click(page.inspect)
    least = page.minimumSizeHint()
    assert (least.width() <= 350, least.height() <= 430) == (True, True)
    robot.pick(page.inspector.subject, "Highest losses")
    robot.wait_until(lambda: page.inspector.shown)
    robot.pick(page.inspector.places, page.inspector.places.itemText(1))
    assert tuple(robot.viewer.scene.camera.center[-2:]) == session.inspection.high_losses.places[1].voxel

    # To the window, a training that it has not started is another process's.
    robot.pick(page.inspector.subject, "Same places")
    affseg.train(project, steps=2, device="cpu", settings={"snapshots.interval": 1000})
    robot.wait_until(lambda: page.inspector.step_label.text() == "Step 202, newest")
    robot.wait_until(lambda: page.plot.own.loss.xData[-1] == 202)

    robot.click(page.open_settings)
    dialog = page.settings
    robot.wait_until(lambda: dialog.plan)
    wide = dialog.plan.parameters
    dialog.forms["network"].fields["network.width"].value = 4
    QTest.keyClick(dialog.forms["augment"].fields["augment.mirror_strength"].slider, Qt.Key.Key_PageDown)
    robot.wait_until(lambda: dialog.plan.settings.augment.mirror_strength == 0.45 and dialog.plan.parameters < wide)
    assert "starts a new run" in page.outlook.text()
    for tab in (1, 0):
        dialog.tabs.setCurrentIndex(tab)
        dialog.repaint()

    file = tmp_path / "settings.toml"
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(file), ""))
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(file), ""))
    robot.click(dialog.save)
    chosen = session.settings.choices
    robot.click(dialog.forms["network"].reset)
    assert read_settings_file(file) == chosen != session.settings.choices
    robot.click(dialog.load)
    file.write_text("[network]\nwidht = 3\n")
    robot.click(dialog.load)
    assert (session.settings.choices, "network.width" in dialog.message.text()) == (chosen, True)
    dialog.close()

    train_for(robot, 2)
    robot.click(page.open_runs)
    runs = page.runs
    robot.wait_until(lambda: "Run 1 is best" in runs.summary.text())
    table = {
        runs.table.verticalHeaderItem(row).text(): [runs.table.item(row, column).text() for column in (0, 1)]
        for row in range(runs.table.rowCount())
    }
    assert (table["Width of the first level"], table["Mirror, chance"]) == (
        ["12 feature maps", "4 feature maps"],
        ["50%", "45%"],
    )
    assert [curves.loss.xData[-1] for curves in runs.plot.overlaid] == [202, 2]
    robot.click(runs.go_back)
    robot.wait_until(lambda: session.model.source.settings.network.width == 12)
    assert (page.plot.own.loss.xData[-1], page.outlook.text()) == (202, "")
