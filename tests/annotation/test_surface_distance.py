import json
import math

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

import affseg
from affseg.annotation import evaluation
from affseg.cli.main import main

from helpers import write_zarr


def naive(segments, truth, voxel_size):
    """The distance of each matched object, from every pair of surface voxels. Negative ids are unlabelled."""
    hidden = truth < 0
    distances = []
    for true_id in np.unique(truth[truth > 0]):
        for segment_id in np.unique(segments[segments > 0]):
            a, b = truth == true_id, (segments == segment_id) & ~hidden
            if (a & b).sum() > (a | b).sum() / 2:
                rims = (inside & ~ndimage.binary_erosion(inside | hidden, border_value=1) for inside in (a, b))
                table = cdist(*(np.argwhere(rim) * voxel_size for rim in rims))
                distances.append(np.concatenate([table.min(0), table.min(1)]).mean())
    return distances


def blobs(shape, seed=0):
    """Segments and truth of touching objects, with shifted outlines, other ids, far stray voxels and a hidden part."""
    rng = np.random.default_rng(seed)
    centres = rng.random((9, len(shape))) * shape
    voxels = np.indices(shape).reshape(len(shape), -1).T
    tables = cdist(voxels, centres + rng.normal(0, 1, centres.shape)), cdist(voxels, centres)
    segments, truth = (((table.argmin(1) + 1) * (table.min(1) < 11)).reshape(shape) for table in tables)
    segments.flat[rng.choice(segments.size, 12)] = rng.integers(1, 10, 12)
    segments[segments == 9] = 0
    truth[..., 10:14, 5:25] = -1
    return segments * 7 % 11, truth


def square(side):
    labels = np.zeros((20, 20), np.uint32)
    labels[5 : 5 + side, 5:15] = 1
    return labels


def stored(path, labels, size, unit):
    return write_zarr(path, labels, voxel_size=[size, size], units=[unit, unit], axis_names=["y", "x"])


#: The surfaces have 36 and 34 pixels. Of those, 10 and 8 are one pixel from the other surface.
ONE_ROW_SHORT = 18 / 70


def test_a_square_that_is_one_row_short():
    assert affseg.evaluate(square(9), square(10)).surface_distance == pytest.approx(ONE_ROW_SHORT)
    assert affseg.evaluate(square(10), square(10)).surface_distance == 0


@pytest.mark.parametrize("block", [None, 7, 16])
@pytest.mark.parametrize(("shape", "voxel_size"), [((48, 60), (0.5, 0.2)), ((10, 30, 32), (3.0, 1.0, 0.7))])
def test_the_distance_is_the_naive_one_in_blocks_of_any_size(monkeypatch, shape, voxel_size, block):
    if block:
        tiles = (block,) * len(shape)
        monkeypatch.setattr(evaluation, "blocks_of", lambda image: [(0, box) for box in image.box.tiles(tiles)])
    segments, truth = blobs(shape)
    expected = naive(segments, truth, voxel_size)
    scores = affseg.evaluate(affseg.open_labels(segments, voxel_size=voxel_size), truth)
    assert 3 < len(expected) == scores.found < scores.objects
    assert scores.surface_distance == pytest.approx(np.mean(expected))


def test_objects_of_all_samples_count_alike_in_the_voxel_size_of_the_truth():
    segments, truth = np.stack([blobs((48, 60), seed) for seed in range(3)], axis=1)
    segments[1, 20:] = segments[2] = 0
    expected = [distance for pair in zip(segments, truth, strict=True) for distance in naive(*pair, (2, 3))]
    large_ids = np.where(segments > 0, segments + 2**60, 0).astype(np.uint64)
    scores = affseg.evaluate(large_ids, affseg.open_labels(truth, axes="syx", voxel_size=(2, 3)))
    assert scores.surface_distance == pytest.approx(np.mean(expected))


def test_one_labelled_plane_of_a_volume_is_measured_within_the_plane():
    truth = np.full((3, 20, 20), -1)
    truth[1] = square(10)
    scores = affseg.evaluate(affseg.open_labels(np.stack([square(9)] * 3), axes="zyx"), truth)
    assert scores.surface_distance == pytest.approx(ONE_ROW_SHORT)


def test_a_truth_that_covers_a_part_of_the_segmentation(tmp_path):
    segments, truth = blobs((48, 60))
    part = write_zarr(tmp_path / "part.zarr", truth[8:40, 20:], voxel_size=[1, 1], offset=[8, 20])
    expected = naive(segments[8:40, 20:], truth[8:40, 20:], (1, 1))
    assert affseg.evaluate(segments, part).surface_distance == pytest.approx(np.mean(expected))


@pytest.mark.parametrize(
    ("segments", "truth"),
    [(square(5), square(10)), (square(0), square(10)), (1 - square(2), square(0) + 1)],
    ids=["an IoU of just 0.5", "no segments", "no surface"],
)
def test_without_two_surfaces_to_compare_there_is_no_distance(segments, truth):
    assert math.isnan(affseg.evaluate(segments, truth).surface_distance)


@pytest.mark.parametrize(("size", "unit", "expected"), [(4000, "nm", 3 * ONE_ROW_SHORT), (1, "", math.nan)])
def test_the_files_of_a_glob_are_brought_to_one_unit(tmp_path, size, unit, expected):
    for folder, labels in (("found", square(9)), ("true", square(10))):
        stored(tmp_path / folder / "a.zarr", labels, 2, "um")
        stored(tmp_path / folder / "b.zarr", labels, size, unit)
    scores = affseg.evaluate(tmp_path / "found/*.zarr", tmp_path / "true/*.zarr")
    assert scores.surface_distance == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("side", "text", "value"), [(9, "0.5143 µm", pytest.approx(2 * ONE_ROW_SHORT)), (3, "not measured", None)]
)
def test_the_command_prints_the_distance(tmp_path, capsys, side, text, value):
    paths = [str(stored(tmp_path / f"{n}.zarr", square(n), 2, "um")) for n in (side, 10)]
    assert main(["evaluate", *paths]) == 0
    assert f"Surface distance    {text}" in capsys.readouterr().out
    assert main(["evaluate", *paths, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["surface_distance"] == value
