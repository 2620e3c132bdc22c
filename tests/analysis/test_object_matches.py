import numpy as np
import pandas as pd
import pytest

from affseg.analysis.measuring.colouring import Bins, ObjectLut, derived_labels, overviews
from affseg.analysis.measuring.object_matches import compare_objects
from affseg.ops.metrics import MatchStatus
from affseg.progress import NO_MONITOR
from affseg.store.image import StoredArray
from affseg.store.opening import as_labels


def stripes(text, first=0):
    return np.array([[0 if letter == "." else first + int(letter) for letter in text]] * 2, np.uint64)


@pytest.mark.parametrize("first", [0, 2**63])
def test_each_kind_of_error_is_coloured_and_counted_in_its_own_picture(first):
    truth = stripes("1111.222333.444444.555.....", first)
    found = stripes("111..222222.334455.....666.", first)
    shown = stripes("1111.222222.333333.444.555.")
    pair = (as_labels(StoredArray(np.stack([truth, ids]), "ids", "syx")) for ids in (found, truth))
    judgement = compare_objects(*pair, NO_MONITOR)
    np.testing.assert_array_equal(judgement.picture.read(sample=1), shown)
    np.testing.assert_array_equal(judgement.picture.read(sample=0), (truth > 0) * MatchStatus.CORRECT)
    assert list(judgement.counts.values()) == [6, 2, 1, 1, 1]
    assert (judgement.scores.found, judgement.scores.merged, judgement.scores.split) == (6, 2, 1)


def test_nothing_is_judged_where_the_truth_does_not_reach():
    truth = as_labels(StoredArray(stripes("11.."), "truth", "yx", offset=(0, 3)))
    judgement = compare_objects(as_labels(stripes("33.11..22")), truth, NO_MONITOR)
    np.testing.assert_array_equal(judgement.picture.read(), stripes("...11...."))


def test_bins_are_those_of_numpys_histogram_with_outliers_in_the_outermost():
    values = np.append(np.random.default_rng(0).normal(size=1000), [1e9, np.nan])
    bins = Bins.of(pd.Series(values))
    assert bins.edges[-1] < 4
    np.testing.assert_array_equal(bins.counts, np.histogram(values[:-1].clip(*bins.edges[[0, -1]]), bins.edges)[0])
    assert bins.number[-2:].tolist() == [len(bins.counts), 0]


@pytest.mark.parametrize(
    ("values", "counts"),
    [([3, 5, 3], [2, 0, 1]), ([0.5, 0.5], [2]), ([True], [0, 1]), (["b", None, "a", "b"], [1, 2]), ([np.nan], [0])],
)
def test_counts_truths_and_names_get_a_bar_each(values, counts):
    assert Bins.of(pd.Series(values)).counts.tolist() == counts


def test_a_lookup_tells_samples_and_neighbouring_large_ids_apart():
    lookup = ObjectLut(np.array([0, 1, 1]), np.array([2**63, 4, 2**63 + 1], np.uint64), np.array([1, 2, 3]))
    ids = np.array([0, 4, 2**63, 2**63 + 1], np.uint64)
    assert [lookup(ids, sample).tolist() for sample in range(3)] == [[0, 0, 1, 0], [0, 2, 0, 3], [0] * 4]


@pytest.mark.parametrize(("axes", "shape"), [("yx", (37, 50)), ("szyx", (2, 2, 19, 26))])
def test_the_pyramid_of_a_large_picture_holds_every_so_many_rows_and_columns(monkeypatch, axes, shape):
    values = np.random.default_rng(0).integers(6, size=shape, dtype=np.uint8)
    labels = as_labels(StoredArray(values, "values", axes))
    picture = derived_labels(labels, "picture", labels.read)
    assert overviews(picture, NO_MONITOR) == []
    blocks = [(sample, box) for sample in range(labels.samples) for box in labels.box.tiles((7,) * len(labels.shape))]
    for name, value in {"_MAX_VOXELS_IN_MEMORY": 200, "_COARSEST_SIDE": 6, "blocks_of": lambda _: blocks}.items():
        monkeypatch.setattr(f"affseg.analysis.measuring.colouring.{name}", value)
    levels = overviews(picture, NO_MONITOR)
    assert len(levels) > 1
    for step, level in zip((4, 8, 16), levels, strict=False):
        np.testing.assert_array_equal(level.stored.array, values[..., ::step, ::step])
