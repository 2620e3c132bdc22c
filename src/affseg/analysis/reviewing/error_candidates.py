"""Error candidates: how likely each possible fix of a segmentation is, and what it is worth, from the graph alone.

Each chance is a logistic function of a few ratios, which have no unit. The weights were fitted once, to the validation
splits of nuclei, 2D neurons and 3D neurons together, and to flipped, shrunk, noisy and thinned copies of those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.analysis.reviewing.proposals import Fix
from affseg.ops.fragments import Edges
from affseg.ops.spanning_trees import TreeCuts

#: The largest fixes are seldom right. With their full worth they would crowd the front of the queue.
_WORTH_EXPONENT = 1 / 3
_MIN_PROBABILITY = 0.03
#: Each refused split of an object makes its other splits this much less likely, since most are variants of one.
_REFUSAL_FACTOR = 0.5


@dataclass(frozen=True)
class ErrorCandidates:
    """One row for each fix. Its two `fragments`, (n, 2), say which one it is.

    For a merge or a split they are the ends of the strongest edge between the two parts. For a deletion both are
    the object's largest fragment, and for an addition both are the number of a faint spot.
    """

    fix: np.ndarray
    fragments: np.ndarray
    probability: np.ndarray
    #: The variation of information that a right fix would take away, in bits times voxels.
    worth: np.ndarray

    @classmethod
    def of(cls, fix: Fix, fragments: np.ndarray, logit: np.ndarray, worth: np.ndarray) -> ErrorCandidates:
        candidates = cls(np.full(len(worth), fix.value, "U6"), fragments, scipy.special.expit(logit), worth)
        return candidates.where(candidates.probability >= _MIN_PROBABILITY)

    @classmethod
    def join(cls, parts: Sequence[ErrorCandidates]) -> ErrorCandidates:
        return cls(*(np.concatenate(column) for column in zip(*(vars(p).values() for p in parts), strict=True)))

    @property
    def priority(self) -> np.ndarray:
        return self.probability * self.worth**_WORTH_EXPONENT

    def where(self, chosen: np.ndarray) -> ErrorCandidates:
        return ErrorCandidates(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class Neighbourhood:
    """Some objects, with all the edges that have an end in them."""

    edges: Edges
    #: For each edge, whether the user has settled it.
    is_settled: np.ndarray
    #: For each fragment: its object, its voxels, and the sum of affinity times support over all its edges.
    lut: np.ndarray
    sizes: np.ndarray
    attraction: np.ndarray
    #: The voxels of the median object.
    typical_size: float


def strength(edges: Edges) -> np.ndarray:
    """How firmly edges hold their fragments together, for which being sure counts more than being wide."""
    return edges.affinity**4 * edges.support


def likely_merges(around: Neighbourhood) -> ErrorCandidates:
    """A merge for each pair of touching objects, unless the user has settled any edge between them."""
    ends = np.sort(around.lut[around.edges.pairs], axis=1)
    is_between = (ends[:, 0] != ends[:, 1]) & (ends[:, 0] > 0)
    edges = around.edges.where(is_between)
    ends = ends[is_between]
    pair = np.unique(ends[:, 0] * (ends.max(initial=0) + 1) + ends[:, 1], return_inverse=True)[1]
    strongest = _argmax_by_group(pair, strength(edges))
    pull, support, contacts, settled = (
        np.bincount(pair, values)
        for values in (edges.affinity * edges.support, edges.support, None, around.is_settled[is_between])
    )
    sizes = np.bincount(around.lut, around.sizes)
    objects = ends[strongest]
    smaller, larger = np.take_along_axis(objects, np.argsort(sizes[objects], axis=1), axis=1).T
    logit = (
        0.4
        + 1.3 * _logit(pull / support)
        # A piece that hangs mostly on this one contact is likelier to belong there than one that stands by itself.
        + 0.25 * np.log(pull / (np.bincount(around.lut, around.attraction)[smaller] + 1) + 1e-4)
        - 0.35 * np.log(contacts)
        - 0.25 * np.log(sizes[smaller] / sizes[larger])
    )
    worth = _information(sizes[smaller], sizes[larger])
    return ErrorCandidates.of(Fix.MERGE, edges.pairs[strongest], np.where(settled > 0, -np.inf, logit), worth)


def likely_splits(around: Neighbourhood, is_open: np.ndarray, refusals: np.ndarray, smallest: float) -> ErrorCandidates:
    """The best cut of each object that `is_open`, into parts of at least `smallest` voxels.

    `is_open`, and the count of the splits that the user has refused, are by object id.
    """
    one, other = around.lut[around.edges.pairs].T
    is_inner = (one == other) & is_open[one]
    edges = around.edges.where(is_inner)
    fragments, cuts = tree_cuts(edges)
    owner = around.lut[fragments]
    pulls = edges.affinity * edges.support
    inward = np.bincount(edges.pairs.ravel(), pulls.repeat(2), len(around.lut))

    def both_sides(values: np.ndarray) -> np.ndarray:
        taken = cuts.node_sums(values[fragments])
        return np.array([taken, np.bincount(around.lut, values)[owner] - taken])

    sizes, outward = both_sides(around.sizes).clip(1), both_sides(around.attraction - inward).clip(0)
    pull, support = cuts.edge_sums(pulls).clip(1e-3), cuts.edge_sums(edges.support).clip(1)
    logit = (
        -2.0
        - 1.2 * _logit(pull / support)
        # A part that is drawn more to other objects than to the rest of its own is likelier not to belong.
        - 1.4 * np.log(pull / (pull + np.where(sizes[0] < sizes[1], *outward)))
        + 0.45 * np.log(sizes.max(0) / around.typical_size)
        + np.log(_REFUSAL_FACTOR) * refusals[owner]
    )
    is_allowed = (cuts.across >= 0) & (cuts.edge_sums(around.is_settled[is_inner]) < 0.5) & (sizes.min(0) >= smallest)
    ends = np.column_stack([fragments[cuts.across], fragments])
    candidates = ErrorCandidates.of(Fix.SPLIT, ends, np.where(is_allowed, logit, -np.inf), _information(*sizes))
    return candidates.where(_argmax_by_group(around.lut[candidates.fragments[:, 0]], candidates.priority))


def tree_cuts(edges: Edges) -> tuple[np.ndarray, TreeCuts]:
    """The fragments that `edges` join, and the cuts among them, whose nodes are indices into that array."""
    fragments, nodes = np.unique(edges.pairs, return_inverse=True)
    return fragments, TreeCuts(len(fragments), nodes.reshape(-1, 2), strength(edges))


def likely_deletions(
    around: Neighbourhood, is_open: np.ndarray, evidence: np.ndarray | None, foreground: np.ndarray | None
) -> ErrorCandidates:
    """A deletion for each object that `is_open`, from its `evidence` (see `ops.certainty`), by object id.

    Other programs and format 1 give none. Then each fragment's mean `foreground` is used, or else its size.
    """
    members = np.flatnonzero(is_open[around.lut])
    largest = members[_argmax_by_group(around.lut[members], around.sizes[members])]
    objects = around.lut[largest]
    sizes = np.bincount(around.lut, around.sizes)[objects]
    relative = np.log(sizes / around.typical_size)
    if evidence is not None:
        logit = -0.4 - 1.8 * evidence[objects]
    elif foreground is None:
        logit = -3.75 - 2.25 * relative
    else:
        mean = np.bincount(around.lut[members], around.sizes[members] * foreground[members])[objects] / sizes
        logit = 6.75 - 4.1 * _logit(mean) - 0.9 * relative
    return ErrorCandidates.of(Fix.DELETE, largest.repeat(2).reshape(-1, 2), logit, sizes)


def likely_additions(peaks: np.ndarray, sizes: np.ndarray, typical_size: float) -> ErrorCandidates:
    """An addition for each faint spot, from its peak foreground and its size in voxels."""
    logit = -2.7 + 0.55 * _logit(peaks) + np.log(sizes / typical_size).clip(max=0)
    return ErrorCandidates.of(Fix.ADD, np.arange(len(sizes)).repeat(2).reshape(-1, 2), logit, sizes.astype(float))


def _logit(chance: np.ndarray) -> np.ndarray:
    return scipy.special.logit(chance.clip(0.01, 0.99))


def _information(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The bits that it takes to say, for each voxel of two parts of these sizes, which part it is in."""
    return (one * np.log2(1 + other / one) + other * np.log2(1 + one / other)).astype(float)


def _argmax_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each of the `groups`, in rising order, the first row that has its highest value."""
    highest = np.full(groups.max(initial=0) + 1, -np.inf)
    np.maximum.at(highest, groups, values.astype(float))
    rows = np.flatnonzero(values == highest[groups])
    return rows[np.unique(groups[rows], return_index=True)[1]]
