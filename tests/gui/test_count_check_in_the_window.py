"""Checking the count of a volume, by real clicks and keys."""

import numpy as np
import pytest
from fake_results import ball
from qtpy.QtCore import QPointF

from affseg.store.opening import as_labels


def test_a_volume_is_checked_through_its_planes_and_fixed_from_the_side(open_robot):
    shape = (40, 60, 60)
    centres = np.stack(np.meshgrid([7, 20, 33], [10, 30, 50], [10, 30, 50]), -1).reshape(-1, 3)
    true = sum(label * ball(shape, centre, 5) for label, centre in enumerate(centres, 1)).astype(np.uint8)
    robot = open_robot()
    viewer, session, group = robot.viewer, robot.ui.session, robot.ui.teach.count_check
    check, counts = session.count_check, robot.ui.training.counts
    viewer.add_image(true > 0, name="raw")
    robot.ui.layers.settle()
    session.first_guess.set_method(as_labels(true, like=session.data.image))
    robot.wait_until(lambda: "Check the count" in counts.text())

    robot.click(group.start)
    robot.wait_until(lambda: check.can_confirm and group.confirm.isEnabled())
    box = check.view.box
    robot.wait_until(lambda: robot.ui.context.view.box.contains(box.centre))
    robot.click(group.confirm)
    assert "other planes first" in robot.panel.message.text()

    plane = viewer.dims.current_step[0]
    robot.ui.pages.currentWidget().setFocus()
    robot.press("Right")
    assert viewer.dims.current_step[0] == plane + 1

    robot.press("T")
    assert viewer.dims.displayed == (0, 2)
    for plane in (box.start[1], box.stop[1] - 1):
        viewer.dims.set_current_step(1, plane)
        robot.wait_until(lambda plane=plane: robot.ui.context.view.box.start[1] == plane)
    z, y, x = next(centre for centre in centres if box.contains(centre - 5) and box.contains(centre + 5))
    viewer.dims.set_current_step(1, y)
    robot.take_up("Not an object")
    viewer.scene.camera.center = (z, x)
    robot.wait(0.1)
    robot.drag_on_canvas(QPointF(robot.canvas.rect().center()))
    robot.settle()
    robot.press("K")
    robot.wait_until(lambda: check.check.tallies and check.can_confirm)
    inside = np.count_nonzero(true[box.slices]) / np.count_nonzero(true == 1)
    (tally,) = check.check.tallies
    assert (tally.right, tally.extra, tally.missed) == pytest.approx((inside - 1, 1, 0))
    assert (viewer.dims.displayed, check.view.box != box) == ((1, 2), True)

    robot.press("Z", control=True)
    robot.wait_until(lambda: check.view and check.view.box == box and not check.check.tallies)
    robot.press("Y", control=True)
    robot.wait_until(lambda: counts.text().startswith("More boxes are needed"))
    robot.click(group.finish)
    assert (check.is_active, group.start.text()) == (False, "Check more boxes")
