"""The review queue: the likeliest and largest errors of a segmentation first, as it is after the corrections so far."""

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
from affseg.ops.graph import Edges, FragmentGraph, agglomerate, scored_by_overlap


class ReviewQueue:
    """Immutable, and so safe in any thread. Ranking reads no voxel.

    An answer settles an edge of the graph, and so does a correction that joins or cuts one. Nothing is proposed that
    would change a settled edge, so a no still holds after its objects have been merged with others.
    """

    def __init__(self, corrected: Corrected, clues: ForegroundStats | None = None) -> None:
        segmentation = corrected.segmentation
        self.corrected, self._clues = corrected, clues or ForegroundStats()
        self._edges = edges = _with_links_between_planes(segmentation.graph, segmentation.settings.segment.threshold)
        self._attraction = np.bincount(
            edges.pairs.ravel(), (edges.affinity * edges.support).repeat(2), corrected.first_patch
        )
        sizes = np.bincount(segmentation.table, segmentation.graph.sizes)[1:]
        self._usual_size = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        peaks, voxels = np.reshape([(spot.peak, spot.mask.sum()) for spot in self._clues.spots], (-1, 2)).T
        self._additions = scoring.likely_additions(peaks, voxels, self._usual_size)
        self._rank(None, np.ones(corrected.unused_id, bool))

    def __len__(self) -> int:
        return len(self._doubts.fix) + len(self._open_additions().fix)

    def updated_for(self, corrected: Corrected) -> ReviewQueue:
        """The queue for another state of the same fragments. Only the objects that differ are ranked again."""
        before, stored = self.corrected, corrected.first_patch
        if corrected.segmentation.table is not before.segmentation.table:
            return ReviewQueue(corrected, self._clues)
        differs = before.lut[:stored] != corrected.lut[:stored]
        differs[_edges_answered(before.answered ^ corrected.answered, stored)] = True
        changed = np.flatnonzero(differs | (_marks(before) != _marks(corrected)))
        is_stale = np.zeros(max(before.unused_id, corrected.unused_id), bool)
        is_stale[before.lut[changed]] = is_stale[corrected.lut[changed]] = True
        is_stale[np.flatnonzero(np.not_equal(*(_padded(s.sizes, len(is_stale)) for s in (before, corrected))))] = True
        queue = copy.copy(self)
        queue.corrected = corrected
        queue._rank(self._doubts.where(~is_stale[before.lut[self._doubts.fragments]].any(1)), is_stale)
        return queue

    def best(self, skipped: Collection[str] = ()) -> Proposal | None:
        """The first proposal whose key is not among those `skipped`."""
        return next(self.proposals(skipped), None)

    def proposals(self, skipped: Collection[str] = ()) -> Iterator[Proposal]:
        """From the best on. Making each reads one small box of the fragments."""
        candidates = ErrorCandidates.join([self._doubts, self._open_additions()])
        for row in np.lexsort((*candidates.fragments.T, -candidates.priority)):
            fix, (first, second) = Fix(candidates.fix[row]), candidates.fragments[row].tolist()
            key = _spot_key(self._clues.spots[first]) if fix is Fix.ADD else f"{fix} {first} {second}"
            if key not in skipped and (
                found := self._propose(fix, key, float(candidates.probability[row]), first, second)
            ):
                yield found

    def edit_for(self, proposal: Proposal) -> Edit:
        """The edit of `corrected` that carries out a proposal of this queue."""
        corrected = self.corrected
        if proposal.outline is not None:
            edit = edits.paint(corrected, None, proposal.outline, proposal.box, proposal.sample, "add")
        elif proposal.fix is Fix.SPLIT:
            edit = edits.detach(corrected, proposal.parts[1].tolist())
        else:
            edit = (edits.merge if proposal.fix is Fix.MERGE else edits.delete)(corrected, proposal.objects)
        return edits.as_answer(edit, proposal.key)

    def uncertainty(self) -> np.ndarray:
        """For each fragment, in 0-1, the chance of the likeliest fix at it."""
        candidates, table = self._doubts, self.corrected.lut
        is_deletion = candidates.fix == Fix.DELETE
        spurious = np.zeros(self.corrected.unused_id)
        spurious[table[candidates.fragments[is_deletion, 0]]] = candidates.probability[is_deletion]
        chances = spurious[table]
        np.maximum.at(chances, candidates.fragments.ravel(), candidates.probability.repeat(2))
        return chances

    def confidence(self) -> np.ndarray:
        """By object id, in 0-1: the chance that the likeliest fix of the object is not needed."""
        doubt = np.zeros(self.corrected.unused_id)
        np.maximum.at(doubt, self.corrected.lut, self.uncertainty())
        return 1 - doubt

    def _rank(self, kept: ErrorCandidates | None, is_stale: np.ndarray) -> None:
        """Add to the doubts that are `kept` those about the objects that are stale, by id."""
        corrected, settings, stored = self.corrected, self.corrected.segmentation.settings, self.corrected.first_patch
        table, is_stale = corrected.lut.astype(np.intp), is_stale[: corrected.unused_id] & (corrected.sizes > 0)
        is_wanted, answered = is_stale[table], _edges_answered(corrected.answered, stored)
        edges = self._edges.where(is_wanted[self._edges.pairs[:, 0]] | is_wanted[self._edges.pairs[:, 1]])
        is_settled = np.isin(edges.pairs, corrected.settled).any(1) | np.isin(
            edges.pairs @ (stored, 1), answered @ (stored, 1)
        )
        is_settled |= np.equal(*table[edges.pairs].T) != np.equal(*corrected.segmentation.table[edges.pairs].T)
        attraction = _padded(self._attraction, len(table))
        around = Neighbourhood(edges, is_settled, table, corrected.fragment_sizes, attraction, self._usual_size)

        # The graph does not know how painted or cut fragments hang together, so their objects are not split.
        is_open = is_stale.copy()
        is_open[table[corrected.settled]] = False
        refused = table[_edges_answered([key for key in corrected.answered if key.startswith(Fix.SPLIT)], stored)]
        refusals = np.bincount(refused[refused[:, 0] == refused[:, 1], 0], minlength=len(is_open))
        found = [
            scoring.likely_merges(around),
            scoring.likely_splits(around, is_open, refusals, settings.segment.min_size / 2),
        ]
        if not settings.data.objects_fill:
            is_open[corrected.with_verdict(*APPROVED)] = is_open[
                table[answered[answered[:, 0] == answered[:, 1], 0]]
            ] = False
            evidence = evidence_of(corrected.segmentation.graph, table[:stored], settings)
            if evidence is not None:
                evidence = _padded(evidence, len(is_open))
            found.append(scoring.likely_deletions(around, is_open, evidence, self._clues.foreground))
        self._doubts: ErrorCandidates = ErrorCandidates.join([kept, *found] if kept else found)

    def _open_additions(self) -> ErrorCandidates:
        spots = (self._clues.spots[number] for number in self._additions.fragments[:, 0])
        return self._additions.where(np.array([_spot_key(spot) not in self.corrected.answered for spot in spots], bool))

    def _propose(self, fix: Fix, key: str, chance: float, first: int, second: int) -> Proposal | None:
        corrected = self.corrected
        if fix is Fix.ADD:
            spot = self._clues.spots[first]
            # The user may have drawn an object here, or erased one.
            if corrected.owners[corrected.fragments.read(spot.box, spot.sample)[spot.mask]].any():
                return None
            return Proposal(fix, key, chance, spot.sample, spot.point, spot.box, outline=spot.mask)
        objects = sorted(
            {int(corrected.lut[first]), int(corrected.lut[second])}, key=lambda name: (-corrected.sizes[name], name)
        )
        parts, is_between_planes = [corrected.members(name) for name in objects], False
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
        pairs = self._edges.pairs
        fragments, cuts = scoring.tree_cuts(self._edges.where(is_member[pairs[:, 0]] & is_member[pairs[:, 1]]))
        taken = fragments[cuts.below(int(np.searchsorted(fragments, fragment)))]
        return sorted(
            (np.setdiff1d(members, taken), taken), key=lambda part: -self.corrected.fragment_sizes[part].sum()
        )


