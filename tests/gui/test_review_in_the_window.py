import numpy as np
import pandas as pd
import tifffile
from fake_results import ball, fake_result, same_objects, save_segmentation
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog
from scipy import ndimage

import affseg
from affseg.session.model import ModelFile
from affseg.training.events import LabelsRead

from helpers import cells


def objects(robot):
    """What the layer shows, once every gesture has been made."""
    review = robot.ui.session.review
    robot.wait_until(
        lambda: review.current and not (review.is_busy or robot.ui.session.results.agglomerate_job.is_running)
    )
    return np.asarray(robot.viewer.layers["objects"].data)


def show(robot, result):
    """Open a result of the raw image that no network has made."""
    session = robot.ui.session
    session.project.update()
    session.results.choose(save_segmentation(result, session.project.results / "image" / "segmentation-drawn").folder)
    objects(robot)


def use(robot, tool, *gestures):
    robot.click(robot.ui.review.tools.buttons[tool])
    for path in gestures:
        robot.drag(*path)
    return objects(robot)


def middles(labels, count):
    """The deepest pixels of the largest objects."""
    names = np.argsort(-np.bincount(labels.ravel())[1:])[:count] + 1
    return [ndimage.maximum_position(ndimage.distance_transform_edt(np.pad(labels == n, 1))[1:-1, 1:-1]) for n in names]


def test_clicks_and_strokes_share_one_history_and_outlast_the_slider_a_restart_and_a_new_run(
    open_robot, project, tmp_path
):
    robot = open_robot(project, choices={})
    robot.segment(robot.ui.segment.whole)
    history = [objects(robot)]
    a, b, c, d, e = middles(history[0], 5)

    history.append(use(robot, "Merge", [a], [b]))
    np.testing.assert_array_equal(history[1], np.where(history[0] == history[0][b], history[0][a], history[0]))
    history.append(use(robot, "Split", [(c[0], c[1] - 4)], [(c[0], c[1] + 4)]))
    assert len(np.unique(history[-1][history[0] == history[0][c]])) == 2
    history.append(use(robot, "Delete", [d]))
    assert not history[-1][history[0] == history[0][d]].any()
    history.append(use(robot, "Add", [d]))
    assert (history[-1][history[0] == history[0][d]] > 0).mean() > 0.6
    centre = robot.viewer.scene.camera.center
    history.append(use(robot, "Paint", [e, (e[0], 96), (96, 96)]))
    assert history[-1][96, 96] == history[-1][e[0], 96] == history[0][e]
    history.append(use(robot, "Erase", [(96, 96)]))
    assert history[-1][96, 96] == 0
    assert robot.viewer.scene.camera.center == centre

    for labels in history[-2::-1]:
        robot.press("Z", control=True)
        np.testing.assert_array_equal(objects(robot), labels)
    for number, labels in enumerate(history[1:]):
        robot.press("YZ"[number % 2], control=True, shift=bool(number % 2))
        np.testing.assert_array_equal(objects(robot), labels)

    merged = history[-1] == history[0][a]
    QTest.keyClick(robot.ui.segment.slider, Qt.Key.Key_Home)
    robot.wait_until(lambda: len(np.unique(objects(robot))) < len(np.unique(history[-1])) / 2)
    np.testing.assert_array_equal((last := objects(robot)) == history[0][a], merged)
    robot.close()

    robot = open_robot(project, choices={})
    np.testing.assert_array_equal(objects(robot), last)
    earlier = robot.ui.session.results.folder
    robot.ui.context.choose({"segment.seeds": "mutex"})
    robot.segment(robot.ui.segment.whole)
    assert robot.ui.session.results.folder != earlier
    np.testing.assert_array_equal(objects(robot) == history[0][a], merged)
    robot.ui.segment.save_to(tmp_path / "objects.tif")
    robot.wait_until(lambda: "Saved" in robot.panel.message.text())
    np.testing.assert_array_equal(affseg.open_labels(tmp_path / "objects.tif").read(), objects(robot))


def test_a_click_in_the_3d_view_of_a_flat_image_lands_on_its_object(open_robot, project):
    robot = open_robot(project, choices={})
    robot.segment(robot.ui.segment.whole)
    before = objects(robot)
    (pixel,) = middles(before, 1)
    robot.viewer.dims.ndisplay = 3
    robot.look_at(pixel, 100)
    np.testing.assert_array_equal(use(robot, "Delete", [pixel]), np.where(before == before[pixel], 0, before))


def test_from_the_queue_to_the_csv(open_robot, project, tmp_path, monkeypatch):
    """The user answers from the truth, by key and by click, and the table is of the objects as they then are."""
    robot, truth = open_robot(project, choices={"segment.threshold": 0.97}), cells().labels
    review = robot.ui.review
    robot.segment(robot.ui.segment.whole)
    before, answers = objects(robot), []
    robot.click(review.next)
    for number in range(6):
        robot.wait_until(review.yes.isEnabled)
        proposal, labels = robot.ui.session.questions.question.proposal, objects(robot)
        assert review.question.text() == proposal.sentence
        np.testing.assert_allclose(robot.viewer.scene.camera.center[-2:], proposal.point)
        assert robot.viewer.layers["in question"].data.max() == len(proposal.parts)
        cells_met = {np.bincount(truth[labels == name]).argmax() for name in proposal.objects}
        answers.append(is_right := proposal.fix == "merge" and len(cells_met) == 1 and number != 2)
        robot.press("Y" if is_right else "U") if number % 2 else robot.click(review.yes if is_right else review.no)
    robot.wait_until(review.yes.isEnabled)
    robot.press("Z", control=True)
    robot.wait_until(
        lambda: robot.ui.session.questions.question and robot.ui.session.questions.question.proposal.key == proposal.key
    )
    robot.press("J")
    robot.wait_until(
        lambda: robot.ui.session.questions.question and robot.ui.session.questions.question.proposal.key != proposal.key
    )
    names, sizes = np.unique(after := objects(robot), return_counts=True)
    assert len(np.unique(before)) - len(names) == sum(answers[:-1]) >= 3
    assert affseg.evaluate(after, truth).voi_split < affseg.evaluate(before, truth).voi_split

    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "cells.csv"), ""))
    robot.click(robot.ui.measure.measure)
    robot.click(robot.ui.measure.dock.save)
    robot.wait_until((tmp_path / "cells.csv").exists)
    table = pd.read_csv(tmp_path / "cells.csv")
    np.testing.assert_array_equal(table[["id", "voxels"]].T, [names[names > 0], sizes[names > 0]])


