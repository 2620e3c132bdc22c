"""Starting from what is known, and classes per voxel, by real clicks."""

from unittest import mock

import numpy as np
from training.builders import dense
from training.projects import marked_project

from affseg.annotation.voxel_classes import ClassLabels
from affseg.store.project import Project
from affseg.training.events import Started, Stepped

from helpers import TINY

SMALL = TINY | {"training.patch": (32, 32), "snapshots.interval": 100, "validation.interval": 10_000}


def test_an_earlier_model_is_offered_as_the_start(open_robot, trained):
    pair = dense()
    robot = open_robot(raw=pair.raw, labels=pair.labels, choices={k: v for k, v in SMALL.items() if "width" not in k})
    start = robot.ui.train.start
    with mock.patch("qtpy.QtWidgets.QFileDialog.getOpenFileName", return_value=(str(trained / "best.safetensors"), "")):
        robot.pick(start, "another model...")
    robot.train_until(lambda: robot.heard(Started))
    assert robot.heard(Started)[0].settings.network.width == 12
    assert "17 of 17 layers fit" in robot.panel.message.text()
    assert not start.isEnabled()


def test_classes_are_marked_while_it_trains_and_are_predicted_scored_and_saved(open_robot, tmp_path):
    painting, _ = marked_project(project := tmp_path / "project")
    robot = open_robot(project, choices=SMALL)
    fold, layers = robot.ui.teach.voxel_classes, robot.viewer.layers
    robot.click(fold.heading)
    robot.train_until(lambda: robot.heard(Stepped))
    assert len(layers["class clicks"].data) == 64
    robot.type(fold.name, "new")
    robot.click(fold.brush)
    robot.drag((64, 20), (64, 60))
    robot.click(fold.click)
    robot.drag((128, 128))
    robot.click(fold.live)
    robot.wait_until(lambda: "new" in layers["predicted classes"].metadata.get("classes", {}).values())
    assert layers.selection.active is layers["class clicks"]
    layers["class clicks"].selected_data = {0}
    layers["class clicks"].remove_selected()
    robot.stop_training()
    assert (fold.matrix.rowCount(), fold.scores.text().startswith("Overlap")) == (4, True)
    robot.click(fold.whole)
    robot.wait_until(lambda: not robot.ui.session.preview.classes_job.is_running)
    assert (layers["predicted classes"].data.shape, layers["predicted classes"].data.min() > 0) == ((256, 256), True)
    robot.close()

    codes = ClassLabels(Project(project)).marks_on(painting.pair).read_codes(painting.pair.raw.box, 0)
    np.testing.assert_array_equal(codes[[64, 128, 16, 16, 16], [40, 128, 16, 48, 80]], [4, 4, -1, 2, 3])
