"""Maximum spanning trees of a graph: the cuts along their edges, and the seeded watershed (Cousty et al. 2009)."""

import numpy as np
import scipy


class TreeCuts:
    """The two-way cuts of a graph along its maximum spanning forest. Cut `n` takes the subtree of node `n`.

    A narrow or weak place between two well-knit groups of nodes is crossed by one edge of the tree, and so is among
    these cuts. The sums over all of them together take a few passes over the graph.
    """

    def __init__(self, count: int, pairs: np.ndarray, strength: np.ndarray) -> None:
        """`count` is the number of nodes, and `pairs` (n, 2) are the distinct edges."""
        rank = np.empty(len(pairs))
        rank[np.argsort(-strength, kind="stable")] = np.arange(1, len(pairs) + 1)
        # One more node, joined to all others by edges weaker than any, makes a single tree of the forest.
        nodes = np.arange(count)
        ends = np.vstack([pairs, np.column_stack([nodes, np.full(count, count)])]).T.astype(np.int32)
        graph = scipy.sparse.csr_array((np.append(rank, len(pairs) + 1 + nodes), tuple(ends)), shape=(count + 1,) * 2)
        tree = scipy.sparse.csgraph.minimum_spanning_tree(graph)
        order, parents = scipy.sparse.csgraph.breadth_first_order(tree, count, directed=False)
        parents[count] = count
        self._pairs, self._parents = pairs, parents
        #: The other end of each cut's edge of the tree; -1 for the top of a part, which has no cut.
        self.across = np.where(parents[:count] == count, -1, parents[:count])
        self._first, self._stop = _intervals(order.tolist(), parents.tolist())
        self._ancestors = self._common_ancestors(*pairs.T)

    def below(self, node: int) -> np.ndarray:
        """The nodes that a cut takes."""
        return np.flatnonzero(self._is_ancestor(node, np.arange(len(self.across))))

    def node_sums(self, values: np.ndarray) -> np.ndarray:
        """For each cut, the sum of the nodes' `values` over what it takes."""
        running = np.bincount(self._first[: len(values)] + 1, values, len(self._first) + 1).cumsum()
        return (running[self._stop] - running[self._first])[:-1]

    def edge_sums(self, values: np.ndarray) -> np.ndarray:
        """For each cut, the sum of the edges' `values` over those that it crosses."""
        at_first, at_second, at_meeting = (
            np.bincount(nodes, values, len(self.across)) for nodes in (*self._pairs.T, self._ancestors)
        )
        return self.node_sums(at_first + at_second - 2 * at_meeting)

    def _is_ancestor(self, upper: np.ndarray | int, lower: np.ndarray) -> np.ndarray:
        return (self._first[upper] <= self._first[lower]) & (self._first[lower] < self._stop[upper])

    def _common_ancestors(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The lowest common ancestors, by binary lifting."""
        jumps = [self._parents]
        while (jumps[-1] != len(self.across)).any():
            jumps.append(jumps[-1][jumps[-1]])
        for jump in reversed(jumps):
            one = np.where(self._is_ancestor(jump[one], other), one, jump[one])
        return np.where(self._is_ancestor(one, other), one, self._parents[one])


def _intervals(order: list[int], parents: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each node's depth-first position, and the first position beyond its subtree.

    `order` has each parent before its children. scipy's depth-first order would take quadratic time at the top node.
    """
    sizes, first, filled = [1] * len(order), [0] * len(order), [1] * len(order)
    for node in order[:0:-1]:
        sizes[parents[node]] += sizes[node]
    for node in order[1:]:
        first[node] = first[parents[node]] + filled[parents[node]]
        filled[parents[node]] += sizes[node]
    return np.array(first), np.add(first, sizes)


def grow_seeds(seeds: np.ndarray, pairs: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """For each node, the value in `seeds` (nodes,) that its strongest path leads to; 0 if there is no path to one.

    `pairs` (edges, 2) are nodes, and a path is as strong as its weakest edge. In each of a few rounds, every tree
    without a seed joins its strongest neighbour (Boruvka). That needs no graph to be built, which takes most of the
    time of a library's watershed.
    """
    first, second = pairs[np.argsort(-strengths)].T
    nodes = trees = np.arange(len(seeds))
    is_free = seeds == 0
    while (is_open := (first != second) & (is_free[first] | is_free[second])).any():
        first, second = first[is_open], second[is_open]
        strongest = np.full(len(nodes), len(first))
        for ends in (first, second):
            np.minimum.at(strongest, ends, np.arange(len(ends)))
        joining = np.flatnonzero(is_free & (strongest < len(first)))
        parents = nodes.copy()
        parents[joining] = first[strongest[joining]] + second[strongest[joining]] - joining
        # Of two that have chosen each other, the lower is the root.
        parents = np.where((parents[parents] == nodes) & (nodes < parents), nodes, parents)
        while not np.array_equal(parents[parents], parents):
            parents = parents[parents]
        trees, first, second = parents[trees], parents[first], parents[second]
    return seeds[trees]