def _spot_key(spot: Spot) -> str:
    return f"{Fix.ADD} at {' '.join(map(str, (spot.sample, *spot.point)))}"


def _edges_answered(keys: Collection[str], count: int) -> np.ndarray:
    """(n, 2): the fragments that keys name, the lower first. Keys come from files, so any others are passed over."""
    named = (key.split()[1:] for key in keys)
    pairs = [sorted(map(int, pair)) for pair in named if len(pair) == 2 and all(map(str.isdecimal, pair))]
    return np.array([pair for pair in pairs if pair[1] < count], np.int64).reshape(-1, 2)


def _marks(corrected: Corrected) -> np.ndarray:
    """For each stored fragment, a number that changes whenever what the user has said of it or its object does."""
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
    edges, is_link = graph.edges, np.isnan(graph.edges.affinity)
    if not is_link.any():
        return edges
    sections = agglomerate(FragmentGraph(graph.sizes, edges.where(~is_link)), threshold, 0, keep_small=False)
    ends = np.sort(sections[edges.pairs].astype(np.int64), axis=1)
    pair = np.unique(ends @ (len(sections), 1), return_inverse=True)[1]
    shared = Edges(ends, edges.affinity, np.bincount(pair, edges.support)[pair])
    affinity = scored_by_overlap(shared, np.bincount(sections, graph.sizes), threshold).affinity
    return Edges(edges.pairs, affinity.clip(0, 1), edges.support)
