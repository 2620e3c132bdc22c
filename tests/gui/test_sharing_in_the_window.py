import numpy as np
import pytest
from exchange.foreign_packages import OFFSETS, affinities_of, same_objects, tiles, torch_em_files, write_zip
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog, QLineEdit

import affseg
from affseg.gui.model_menu import QuestionDialog

from helpers import cells, write_zarr

LABELS = tiles((96, 120), gap=18)


def question_of(robot):
    def shown():
        return [question for question in robot.panel.findChildren(QuestionDialog) if question.isVisible()]

    robot.wait_until(shown)
    return shown()[0]


def test_the_exported_model_segments_as_the_window_does(open_robot, project, tmp_path, monkeypatch):
    robot = open_robot(project, choices={"segment.threshold": 0.93})
    robot.wait_until(lambda: robot.ui.session.model.is_ready)
    monkeypatch.setattr(
        QFileDialog, "getSaveFileName", lambda *asked: (str(tmp_path / "cells"), asked[3].split(";;")[1])
    )
    robot.choose_from_menu("Export the model...")
    robot.wait_until(lambda: "Exported" in robot.panel.message.text())
    shown = robot.segment()
    assert same_objects(affseg.segment(tmp_path / "cells.zip", cells().raw).read(), shown)


def test_a_strangers_package_asks_for_trust_and_for_offsets(open_robot, tmp_path, monkeypatch):
    path = write_zip(tmp_path / "stranger.zip", torch_em_files("torchscript", config={}))
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    robot = open_robot()
    robot.viewer.add_image(LABELS)
    robot.choose_from_menu("Load a model...")
    QTest.keyClick(question_of(robot), Qt.Key.Key_Return)
    assert not robot.ui.session.model.import_job.is_running
    assert not robot.ui.session.model.is_ready

    robot.choose_from_menu("Load a model...")
    question_of(robot).yes.click()
    offsets = (question := question_of(robot)).findChild(QLineEdit)
    robot.type(offsets, "up and left")
    assert "cannot be used" in question.fault.text()
    robot.type(offsets, f"foreground {str(OFFSETS)[1:-1]}")
    robot.see_all()
    assert same_objects(robot.segment(), LABELS)
    robot.viewer.add_labels(LABELS.copy())
    robot.wait_until(lambda: "a new network from nothing" in robot.ui.train.outlook.text())

    folder = robot.ui.session.project.folder
    robot.choose_from_menu("New")
    robot.choose_from_menu(folder.name)
    assert "program code" in question_of(robot).text.text()
    assert not robot.ui.session.model.is_ready


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_layer_of_affinities_becomes_a_result_that_can_be_corrected(open_robot, tmp_path, is_alone):
    offsets = [[1, 0], [0, 1], [3, 0], [0, 3], [5, 0], [0, 5]]
    values, robot = 255 * (1 - affinities_of(LABELS, offsets)), open_robot()
    fold = robot.ui.results.affinities
    if is_alone:
        robot.viewer.add_image(values, metadata={"offsets": offsets})
    else:
        robot.viewer.add_image(LABELS, name="raw")
        robot.ui.pictures.opener.open([write_zarr(tmp_path / "affs.zarr", values, neighborhood=offsets)])
    robot.click(fold.heading)
    robot.wait_until(lambda: fold.fields.offsets.text().startswith("(1, 0), (0, 1)"))
    assert same_objects(np.squeeze(robot.segment(fold.run)), LABELS)
    robot.wait_until(lambda: robot.ui.session.objects.result)
    assert robot.ui.session.objects.result.count == len(np.unique(LABELS)) - 1
