"""What a release has stored opens, whole, in every later one. `example.py` says how the archives are made."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from release.example import OpenProject, contents

import affseg
from affseg.analysis.correcting.gestures import Stroke
from affseg.store.project import FORMAT_VERSION, Project


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def example(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"), tmp_path / "example")
    return tmp_path / "example"


def test_all_that_was_stored_is_still_there(example):
    found = contents(example)
    with np.load(example / "contents.npz") as stored:
        for name, expected in stored.items():
            if name == "objects_of_model":
                # Processors round differently, which can move an outline.
                assert affseg.evaluate(found[name], expected).ap50 > 0.9
            elif name.startswith("prediction"):
                np.testing.assert_allclose(found[name], expected, atol=1e-3, err_msg=name)
            else:
                np.testing.assert_array_equal(found[name], expected, err_msg=name)


def test_a_project_takes_a_gesture_and_opens_again_with_all_else(example):
    before = contents(example)
    with OpenProject(example / "project") as user:
        user.session.data.show(next(picture for picture in user.session.data.pictures if picture.painting))
        user.settle(lambda: user.objects.result)
        user.gestures.mark_background(Stroke(0, ((127, 127),), (0, 0)))
        user.session.data.set_condition(user.session.data.pictures, "control")
        user.settle()
    after = contents(example)
    assert Project(example / "project").manifest.format_version == FORMAT_VERSION
    for name in ("painted", "given", "class_strokes", "class_clicks", "choices", "object_classes"):
        np.testing.assert_array_equal(after[name], before[name], err_msg=name)
    np.testing.assert_array_equal(after["corrected"][:-1], before["corrected"][:-1])


def test_training_goes_on_from_the_stored_checkpoint(example):
    with np.load(example / "contents.npz") as stored:
        last_step, before = int(stored["curve"][-1, 0]), stored["objects_of_model"]
    affseg.train(example / "project", steps=2, device="cpu")
    assert max(path.name for path in (example / "project" / "checkpoints").iterdir()).startswith(
        f"step-{last_step + 2:08}"
    )
    assert affseg.evaluate(affseg.segment(example / "project", example / "cells.tif"), before).ap50 > 0.7


def test_the_stored_classifier_runs_without_a_window(example):
    with np.load(example / "contents.npz") as stored:
        table = affseg.measure(stored["corrected"], raw=example / "cells.tif", classes=example / "project")
        assert np.mean(table["class"] == stored["object_classes"]) > 0.8
