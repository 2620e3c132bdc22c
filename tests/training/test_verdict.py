import pytest

from affseg.ops.metrics import Scores
from affseg.training.checkpoints import EarlyStopping
from affseg.training.verdict import ObjectComparison, Trend, advice, trend_of, warning


def scores(found, missed, merged=0, split=0, extra=0):
    return Scores(found, missed, extra, merged, split, {}, 0, 0, 0)


@pytest.mark.parametrize(
    ("result", "trend", "step", "words"),
    [
        (scores(2, 1), Trend.LEVEL, 900, "Too few labels to tell"),
        (scores(41, 7), Trend.RISING, 900, "Still improving"),
        (scores(41, 7), Trend.FALLING, 900, "has fallen"),
        (scores(41, 7), Trend.LEVEL, 900, "levelled off: label more"),
        (scores(48, 0, extra=3), Trend.LEVEL, 900, "levelled off: label more"),
        (scores(48, 0), Trend.LEVEL, 900, "finds all"),
        (scores(0, 48, merged=40), Trend.UNCLEAR, 240, "It finds nothing. Objects run together"),
        (scores(0, 48, split=40), Trend.UNCLEAR, 900, "It finds nothing. Objects fall into pieces"),
        (scores(0, 48), Trend.UNCLEAR, 900, "It finds nothing. Check that the labels lie on the objects"),
    ],
)
def test_the_advice_fits_the_scores(result, trend, step, words):
    assert words in advice(result, trend, step, is_complete=True, on_planes=False)


def test_the_advice_claims_no_trend_without_one_and_says_what_it_cannot_see():
    assert advice(scores(0, 48), Trend.UNCLEAR, 60, is_complete=True, on_planes=False) == ""
    said = advice(scores(6, 0, extra=1), Trend.RISING, 900, is_complete=False, on_planes=True)
    assert "improving" not in said
    assert all(words in said for words in ("rough idea", "Extra objects", "not the volume"))


@pytest.mark.parametrize(
    ("qualities", "stale", "trend"),
    [
        ([0.8], 0, Trend.UNCLEAR),
        ([0.5, 0.7], 0, Trend.RISING),
        ([0.7, 0.72], 0, Trend.UNCLEAR),
        ([0.8, 0.43], 1, Trend.FALLING),
        ([0.8, 0.43, 0.6], 2, Trend.FALLING),
        ([0.8, 0.79, 0.8, 0.78], 3, Trend.LEVEL),
    ],
)
def test_only_a_change_beyond_the_noise_is_a_trend(qualities, stale, trend):
    assert trend_of(qualities, 0.05, stale) is trend


@pytest.mark.parametrize(
    ("comparison", "words"),
    [
        (ObjectComparison(20, 39, 0.9), "labelled 20 objects, it finds 39"),
        (ObjectComparison(20, 0, None), "labelled 20 objects, it finds 0"),
        (ObjectComparison(20, 20, 0.2), "far smaller"),
        (ObjectComparison(20, 20, 4.0), "far larger"),
    ],
)
def test_objects_unlike_the_labelled_ones_get_a_warning_once_training_has_settled(comparison, words):
    assert words in warning(comparison, 900)
    assert warning(comparison, 60) == warning(ObjectComparison(20, 22, 0.8), 900) == ""


def test_small_gains_do_not_count_until_they_add_up():
    standing, stale = EarlyStopping(), []
    for quality in (0.5, 0.54, 0.58, 0.62, 0.3):
        standing = standing.after(quality, min_change=0.1)
        stale.append(standing.stale)
    assert (stale, standing.best) == ([0, 1, 2, 0, 1], 0.62)
