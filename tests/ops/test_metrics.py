import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import adapted_rand_error, variation_of_information

from affseg.ops.codes import HIDDEN, UNPAINTED
from affseg.ops.metrics import IOU_THRESHOLDS, Overlaps, score

seeds = st.integers(0, 2**32)


def truth_and_guess(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(0, 12, (4, 4)).repeat(6, 0).repeat(6, 1)
    guess = np.roll(rng.integers(0, 30, 12)[truth], rng.integers(0, 3), axis=0)
    guess[: rng.integers(10), : rng.integers(10)] = 99
    return truth, guess


def scored(truth, guess):
    return score([Overlaps.count(np.array(truth), np.array(guess))])


@given(seeds)
def test_voi_and_rand_error_match_scikit_image(seed):
    truth, guess = truth_and_guess(seed)
    scores = scored(truth, guess)
    expected = variation_of_information(truth[truth > 0], guess[truth > 0])
    assert (scores.voi_split, scores.voi_merge) == pytest.approx(expected, abs=1e-9)
    assert scores.rand_error == pytest.approx(adapted_rand_error(truth, guess)[0], abs=1e-9)


@given(seeds)
def test_average_precision_matches_naive_matching_pooled_over_samples(seed):
    samples = [truth_and_guess(seed), truth_and_guess(seed + 1)]
    masks = [[[labels == i for i in np.setdiff1d(labels, [0])] for labels in sample] for sample in samples]
    ious = np.array([(a & b).sum() / (a | b).sum() for objects, segments in masks for a in objects for b in segments])
    objects, segments = (sum(len(sample[side]) for sample in masks) for side in (0, 1))
    scores = score([Overlaps.count(*sample) for sample in samples])
    for threshold in IOU_THRESHOLDS:
        found = (ious > threshold).sum()
        assert scores.ap[threshold] == pytest.approx(found / (objects + segments - found))
    found = (ious > 0.5).sum()
    assert (scores.found, scores.missed, scores.extra) == (found, objects - found, segments - found)
    assert scores.merged + scores.split <= scores.missed


@given(seeds)
def test_blocks_and_tables_give_the_scores_of_the_whole(seed):
    truth, guess = truth_and_guess(seed)
    joined = Overlaps.join([Overlaps.count(truth[part], guess[part]) for part in (np.s_[:7], np.s_[:0], np.s_[7:])])
    table = np.arange(100) // 3
    assert score([joined.merged(table)]) == scored(truth, table[guess])


@pytest.mark.parametrize(
    ("guess", "found", "merged", "split", "extra"),
    [
        ([7, 7, 7, 8, 8, 8, 0, 0], 2, 0, 0, 0),
        ([7, 7, 7, 7, 7, 7, 0, 0], 0, 2, 0, 1),
        ([4, 5, 6, 8, 8, 8, 0, 0], 1, 0, 1, 3),
        ([0, 0, 0, 8, 8, 8, 9, 9], 1, 0, 0, 1),
        ([0, 0, 0, 0, 0, 0, 0, 0], 0, 0, 0, 0),
    ],
)
def test_faults_are_told_apart(guess, found, merged, split, extra):
    scores = scored([1, 1, 1, 2, 2, 2, 0, 0], guess)
    assert (scores.found, scores.merged, scores.split, scores.extra) == (found, merged, split, extra)


@pytest.mark.parametrize(("beside", "extra"), [(0, 1), (UNPAINTED, 0), (HIDDEN, 0)])
def test_extra_objects_count_only_where_the_labels_are_complete(beside, extra):
    assert scored([1, 1, beside, beside], [1, 1, 2, 2]).extra == extra


def test_running_into_an_unpainted_neighbour_is_a_merge_but_running_out_of_sight_is_not():
    spilled, hidden = (scored([1, 1, beside, beside, beside], [1] * 5) for beside in (UNPAINTED, HIDDEN))
    assert (spilled.found, spilled.merged, hidden.found, hidden.voi) == (0, 1, 1, 0)
    assert spilled.voi_merge > 1


def test_an_empty_truth_gives_finite_scores():
    scores = scored([0, 0], [0, 3])
    assert (scores.objects, scores.extra, scores.ap50, scores.voi, scores.rand_error) == (0, 1, 0, 0, 0)
