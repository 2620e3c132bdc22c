import numpy as np
import pytest
from scipy import ndimage
from training.builders import discs, pair_of

from affseg.annotation import checks
from affseg.annotation.survey import Survey
from affseg.progress import NO_MONITOR
from affseg.settings.defaults import choose_settings

RAW, TRUTH = discs((192, 192), spacing=64, radius=18)
#: Each pixel's place within its square of the lattice, and the number of that square.
Y, X = np.indices(RAW.shape) % 64 - 32
SQUARE = TRUTH[32::64, 32::64].repeat(64, 0).repeat(64, 1)
RADIUS = np.hypot(Y, X)
RING = abs(RADIUS - 17) < 2
SHAPES = {
    "dab": RADIUS < 6,
    "stroke": (abs(Y) < 3) & (abs(X) < 12),
    "outline": RING,
    "open outline": RING & ~((abs(Y) < 2) & (X > 0)),
}
KINDS = {"dab": "strokes", "stroke": "strokes", "outline": "outlines", "open outline": "outlines"}


def flagged(pair):
    """The voxels of each finding about scribbles or holes."""
    survey = Survey([pair], NO_MONITOR)
    facts = survey.facts()
    findings = checks.check_labels(survey, facts, choose_settings(facts, {}), NO_MONITOR)
    return {f.kind: [voxel for *_, voxel in f.places] for f in findings if f.kind in ("strokes", "outlines", "holes")}


def picture_of(inside):
    return (inside + np.random.default_rng(0).normal(0, 0.1, inside.shape)).astype(np.float32)


@pytest.mark.parametrize("sign", [1, -1], ids=["bright", "dark"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_scribble_is_flagged_once_at_a_place_on_it(shape, sign):
    labels = SQUARE * SHAPES[shape]
    found = flagged(pair_of(sign * RAW, labels, sparse=True))
    assert list(found) == [KINDS[shape]]
    assert sorted(labels[voxel] for voxel in found[KINDS[shape]]) == list(range(1, 10))


@pytest.mark.parametrize("shape", ["stroke", "outline"])
def test_one_scribble_among_filled_objects_is_flagged_once_it_is_finished(shape):
    labels = np.where(SQUARE == 5, 5 * SHAPES[shape], TRUTH).astype(np.uint32)
    pair = pair_of(ndimage.gaussian_filter(RAW, 1), labels, sparse=True)
    assert [labels[voxel] for voxel in flagged(pair)[KINDS[shape]]] == [5]
    pair.unfinished = 5
    assert not flagged(pair)


@pytest.mark.parametrize("shape", ["dab", "stroke", "open outline"])
def test_objects_that_have_the_shape_of_a_scribble_are_not_flagged(shape):
    inside = SHAPES[shape]
    background = ~inside if shape == "open outline" else None
    assert not flagged(pair_of(picture_of(inside), SQUARE * inside, background, sparse=True))


def test_one_curled_worm_is_no_outline_but_membranes_that_are_all_traced_are():
    inside = np.where(SQUARE == 5, RING, SHAPES["stroke"])
    assert not flagged(pair_of(picture_of(inside), SQUARE * inside, sparse=True))
    assert len(flagged(pair_of(picture_of(RING), SQUARE * RING, sparse=True))["outlines"]) == 9


def test_a_ring_around_another_object_is_no_outline():
    labels = SQUARE * RING + (SQUARE + 10) * (RADIUS <= 15)
    assert "outlines" not in flagged(pair_of(RAW, labels, sparse=True))


def test_a_faint_thin_object_between_labelled_neighbours_is_no_stroke():
    labels = np.where(SHAPES["stroke"], SQUARE + 10, TRUTH).astype(np.uint32)
    assert "strokes" not in flagged(pair_of(RAW, labels, sparse=True))


def test_what_a_mask_leaves_of_a_filled_object_is_no_stroke():
    assert not flagged(pair_of(RAW, TRUTH, SHAPES["stroke"]))


@pytest.mark.parametrize("planes", [slice(2, 3), slice(1, 4)], ids=["one plane", "3D brush"])
def test_dabs_in_a_volume(planes):
    labels = np.zeros((5, *RAW.shape), np.uint32)
    labels[planes] = SQUARE * SHAPES["dab"]
    voxels = flagged(pair_of(np.stack([RAW] * 5), labels, sparse=True, axes="zyx"))["strokes"]
    assert sorted(labels[voxel] for voxel in voxels) == list(range(1, 10))


def test_only_so_many_objects_are_examined(monkeypatch):
    monkeypatch.setattr(checks, "_MAX_SCRIBBLE_CHECKS", 4)
    assert len(flagged(pair_of(RAW, SQUARE * SHAPES["dab"], sparse=True))["strokes"]) == 4
