"""Masks as people save them give the same objects to training, to evaluation and to measuring."""

import numpy as np
import pytest
from exchange.foreign_packages import same_objects
from PIL import Image
from scipy import ndimage
from skimage.segmentation import find_boundaries

import affseg
from affseg.annotation.file_matching import Match
from affseg.annotation.label_kinds import split_mask
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.open_pairs import open_match
from affseg.pipelines.pictures import open_pictures
from affseg.pipelines.project import record_data
from affseg.progress import NO_MONITOR
from affseg.store import components
from affseg.store.image import ImageSpec
from affseg.store.project import Project

from helpers import cells, photo, scattered, write_zarr

DISCS = scattered(160, 12)
TISSUE = ndimage.label(~find_boundaries(cells().labels, connectivity=2))[0]
ONE_DISC = scattered(70, 1)


def for_training(labels):
    return open_match(Match(np.ones(affseg.open_labels(labels).shape), labels), ImageSpec(), NO_MONITOR)


@pytest.mark.parametrize(("inside", "outside"), [(255, 0), (2, 0), (0, 255), (0, 1), (1, 2), (2, 1), (7, 200)])
@pytest.mark.parametrize("truth", [DISCS, DISCS[20:-28, 30:], TISSUE], ids=["discs", "cut discs", "tissue"])
def test_any_two_values_give_the_objects_back(tmp_path, caplog, truth, inside, outside):
    path = tmp_path / "mask.png"
    Image.fromarray(np.where(truth, inside, outside).astype(np.uint8)).convert("RGB" if inside % 2 else "L").save(path)
    assert same_objects(for_training(path).labels.read(), truth)
    if truth is DISCS:
        assert affseg.evaluate(truth, path).ap[0.9] == affseg.evaluate(path, truth).ap[0.9] == 1
        assert sorted(affseg.measure(path)["area"]) == sorted(np.bincount(truth.ravel())[1:])
        assert caplog.text.count("mask") >= 3


def test_one_object_keeps_its_id_and_an_inverted_one_is_found(caplog):
    assert list(affseg.measure(ONE_DISC * 7)["id"]) == [7]
    assert not caplog.text
    assert list(affseg.measure(ONE_DISC == 0)["area"]) == [ONE_DISC.sum()]


def test_two_objects_that_fill_the_picture_and_unlabelled_voxels_are_no_mask():
    halves = np.repeat([[1, 2]], 20, 0).repeat(10, 1)
    assert split_mask(affseg.open_labels(halves)) is None
    assert split_mask(affseg.open_labels(np.where(DISCS, 1, -1))) is None


@pytest.mark.parametrize("mode", ["inner", "thick"])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_outlines_are_refused_by_name(mode, is_inverted):
    outlines = find_boundaries(DISCS[:, 30:], mode=mode) ^ is_inverted
    for use in (for_training, affseg.measure, lambda mask: affseg.evaluate(DISCS[:, 30:], mask)):
        with pytest.raises(affseg.InputError, match="only the outlines"):
            use(outlines)


def test_a_mask_with_soft_edges_is_named(caplog):
    affseg.measure(ndimage.gaussian_filter((DISCS > 0) * 255.0, 1).round().astype(np.uint8))
    assert "mask with soft edges" in caplog.text


@pytest.mark.parametrize("has_file", [True, False])
def test_a_project_remembers_the_background_of_a_mask(tmp_path, has_file):
    mask = np.where(DISCS, 1, 2).astype(np.uint8)
    match = Match(photo(DISCS), write_zarr(tmp_path / "mask.zarr", mask) if has_file else mask)
    record_data(Project(tmp_path / "p"), TrainingData([open_match(match, ImageSpec(), NO_MONITOR)]), NO_MONITOR)
    assert same_objects(open_pictures(Project(tmp_path / "p"))[0][0].pair.labels.read(), DISCS)


@pytest.mark.parametrize(("axes", "shape"), [("yx", (50, 61)), ("szyx", (2, 9, 20, 23))])
@pytest.mark.parametrize("background", [None, 3])
def test_a_mask_too_large_for_memory_is_labelled_block_by_block(tmp_path, monkeypatch, axes, shape, background):
    monkeypatch.setattr(components, "_MAX_WHOLE_VOXELS", 100)
    monkeypatch.setattr(components, "_BLOCKS", {2: {"y": 16, "x": 20}, 3: {"z": 4, "y": 10, "x": 12}})
    mask = np.random.default_rng(0).random(shape) < 0.9 / len(shape)
    mask[..., :12] = False
    stored = affseg.open_labels(write_zarr(tmp_path, np.where(mask, 1, background or 0), chunks=(*shape[:-1], 12)))
    found = components.Components(stored.stored.array, axes, background)[...]
    for ours, own in zip(found, mask, strict=True) if "s" in axes else [(found, mask)]:
        expected, count = ndimage.label(own)
        assert ours.max() == count == len(np.unique(np.stack([ours, expected]).reshape(2, -1), axis=1).T) - 1
