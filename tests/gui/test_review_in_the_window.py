import numpy as np
import pandas as pd
from fake_results import ball, fake_result, same_objects, save_segmentation
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog
from scipy import ndimage

import affseg

from helpers import cells


def objects(robot):
    """What the layer shows, once every gesture has been made."""
    robot.wait_until(lambda: robot.ui.session.objects.result)
    robot.settle()
    return robot.outlines()


def show(robot, result):
    """Open a result of the raw image that no network has made."""
    session = robot.ui.session
    session.project.update()
    session.results.choose(save_segmentation(result, session.project.results / "image" / "segmentation-drawn").folder)
    objects(robot)


def without_labels(robot):
    """The project's labels would count before the outlines that are clicked."""
    robot.pick(robot.ui.images.labels, "(none)")
    return robot


def use(robot, tool, *gestures):
    robot.take_up(tool)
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
    robot = without_labels(open_robot(project, choices={}))
    robot.segment()
    history = [objects(robot)]
    a, b, c, d, e = middles(history[0], 5)

    history.append(use(robot, "Merge", [a], [b]))
    assert same_objects(history[1], np.where(history[0] == history[0][b], history[0][a], history[0]))
    history.append(use(robot, "Split", [(c[0], c[1] - 4)], [(c[0], c[1] + 4)]))
    assert len(np.unique(history[-1][history[0] == history[0][c]])) == 2
    history.append(use(robot, "Not an object", [d]))
    assert not history[-1][history[0] == history[0][d]].any()
    centre = robot.viewer.scene.camera.center
    history.append(use(robot, "Brush", [e, (e[0], 96), (96, 96)]))
    assert history[-1][96, 96] == history[-1][e[0], 96] == history[-1][e]
    history.append(use(robot, "Eraser", [(96, 96)]))
    assert history[-1][96, 96] != history[-1][e]
    assert robot.viewer.scene.camera.center == centre

    for labels in history[-2::-1]:
        robot.press("Z", control=True)
        assert same_objects(objects(robot), labels)
    for number, labels in enumerate(history[1:]):
        robot.press("YZ"[number % 2], control=True, shift=bool(number % 2))
        assert same_objects(objects(robot), labels)

    merged = history[-1] == history[-1][a]
    QTest.keyClick(robot.ui.results.slider, Qt.Key.Key_Home)
    robot.wait_until(lambda: len(np.unique(objects(robot))) < len(np.unique(history[-1])) / 2)
    np.testing.assert_array_equal((last := objects(robot)) == last[a], merged)
    robot.close()

    robot = open_robot(project, choices={})
    assert same_objects(objects(robot), last)
    earlier = robot.ui.session.results.folder
    robot.ui.context.choose({"segment.seeds": "mutex"})
    robot.segment()
    assert robot.ui.session.results.folder != earlier
    np.testing.assert_array_equal(objects(robot) == objects(robot)[a], merged)
    robot.ui.results.save_to(tmp_path / "objects.tif")
    robot.wait_until(lambda: "Saved" in robot.panel.message.text())
    np.testing.assert_array_equal(affseg.open_labels(tmp_path / "objects.tif").read(), objects(robot))


def test_a_click_in_the_3d_view_of_a_flat_image_lands_on_its_object(open_robot, project):
    robot = without_labels(open_robot(project, choices={}))
    robot.segment()
    before = objects(robot)
    (pixel,) = middles(before, 1)
    robot.viewer.dims.ndisplay = 3
    robot.look_at(pixel, 100)
    np.testing.assert_array_equal(use(robot, "Not an object", [pixel]), np.where(before == before[pixel], 0, before))


def test_from_the_queue_to_the_csv(open_robot, project, tmp_path, monkeypatch):
    """The user answers from the truth, by key and by click, and the table is of the objects as they then are."""
    robot, truth = without_labels(open_robot(project, choices={"segment.threshold": 0.97})), cells().labels
    review = robot.ui.teach.doubts
    robot.segment()
    before, answers = objects(robot), []
    robot.click(review.next)
    for number in range(6):
        robot.wait_until(review.yes.isEnabled)
        proposal, labels = robot.ui.session.questions.question.proposal, objects(robot)
        assert review.question.text() == proposal.sentence
        np.testing.assert_allclose(robot.viewer.scene.camera.center[-2:], proposal.point)
        assert len(np.unique(robot.viewer.layers["guides"].edge_color, axis=0)) == len(proposal.parts)
        cells_met = {np.bincount(truth[labels == name]).argmax() for name in proposal.objects}
        answers.append(is_right := proposal.fix == "merge" and len(cells_met) == 1 and number != 2)
        robot.press("Y" if is_right else "N") if number % 2 else robot.click(review.yes if is_right else review.no)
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
    robot.click(robot.ui.results.measure.measure)
    robot.click(robot.ui.results.measure.dock.save)
    robot.wait_until((tmp_path / "cells.csv").exists)
    table = pd.read_csv(tmp_path / "cells.csv")
    np.testing.assert_array_equal(table[["id", "voxels"]].T, [names[names > 0], sizes[names > 0]])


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
    assert same_objects(objects(robot), merged := np.where(before == 2, 1, before))
    assert np.flatnonzero((use(robot, "Eraser", [(28, 40)]).astype(bool) != (merged > 0)).any((1, 2))).tolist() == [8]
    robot.click(robot.ui.teach.tools.undo)

    robot.viewer.dims.ndisplay = 3
    robot.look_at((20, 30), 80)
    labels = use(robot, "Split", [(28, 38)], [(28, 50)])
    assert labels[6, 28, 38] != labels[6, 28, 50]
    assert all((labels[truth == name] == labels[spheres[name][0]]).mean() > 0.9 for name in (3, 4))
    assert not use(robot, "Not an object", [(10, 30)])[merged == 1].any()

    filters = robot.ui.results.filters
    robot.click(filters.heading)
    robot.click(filters.at_border)
    assert np.unique(objects(robot)).size == 1
    robot.click(filters.at_border)
    robot.click(filters.discard)
    np.testing.assert_array_equal(objects(robot), before)
