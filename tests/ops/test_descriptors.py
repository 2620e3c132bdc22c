import numpy as np
import pytest
import torch
from lsd_lite import get_lsds

from affseg.network.outputs import descriptor_names
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED
from affseg.ops.descriptors import known_descriptors, shape_descriptors

from helpers import cells, nuclei


def described(labels, sigma, stride=None, **options):
    codes = torch.from_numpy(labels.astype(np.int32))[None]
    return shape_descriptors(codes, sigma, stride or (1,) * labels.ndim, **options)[0].numpy()


@pytest.mark.parametrize(
    ("labels", "sigma"), [(cells().labels[:48, :40], (4.0, 3.0)), (nuclei().labels[2:9, 20:44, 20:44], (1.0, 2.0, 2.0))]
)
def test_exact_descriptors_match_lsd_lite(labels, sigma):
    ours, theirs = described(labels, sigma, exact=True), get_lsds(labels, sigma, use_paper_ordering=False)
    names = descriptor_names(labels.ndim)
    if labels.ndim == 3:
        # Without the paper's ordering, lsd-lite sorts the correlations as zy, yx, zx.
        theirs[[7, 8]] = theirs[[8, 7]]
    assert len(ours) == len(names)
    # The correlation within an object that is one voxel thin is 0 / 0, which each resolves in its own way.
    thick = (theirs[labels.ndim : 2 * labels.ndim] > 0.01).all(0) | (labels == 0)
    assert thick[labels > 0].mean() > 0.5
    np.testing.assert_allclose(ours[:, thick], theirs[:, thick], atol=5e-3)


def test_the_quick_descriptors_are_close_to_the_exact_ones():
    labels = cells().labels[:64, :64]
    assert np.abs(described(labels, (6, 6)) - described(labels, (6, 6), exact=True)).mean() < 0.04


def test_a_stride_picks_from_the_full_descriptors():
    labels = cells().labels[:31, :40]
    np.testing.assert_allclose(described(labels, (4, 4), (2, 4)), described(labels, (4, 4))[:, ::2, ::4], atol=1e-5)


@pytest.mark.parametrize(
    ("code", "is_known"), [(1, True), (BACKGROUND, True), (UNPAINTED, False), (UNFINISHED, False), (HIDDEN, False)]
)
def test_descriptors_count_on_background_and_finished_objects(code, is_known):
    known = known_descriptors(torch.full((1, 8, 8), code, dtype=torch.int32), (2, 2), (2, 2))
    assert known[0, 0, 2, 2] == is_known


def test_descriptors_do_not_count_beside_what_is_hidden():
    codes = torch.ones(1, 24, 24, dtype=torch.int32)
    codes[:, :, 16:] = HIDDEN
    known = known_descriptors(codes, (3, 3), (1, 1))[0, 0, 12]
    assert known[6]
    assert not known[14]
