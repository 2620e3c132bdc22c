import numpy as np
import pytest
import torch
from scipy import ndimage

from affseg.ops import augmentations


def test_gamma_bends_the_range_and_leaves_what_lies_outside_it():
    bent = augmentations.gamma(torch.tensor([-1, 0, 0.25, 1, 3]), torch.tensor(2.0))
    assert bent.tolist() == pytest.approx([-1, 0, 0.0625, 1, 3], abs=2e-4)


@pytest.mark.parametrize("shape", [(2, 1, 12, 15), (2, 2, 3, 12, 15)])
def test_blur_matches_scipy_within_each_plane_with_a_sigma_for_each_item(shape):
    raw = np.random.default_rng(0).random(shape, np.float32)
    blurred = augmentations.blur(torch.tensor(raw), torch.tensor([0, 1.5]), 3)
    expected = ndimage.gaussian_filter(raw[1], 1.5, mode="nearest", radius=3, axes=(-2, -1))
    np.testing.assert_allclose(blurred, [raw[0], expected], atol=1e-5)
