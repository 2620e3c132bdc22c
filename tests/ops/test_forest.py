import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from affseg.ops.spanning_trees import grow_seeds


@given(st.integers(0, 10**6), st.integers(0, 90))
def test_seeds_grow_as_when_edges_are_joined_one_by_one_from_the_strongest(seed, edges):
    rng = np.random.default_rng(seed)
    seeds = rng.integers(1, 4, 40) * (rng.random(40) < 0.15)
    pairs, strengths = rng.integers(40, size=(edges, 2)), rng.random(edges)
    trees, expected = np.arange(40), seeds.copy()
    for a, b in pairs[np.argsort(-strengths)]:
        if not (expected[a] and expected[b]):
            trees[trees == trees[b]] = trees[a]
            expected[trees == trees[a]] = max(expected[a], expected[b])
    np.testing.assert_array_equal(grow_seeds(seeds, pairs, strengths), expected)
