"""Outlines before any training, by real clicks."""

import numpy as np
import pytest
import tifffile

import affseg
from affseg import simulation
from affseg.pipelines.models import ModelWord
from affseg.training.events import Started


@pytest.fixture(scope="module")
def specimen():
    """A plane of simulated nuclei."""
    volume = simulation.nuclei((12, 160, 160), seed=1)
    return volume.raw[6], volume.labels[6]


def outlines(robot):
    session = robot.ui.session
    robot.wait_until(lambda: session.first_guess.guess and session.preview.segmentation)
    robot.wait_until(
        lambda: session.objects.shown and session.objects.shown.segmentation is session.preview.segmentation
    )
    robot.wait_for_outlines()
    return robot.outlines()


def test_a_picture_is_outlined_at_once_and_its_objects_accepted_corrected_and_saved(open_robot, specimen, tmp_path):
    raw, truth = specimen
    robot = open_robot(raw=affseg.open_image(raw), choices={}, first_guess=ModelWord.GENERAL)
    ui, session = robot.ui, robot.ui.session
    assert affseg.evaluate(outlines(robot), truth).ap50 > 0.6
    assert not session.project.exists
    group, found = ui.teach.first_guess, session.first_guess.guess.diameter
    assert group.diameter.text() == f"auto: {found:.0f} px"

    robot.click(group.measure)
    robot.drag((60, 60), (70, 68), (78, 84))
    assert (group.diameter.value(), group.measure.isChecked()) == (pytest.approx(30, abs=1), False)
    robot.wait_until(lambda: session.first_guess.guess)
    assert session.first_guess.guess.diameter == group.diameter.value()

    objects = robot.segment()
    assert affseg.evaluate(objects, affseg.segment("general", raw, diameter=group.diameter.value())).ap50 == 1
    largest = np.bincount(objects.ravel())[1:].argmax() + 1
    inside = np.median(np.argwhere(objects == largest), axis=0)
    robot.use("Not an object", inside)
    ui.results.save_to(tmp_path / "objects.tif")
    robot.wait_until(lambda: not session.saver.job.is_running)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "objects.tif"), objects * (objects != largest))

    robot.use("Right", (0, 0), (159, 159))
    accepted = robot.painted()
    assert affseg.evaluate(accepted, objects).ap50 > 0.8
    robot.train_until(lambda: robot.heard(Started) and session.model.is_ready and session.results.is_outdated)
    assert session.model.source.get().own_model.info.started_from_general
    robot.wait_until(lambda: "not from the model in use" in ui.results.outdated.text())
    assert (session.objects.is_live, group.isVisibleTo(ui.teach)) == (True, False)


def test_a_threshold_or_another_programs_labels_are_the_guess_instead(open_robot, specimen):
    raw, truth = specimen
    robot = open_robot(raw=affseg.open_image(raw), first_guess=ModelWord.THRESHOLD)
    ui, group = robot.ui, robot.ui.teach.first_guess
    assert affseg.evaluate(outlines(robot), affseg.segment("threshold", raw)).ap50 == 1

    masks = np.zeros_like(truth)
    masks[20:50, 20:50], masks[20:50, 50:60] = 7, 3
    layer = robot.viewer.add_labels(masks, name="masks")
    robot.pick(group.method, "layer 'masks'")
    assert affseg.evaluate(outlines(robot), masks).voi == 0
    assert (ui.session.data.training, layer.visible) == ([], False)
    assert affseg.evaluate(robot.segment(), masks).voi == 0

    robot.pick(group.method, "none")
    robot.pick(ui.objects.showing, "live outlines")
    robot.wait_until(lambda: not robot.outlines().any())
    assert not ui.results.whole.isEnabled()
