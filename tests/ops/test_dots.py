import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from affseg.geometry import Box
from affseg.ops import dots


@pytest.mark.parametrize("sigma", [(2.0, 3.0), (1.0, 1.5, 1.5)])
def test_the_density_is_the_highest_bell_in_any_box(sigma):
    shape = (9, 30, 40)[-len(sigma) :]
    points = np.random.default_rng(0).random((12, len(shape))) * shape
    voxels = np.moveaxis(np.indices(shape), 0, -1)
    expected = np.max([np.exp(-0.5 * (((voxels - point) / sigma) ** 2).sum(-1)) for point in points], axis=0)
    box = Box((2, 5, 11)[-len(shape) :], (7, 21, 33)[-len(shape) :])
    np.testing.assert_allclose(dots.density_of(points, sigma, box), expected[box.slices], atol=3e-3)


def test_the_peaks_of_a_density_are_its_dots_at_their_height():
    points, sigma = np.array([[0, 0], [10, 10], [10, 18], [30, 39]]), (2.0, 2.0)
    density = 0.8 * dots.density_of(points, sigma, Box.of_shape((40, 40)))
    peaks, heights = dots.find_peaks(density, sigma, 0.5)
    assert peaks.tolist() == points.tolist()
    assert heights[1] == pytest.approx(0.8, abs=0.01)
    assert not len(dots.find_peaks(density / 2, sigma, 0.5)[0])


def test_a_dot_between_two_voxels_has_one_peak():
    density = dots.density_of(np.array([[10.5, 10.5]]), (1.0, 1.0), Box.of_shape((22, 22)))
    assert len(dots.find_peaks(density, (1.0, 1.0), 0.3)[0]) == 1


@given(st.integers(0, 10**6), st.sampled_from([(1.0, 1.0), (1.7, 2.4), (1.0, 1.3, 1.3)]), st.booleans())
def test_a_box_with_its_halo_has_the_peaks_of_the_whole(seed, sigma, has_plateaus):
    rng, whole = np.random.default_rng(seed), Box.of_shape((20, 48, 48)[-len(sigma) :])
    density = 4 * ndimage.gaussian_filter(rng.normal(size=whole.shape), 1.5).astype(np.float32)
    density = density.round() if has_plateaus else density
    box = Box.at(rng.integers(0, 14, len(sigma)), rng.integers(5, 25, len(sigma))) & whole
    around = box.grow(dots.peak_halo(sigma)) & whole
    everywhere = dots.find_peaks(density, sigma, 0.1)[0]
    nearby = dots.find_peaks(density[around.slices], sigma, 0.1)[0] + around.start
    assert nearby[dots.inside(nearby, box)].tolist() == everywhere[dots.inside(everywhere, box)].tolist()


def test_the_highest_peak_takes_the_nearest_dot_and_no_dot_is_found_twice():
    peaks, heights = np.array([[0, 1], [0, 2], [0, 50], [20, 0]]), np.array([0.4, 0.9, 0.8, 0.3])
    marked = np.array([[0.0, 0.0], [20.0, 2.0], [20.0, 1.0]])
    assert dots.match_peaks(peaks, heights, marked, (1.0, 1.0)).tolist() == [-1, 0, -1, 2]


def test_scores_count_the_peaks_that_reach_the_threshold():
    scores = dots.PeakHeights(np.array([0.9, 0.5, 0.2, 0]), np.array([0.6, 0.1])).scores(0.5)
    assert (scores.found, scores.missed, scores.extra, scores.count, scores.f1) == (2, 2, 1, 3, 4 / 7)


@pytest.mark.parametrize(
    ("on_dots", "extra", "low", "high"), [(0.95, 0.35, 0.36, 0.6), (0.2, 0.04, 0.05, 0.19), (0.9, 0.04, 0.25, 0.25)]
)
def test_the_threshold_parts_dots_from_clutter_and_otherwise_stays_at_its_default(on_dots, extra, low, high):
    heights = dots.PeakHeights(np.full(200, on_dots), np.full(60, extra))
    assert low <= dots.tune_threshold(heights) <= high
