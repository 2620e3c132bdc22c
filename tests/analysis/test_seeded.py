import numpy as np
import pytest
from fake_results import ball, fake_result, read_all, same_objects
from scipy import ndimage

from affseg import InputError
from affseg.analysis.correcting import edits, holes, seeded
from affseg.analysis.correcting.corrections import Corrections


def after(result, gesture, *arguments):
    corrections = Corrections(result)
    corrections.apply(gesture(corrections.current, *arguments))
    return read_all(corrections.current)


@pytest.mark.parametrize("planes", [(), (6,)])
def test_a_split_follows_the_affinities_and_not_the_middle(planes):
    y, x = np.indices((*planes, 40, 90))[-2:]
    truth = np.digitize(x + 5 * np.sin(y / 5), [22, 70]) + 1
    points = [(*(2,) * len(planes), 20, along) for along in (5, 62, 85)]
    labels = after(fake_result(np.ones_like(truth), seen=truth), seeded.split, 0, points)
    names = np.array([0, *(labels[point] for point in points)])
    assert (labels == names[truth]).mean() > 0.97
    assert names[2] == 1


def test_without_a_boundary_a_split_cuts_the_neck_wherever_the_clicks_are():
    large, small = ball((50, 80), (25, 24), 20), ball((50, 80), (25, 54), 12)
    labels = after(fake_result(large | small), seeded.split, 0, [(10, 14), (25, 62)])
    assert (labels[large] == 1).mean() > 0.97
    assert (labels[small] == 2).mean() > 0.93
    np.testing.assert_array_equal(labels > 0, large | small)


def test_a_long_object_is_split_at_its_weakest_contact_without_a_patch():
    fragments = np.repeat(np.arange(1, 9), 6)[None].repeat(8, 0)
    truth = 1 + (fragments > 6)
    corrected = Corrections(fake_result(fragments, [0] + [1] * 8, seen=truth, fill=True)).current
    assert not seeded.split(corrected, 0, [(4, 2), (4, 46)]).patches
    np.testing.assert_array_equal(after(corrected.segmentation, seeded.split, 0, [(4, 2), (4, 46)]), truth)


def test_a_large_object_is_flooded_only_near_seeds_that_share_a_fragment(monkeypatch):
    monkeypatch.setattr(seeded, "_MAX_QUICK_VOXELS", 10)
    monkeypatch.setattr(seeded, "_REACH", {2: (12, 12)})
    fragments = np.repeat(np.arange(1, 8), 20)[None].repeat(8, 0)
    truth = 1 + (np.indices(fragments.shape)[1] >= 72)
    labels = after(fake_result(fragments, [0] + [1] * 7, seen=truth), seeded.split, 0, [(4, 65), (4, 77)])
    assert same_objects(np.delete(labels, [71, 72], 1), np.delete(truth, [71, 72], 1))


@pytest.mark.parametrize(
    "points", [[(2, 2)], [(2, 2), (2, 2)], [(2, 2), (2, 7)], [(2, 12), (3, 12)], [(2, 2), (2, 99)]]
)
def test_seeds_must_be_several_and_in_one_object(points):
    with pytest.raises(InputError, match="in one object"):
        after(fake_result(np.repeat([1, 2, 0], 5)[None].repeat(5, 0)), seeded.split, 0, points)


@pytest.mark.parametrize("shape", [(40, 60), (24, 24, 50)])
def test_holes_are_filled_across_blocks_but_not_gaps_between_objects(shape, monkeypatch):
    monkeypatch.setattr(holes, "_BLOCK", {len(shape): (13,) * len(shape)})
    left, right = ((*(n // 2 for n in shape[:-1]), x) for x in (12, 36))
    shell, shared = (ball(shape, centre, 10) & ~ball(shape, centre, 4) for centre in (left, right))
    labels = shell + shared * (2 + (np.indices(shape)[-1] > 36))
    expected = np.where(ndimage.binary_fill_holes(shell), 1, labels)
    np.testing.assert_array_equal(after(fake_result(labels), holes.fill_holes), expected)
    with pytest.raises(InputError, match="no holes"):
        after(fake_result(expected), holes.fill_holes)


def test_a_stroke_is_round_lies_in_its_plane_and_stops_at_the_border():
    shape = (3, 20, 20)
    result = fake_result(ball(shape, (0, 17, 17), 0))
    labels = after(result, edits.stroke, None, np.array([[1, 1, 5], [1, 1, 6]]), (0, 3, 3), 0)
    np.testing.assert_array_equal(labels[1] == 2, ball(shape[1:], (1, 5), 3) | ball(shape[1:], (1, 6), 3))
    assert not (labels[::2] == 2).any()
