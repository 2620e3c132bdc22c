import numpy as np
from scipy import ndimage


def test_clicked_classes_reach_the_layer_and_the_table_and_uncertainty_follows_corrections(open_robot, project):
    robot = open_robot(project, choices={})
    fold = robot.ui.results.object_classes
    assert "This picture" in fold.add.toolTip()
    objects = robot.segment()
    by_size = np.argsort(np.bincount(objects.ravel())[1:]) + 1
    examples = {"<b>R&D": by_size[-2:], "small": by_size[20:22]}
    middle = {n: ndimage.maximum_position(ndimage.distance_transform_edt(np.pad(objects == n, 1))) for n in by_size}
    robot.click(fold.heading)
    for name, labels in examples.items():
        robot.type(fold.name, name)
        for label in labels:
            robot.drag(np.subtract(middle[label], 1))
    robot.wait_until(lambda: not robot.ui.session.object_classes.is_busy)
    assert fold.buttons["<b>R&D"].text().startswith("<b>R&&D: 2 clicked")
    assert not robot.viewer.layers["outlines"].visible
    assert len(robot.viewer.layers["class examples"].data) == 4
    colours = np.asarray(robot.viewer.layers["object classes"].data)
    assert [np.unique(colours[np.isin(objects, labels)]).tolist() for labels in examples.values()] == [[2], [3]]

    robot.click(robot.ui.results.measure.measure)
    robot.wait_until(lambda: robot.ui.session.measurements.table)
    rows = robot.ui.session.measurements.table.rows.set_index("id")
    assert [2 + list(examples).index(name) for name in rows["class"]] == list(
        ndimage.maximum(colours, objects, rows.index)
    )

    robot.take_up("Right")
    assert fold.chosen is None
    robot.click(robot.ui.results.uncertainty.heading)
    robot.click(robot.ui.results.uncertainty.shows)
    robot.wait_until(lambda: "uncertainty" in robot.viewer.layers)
    uncertainty = np.asarray(robot.viewer.layers["uncertainty"].data)
    worst = objects.flat[uncertainty.argmax()]
    assert uncertainty.max() == int(10 * (1 - rows["confidence"].min())) > 0
    robot.drag(np.subtract(middle[worst], 1))
    robot.wait_until(lambda: not np.asarray(robot.viewer.layers["uncertainty"].data)[objects == worst].any())
    robot.click(robot.ui.results.uncertainty.shows)
    assert robot.viewer.layers["outlines"].visible
