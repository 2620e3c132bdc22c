import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from safetensors.numpy import load_file

import affseg
from affseg.store.curves import read_curves
from affseg.store.project import Project

from helpers import TINY, cells, write_zarr


def last_step(folder):
    return read_curves(Project(folder).curves_path)[-1].step


def weights(folder):
    return np.concatenate([w.ravel() for _, w in sorted(load_file(Project(folder).model_path).items())])


def test_training_again_goes_on_with_the_data_and_settings_of_the_project(run, train, files, tmp_path):
    assert str(tmp_path / "project") in run(*train, *files.pair, "--steps=3").out
    assert "from step 3" in run("train", tmp_path / "project", "--steps=2", "--device=cpu").err
    assert last_step(tmp_path / "project") == 5
    assert Project(tmp_path / "project").manifest.choices["network.width"] == 4


def test_the_command_and_the_function_give_the_same_weights_for_the_same_seed(run, train, files, tmp_path):
    run(*train, *files.pair, "--steps=3", "--seed=5")
    for seed in (5, 6):
        affseg.train(tmp_path / f"{seed}", cells().raw, cells().labels, steps=3, seed=seed, settings=TINY, device="cpu")
    assert np.array_equal(weights(tmp_path / "project"), weights(tmp_path / "5"))
    assert not np.array_equal(weights(tmp_path / "project"), weights(tmp_path / "6"))


def test_pairs_of_unequal_size_and_validation_data_are_recorded_without_being_copied(run, train, files, tmp_path):
    small = cells(1, (100, 140))
    raw, labels = write_zarr(tmp_path / "b.zarr/raw", small.raw), write_zarr(tmp_path / "b.zarr/ids", small.labels)
    more = ("--raw", raw, "--labels", labels, "--val-raw", raw, "--val-labels", labels)
    assert "found" in run(*train, *files.pair, *more, "--steps=2").err
    project = Project(tmp_path / "project")
    assert [project.locate(pair.raw) for pair in project.manifest.training] == [files.raw, raw]
    assert [project.locate(pair.labels) for pair in project.manifest.validation] == [labels]
    assert not project.copies.exists()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_mask_hides_the_objects_outside_it_unless_the_labels_are_sparse(run, train, files, tmp_path, sparse):
    inside = np.zeros((192, 192), np.uint8)
    inside[:, :96] = 1
    other = np.where(inside, cells().labels, cells(1).labels)
    mask, changed = write_zarr(tmp_path / "mask.zarr", inside), write_zarr(tmp_path / "other.zarr", other)
    common = (*train[2:], "--raw", files.raw, "--mask", mask, "--steps=2", *["--sparse"] * sparse)
    run("train", tmp_path / "a", *common, "--labels", files.labels)
    run("train", tmp_path / "b", *common, "--labels", changed)
    assert np.array_equal(weights(tmp_path / "a"), weights(tmp_path / "b")) != sparse


def test_a_raw_that_has_moved_is_asked_for_and_replaced(run, refusal, train, files, tmp_path):
    run(*train, *files.pair, "--steps=1")
    moved = shutil.move(files.raw, tmp_path / "elsewhere.zarr")
    assert "no longer at" in refusal(*train, "--steps=1")
    run(*train, "--raw", moved, "--steps=1")
    run(*train, "--steps=1")
    assert last_step(tmp_path / "project") == 3


def test_set_wins_over_the_settings_file(run, train, files, tmp_path):
    (tmp_path / "s.toml").write_text("[training]\nbatch = 7\noptimiser = 'sgd'\n")
    run(*train, *files.pair, "--steps=1", "--settings", tmp_path / "s.toml")
    choices = Project(tmp_path / "project").manifest.choices
    assert (choices["training.batch"], choices["training.optimiser"]) == (2, "sgd")


def test_globs_pair_by_name_and_report_what_is_left_over(run, train, tmp_path):
    for name, seed in (("a1", 0), ("a2", 1), ("lonely", 0)):
        tifffile.imwrite(tmp_path / f"{name}.tif", cells(seed).raw)
    for name, seed in (("A01", 0), ("a2", 1), ("orphan", 0)):
        tifffile.imwrite(tmp_path / f"{name}_masks.tif", cells(seed).labels)
    said = run(*train, "--raw", tmp_path / "*.tif", "--labels", tmp_path / "*_masks.tif", "--steps=1").err
    assert "lonely.tif" in said
    assert "orphan_masks.tif" in said
    pairs = Project(tmp_path / "project").manifest.training
    assert [(p.raw.relative, p.labels.relative) for p in pairs] == [
        ("../a1.tif", "../A01_masks.tif"),
        ("../a2.tif", "../a2_masks.tif"),
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process alone")
def test_ctrl_c_saves_a_model_that_training_goes_on_from(run, train, files, tmp_path):
    command = [sys.executable, "-m", "affseg", *map(str, (*train, *files.pair)), "--set=validation.interval=2"]
    with subprocess.Popen([*command, "--seconds=200"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Step"))
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 0, said
    reached = last_step(tmp_path / "project")
    assert Project(tmp_path / "project").model_path.exists()
    assert f"from step {reached} " in run(*train, "--steps=1").err
