"""The boxes, tallies and interval of a count check, against plain counting."""

import numpy as np
import pytest
from fake_results import ball

import affseg
from affseg.analysis.count_check.boxes import box_shape, random_boxes, typical_extent
from affseg.analysis.count_check.estimate import CountEstimate, estimate_count
from affseg.analysis.count_check.tally import Tally, join_sections, tally_box
from affseg.geometry import Box

from helpers import cells, scattered


def count(labels):
    return np.count_nonzero(np.unique(labels))


def tallies(*rows):
    return [Tally(right=right, extra=extra, missed=missed) for right, extra, missed in rows]


def test_boxes_cover_every_voxel_once_in_a_random_order():
    pictures = [(2, (70, 131)), (1, (20, 20)), (3, (64, 32))]
    covered = [np.zeros((samples, *shape), int) for samples, shape in pictures]
    drawn = list(random_boxes(pictures, (32, 32), np.random.default_rng(0)))
    for picture, sample, box in drawn:
        covered[picture][sample][box.slices] += 1
    assert all((each == 1).all() for each in covered)
    assert drawn != sorted(drawn)


def test_boxes_of_a_huge_volume_are_drawn_without_listing_them():
    boxes = [box for *_, box in random_boxes([(1, (10**5,) * 3)], (16, 64, 64), np.random.default_rng(0))]
    np.testing.assert_allclose(np.mean([box.centre for box in boxes], 0), 50_000, rtol=0.05)


@pytest.mark.parametrize("labels", [cells().labels, scattered(400, 60)])
def test_a_box_has_room_for_a_dozen_objects_however_many_windows_are_empty(labels):
    windows = [labels, labels * 0, labels * 0]
    shape = box_shape(windows, typical_extent(windows), labels.shape)
    assert 12 <= count(labels) * np.prod(shape) / labels.size < 15


def test_the_tallies_of_all_boxes_add_up_to_the_scores_of_the_picture():
    true = cells().labels
    predicted = np.where(true % 7 == 3, true - 1, true * (true % 5 > 0))
    predicted[40:50, 20:150] = 500
    predicted = np.roll(predicted, 2, 0)
    scores = affseg.evaluate(predicted, true)
    boxes = [tally_box(predicted, true, box) for box in Box.of_shape(true.shape).tiles((50, 70))]
    total = estimate_count(boxes)
    assert 0 < scores.found < count(true)
    assert (total.predicted, total.true, total.right) == pytest.approx((count(predicted), count(true), scores.found))


def test_a_right_object_on_the_edge_of_a_box_is_no_error():
    true, predicted = (ball((40, 40), (20, x), 8).astype(int) for x in (19, 21))
    tally = tally_box(predicted, true, Box((0, 0), (40, 20)))
    assert (tally.right, tally.extra, tally.missed) == (pytest.approx(0.5, abs=0.05), 0, 0)


SHAPE, EXTENT = (24, 40, 60), (12, 12, 12)
LEFT, RIGHT = ball(SHAPE, (12, 20, 20), 6), ball(SHAPE, (12, 20, 32), 6)
UPPER, LOWER = ball(SHAPE, (6, 20, 20), 6), ball(SHAPE, (18, 20, 20), 6)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    ("predicted", "drawn", "expected"),
    [
        pytest.param(ball(SHAPE, (12, 20, 20), 3), [(LEFT, 12)], 1, id="too small, and redrawn"),
        pytest.param(LEFT * 0, [(LEFT, 12)], 1, id="missed"),
        pytest.param(LEFT * 0, [(LEFT, 9), (LEFT, 12), (LEFT, 15)], 1, id="missed, and drawn on three planes"),
        pytest.param(LEFT * 0, [(LEFT, 11), (RIGHT, 12)], 2, id="two missed, side by side"),
        pytest.param(LEFT * 0, [(UPPER, 6), (LOWER, 18)], 2, id="two missed, one over the other"),
        pytest.param(UPPER, [(LOWER, 13)], 2, id="missed, under a found one"),
        pytest.param(LEFT | RIGHT, [(RIGHT, 12)], 2, id="merged, and one redrawn"),
        pytest.param(LEFT | RIGHT, [(LEFT, 12), (RIGHT, 12)], 2, id="merged, and both redrawn"),
    ],
)
def test_an_object_that_is_fixed_on_single_planes_counts_once(predicted, drawn, expected, axis):
    predicted = predicted.astype(int)
    corrected = predicted.copy()
    for label, (mask, plane) in enumerate(drawn, 2):
        corrected[plane][mask[plane]] = label
    arrays = (np.moveaxis(array, 0, axis) for array in (corrected, predicted, corrected > 1))
    assert count(join_sections(*arrays, EXTENT)) == expected


@pytest.mark.parametrize(
    ("predicted", "right", "interval", "words"),
    [
        (108, 100.4, (1.021, 1.141), "about 8% too high (2 to 15%); 93% of objects are right"),
        (80, 78, (0.705, 0.895), "about 20% too low (10 to 30%); 78% of objects are right"),
        (102, 100, (0.955, 1.085), "about 2% too high (from 5% too low to 9% too high); 98% of objects are right"),
        (100, 99.9, (0.955, 1.045), "about right (from 5% too low to 5% too high); 99% of objects are right"),
        (100, 100, (0.955, 1.045), "about right (from 5% too low to 5% too high); every object checked was right"),
    ],
)
def test_the_statement(predicted, right, interval, words):
    assert CountEstimate(8, predicted, 100, right, interval, False).describe() == f"Counts are {words}."


def test_few_or_empty_boxes_state_nothing_but_a_poor_model_is_told_at_once():
    for rows in ([], [(0, 0, 0)] * 30, [(40, 0, 0)] * 3, [(2, 0, 0)] * 8, [(0, 0, 30)]):
        estimate = estimate_count(tallies(*rows))
        assert estimate.describe().startswith("More boxes are needed")
        assert not estimate.is_enough
    for row, share in (((5, 3, 7), "42%"), ((0, 0, 12), "0%"), ((0, 12, 0), "0%")):
        estimate = estimate_count(tallies(row, row))
        assert estimate.describe() == f"Counts cannot be trusted yet: {share} of objects are right."
        assert estimate.is_enough


@pytest.mark.parametrize(("rate", "share_of_boxes"), [(0.03, 1), (0.3, 1), (0.5, 0.15), (1, 0.3)])
def test_the_interval_holds_the_true_ratio_when_a_check_ends(rate, share_of_boxes):
    rng, held = np.random.default_rng(0), []
    for _ in range(150):
        true = rng.poisson(12, 100)
        extra = rng.poisson(true * rate * (rng.random(100) < share_of_boxes))
        boxes = tallies(*zip(true, extra, true * 0, strict=True))
        estimates = (estimate_count(boxes[:n]) for n in range(1, 101))
        low, high = next(each for each in estimates if each.interval and (each.is_enough or each.boxes > 30)).interval
        held.append(low <= 1 + rate * share_of_boxes <= high)
    assert np.mean(held) >= 0.85
