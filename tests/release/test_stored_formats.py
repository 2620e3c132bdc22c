"""What a release has stored opens, whole, in every later one. `example.py` says how the archives are made."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from release.example import contents

import affseg
from affseg.inference.region import Region
from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.store.opening import as_image
from affseg.store.project import FORMAT_VERSION, Project
from affseg.workbench.stored_results import shelf_of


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


def test_the_results_of_a_large_image_are_looked_for_where_they_were_put(tmp_path):
    """The example is small enough to be read whole, while a large image is known by a sample of its voxels."""
    image = as_image(np.add.outer(np.arange(2100, dtype=np.uint16), 7 * np.arange(2300, dtype=np.uint16)))
    assert shelf_of(Project(tmp_path), image).name == "image-4f6d5ea3ae38"


def test_a_job_with_a_model_of_format_1_keeps_the_key_by_which_it_is_resumed(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    region = Region(load_model(tmp_path / "cells.safetensors", CPU), as_image(np.eye(64, dtype=np.uint8)))
    assert region.key == "9c353b318562f0666d87762d5043e8ca5cfd3a458d86806a1d5f1c523640b6a3"
