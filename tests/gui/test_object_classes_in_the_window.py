import numpy as np
from scipy import ndimage

from affseg.session.label_advice import Advised

from helpers import cells


def test_clicked_classes_reach_the_layer_and_the_table_and_uncertainty_follows_corrections(open_robot, project):
    robot = open_robot(project, choices={})
    fold, review = robot.ui.object_classes, robot.ui.review
    assert "Whole image" in fold.add.toolTip()
    objects = robot.segment(robot.ui.segment.whole)
    robot.wait_until(review.shown)
    by_size = np.argsort(np.bincount(objects.ravel())[1:]) + 1
    examples = {"<b>R&D": by_size[-2:], "small": by_size[20:22]}
    middle = {n: ndimage.maximum_position(ndimage.distance_transform_edt(np.pad(objects == n, 1))) for n in by_size}
    robot.click(fold.heading)
    for name, labels in examples.items():
        robot.type(fold.name, name)
        for label in labels:
            robot.drag(np.subtract(middle[label], 1))
    robot.wait_until(lambda: not fold.classes.is_busy)
    assert fold.buttons["<b>R&D"].text().startswith("<b>R&&D: 2 clicked")
    assert not robot.viewer.layers["objects"].visible
    assert len(robot.viewer.layers["class examples"].data) == 4
    colours = np.asarray(robot.viewer.layers["object classes"].data)
    assert [np.unique(colours[np.isin(objects, labels)]).tolist() for labels in examples.values()] == [[2], [3]]

    robot.click(robot.ui.measure.measure)
    robot.wait_until(lambda: robot.ui.measure.measurer.table)
    rows = robot.ui.measure.measurer.table.rows.set_index("id")
    assert [2 + list(examples).index(name) for name in rows["class"]] == list(
        ndimage.maximum(colours, objects, rows.index)
    )

    robot.click(review.tools.buttons["Confirm"])
    assert fold.chosen is None
    robot.click(robot.ui.doubt.heading)
    robot.click(robot.ui.doubt.shows)
    robot.wait_until(lambda: "uncertainty" in robot.viewer.layers)
    doubt = np.asarray(robot.viewer.layers["uncertainty"].data)
    worst = objects.flat[doubt.argmax()]
    assert doubt.max() == int(10 * (1 - rows["confidence"].min())) > 0
    robot.drag(np.subtract(middle[worst], 1))
    robot.wait_until(lambda: not np.asarray(robot.viewer.layers["uncertainty"].data)[objects == worst].any())
    robot.click(robot.ui.doubt.shows)
    assert robot.viewer.layers["objects"].visible
    robot.click(robot.ui.doubt.where)
    robot.wait_until(lambda: robot.ui.doubt.summary.text() == "No other doubtful place is without labels.")


def test_advice_goes_to_a_new_place_each_time(open_robot, project):
    robot = open_robot(project, choices={})
    robot.viewer.add_image(cells(seed=3).raw, name="other")
    robot.pick(robot.ui.data.raw, "other")
    robot.segment(robot.ui.segment.whole)
    robot.click(robot.ui.doubt.heading)
    for count in (1, 2):
        robot.click(robot.ui.doubt.where)
        robot.wait_until(lambda count=count: len(robot.heard(Advised)) == count)
    (_, first), (_, second) = (event.place for event in robot.heard(Advised))
    assert first != second
    assert np.allclose(robot.ui.context.reference.to_voxel(robot.viewer.scene.camera.center[-2:])[1], second.centre)
    robot.wait_until(lambda: second.start in map(tuple, robot.viewer.layers["boxes"].data[:, 0].tolist()))
