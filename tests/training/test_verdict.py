import pytest

from affseg.ops.metrics import Scores
from affseg.training.checkpoints import Standing
from affseg.training.verdict import advice


def scores(found, missed, merged=0, split=0, extra=0):
    return Scores(found, missed, extra, merged, split, {}, 0, 0, 0)


@pytest.mark.parametrize(
    ("result", "stale", "step", "words"),
    [
        (scores(2, 1), 9, 900, "Too few labels to tell"),
        (scores(41, 7), 1, 900, "Still improving"),
        (scores(0, 48), 0, 60, "Still improving"),
        (scores(41, 7), 4, 900, "levelled off: label more"),
        (scores(48, 0, extra=3), 4, 900, "levelled off: label more"),
        (scores(48, 0), 4, 900, "finds all"),
        (scores(0, 48, merged=40), 1, 120, "It finds nothing. Objects run together"),
        (scores(0, 48, split=40), 0, 900, "It finds nothing. Objects fall into pieces"),
        (scores(0, 48), 0, 900, "It finds nothing. Check that the labels lie on the objects"),
    ],
)
def test_the_advice_fits_the_scores(result, stale, step, words):
    assert words in advice(result, stale, step)


def test_small_gains_do_not_count_until_they_add_up():
    standing, stale = Standing(), []
    for quality in (0.5, 0.54, 0.58, 0.62, 0.3):
        standing = standing.after(quality, min_change=0.1)
        stale.append(standing.stale)
    assert (stale, standing.best) == ([0, 1, 2, 0, 1], 0.62)
