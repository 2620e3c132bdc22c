"""Counting by dots, by real clicks and keys."""

import numpy as np
import pandas as pd
from qtpy.QtWidgets import QFileDialog
from scipy.spatial.distance import cdist

from affseg import simulation
from affseg.store.snapshots import list_snapshots

SPOTS = simulation.spots((128, 128))
SMALL = {"network.width": 8, "network.depth": 2, "training.patch": (32, 32), "training.batch": 4}


def matches(points):
    """Whether nearly every spot has one of the `points`, and nearly every point a spot."""
    is_near = cdist(SPOTS.dots, points) <= 2
    return len(points) > 0 and min(is_near.any(0).mean(), is_near.any(1).mean()) > 0.85


def test_dots_in_one_box_count_the_whole_picture(open_robot, tmp_path, monkeypatch):
    robot = open_robot(choices=SMALL, learns=True)
    viewer, session = robot.viewer, robot.ui.session
    viewer.add_image(SPOTS.raw, name="raw", scale=(0.1, 0.1), translate=(30, -12))
    robot.ui.layers.settle()
    viewer.fit_to_view()
    clicked = SPOTS.dots[SPOTS.dots[:, 0] < 50].round()
    robot.canvas.setFocus()
    robot.press("D")
    for pixel in (*clicked, (100, 100), (101, 100)):
        robot.drag(pixel)
    robot.settle()
    assert sorted(viewer.layers["dots"].data.tolist()) == sorted(clicked.tolist())
    assert not session.training.is_running

    robot.use("Box is complete", (0, 0), (49, 127))
    robot.wait_until(lambda: matches(viewer.layers["dots"].data) and list_snapshots(session.project.snapshots))
    robot.stop_training()
    robot.click(robot.ui.results.counts.whole)
    robot.wait_until(lambda: not session.counting.is_live)
    shown = viewer.layers["dots"].data
    assert matches(shown)
    assert robot.ui.objects.count.text() == f"Count: {len(shown)} in this picture"
    assert np.median(viewer.layers["density"].data[tuple(SPOTS.dots.round().astype(int).T)]) > 0.2
    assert viewer.layers["density"].translate.tolist() == [30, -12]
    assert {layer.name for layer in viewer.layers} <= {"raw", "density", "dots", "guides", "outlines", "your labels"}
    assert viewer.layers.selection.active.name == "raw"

    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "found"), ""))
    robot.click(robot.ui.results.counts.save)
    robot.wait_until((tmp_path / "found.csv").exists)
    assert pd.read_csv(tmp_path / "found.csv")[["y", "x"]].to_numpy().tolist() == sorted(shown.tolist())

    robot.click(robot.ui.train.inspect)
    robot.wait_until(lambda: robot.ui.train.inspector.shown)
    assert robot.ui.train.inspector.channel.currentText() == "Density"

    viewer.layers.remove("dots")
    robot.canvas.setFocus()
    robot.press("Z", control=True)
    robot.settle()
    assert not session.data.can_learn_dots
    assert len(viewer.layers["dots"].data) >= len(clicked)
