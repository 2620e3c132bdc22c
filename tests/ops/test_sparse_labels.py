import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED
from affseg.ops.sparse_labels import dilate, paste_objects, rim_edges

KINDS = [UNPAINTED] * 12 + [BACKGROUND, HIDDEN, UNFINISHED, 1, 2]


@given(st.integers(0, 99), st.integers(0, 6), st.sampled_from([(2, 9, 3), (1, 3, 8, 12)]))
def test_dilating_is_scipys_within_each_plane(seed, radius, shape):
    mask = np.random.default_rng(seed).random(shape) < 0.05
    expected = ndimage.maximum_filter(mask, 2 * radius + 1, mode="constant", axes=(-2, -1))
    np.testing.assert_array_equal(dilate(torch.from_numpy(mask), radius), expected)


@given(st.integers(0, 99))
def test_the_rim_is_what_a_loop_finds(seed):
    codes = np.random.default_rng(seed).choice(KINDS, (3, 7, 8)).astype(np.int32)
    offsets = [(-1, 0, 0), (0, -1, 0), (0, 0, -3)]
    expected = np.zeros((4, *codes.shape), bool)
    for z, y, x in np.argwhere(codes == UNPAINTED):
        if np.isin(codes[z, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2], [1, 2]).any():
            expected[1, z, y, x] = y >= 1 and codes[z, y - 1, x] in (UNPAINTED, BACKGROUND)
            expected[2, z, y, x] = x >= 3 and codes[z, y, x - 3] in (UNPAINTED, BACKGROUND)
            expected[3, z, y, x] = True
    np.testing.assert_array_equal(rim_edges(torch.from_numpy(codes)[None], offsets, 1)[0], expected)


def test_a_copy_goes_behind_a_patchs_own_object_as_another_object():
    codes = torch.full((2, 20, 20), UNPAINTED, dtype=torch.int32)
    codes[0, 4:10, 4:10] = codes[1, 6:14, 6:14] = 7
    codes[1, 17:, 17:] = UNFINISHED
    raw = torch.tensor([1.0, 3.0]).view(2, 1, 1, 1).expand(2, 1, 20, 20)
    pasted, labels = paste_objects(raw, codes, torch.tensor([1, 1]))
    own, copy = codes[0] == 7, (codes[1] == 7) & (codes[0] != 7)
    assert (labels[0][own] == 7).all()
    assert len(labels[0][copy].unique()) == 1
    assert labels[0, 13, 13] not in (7, UNFINISHED)
    assert torch.equal(labels[0] > 0, own | copy)
    torch.testing.assert_close(pasted[0, 0][own | copy], torch.where(own, 1.0, 3.0)[own | copy])
    assert (pasted[0, 0, 16:] == 1).all()
    assert torch.equal(labels[1], codes[1])
    assert torch.equal(pasted[1], raw[1])


def test_the_cut_through_a_half_hidden_copy_is_not_learned_as_its_outline():
    codes = torch.full((2, 10, 10), UNPAINTED, dtype=torch.int32)
    codes[1, 2:8, 2:6], codes[1, :, 6:] = 1, HIDDEN
    labels = paste_objects(torch.zeros(2, 1, 10, 10), codes, torch.tensor([1, 1]))[1][0]
    assert (labels[2:8, 6] == HIDDEN).all()
    assert (labels[2:8, 1] == UNPAINTED).all()
