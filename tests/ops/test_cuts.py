import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

from affseg.ops.spanning_trees import TreeCuts


def count_parts(count, pairs):
    return csgraph.connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count)))[0]


@given(st.integers(1, 14), st.floats(0, 0.6), st.integers(0, 1000))
def test_sums_are_those_of_a_loop_and_each_cut_makes_one_more_part(count, density, seed):
    rng = np.random.default_rng(seed)
    pairs = np.array([p for p in itertools.combinations(range(count), 2) if rng.random() < density], int).reshape(-1, 2)
    strength, weights, sizes = rng.random(len(pairs)), rng.random(len(pairs)), rng.random(count)
    cuts = TreeCuts(count, pairs, strength)
    assert np.count_nonzero(cuts.across < 0) == count_parts(count, pairs)
    for node in np.flatnonzero(cuts.across >= 0):
        taken = cuts.below(node)
        is_crossed = np.isin(pairs, taken).sum(1) == 1
        assert np.isclose(cuts.node_sums(sizes)[node], sizes[taken].sum())
        assert np.isclose(cuts.edge_sums(weights)[node], weights[is_crossed].sum())
        assert count_parts(count, pairs[~is_crossed]) == count_parts(count, pairs) + 1
        assert set(pairs[is_crossed][strength[is_crossed].argmax()]) == {node, cuts.across[node]}