def test_a_running_training_learns_what_is_confirmed_and_undo_takes_it_back(open_robot):
    robot, specimen = open_robot(), cells(shape=(96, 96))
    truth = np.unique(specimen.labels, return_inverse=True)[1].reshape(96, 96) + 1
    first, second, *labelled = middles(truth, 5)
    given = truth * np.isin(truth, [truth[point] for point in labelled])
    robot.viewer.add_image(specimen.raw)
    robot.viewer.add_labels(given)
    robot.click(robot.ui.data.sparse)
    robot.train_until(lambda: robot.heard(LabelsRead))
    show(robot, fake_result(truth, fill=True))
    robot.viewer.fit_to_view()
    use(robot, "Confirm", [first])
    robot.click(robot.ui.review.teach)
    robot.wait_until(lambda: robot.heard(LabelsRead)[-1].objects == 4)
    robot.drag(second)
    robot.wait_until(lambda: robot.heard(LabelsRead)[-1].objects == 5)
    assert not robot.viewer.layers["live outlines"].visible
    robot.press("Z", control=True)
    robot.wait_until(lambda: robot.heard(LabelsRead)[-1].objects == 4)
    assert robot.ui.session.training.is_running
    assert same_objects(np.asarray(robot.viewer.layers["annotation"].data), given + truth * (truth == truth[first]))
    robot.press("Escape")
    assert robot.viewer.layers["live outlines"].visible


def test_a_volume_is_corrected_across_planes_and_in_the_3d_view(open_robot):
    robot, shape = open_robot(), (12, 40, 60)
    spheres = {1: ((3, 10, 10), 4), 2: ((8, 10, 30), 4), 3: ((6, 28, 40), 5), 4: ((6, 28, 48), 5)}
    truth = np.max([name * ball(shape, *sphere) for name, sphere in spheres.items()], axis=0)
    robot.viewer.add_image(truth.astype(np.float32), scale=(2, 0.5, 0.5), translate=(4, 10, -20))
    robot.wait_until(lambda: robot.ui.context.reference)
    show(robot, fake_result(before := truth.clip(0, 3), seen=truth))
    np.testing.assert_array_equal(objects(robot), before)

    robot.look_at((20, 30), 80)
    robot.viewer.dims.set_current_step(0, 3)
    use(robot, "Merge", [(10, 10)])
    robot.viewer.dims.set_current_step(0, 8)
    robot.drag((10, 30))
    np.testing.assert_array_equal(objects(robot), merged := np.where(before == 2, 1, before))
    assert np.flatnonzero((use(robot, "Erase", [(28, 40)]) != merged).any((1, 2))).tolist() == [8]
    robot.click(robot.ui.review.undo)

    robot.viewer.dims.ndisplay = 3
    robot.look_at((20, 30), 80)
    labels = use(robot, "Split", [(28, 38)], [(28, 50)])
    assert labels[6, 28, 38] != labels[6, 28, 50]
    assert all((labels[truth == name] == labels[spheres[name][0]]).mean() > 0.9 for name in (3, 4))
    assert not use(robot, "Delete", [(10, 30)])[merged == 1].any()

    filters = robot.ui.review.filters
    robot.click(filters.heading)
    robot.click(filters.at_border)
    assert np.unique(objects(robot)).size == 1
    robot.click(filters.at_border)
    robot.click(filters.discard)
    np.testing.assert_array_equal(objects(robot), before)


def test_neither_live_outlines_nor_a_folders_counts_pass_for_corrected_objects(
    open_robot, trained, tmp_path, monkeypatch
):
    (folder := tmp_path / "wells").mkdir()
    tifffile.imwrite(folder / "well.tif", cells().raw)
    robot = open_robot(tmp_path / "mine", choices={})
    robot.viewer.open(folder / "well.tif")
    robot.ui.session.model.load(ModelFile(trained / "best.safetensors"))
    robot.see_all()
    robot.segment(robot.ui.segment.whole)
    use(robot, "Delete", middles(objects(robot), 1))
    robot.press("Escape")
    assert not robot.viewer.layers["live outlines"].visible

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(folder))
    robot.click(robot.ui.segment.folder)
    robot.wait_until(lambda: "without your corrections of well.tif" in robot.ui.segment.batch.left_out.text())

    robot.choose_from_menu("New")
    robot.panel.open_project(tmp_path / "mine")
    robot.wait_until(lambda: robot.ui.review.shown() and "live outlines" in robot.viewer.layers)
    outlines, review = robot.viewer.layers["live outlines"], robot.ui.review
    assert not outlines.visible
    robot.click(review.undo)
    robot.wait_until(lambda: outlines.visible)
    robot.click(review.redo)
    robot.viewer.add_labels(cells().labels.copy())
    use(robot, "Merge")
    assert not outlines.visible
    robot.train_until(lambda: robot.ui.session.model.trained)
    assert outlines.visible
    robot.stop_training()
    assert not outlines.visible
