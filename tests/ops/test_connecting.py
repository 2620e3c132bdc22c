import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from affseg.ops.connecting import one_object


@given(st.integers(0, 10**6), st.sampled_from([(20, 24), (6, 12, 12)]), st.integers(1, 3), st.integers(0, 3))
def test_one_object_is_connected_and_obeys_the_clicks(seed, shape, insides, outsides):
    rng = np.random.default_rng(seed)
    mask = ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0
    clicks = list(zip(*np.unravel_index(rng.permutation(mask.size)[: insides + outsides], shape), strict=True))
    inside, outside = clicks[:insides], clicks[insides:]
    found = one_object(mask, inside, outside, np.ones(shape, bool), (1,) * len(shape))
    assert ndimage.label(found)[1] == 1
    assert all(found[voxel] for voxel in inside)
    assert not any(found[voxel] for voxel in outside)


def test_a_click_outside_cuts_a_rod_and_no_bridge_crosses_a_neighbour():
    rod, free = np.zeros((11, 40), bool), np.ones((11, 40), bool)
    rod[3:8] = True
    cut = one_object(rod, [(5, 2)], [(5, 25)], free, (1, 1))
    assert cut[3:8, :22].all()
    assert not cut[:, 25:].any()
    free[:, 20] = False
    assert np.array_equal(one_object(rod, [(5, 2), (5, 30)], [], free, (1, 1)), rod & (np.arange(40) < 20))
