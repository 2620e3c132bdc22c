from unittest import mock

import numpy as np
import pytest

from affseg.gui.viewer.arrays import Deferred


@pytest.mark.parametrize("second", [np.s_[2], np.s_[1, :, 3:], np.s_[:, 1:4], np.s_[-1, ::2, 0]])
def test_a_deferred_level_is_cut_as_numpy_cuts_and_is_read_only_at_the_end(second):
    values, first = np.arange(4 * 9 * 11).reshape(4, 9, 11), np.s_[:, 2:8, 3:99]
    stored = mock.MagicMock(shape=values.shape, dtype=values.dtype)
    stored.__getitem__.side_effect = values.__getitem__
    np.testing.assert_array_equal(np.asarray(Deferred(stored)[first][second]), values[first][second])
    assert stored.__getitem__.call_count == 1
