import numpy as np
import pytest
import torch
from scipy import ndimage

from affseg.ops import augmentations


@pytest.mark.parametrize("ndim", [2, 3])
def test_resampling_matches_scipy_and_carries_large_codes(ndim):
    rng, crop, patch = np.random.default_rng(0), (4, 14, 16)[-ndim:], (4, 6, 8)[-ndim:]
    raw, codes = rng.random(crop, np.float32), rng.integers(2**30, 2**31 - 1, crop, np.int32)
    matrix = np.eye(ndim, dtype=np.float32)
    matrix[-2:, -2:] += rng.uniform(-0.3, 0.3, (2, 2))
    positions = augmentations.affine_positions(torch.tensor(matrix[-2:, -2:])[None], patch[-2:])
    warped, picked = augmentations.resample(torch.tensor(raw)[None, None], torch.tensor(codes)[None], positions)
    offset = (np.array(crop) - 1) / 2 - matrix @ (np.array(patch) - 1) / 2
    for ours, source, order in ((warped[0, 0], raw, 1), (picked[0], codes, 0)):
        expected = ndimage.affine_transform(source, matrix, offset, patch, order=order, mode="nearest")
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


def test_the_elastic_field_passes_through_its_control_points():
    control = torch.arange(18.0).view(1, 2, 3, 3)
    field = augmentations.elastic_field(control, (9, 9))
    torch.testing.assert_close(field[:, :, ::4, ::4], control)
