import numpy as np
import pytest


@pytest.fixture
def volume():
    """Uint16 (z, y, x), with every voxel different, so that any wrong order shows."""
    return np.arange(1, 1 + 6 * 20 * 24, dtype=np.uint16).reshape(6, 20, 24)
