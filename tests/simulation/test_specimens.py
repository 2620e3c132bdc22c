import numpy as np
import pytest
from skimage import filters, measure

from affseg import simulation
from affseg.cli.main import SAMPLES

from helpers import cells, nuclei


@pytest.mark.parametrize(("name", "shape"), [("epithelium", (50, 71)), ("nuclei", (7, 50, 71))])
def test_the_seed_alone_decides_a_specimen(name, shape):
    first, again, other = (simulation.SAMPLES[name](shape, seed=seed) for seed in (3, 3, 4))
    assert first.raw.shape == first.labels.shape == shape
    assert np.array_equal(first.raw, again.raw)
    assert np.array_equal(first.labels, again.labels)
    assert not np.array_equal(first.labels, other.labels)


def test_the_command_line_offers_every_sample():
    assert set(SAMPLES) == set(simulation.SAMPLES)


def test_cells_fill_the_epithelium_and_each_is_one_piece():
    labels = cells().labels
    assert labels.all()
    assert measure.label(labels, connectivity=1).max() == len(np.unique(labels))


def test_nuclei_touch_so_that_a_threshold_cannot_tell_them_apart():
    specimen = nuclei()
    smooth = filters.gaussian(specimen.raw, (0, 1, 1))
    bright = smooth > filters.threshold_otsu(smooth)
    assert (specimen.labels[bright] > 0).mean() > 0.9
    assert measure.label(bright).max() < specimen.labels.max() / 2
    assert specimen.frame.voxel_size[0] >= 3 * specimen.frame.voxel_size[1]


@pytest.mark.parametrize("shape", [(128, 128), (16, 64, 64)])
def test_spots_are_seeded_and_lie_at_their_dots(shape):
    specimen = simulation.spots(shape, seed=3)
    assert np.array_equal(specimen.raw, simulation.spots(shape, seed=3).raw)
    blobs = filters.difference_of_gaussians(specimen.raw, 1.2, 3)
    assert np.median(blobs[tuple(specimen.dots.round().astype(int).T)]) > np.percentile(blobs, 97)
