"""Given the contrast of the training data, nothing in a picture but its specimen decides how it is scaled."""

import numpy as np
import pytest
from scipy import ndimage

from affseg.geometry import Box
from affseg.inference.domain_shift import measure_pictures
from affseg.inference.normalise import NormalisedImage
from affseg.store.opening import as_image

from helpers import photo, scattered

PERCENTILES = (1, 99.8)
TRUTH = scattered(256, 30)
EXPOSURES = {
    "as it is": lambda raw: raw,
    "brighter": lambda raw: raw * 8.0 + 100,
    "small floats": lambda raw: raw.astype(np.float32) / 65535,
}


def contrast_of(*pictures):
    return measure_pictures([(as_image(picture), 0) for picture in pictures], PERCENTILES)[0]


BRIGHT, DARK = contrast_of(photo(TRUTH)), contrast_of(photo(TRUTH, ground=1500, signal=-1000))


def seen(raw, contrast=BRIGHT):
    image = as_image(raw)
    return NormalisedImage(image, PERCENTILES, contrast).read(image.box, 0)[0][0]


def assert_shown_as_in_training(found, truth):
    """Bright objects on a quiet, dark background."""
    assert 0.55 < np.median(found[truth > 0]) < 1.2
    background = found[~ndimage.binary_dilation(truth, iterations=4)]
    assert abs(background.mean()) < 0.15
    assert background.std() < 0.06


def vignette(side):
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    return 1 / (1 + 0.3 * (y**2 + x**2)) ** 2


@pytest.mark.parametrize("exposure", EXPOSURES.values(), ids=EXPOSURES)
@pytest.mark.parametrize("signal", [400, 40, 20])
def test_a_picture_full_of_objects_is_scaled_by_its_percentiles_however_dim(exposure, signal):
    raw = exposure(photo(TRUTH, 1, signal=signal))
    np.testing.assert_array_equal(seen(raw), seen(raw, None))


EMPTY = {
    "photons": lambda rng: rng.poisson(100, (300, 300)),
    "rare photons": lambda rng: rng.poisson(0.1, (300, 300)),
    "few grey values": lambda rng: rng.normal(12, 0.5, (300, 300)).round(),
    "smeared": lambda rng: ndimage.gaussian_filter(rng.normal(100, 9, (300, 300)), 0.8),
    "striped": lambda rng: rng.normal(100, 9, (300, 300)) + rng.normal(0, 4, (300, 1)),
    "hot pixels": lambda rng: rng.poisson(100, (300, 300)) + 60000 * (rng.random((300, 300)) < 3e-4),
    "vignetted": lambda rng: rng.poisson(2000 * vignette(300)),
    "faintly vignetted": lambda rng: rng.poisson(30 * vignette(300)),
    "padded": lambda rng: np.pad(rng.poisson(100, (300, 300)), 60),
    "volume": lambda rng: rng.poisson(100, (9, 80, 80)),
    "constant": lambda rng: np.full((300, 300), 7),
}


@pytest.mark.parametrize("contrast", [BRIGHT, DARK], ids=["bright objects", "dark objects"])
@pytest.mark.parametrize("field", EMPTY.values(), ids=EMPTY)
def test_an_empty_field_looks_like_the_background_of_the_training_data(field, contrast):
    for exposure in EXPOSURES.values():
        found = seen(exposure(field(np.random.default_rng(0))), contrast)
        assert np.median(found) == pytest.approx(contrast[0].background, abs=0.02)
        assert found.std() < 1.5 * contrast[0].noise


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_a_few_objects_are_shown_as_many_are(count):
    truth = scattered(700, count)
    assert_shown_as_in_training(seen(photo(truth)), truth)
    assert_shown_as_in_training(1 - seen(photo(truth, ground=1500, signal=-1000), DARK), truth)


def test_one_faint_object_is_no_empty_field():
    truth = scattered(512, 1)
    found = seen(photo(truth, signal=35))
    assert np.median(found[truth > 0]) - np.median(found) > 0.3


@pytest.mark.parametrize("brightness", [5, 10, 100])
@pytest.mark.parametrize("kind", ["speck", "soft speck", "specks", "scale bar"])
def test_what_outshines_the_objects_does_not_dim_them(kind, brightness):
    debris = np.zeros(TRUTH.shape)
    if kind == "scale bar":
        debris[244:250, 150:240] = 1
    else:
        debris[8:24, 8:24] = 1
        debris[8:20, 100:112] = debris[240:250, 30:50] = 0.8 * (kind == "specks")
        debris = ndimage.gaussian_filter(debris, 3 * (kind == "soft speck"))
    clear = ~ndimage.binary_dilation(debris > 1e-4)
    found = seen(photo(TRUTH) + 500 * brightness * debris)
    np.testing.assert_allclose(found[clear], seen(photo(TRUTH))[clear], atol=0.1)
    assert found.max() <= 1.5


def test_a_few_bright_objects_on_a_texture_are_no_specks():
    truth, texture = scattered(256, 3), ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 400, (256, 256)), 4)
    raw = photo(truth, ground=200 + texture, signal=1200)
    np.testing.assert_array_equal(seen(raw), seen(raw, None))


@pytest.mark.parametrize(("side", "count"), [(512, 1), (512, 6), (2200, 12)])
def test_vignetting_is_taken_out_from_behind_a_few_objects(side, count):
    truth = scattered(side, count)
    assert_shown_as_in_training(seen(photo(truth, ground=600 * vignette(side), signal=600)), truth)


@pytest.mark.parametrize("fill", [0, 37, 100, 300, 65535])
@pytest.mark.parametrize("widths", [90, ((0, 200), (12, 0))])
def test_fill_of_any_value_changes_nothing_within_a_mosaic_and_looks_like_background(fill, widths):
    raw, inside = np.pad(photo(TRUTH), widths, constant_values=fill), np.pad(np.ones(TRUTH.shape, bool), widths)
    found = seen(raw)
    np.testing.assert_allclose(found[inside], seen(photo(TRUTH)).ravel(), atol=0.01)
    np.testing.assert_allclose(found[~inside], BRIGHT[0].background, atol=0.02)


def test_fill_and_shading_do_not_depend_on_the_box():
    raw = np.pad(photo(scattered(400, 4), ground=600 * vignette(400)), 70, constant_values=500)
    normalised = NormalisedImage(image := as_image(raw), PERCENTILES, BRIGHT)
    assert normalised.scales(0)[0].shading
    assert normalised.scales(0)[0].fill == 500
    whole = normalised.read(image.box, 0)[0]
    for box in image.box.tiles((67, 75)):
        np.testing.assert_array_equal(normalised.read(box, 0)[0], whole[:, *box.slices])


@pytest.mark.parametrize("contrast", [BRIGHT, None], ids=["format 2", "format 1"])
def test_a_small_specimen_is_found_in_a_large_noisy_image(contrast):
    truth = np.zeros((2400, 2400), np.uint16)
    truth[1030:1150, 1800:1920] = scattered(120, 9)
    box = Box((1000, 1770), (1180, 1950))
    found = NormalisedImage(as_image(photo(truth)), PERCENTILES, contrast).read(box, 0)[0][0]
    assert_shown_as_in_training(found, truth[box.slices])
