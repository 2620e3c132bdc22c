import numpy as np
import pytest
import torch
from skimage.transform import rescale
from torch.nn import functional

import affseg
from affseg.geometry import Box
from affseg.network.model import Model, load_model
from affseg.ops.resampling import resampled
from affseg.store.image import StoredArray

from helpers import cells


@pytest.fixture
def model(trained):
    """Trained on pixels of 0.5 µm."""
    plain = load_model(trained, torch.device("cpu"))
    info = plain.info.model_copy(update={"voxel_size": (0.5, 0.5), "unit": "micrometer"})
    return Model(info, plain.network.state_dict(), plain.device)


def with_pixels(data, size, unit):
    return StoredArray(data, "the picture", "yx", (size, size), (0, 0), unit)


@pytest.mark.parametrize("shape", [(90, 100), (20, 16), (20, 100)])
def test_resampling_matches_torch_and_does_not_depend_on_the_box(shape):
    data = np.random.default_rng(0).random((2, 60, 40), np.float32)
    expected = functional.interpolate(torch.from_numpy(data)[None], shape, mode="bilinear", antialias=True)[0]
    box, ratios = Box((3, 2), (17, 13)), (60 / shape[0], 40 / shape[1])
    found = resampled(lambda part: data[:, *part.slices], (60, 40), box, ratios)
    np.testing.assert_allclose(found, expected[:, *box.slices], atol=1e-5)


def test_finer_pixels_are_resampled_and_it_says_so(model, caplog):
    raw, truth = rescale(cells(1).raw, 3, preserve_range=True), rescale(cells(1).labels, 3, order=0)
    unaware = affseg.evaluate(affseg.segment(model, raw), truth).ap50
    assert "resampled" not in caplog.text
    aware = affseg.evaluate(affseg.segment(model, with_pixels(raw, 500 / 3, "nanometer")), truth).ap50
    assert "0.33 x 0.33 times the model's, so the network sees it resampled" in caplog.text
    assert aware > 0.75 > unaware


def test_coarser_pixels_are_resampled_too(model):
    raw, truth = rescale(cells(1).raw, 2 / 3, preserve_range=True), rescale(cells(1).labels, 2 / 3, order=0)
    assert affseg.evaluate(affseg.segment(model, with_pixels(raw, 0.75, "micrometer")), truth).ap50 > 0.7


@pytest.mark.parametrize(("size", "told"), [(0.55, ""), (352.0, "too far to resample")])
def test_a_small_or_an_absurd_difference_is_not_resampled(model, caplog, size, told):
    found = affseg.predict(model, with_pixels(cells(1).raw, size, "micrometer")).read()
    np.testing.assert_array_equal(found, affseg.predict(model, cells(1).raw).read())
    assert told in caplog.text if told else not caplog.text
