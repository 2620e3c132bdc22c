from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from affseg.ops.fragments import Edges, FragmentGraph, agglomerate, insideness, score_edges


def graph(sizes, *edges):
    rows = np.array(edges, float).reshape(-1, 4)
    return FragmentGraph(np.array([0, *sizes]), Edges(rows[:, :2].astype(int), rows[:, 2], rows[:, 3]))


def groups(table):
    return sorted(np.flatnonzero(table == name).tolist() for name in np.unique(table))


def as_dict(edges):
    return {tuple(pair): (a, n) for pair, a, n in zip(edges.pairs.tolist(), edges.affinity, edges.support, strict=True)}


def test_edge_scores_match_a_naive_loop():
    rng, offsets = np.random.default_rng(0), ((-1, 0, 0), (0, -1, 0), (0, 0, -1), (0, -3, 0))
    fragments = rng.integers(0, 5, (3, 7, 6)).astype(np.uint64)
    values = rng.random((4, 3, 7, 6), np.float32)
    is_inside, found = insideness(values, offsets, in_plane=True) > 0.5, defaultdict(list)
    for channel, offset in enumerate(offsets):
        for here in np.ndindex(fragments.shape):
            there = tuple(np.add(here, offset))
            if min(there) >= 0 and (channel in (1, 2) or (is_inside[here] and is_inside[there])):
                found[tuple(sorted((int(fragments[here]), int(fragments[there]))))].append(values[channel][here])
    expected = {(a, b): pytest.approx((np.mean(v), len(v))) for (a, b), v in found.items() if 0 < a < b}
    assert as_dict(score_edges(fragments, values, offsets)) == expected


def test_joining_edges_weighs_repeats_and_drops_loops():
    parts = [graph([], (2, 1, 1.0, 3), (3, 3, 0.5, 1)).edges, graph([], (1, 2, 0.0, 1), (1, 3, 0.2, 2)).edges]
    assert as_dict(Edges.join(parts)) == {(1, 2): (0.75, 4), (1, 3): (0.2, 2)}


@given(seed=st.integers(0, 999), threshold=st.floats(0.1, 0.9))
def test_clustering_matches_naive_average_linkage(seed, threshold):
    rng = np.random.default_rng(seed)
    edges = [(a, b, rng.random(), rng.integers(1, 9)) for b in range(1, 10) for a in range(1, b) if rng.random() < 0.4]
    names = np.arange(10)
    while True:
        between = defaultdict(lambda: np.zeros(2))
        for a, b, affinity, support in edges:
            if names[a] != names[b]:
                between[tuple(sorted(names[[a, b]]))] += (affinity * support, support)
        mean, kept, absorbed = max(((s / n, *pair) for pair, (s, n) in between.items()), default=(0, 0, 0))
        if mean <= threshold:
            break
        names[names == absorbed] = kept
    assert groups(agglomerate(graph([5] * 9, *edges), threshold, 0, keep_small=False)) == groups(names)


def test_a_small_object_is_removed_or_joins_its_likeliest_neighbour():
    chain = graph([50, 3, 50], (1, 2, 0.1, 1), (2, 3, 0.3, 1))
    assert groups(agglomerate(chain, 0.5, 10, keep_small=False)) == [[0, 2], [1], [3]]
    assert groups(agglomerate(chain, 0.5, 10, keep_small=True)) == [[0], [1], [2, 3]]


def test_planes_without_affinities_between_them_are_linked_by_overlap():
    # Two slanting columns, each of which grazes the other's section on the next plane.
    fragments = np.zeros((3, 4, 24), np.uint64)
    for z in range(3):
        fragments[z, :, z : z + 10], fragments[z, :, z + 10 : z + 20] = 2 * z + 1, 2 * z + 2
    edges = score_edges(fragments, np.zeros((2, *fragments.shape), np.float32), ((0, -1, 0), (0, 0, -1)))
    table = agglomerate(FragmentGraph(np.bincount(fragments.ravel().astype(int)), edges), 0.55, 0, keep_small=True)
    assert groups(table) == [[0], [1, 3, 5], [2, 4, 6]]


def test_more_objects_than_sixteen_bits_keep_ids_of_their_own():
    assert len(np.unique(agglomerate(graph([1] * 70_000), 0.5, 0, keep_small=False))) == 70_001
