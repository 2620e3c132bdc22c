import shutil

import numpy as np
from qtpy.QtWidgets import QFileDialog

import affseg
from affseg.store.curves import read_curves

from helpers import cells, write_zarr


def names(robot):
    return [layer.name for layer in robot.viewer.layers]


def painted_project(open_robot, folder):
    robot = open_robot(folder / "project", raw=affseg.open_image(write_zarr(folder / "raw.zarr", cells().raw)))
    robot.dab((50, 50))
    return robot


def test_opening_a_project_brings_back_its_layers_settings_curves_and_model(open_robot, project, monkeypatch):
    robot = open_robot()
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(project))
    robot.choose_from_menu("Open...")
    ui = robot.ui
    robot.see_all()
    np.testing.assert_array_equal(ui.context.reference.layer.data, cells().raw)
    np.testing.assert_array_equal(ui.session.data.current.pair.labels.read(), cells().labels)
    assert ui.train.settings.forms["network"].fields["network.width"].value == 12
    assert robot.plotted_steps()[-1] == read_curves(project / "curves.csv")[-1].step
    assert affseg.evaluate(robot.viewer.layers["outlines"].data, cells().labels).ap50 > 0.5

    robot.choose_from_menu("Start training over")
    robot.wait(0.2)
    assert not robot.outlines().any()
    assert not ui.results.whole.isEnabled()


def test_an_unnamed_project_is_saved_listed_and_can_be_given_a_folder(open_robot, tmp_path, monkeypatch):
    robot = open_robot()
    robot.viewer.add_image(cells().raw, name="mine")
    robot.dab((50, 50))
    first = robot.ui.session.project.folder
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "named"), ""))
    robot.choose_from_menu("Save as...")
    robot.wait_until(lambda: robot.ui.session.project.folder == tmp_path / "named")
    assert robot.window.isEnabled()
    assert [layer.name for layer in robot.viewer.layers if layer.visible] == ["mine [1]", "your labels"]
    robot.dab((120, 120))
    assert robot.painted()[[50, 120], [50, 120]].tolist() == [1, 2]
    robot.close()

    again = open_robot()
    again.choose_from_menu(f"mine · {first.name}")
    np.testing.assert_array_equal(again.viewer.layers["mine"].data, cells().raw)
    assert again.painted()[[50, 120], [50, 120]].tolist() == [1, 0]


def test_a_moved_project_asks_for_the_raw_data_that_it_cannot_find(open_robot, tmp_path, monkeypatch):
    painted_project(open_robot, tmp_path / "old").close()
    moved = shutil.move(tmp_path / "old" / "project", tmp_path / "moved")
    raw = shutil.move(tmp_path / "old" / "raw.zarr", tmp_path / "renamed.zarr")
    wrong = write_zarr(tmp_path / "wrong.zarr", cells().raw[:100])
    robot = open_robot(moved)
    assert "raw.zarr" in robot.panel.message.text()

    answers = iter([wrong, raw])
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(next(answers)))
    robot.click(robot.panel.locate)
    assert "100 x 192" in robot.panel.message.text()
    robot.click(robot.panel.locate)
    assert not robot.panel.locate.isVisible()
    assert robot.painted()[50, 50] == 1


def test_an_annotated_image_that_is_deleted_and_opened_again_has_its_annotation(open_robot, tmp_path):
    robot = painted_project(open_robot, tmp_path)
    robot.viewer.layers.clear()
    robot.viewer.open(tmp_path / "raw.zarr", plugin="napari-affseg")
    robot.wait_until(lambda: "your labels" in names(robot))
    assert robot.painted()[50, 50] == 1

    robot.viewer.layers.remove("raw")
    robot.choose_from_menu("project")
    robot.wait(0.2)
    assert names(robot) == ["raw", "your labels"]
    assert len(robot.ui.session.data.training) == 1


def test_a_new_project_gets_nothing_of_the_old_one_and_deletes_nothing_unsaved(open_robot, tmp_path):
    robot = open_robot()
    layers = robot.viewer.layers
    robot.ui.pictures.opener.open([write_zarr(tmp_path / "old.zarr", cells().raw)])
    robot.viewer.add_image(cells(1).raw, name="unsaved")
    robot.viewer.add_labels(cells().labels.copy(), name="drawn")
    robot.ui.layers.settle()
    robot.choose_from_menu("New")
    data = robot.ui.session.data
    assert (names(robot), data.pictures) == (["unsaved", "drawn"], [])

    robot.ui.pictures.opener.open([write_zarr(tmp_path / "next.zarr", cells(2).raw)])
    assert [layer.name for layer in layers if layer.visible] == [data.current.name] == ["next"]
    assert not data.training
    layers["unsaved"].visible = layers["drawn"].visible = True
    robot.ui.layers.settle()
    assert [layer.name for layer in layers if layer.visible] == ["unsaved", "drawn"]
    assert [pair.raw.layer_name for pair in data.training] == ["unsaved"]
