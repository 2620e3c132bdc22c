import numpy as np
import pytest
from skimage import measure

from affseg.simulation import modalities, shapes

SHAPE = (96, 128)


def objects_of(kind, diameter, pictures=3):
    labels = (kind(np.random.default_rng(seed), SHAPE, diameter) for seed in range(pictures))
    return [region for each in labels for region in measure.regionprops(each)]


@pytest.mark.parametrize("kind", [shapes.ovals, shapes.budding, shapes.spread_cells, shapes.rods, shapes.mosaic])
def test_objects_have_about_the_diameter_that_is_asked_for(kind):
    assert 11 < np.median([region.equivalent_diameter_area for region in objects_of(kind, 16)]) < 20


def test_rods_are_long_and_a_mosaic_leaves_no_background():
    assert np.median([rod.axis_major_length / max(rod.axis_minor_length, 1) for rod in objects_of(shapes.rods, 16)]) > 2
    assert shapes.mosaic(np.random.default_rng(0), SHAPE, 16).all()


@pytest.mark.parametrize("modality", dict.fromkeys(modality for _, modality, _ in modalities.KINDS))
def test_every_modality_shows_the_outlines_where_the_labels_have_them(modality):
    rng = np.random.default_rng(0)
    slide = modalities.Slide(rng, shapes.ovals(rng, SHAPE, 20))
    edges = np.hypot(*np.gradient(modality(slide).mean(0)))
    is_near = slide.distance < 2
    assert edges[is_near].mean() > 1.2 * edges[~is_near].mean()


def test_the_seed_alone_decides_a_picture():
    first, again, other = (modalities.random_picture(np.random.default_rng(seed), SHAPE, 20) for seed in (1, 1, 2))
    assert first[0].shape[1:] == first[1].shape == SHAPE
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first[1], other[1])
