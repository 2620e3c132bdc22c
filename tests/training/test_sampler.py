import numpy as np
import pytest
from training.builders import discs, drawn_codes, pair_of, training_set_of

from affseg.geometry import Box
from affseg.ops.codes import HIDDEN
from affseg.training.sampler import MEMORY_BUDGET, BlockCache, Sampler

ALL = {"validation.share": 0}


@pytest.mark.parametrize("fills", [True, False])
def test_patches_hold_labels_however_few_there_are_except_some_that_roam_the_background(fills):
    raw, labels = discs((640, 640))
    pair = pair_of(raw, labels * np.isin(labels, [1, 210, 400]), sparse=True)
    drawn = drawn_codes(training_set_of(pair, {"data.objects_fill": fills})[0].sampler, 200).max((1, 2))
    assert set(drawn[drawn > 0]) == {1, 210, 400}
    assert np.mean(drawn < 0) == (0 if fills else pytest.approx(0.23, abs=0.08))


def test_near_empty_patches_are_drawn_less_often_but_not_never():
    raw, labels = discs()
    labels[(labels != 10) & (labels != 55)] = 0
    labels[:96, :96] = 10
    sampler = training_set_of(pair_of(raw, labels, sparse=True), ALL)[0].sampler
    samplers = (Sampler(sampler.cache, sampler.spots, least_known) for least_known in (0, 0.6))
    usual, strict = (sum(55 in codes for codes in drawn_codes(one, 500)) for one in samplers)
    assert 0 < strict < 0.6 * usual


def test_a_2d_patch_of_a_volume_comes_from_a_labelled_plane():
    raw, labels = discs()
    planes = np.stack([labels * 0, labels, labels * 0])
    sampler = training_set_of(pair_of(np.stack([raw] * 3), planes, sparse=True), ALL)[0].sampler
    assert drawn_codes(sampler, 30).max((1, 2)).min() > 0


@pytest.mark.parametrize("budget", [MEMORY_BUDGET, 1])
def test_crops_cross_blocks_mirror_the_raw_and_hide_padding_and_nan(monkeypatch, budget):
    monkeypatch.setattr("affseg.training.sampler.MEMORY_BUDGET", budget)
    raw, labels = discs((64, 640))
    raw[10:20, 500:520] = np.nan
    blocks = BlockCache([pair_of(raw, labels)], (0, 100))
    crop, codes = blocks.read(0, 0, Box((-8, 480), (40, 650)))
    scaled = np.nan_to_num((raw - np.nanmin(raw)) / (np.nanmax(raw) - np.nanmin(raw)))
    hidden = np.where(np.isnan(raw), HIDDEN, labels.astype(int))
    np.testing.assert_allclose(crop[0], np.pad(scaled, [(8, 0), (0, 10)], "symmetric")[:48, 480:], atol=1e-5)
    np.testing.assert_array_equal(codes, np.pad(hidden, [(8, 0), (0, 10)], constant_values=HIDDEN)[:48, 480:])
    assert blocks.overflows == (budget == 1)


def test_a_small_edit_is_drawn_as_often_as_a_large_one():
    spots = training_set_of(pair_of(*discs(), sparse=True), ALL)[0].sampler.spots
    recent = spots.near([(0, 0, Box((10, 10), (20, 20))), (0, 0, Box((64, 64), (256, 256)))])
    rng = np.random.default_rng(0)
    assert np.mean([recent.draw(rng)[-1] < 32 for _ in range(400)]) == pytest.approx(0.5, abs=0.08)
