"""The scored graph of fragments, and the table from fragment to object that clustering it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from bioimage_cpp import graph as graphs

from affseg.geometry import Shape


@dataclass(frozen=True)
class Edges:
    """Pairs of touching fragments, (n, 2), with the mean affinity between them and the voxel pairs behind it."""

    pairs: np.ndarray
    affinity: np.ndarray
    support: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Edges]) -> Edges:
        """All the edges of `parts`; a pair that occurs more than once gets its weighted mean."""
        pairs = np.concatenate([np.empty((0, 2), np.int64), *(part.pairs for part in parts)])
        affinity = np.concatenate([[], *(part.affinity for part in parts)])
        support = np.concatenate([[], *(part.support for part in parts)])
        pairs, inverse = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)
        total = np.bincount(inverse, support, len(pairs))
        return cls(pairs, np.bincount(inverse, affinity * support, len(pairs)) / total, total)

    def renamed(self, names: np.ndarray) -> Edges:
        return Edges(names[self.pairs].astype(np.int64), self.affinity, self.support)


@dataclass(frozen=True)
class FragmentGraph:
    """`sizes[i]` is the number of voxels of fragment `i`. Fragment 0 is the background, and has no edges."""

    sizes: np.ndarray
    edges: Edges


def score_edges(fragments: np.ndarray, affinities: np.ndarray, offsets: Sequence[Shape]) -> Edges:
    """The mean, for each pair of touching `fragments` (*space), of the `affinities` (offsets, *space) between them."""
    touching = graphs.region_adjacency_graph(fragments, number_of_threads=1)
    if not touching.number_of_edges:
        return Edges.join([])
    mean, count = graphs.features.affinity_features(touching, fragments, affinities, offsets, number_of_threads=1).T
    pairs = touching.uv_ids().astype(np.int64)
    real = (pairs[:, 0] > 0) & (count > 0)
    return Edges(pairs[real], mean[real], count[real])


def cluster(graph: FragmentGraph, threshold: float, min_size: int, *, keep_small: bool) -> np.ndarray:
    """The object of each fragment, by average linkage down to an affinity of `threshold` (Bailoni et al. 2022).

    An object below `min_size` voxels becomes background, or with `keep_small` joins its likeliest large neighbour.
    Objects are numbered from 1 without gaps, in a type that holds them all.
    """
    edges, count = graph.edges, len(graph.sizes)
    table = np.arange(count)
    if len(edges.pairs):
        linkage = graphs.agglomeration.GaspClusterPolicy(linkage="mean")
        nodes = graphs.UndirectedGraph.from_edges(count, edges.pairs.astype(np.uint64))
        table = linkage.optimize(nodes, edges.affinity - threshold, edge_sizes=edges.support).astype(np.int64)
    small = np.bincount(table, graph.sizes)[table] < min_size
    if keep_small:
        table = _absorb(table, small, edges)
    else:
        table[small] = table[0]
    table[table == table[0]] = -1
    return np.unique(table, return_inverse=True)[1].astype(np.uint32 if count < 2**32 else np.uint64)


def _absorb(table: np.ndarray, small: np.ndarray, edges: Edges) -> np.ndarray:
    ends = np.concatenate([edges.pairs, edges.pairs[:, ::-1]])
    strongest_first = ends[np.argsort(-np.tile(edges.affinity, 2), kind="stable")]
    links = table[strongest_first[small[strongest_first[:, 0]] & ~small[strongest_first[:, 1]]]]
    absorbed, first = np.unique(links[:, 0], return_index=True)
    host = np.arange(table.max() + 1)
    host[absorbed] = links[first, 1]
    return host[table]
