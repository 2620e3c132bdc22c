"""The review queue: the likeliest and largest errors of a corrected segmentation, best first."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator

import numpy as np

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.reviewing import error_candidates as scoring
from affseg.analysis.reviewing.error_candidates import ErrorCandidates, Neighbourhood
from affseg.analysis.reviewing.foreground_stats import ForegroundStats, Spot
from affseg.analysis.reviewing.proposals import Fix, Proposal, meeting_place, middle_of, surroundings
from affseg.inference.segment import evidence_of
from affseg.ops.fragments import Edges, FragmentGraph, agglomerate, scored_by_overlap


class ReviewQueue:
    """The ranked error candidates of one `Corrected`: immutable, so thread-safe. Ranking reads no voxel.

    An answer settles an edge of the graph, and so does a correction that joins or cuts one. Nothing is proposed that
    would change a settled edge, so a no still holds after its objects have been merged with others.
    """

    def __init__(self, corrected: Corrected, stats: ForegroundStats | None = None) -> None:
        segmentation = corrected.segmentation
        self.corrected = corrected
        self._stats = stats or ForegroundStats()
        self._edges = _with_links_between_planes(segmentation.graph, segmentation.settings.segment.threshold)
        pulls = self._edges.affinity * self._edges.support
        self._attraction = np.bincount(self._edges.pairs.ravel(), pulls.repeat(2), corrected.first_patch)
        sizes = np.bincount(segmentation.lut, segmentation.graph.sizes)[1:]
        self._typical_size = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        peaks, voxels = np.reshape([(spot.peak, spot.mask.sum()) for spot in self._stats.spots], (-1, 2)).T
        self._additions = scoring.likely_additions(peaks, voxels, self._typical_size)
        self._rank(None, np.ones(corrected.unused_id, bool))

    def __len__(self) -> int:
        return len(self._candidates.fix) + len(self._open_additions().fix)

    def updated_for(self, corrected: Corrected) -> ReviewQueue:
        """The queue for another state of the same fragments. Only the objects that differ are ranked again."""
        before, stored = self.corrected, corrected.first_patch
        if corrected.segmentation.lut is not before.segmentation.lut:
            return ReviewQueue(corrected, self._stats)
        differs = before.lut[:stored] != corrected.lut[:stored]
        differs[_edges_answered(before.answered ^ corrected.answered, stored)] = True
        changed = np.flatnonzero(differs | (_review_state(before) != _review_state(corrected)))
        is_stale = np.zeros(max(before.unused_id, corrected.unused_id), bool)
        is_stale[before.lut[changed]] = is_stale[corrected.lut[changed]] = True
        is_stale |= _padded(before.sizes, len(is_stale)) != _padded(corrected.sizes, len(is_stale))
        queue = copy.copy(self)
        queue.corrected = corrected
        queue._rank(self._candidates.where(~is_stale[before.lut[self._candidates.fragments]].any(1)), is_stale)
        return queue

    def best(self, skipped: Collection[str] = ()) -> Proposal | None:
        """The first proposal whose key is not among those `skipped`."""
        return next(self.proposals(skipped), None)

    def proposals(self, skipped: Collection[str] = ()) -> Iterator[Proposal]:
        """The proposals, best first. Making each reads one small box of the fragments."""
        candidates = ErrorCandidates.join([self._candidates, self._open_additions()])
        for row in np.lexsort((*candidates.fragments.T, -candidates.priority)):
            fix = Fix(candidates.fix[row])
            first, second = candidates.fragments[row].tolist()
            key = _spot_key(self._stats.spots[first]) if fix is Fix.ADD else f"{fix} {first} {second}"
            if key in skipped:
                continue
            if proposal := self._propose(fix, key, float(candidates.probability[row]), first, second):
                yield proposal

    def edit_for(self, proposal: Proposal) -> Edit:
        """The edit that carries out a proposal of this queue."""
        if proposal.outline is not None:
            edit = edits.paint(self.corrected, None, proposal.outline, proposal.box, proposal.sample, "add")
        elif proposal.fix is Fix.SPLIT:
            edit = edits.detach(self.corrected, proposal.parts[1].tolist())
        elif proposal.fix is Fix.MERGE:
            edit = edits.merge(self.corrected, proposal.objects)
        else:
            edit = edits.delete(self.corrected, proposal.objects)
        return edit

    def uncertainty(self) -> np.ndarray:
        """For each fragment, in 0-1, the chance of the likeliest fix at it."""
        candidates, lut = self._candidates, self.corrected.lut
        is_deletion = candidates.fix == Fix.DELETE
        spurious = np.zeros(self.corrected.unused_id)
        spurious[lut[candidates.fragments[is_deletion, 0]]] = candidates.probability[is_deletion]
        chances = spurious[lut]
        np.maximum.at(chances, candidates.fragments.ravel(), candidates.probability.repeat(2))
        return chances

    def confidence(self) -> np.ndarray:
        """The confidence of each object by id, in 0-1: the chance that its likeliest fix is not needed."""
        doubt = np.zeros(self.corrected.unused_id)
        np.maximum.at(doubt, self.corrected.lut, self.uncertainty())
        return 1 - doubt

    def _rank(self, unchanged: ErrorCandidates | None, is_stale: np.ndarray) -> None:
        """Score the candidates of the objects that are stale, by id, and add them to the `unchanged` ones."""
        corrected, segmentation = self.corrected, self.corrected.segmentation
        stored = corrected.first_patch
        lut = corrected.lut.astype(np.intp)
        is_open = is_stale[: corrected.unused_id] & (corrected.sizes > 0)
        is_wanted = is_open[lut]
        edges = self._edges.where(is_wanted[self._edges.pairs[:, 0]] | is_wanted[self._edges.pairs[:, 1]])
        answered = _edges_answered(corrected.answered, stored)
        is_settled = np.isin(edges.pairs, corrected.settled).any(1)
        is_settled |= np.isin(edges.pairs @ (stored, 1), answered @ (stored, 1))
        is_settled |= np.equal(*lut[edges.pairs].T) != np.equal(*segmentation.lut[edges.pairs].T)
        attraction = _padded(self._attraction, len(lut))
        around = Neighbourhood(edges, is_settled, lut, corrected.fragment_sizes, attraction, self._typical_size)

        # The graph does not know how painted or cut fragments hang together, so their objects are not split.
        is_open[lut[corrected.settled]] = False
        refused = lut[_edges_answered([key for key in corrected.answered if key.startswith(Fix.SPLIT)], stored)]
        refusals = np.bincount(refused[refused[:, 0] == refused[:, 1], 0], minlength=len(is_open))
        splits = scoring.likely_splits(around, is_open, refusals, segmentation.settings.segment.min_size / 2)
        found = [scoring.likely_merges(around), splits]
        if not corrected.objects_fill:
            is_open[corrected.with_verdict(*APPROVED)] = False
            is_open[lut[answered[answered[:, 0] == answered[:, 1], 0]]] = False
            evidence = evidence_of(segmentation.graph, lut[:stored], segmentation.settings)
            if evidence is not None:
                evidence = _padded(evidence, len(is_open))
            found.append(scoring.likely_deletions(around, is_open, evidence, self._stats.foreground))
        self._candidates: ErrorCandidates = ErrorCandidates.join([unchanged, *found] if unchanged else found)

    def _open_additions(self) -> ErrorCandidates:
        spots = (self._stats.spots[number] for number in self._additions.fragments[:, 0])
        is_open = [_spot_key(spot) not in self.corrected.answered for spot in spots]
        return self._additions.where(np.array(is_open, bool))

    def _propose(self, fix: Fix, key: str, chance: float, first: int, second: int) -> Proposal | None:
        corrected = self.corrected
        if fix is Fix.ADD:
            spot = self._stats.spots[first]
            # The user may have drawn an object here, or erased one.
            if corrected.owners[corrected.fragments.read(spot.box, spot.sample)[spot.mask]].any():
                return None
            return Proposal(fix, key, chance, spot.sample, spot.point, spot.box, outline=spot.mask)
        objects = sorted(set(corrected.lut[[first, second]].tolist()), key=lambda n: (-corrected.sizes[n], n))
        parts = [corrected.members(label) for label in objects]
        is_between_planes = False
        if fix is Fix.DELETE:
            sample, box = corrected.locate_fragments(np.array([first]))
            point = middle_of(corrected.fragments.read(box, sample) == first, box)
        else:
            sample, point, is_between_planes = meeting_place(corrected, first, second)
        box = surroundings(corrected, np.concatenate(parts), point)
        if fix is Fix.SPLIT:
            parts = self._sides(parts[0], second)
        return Proposal(fix, key, chance, sample, point, box, tuple(objects), tuple(parts), None, is_between_planes)

    def _sides(self, members: np.ndarray, fragment: int) -> list[np.ndarray]:
        """The two parts of an object after the cut at `fragment`, the larger first."""
        is_member = np.zeros(self.corrected.first_patch, bool)
        is_member[members] = True
        fragments, cuts = scoring.tree_cuts(self._edges.within(is_member))
        taken = fragments[cuts.below(int(np.searchsorted(fragments, fragment)))]
        sides = np.setdiff1d(members, taken), taken
        return sorted(sides, key=lambda side: -self.corrected.fragment_sizes[side].sum())


def _spot_key(spot: Spot) -> str:
    return f"{Fix.ADD} at {' '.join(map(str, (spot.sample, *spot.point)))}"


def _edges_answered(keys: Collection[str], count: int) -> np.ndarray:
    """The (n, 2) sorted pairs of fragments in these `keys`. Keys come from files, so invalid ones are skipped."""
    named = (key.split()[1:] for key in keys)
    pairs = [sorted(map(int, pair)) for pair in named if len(pair) == 2 and all(map(str.isdecimal, pair))]
    return np.array([pair for pair in pairs if pair[1] < count], np.int64).reshape(-1, 2)


def _review_state(corrected: Corrected) -> np.ndarray:
    """For each stored fragment, a number that changes with the user's verdict on it or on its object."""
    verdicts = np.zeros(corrected.unused_id, np.uint8)
    verdicts[corrected.with_verdict(Verdict.CORRECTED)] = 1
    verdicts[corrected.lut[corrected.settled]] += 2
    marks = verdicts[corrected.lut]
    marks[corrected.settled] += 4
    return marks[: corrected.first_patch]


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values, (0, length - len(values)))


def _with_links_between_planes(graph: FragmentGraph, threshold: float) -> Edges:
    """The edges, with those for which a 2D network predicted nothing scored as the clustering scores them."""
    edges = graph.edges
    is_link = np.isnan(edges.affinity)
    if not is_link.any():
        return edges
    sections = agglomerate(FragmentGraph(graph.sizes, edges.where(~is_link)), threshold, 0, keep_small=False)
    ends = np.sort(sections[edges.pairs].astype(np.int64), axis=1)
    pair = np.unique(ends @ (len(sections), 1), return_inverse=True)[1]
    shared = Edges(ends, edges.affinity, np.bincount(pair, edges.support)[pair])
    affinity = scored_by_overlap(shared, np.bincount(sections, graph.sizes), threshold).affinity
    return Edges(edges.pairs, affinity.clip(0, 1), edges.support)
