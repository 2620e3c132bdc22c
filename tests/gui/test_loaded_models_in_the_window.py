"""A model from another project: it is kept, fine-tuned and packed."""

import shutil

import pytest
import tifffile
import torch
from qtpy.QtWidgets import QFileDialog, QMessageBox
from training.builders import same_tensors

import affseg
from affseg.analysis.measuring.tables import tabulate
from affseg.gui.server_menu import CONTINUE
from affseg.network.model import load_model
from affseg.pipelines.report import report_on
from affseg.progress import NO_MONITOR
from affseg.store.project import LoadedRecord, Project
from affseg.training.events import Started

from helpers import cells


def weights_of(path):
    return load_model(path, torch.device("cpu")).network.state_dict()


def report(robot, path):
    ui = robot.ui
    robot.wait_until(lambda: ui.session.objects.result_here and not ui.session.objects.is_busy)
    table = tabulate(ui.session.objects.result_here, {}, NO_MONITOR)
    report_on(table, None, ui.session.project, ui.session.model.trained, path)
    return path.read_text(encoding="utf-8")


def load(robot, path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    robot.choose_from_menu("Load a model...")
    robot.wait_until(lambda: robot.ui.session.model.imported_name and not robot.ui.session.model.import_job.is_running)


def test_a_loaded_model_is_kept_packed_and_fine_tuned(open_robot, trained, tmp_path, monkeypatch):
    lent = shutil.copyfile(trained / "best.safetensors", tmp_path / "lent.safetensors")
    tifffile.imwrite(tmp_path / "nuc.tif", cells().raw)
    robot = open_robot(choices={})
    robot.viewer.open(tmp_path / "nuc.tif")
    load(robot, lent, monkeypatch)
    robot.segment()
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: pytest.fail("There is nothing to pack."))
    robot.choose_from_menu("Pack project...")
    folder = robot.ui.session.project.folder
    robot.close()
    lent_weights = weights_of(lent)
    lent.unlink()

    robot = open_robot(choices={})
    robot.choose_from_menu(f"nuc · {folder.name}")
    ui = robot.ui
    robot.wait_until(ui.results.whole.isEnabled)
    assert ui.pictures.picture.currentText() == "nuc"
    robot.viewer.add_labels(cells().labels.copy())
    robot.wait_until(lambda: "starts from lent.safetensors" in ui.train.outlook.text())

    def go_on(box):
        assert "lent.safetensors" in box.informativeText()
        next(button for button in box.buttons() if button.text() == CONTINUE).click()

    monkeypatch.setattr(QMessageBox, "exec", go_on)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "packed"), ""))
    robot.choose_from_menu("Pack project...")
    robot.wait_until(lambda: "affseg train" in robot.panel.message.text())
    assert "(0." not in robot.panel.message.text()
    on_server = affseg.train(tmp_path / "packed", steps=1, device="cpu")
    assert affseg.evaluate(affseg.segment(on_server, cells().raw), cells().labels).ap50 > 0.5

    started = []
    ui.session.training.job.on(Started, started.append)
    robot.train_until(lambda: started)
    robot.stop_training()
    assert ui.session.model.source.get().own_model.info.started_from == on_server.info.started_from is not None
    assert (Project(folder).manifest.loaded, ui.train.outlook.text()) == (None, "")
    assert "The model was loaded from the file lent.safetensors" in report(robot, tmp_path / "before.html")
    robot.segment()
    assert "of a model that was loaded from the file lent.safetensors" in report(robot, tmp_path / "after.html")

    robot.choose_from_menu("New")
    robot.panel.open_project(folder)
    ui = robot.ui
    robot.wait_until(lambda: ui.session.model.trained)
    robot.choose_from_menu("Start training over")
    robot.wait_until(lambda: "Back to lent.safetensors" in robot.panel.message.text() and ui.results.whole.isEnabled())
    assert same_tensors(ui.session.model.source.get().own_model.network.state_dict(), lent_weights)
    assert Project(folder).manifest.loaded == LoadedRecord(name="lent.safetensors", is_start=True)
    assert "starts from lent.safetensors" in ui.train.outlook.text()


def test_beside_the_projects_own_network_the_panel_says_what_train_will_do(open_robot, project, trained, monkeypatch):
    robot = open_robot(project, choices={})
    robot.wait_until(lambda: robot.ui.session.model.trained)
    load(robot, trained / "best.safetensors", monkeypatch)
    robot.choose_from_menu("New")
    robot.choose_from_menu(project.name)
    train = robot.ui.train
    robot.wait_until(lambda: "continues this project's own network" in train.outlook.text())
    robot.choose_from_menu("Start training over")
    assert "fine-tunes" in train.outlook.text()
    robot.pick(train.start, "nothing")
    assert "a new network from nothing" in train.outlook.text()
    assert robot.ui.results.whole.isEnabled()
