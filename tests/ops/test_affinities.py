import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from affseg.ops.affinities import affinities, balance, grow_boundaries, known_edges
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED

OFFSETS = {
    2: [(-1, 0), (0, -1), (0, 3), (-2, 2), (9, 0)],
    3: [(-1, 0, 0), (0, -1, 0), (0, 0, 1), (0, -2, 3), (-2, 0, 0), (3, 0, 0)],
}
LEFT, ABOVE, TWO_ABOVE = [(0, 0, -1)], [(-1, 0, 0)], [(-2, 0, 0)]
seeds = st.integers(0, 2**32)


def random_codes(seed, ndim):
    kinds = [HIDDEN, UNPAINTED, BACKGROUND, 1, 1, 2, 2, 2**30 + 1, UNFINISHED]
    return np.random.default_rng(seed).choice(kinds, (5, 4, 6)[-ndim:]).astype(np.int32)


def at(codes, voxel):
    return codes[tuple(voxel)] if all(0 <= p < n for p, n in zip(voxel, codes.shape, strict=True)) else HIDDEN


def by_loop(rule, codes, offsets):
    voxels = list(np.ndindex(codes.shape))
    return np.reshape([[rule(np.array(p), np.array(o)) for p in voxels] for o in offsets], (-1, *codes.shape))


def run(function, codes, *arguments, **options):
    return function(torch.tensor(np.asarray(codes, np.int32))[None], *arguments, **options)[0].numpy()


@pytest.mark.parametrize("ndim", [2, 3])
@given(seeds)
def test_affinities_match_a_naive_loop(ndim, seed):
    codes = random_codes(seed, ndim)
    expected = by_loop(lambda p, o: at(codes, p) == at(codes, p + o) > 0, codes, OFFSETS[ndim])
    np.testing.assert_array_equal(run(affinities, codes, OFFSETS[ndim]), expected)


@pytest.mark.parametrize("ndim", [2, 3])
@given(seeds, st.booleans(), st.booleans())
def test_known_edges_match_a_naive_loop(ndim, seed, sparse, whole):
    codes = random_codes(seed, ndim)
    if not sparse:
        codes[np.isin(codes, [UNPAINTED, UNFINISHED])] = BACKGROUND

    def is_known(p, offset):
        low, high = sorted([at(codes, p), at(codes, p + offset)])
        planes = offset[0] if ndim == 3 and not whole else 0
        if planes and any(at(codes, np.add(p, (z, 0, 0))) < 0 for z in range(0, planes, np.sign(planes))):
            return False
        if high == UNFINISHED:
            return low == UNFINISHED
        return low >= 0 or (low == UNPAINTED and high > 0 and not planes)

    known = run(known_edges, codes, OFFSETS[ndim], sparse=sparse, whole_objects=whole)
    np.testing.assert_array_equal(known, by_loop(is_known, codes, OFFSETS[ndim]))


@pytest.mark.parametrize(
    ("first", "second", "in_plane", "across_planes", "across_whole_objects"),
    [
        (1, 2, True, True, True),
        (1, BACKGROUND, True, True, True),
        (1, UNPAINTED, True, False, True),
        (1, HIDDEN, False, False, False),
        (BACKGROUND, UNPAINTED, False, False, False),
        (UNPAINTED, UNPAINTED, False, False, False),
        (UNFINISHED, UNFINISHED, True, True, True),
        (UNFINISHED, UNPAINTED, False, False, False),
        (UNFINISHED, BACKGROUND, False, False, False),
        (UNFINISHED, 1, False, False, False),
    ],
)
def test_which_edges_of_sparse_labels_count(first, second, in_plane, across_planes, across_whole_objects):
    for pair in ([first, second], [second, first]):
        row, column = np.reshape(pair, (1, 1, 2)), np.reshape(pair, (2, 1, 1))
        assert run(known_edges, row, LEFT, sparse=True).any() == in_plane
        assert run(known_edges, column, ABOVE, sparse=True).any() == across_planes
        assert run(known_edges, column, ABOVE, sparse=True, whole_objects=True).any() == across_whole_objects


@pytest.mark.parametrize(("gap", "sparse"), [(UNPAINTED, True), (HIDDEN, False)])
def test_ids_on_separately_labelled_planes_are_not_compared(gap, sparse):
    assert not run(known_edges, np.reshape([1, gap, 2], (3, 1, 1)), TWO_ABOVE, sparse=sparse).any()
    assert run(known_edges, np.reshape([1, 1, 2], (3, 1, 1)), TWO_ABOVE, sparse=sparse).any()


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("in_plane", [False, True])
def test_growing_boundaries_erodes_each_object_as_scipy_does(steps, in_plane):
    labels = np.random.default_rng(0).integers(0, 4, (2, 3, 3)).repeat(6, 0).repeat(6, 1).repeat(6, 2)
    cross = ndimage.generate_binary_structure(3, 1)[1:2] if in_plane else None
    eroded = sum(i * ndimage.binary_erosion(labels == i, cross, steps or 1, border_value=1) for i in (1, 2, 3))
    np.testing.assert_array_equal(run(grow_boundaries, labels, steps, in_plane=in_plane), eroded if steps else labels)


@given(seeds)
def test_growing_boundaries_touches_only_finished_objects(seed):
    codes = random_codes(seed, 3)
    changed = run(grow_boundaries, codes, 2, in_plane=False) != codes
    assert not changed[np.isin(codes, [HIDDEN, UNPAINTED, UNFINISHED])].any()


def test_an_object_is_not_eroded_where_it_may_go_on_out_of_sight():
    grown = run(grow_boundaries, [[HIDDEN, 1, 1, 1, UNPAINTED]], 1, in_plane=True)
    assert grown.tolist() == [[HIDDEN, 1, 1, BACKGROUND, UNPAINTED]]


@pytest.mark.parametrize(("ones", "share"), [(20, 0.25), (1, 0.05), (80, 0.95)])
def test_class_weights_follow_gunpowders_rule_over_the_known_voxels(ones, share):
    target, known = torch.zeros(1, 1, 100), torch.ones(1, 1, 100)
    target[..., :ones], target[..., 90:], known[..., 80:] = 1, 1, 0
    expected = known * torch.where(target == 1, 1 / (2 * share), 1 / (2 * (1 - share)))
    torch.testing.assert_close(balance(target, known), expected)
