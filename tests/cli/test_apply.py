import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import affseg

from helpers import cells, write_zarr


def test_segmenting_then_evaluating_finds_most_cells(run, trained, files, tmp_path):
    said = run("segment", trained, files.raw, tmp_path / "out.zarr").out
    objects = zarr.open_array(tmp_path / "out.zarr/0")[:]
    assert f"Wrote {np.count_nonzero(np.unique(objects))} objects" in said
    scores = json.loads(run("evaluate", tmp_path / "out.zarr", files.labels, "--json").out)
    assert scores["objects"] == len(np.unique(cells().labels))
    assert scores["ap50"] > 0.5
    assert f"{scores['found']} of {scores['objects']} found" in run("evaluate", tmp_path / "out.zarr", files.labels).out


@pytest.mark.parametrize("command", ["predict", "segment"])
def test_tiff_and_zarr_hold_the_same_result_in_the_place_of_the_raw(run, trained, tmp_path, command):
    raw = write_zarr(tmp_path / "raw.zarr", cells().raw, voxel_size=[4, 4], offset=[40, -8], units=["nm", "nm"])
    for name in ("out.zarr", "out.TIF"):
        run(command, trained, raw, tmp_path / name)
    first, second = affseg.open_image(tmp_path / "out.zarr"), affseg.open_image(tmp_path / "out.TIF")
    assert np.array_equal(first.read(), second.read())
    assert first.stored.attributes.get("offsets") == second.stored.attributes.get("offsets")
    for image in (first, second):
        assert (image.voxel_size, image.offset, image.unit) == ((4, 4), (40, -8), "nanometer")
    assert not list(tmp_path.glob(".*"))


def test_a_box_is_predicted_as_that_part_of_the_whole(run, trained, files, tmp_path):
    run(
        "predict",
        trained,
        files.raw,
        tmp_path / "part.zarr",
        "--box",
        "31:90,101:",
        "--voxel-size=2,2",
        "--dtype=float32",
    )
    part = affseg.open_image(tmp_path / "part.zarr")
    assert part.offset == (62, 202)
    np.testing.assert_allclose(part.read(), affseg.predict(trained, files.raw).read()[:, 31:90, 101:], atol=1e-4)


def test_objects_lie_inside_the_mask_and_the_box(run, trained, files, tmp_path):
    inside = np.tri(192, dtype=bool)
    mask = write_zarr(tmp_path / "mask.zarr", inside)
    run("segment", trained, files.raw, tmp_path / "out.zarr", "--mask", mask, "--box", "40:,:150")
    objects = affseg.open_labels(tmp_path / "out.zarr").read()
    assert not objects[~inside[40:, :150]].any()
    assert (objects[inside[40:, :150]] > 0).mean() > 0.8


def test_an_output_is_replaced_only_when_that_is_allowed(run, refusal, trained, files, tmp_path):
    command = ("segment", trained, files.raw, tmp_path / "out.zarr")
    run(*command)
    before = affseg.open_labels(tmp_path / "out.zarr").read()
    assert "--overwrite" in refusal(*command)
    run(*command, "--overwrite", "--set", "segment.threshold=0.01")
    assert len(np.unique(affseg.open_labels(tmp_path / "out.zarr").read())) < len(np.unique(before))


@pytest.mark.parametrize(("out", "suffix"), [("out", ".zarr"), ("out/*.tif", ".tif")])
def test_a_glob_gives_one_output_for_each_image(run, trained, tmp_path, out, suffix):
    specimens = {"a": cells(), "b [2]": cells(1, (100, 140))}
    for name, specimen in specimens.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", specimen.raw)
        write_zarr(tmp_path / "truth" / f"{name}_labels.zarr", specimen.labels)
    run("segment", trained, tmp_path / "*.tif", tmp_path / out)
    for name, specimen in specimens.items():
        found = affseg.open_labels(tmp_path / "out" / f"{name}{suffix}").read()
        assert np.array_equal(found, affseg.segment(trained, specimen.raw).read())
    scores = json.loads(run("evaluate", tmp_path / "out/*", tmp_path / "truth/*", "--json").out)
    assert scores["objects"] == sum(len(np.unique(specimen.labels)) for specimen in specimens.values())


def test_inspect_shows_a_guess_and_how_to_change_it(run, tmp_path):
    path = write_zarr(tmp_path / "a.zarr", np.ones((3, 32, 32), np.uint8))
    said = run("inspect", path).out
    assert "cyx, which is a guess" in said
    assert "--axes: zyx for 3 planes" in said
    found = json.loads(run("inspect", path, "--axes=zyx", "--voxel-size=4,1,1", "--json").out)
    assert (found["shape"], found["voxel_size"], found["axes_are_guessed"]) == ([3, 32, 32], [4, 1, 1], False)


def test_inspect_counts_the_pieces_of_a_binary_mask(run, files, tmp_path):
    mask = ndimage.maximum_filter(cells().labels, 3) == ndimage.minimum_filter(cells().labels, 3)
    printed = run("inspect", files.raw, "--labels", write_zarr(tmp_path / "m.zarr", mask * np.uint8(255)), "--json")
    assert "binary mask" in printed.err
    assert json.loads(printed.out)["labels"]["objects"] == ndimage.label(mask)[1]


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "cells.zarr/raw", "--labels", "cells.zarr/labels"]])
def test_commands_without_a_network_load_neither_torch_nor_qt(files, tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "affseg", *arguments]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "affseg.cli.main" in loaded
    assert not loaded & {"torch", "qtpy", "napari", "PyQt5", "PyQt6"}
