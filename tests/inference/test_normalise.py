"""Faults of the camera and of the mosaic must not change how the specimen looks to the network."""

import numpy as np
import pytest
from scipy import ndimage

from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.store.opening import as_image

from helpers import cells, write_zarr

PERCENTILES = (1, 99.8)


def seen(data):
    image = as_image(data)
    return NormalisedImage(image, PERCENTILES).read(image.box, 0)[0][0]


def camera():
    return 100 + 4 * cells().raw.astype(np.uint16)


def lone_pixels(shape, count, seed=0):
    """On a lattice, so that no two touch."""
    mask, places = np.zeros(shape, bool), np.random.default_rng(seed).permutation(shape[0] * shape[1] // 9)[:count]
    mask[::3, ::3][np.unravel_index(places, (shape[0] // 3, shape[1] // 3))] = True
    return mask


def test_a_sound_image_is_scaled_by_its_percentiles():
    black, white = np.percentile(camera(), PERCENTILES)
    np.testing.assert_allclose(seen(camera()), (camera() - black) / (white - black), atol=1e-5)


@pytest.mark.parametrize("count", [1, 30, 400])
@pytest.mark.parametrize("value", [65535, np.nan, np.inf, -1e30])
def test_lone_faulty_pixels_change_neither_the_rest_nor_stand_out(value, count):
    faulty = lone_pixels(camera().shape, count if value != -1e30 else min(count, 30))
    sound, found = seen(camera()), seen(np.where(faulty, np.float32(value), camera()))
    np.testing.assert_allclose(found[~faulty], sound[~faulty], atol=0.06)
    assert (found <= ndimage.maximum_filter(sound, 3) + 0.06).all()
    assert (found >= ndimage.minimum_filter(sound, 3) - 0.06).all()


def test_a_small_bright_spot_is_no_hot_pixel():
    raw = camera()
    raw[50:52, 60:62] = 60000
    assert (seen(raw)[50:52, 60:62] > 1.5).all()


def test_mending_does_not_depend_on_the_box():
    image = as_image(np.where(lone_pixels(camera().shape, 400), 65535, camera()))
    normalised = NormalisedImage(image, PERCENTILES)
    whole = normalised.read(image.box, 0)[0]
    for box in image.box.tiles((31, 45)):
        np.testing.assert_array_equal(normalised.read(box, 0)[0], whole[:, *box.slices])


def test_the_black_around_a_mosaic_changes_nothing_within_it():
    padded = seen(np.pad(camera() + 5000, 100))
    np.testing.assert_allclose(padded[100:-100, 100:-100], seen(camera()), atol=1e-5)
    assert not padded[:100].any()


@pytest.mark.parametrize("noise", [0, 5])
def test_an_object_too_small_to_reach_the_upper_percentile_is_about_1(noise):
    raw = np.random.default_rng(0).normal(100, noise, (512, 512))
    raw[200:210, 300:310] += 900
    assert seen(raw)[200:210, 300:310].mean() == pytest.approx(1, abs=0.05)


def test_a_large_image_that_is_nearly_all_blank_is_scaled_by_what_it_holds(tmp_path):
    raw = np.zeros((6000, 6000), np.uint16)
    raw[4100:4292, 700:892] = camera()
    image = as_image(write_zarr(tmp_path / "raw.zarr", raw, chunks=(256, 256)))
    found = NormalisedImage(image, PERCENTILES).read(Box((4100, 700), (4292, 892)), 0)[0][0]
    assert np.percentile(found, PERCENTILES[1]) == pytest.approx(1, abs=0.15)
