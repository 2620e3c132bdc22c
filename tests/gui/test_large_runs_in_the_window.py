import contextlib
import threading

import numpy as np
import pandas as pd
import tifffile
from qtpy.QtWidgets import QFileDialog
from skimage.measure import regionprops

import affseg
from affseg.blockwise.plan import BLOCK
from affseg.blockwise.runner import SerialRunner
from affseg.gui.server_menu import CONTINUE, ServerMenu
from affseg.inference.blocks import MakeFragments
from affseg.store.curves import read_curves

from helpers import cells


def finest(layer):
    return np.asarray(layer.data[0] if layer.multiscale else layer.data)


def test_a_run_fills_in_goes_on_after_a_cancel_and_reopens_with_the_project(open_robot, project, tmp_path, monkeypatch):
    made, may_go_on, make = [], threading.Event(), MakeFragments.__call__

    def held_up(task, block):
        made.append(block.number)
        may_go_on.wait(60 if len(made) > 3 else 0)
        return make(task, block)

    monkeypatch.setitem(BLOCK, 2, (64, 64))
    monkeypatch.setattr(MakeFragments, "__call__", held_up)
    monkeypatch.setattr("affseg.gui.viewer.object_layers._MAX_AT_ONE_SCALE", 100)
    robot = open_robot(project, choices={})
    segment, layers = robot.ui.results, robot.viewer.layers
    robot.click(segment.whole)
    robot.wait_until(lambda: "left" in segment.progress.format())
    assert "of disk" in segment.note.text()
    robot.wait_until(lambda: "outlines" in layers and 0.05 < np.mean(finest(layers["outlines"]) > 0) < 0.5)
    robot.click(segment.cancel)
    may_go_on.set()
    robot.wait_until(lambda: "not finished" in segment.note.text())
    robot.close()

    robot = open_robot(project, choices={})
    segment = robot.ui.results
    robot.wait_until(lambda: "not finished" in segment.note.text())
    robot.click(segment.large.heading)
    robot.type(segment.large.out, str(tmp_path / "objects.zarr"))
    robot.click(segment.whole)
    robot.wait_until(lambda: "Saved" in robot.panel.message.text())
    assert (set(made), made.count(made[0])) == (set(range(9)), 1)
    objects = affseg.open_labels(tmp_path / "objects.zarr").read()
    assert affseg.evaluate(objects, cells().labels).ap50 > 0.5

    robot.choose_from_menu("New")
    robot.choose_from_menu(project.name)
    robot.wait_until(lambda: robot.ui.session.objects.result_here)
    np.testing.assert_array_equal(finest(robot.viewer.layers["outlines"]), objects)


def test_a_box_a_mask_and_a_folder_with_a_bad_file(open_robot, project, tmp_path, monkeypatch):
    robot = open_robot(project, choices={})
    segment, large = robot.ui.results, robot.ui.results.large
    robot.type(large.box, "left half")
    robot.click(segment.whole)
    assert "one range for each axis" in robot.panel.message.text()
    robot.viewer.add_labels((np.indices((192, 192))[1] < 100).astype(np.uint8), name="left")
    robot.type(large.box, "40:150, :")
    robot.pick(large.mask, "left")
    robot.pick(large.keep, "not kept")
    objects = robot.segment(segment.whole)
    assert (objects.shape, tuple(robot.viewer.layers["outlines"].translate)) == ((110, 192), (40, 0))
    assert objects[:, :100].any()
    assert not objects[:, 100:].any()
    assert robot.ui.session.results.current.outputs is None

    robot.type(large.box, "")
    robot.pick(large.mask, "(none)")
    assert robot.segment(segment.whole).shape == (192, 192)
    robot.wait_until(lambda: segment.stored.count() == 2)
    robot.pick(segment.stored, segment.stored.itemText(1))
    robot.wait_until(lambda: robot.viewer.layers["outlines"].data.shape == (110, 192))

    (folder := tmp_path / "pictures").mkdir()
    for seed in (0, 1):
        tifffile.imwrite(folder / f"well {seed}.tif", cells(seed).raw)
    (folder / "broken.tif").write_bytes(b"II*\0")
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(folder))
    robot.click(segment.folder)
    robot.wait_until(segment.batch.failures.isVisible)
    assert segment.batch.failures.body.toPlainText().startswith("broken: ")
    (place,) = tmp_path.glob("pictures-objects*")
    assert str(place) in segment.batch.summary.text()
    assert affseg.evaluate(place / "well 1.tif", cells(1).labels).ap50 > 0.5
    rows, counts = (pd.read_csv(place / name) for name in ("measurements.csv", "measurements-counts.csv"))
    assert counts["file"].tolist() == ["broken.tif", "well 0.tif", "well 1.tif"]
    for seed, (name, own) in enumerate(rows.groupby("file")):
        regions = regionprops(tifffile.imread(place / name), cells(seed).raw)
        np.testing.assert_allclose(own["mean_intensity_0"], [region.intensity_mean for region in regions], rtol=1e-5)
        assert counts["objects"][seed + 1] == len(regions)


def test_the_cluster_field_hands_the_blocks_to_its_scheduler(open_robot, project, monkeypatch):
    addresses = []

    def connected(address):
        addresses.append(address)
        return contextlib.nullcontext(SerialRunner())

    monkeypatch.setattr("affseg.blockwise.cluster.connected", connected)
    robot = open_robot(project, choices={})
    robot.type(robot.ui.results.large.scheduler, " mock://scheduler ")
    assert affseg.evaluate(robot.segment(), cells().labels).ap50 > 0.5
    assert addresses == ["mock://scheduler"]


def test_packing_following_the_copy_and_bringing_its_model_back(open_robot, project, tmp_path, monkeypatch):
    packed = tmp_path / "packed"
    monkeypatch.setattr(ServerMenu, "_ask_about_network", lambda _: CONTINUE)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(packed), ""))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(packed))
    robot = open_robot(project, choices={})
    robot.choose_from_menu("Pack project...")
    robot.wait_until(lambda: "affseg train" in robot.panel.message.text())

    robot.choose_from_menu("Open...")
    affseg.train(packed, steps=5, device="cpu")
    robot.wait_until(lambda: robot.plotted_steps()[-1:] == [205])
    robot.wait_until(lambda: "found" in robot.ui.training.verdict.text())

    robot.choose_from_menu(project.name)
    robot.choose_from_menu("Bring the model back...")
    robot.wait_until(lambda: "Now using" in robot.panel.message.text())
    assert robot.plotted_steps()[-1] == read_curves(project / "curves.csv")[-1].step == 205
