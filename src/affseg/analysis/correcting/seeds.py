"""Nuclei as seeds: one edit after which each cell has one nucleus.

It is a seeded watershed on the graph of the fragments, so it works at any size. Besides one pass to find the nuclei,
only fragments that hold two of them are read.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.overlaps import ChildOverlaps, placed_ids
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.ops.labels import run_starts
from affseg.ops.spanning_trees import grow_seeds
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Labels
from affseg.text import counted

#: A nucleus claims a fragment that holds this share of it, or of which it fills that share.
_SHARE_OF_NUCLEUS, _SHARE_OF_FRAGMENT = 0.25, 0.5
#: A cell without a nucleus joins a neighbour if their affinity is at least this share of the threshold for merging.
_JOINING_SHARE = 0.5


@dataclass(frozen=True)
class _Claims:
    """Which nucleus, numbered from 1 through all samples, claims which fragment."""

    nuclei: np.ndarray
    fragments: np.ndarray
    #: By the number of a nucleus: its id in its sample, and the cell that holds most of it; 0 if that was dropped.
    ids: np.ndarray
    homes: np.ndarray


@dataclass(frozen=True)
class _Cut:
    """A `fragment` that is shared out. `nearest` numbers the nearest of its nuclei for each voxel of `box`."""

    fragment: int
    sample: int
    box: Box
    fragments: np.ndarray
    nearest: np.ndarray


def one_cell_per_nucleus(corrected: Corrected, nuclei: Labels, monitor: Monitor = NO_MONITOR) -> Edit:
    """Split cells with several `nuclei`. One without any joins a neighbour, or goes if their boundary is clear.

    Cells that the user has corrected or confirmed stay as they are. The network learns nothing from this edit.
    """
    placed = PlacedLabels(nuclei, corrected.fragments)
    is_open = (corrected.lut > 0) & ~np.isin(corrected.owners, corrected.with_verdict(*APPROVED))
    # A nucleus is evidence for a cell that was dropped as too faint.
    is_open |= (corrected.owners == 0) & (corrected.fragment_sizes > 0)
    is_open[0] = False
    claims = _find_claims(corrected, placed, is_open, monitor)
    seeds = np.zeros(len(corrected.owners), np.int64)
    seeds[claims.fragments] = claims.nuclei
    pairs, strengths = _contacts(corrected, is_open)
    draft = Draft(corrected)
    cells = _cell_ids(claims, draft)
    # Each nucleus is a node too, after the fragments. The neighbours of its part of a cut fragment are tied to it.
    ties: dict[tuple[int, int], int] = {}
    recut: list[int] = []
    for cut in _cuts(corrected, placed, claims, monitor):
        is_inside = cut.fragments == cut.fragment
        parts, sizes = np.unique(cut.nearest[is_inside], return_counts=True)
        seeds[cut.fragment] = parts[sizes.argmax()]
        uncovered = cut.fragments.copy()
        for part in np.delete(parts, sizes.argmax()).tolist():
            draft.cover(is_inside & (cut.nearest == part), cut.box, cut.sample, int(cells[part]), uncovered)
        recut += cells[parts].tolist()
        ties |= {(cut.fragment, other): len(seeds) + nucleus for other, nucleus in _neighbours(cut)}
    is_cut = np.isin(pairs, [fragment for fragment, _ in ties])
    for edge, end in np.argwhere(is_cut & ~is_cut[:, ::-1]).tolist():
        pairs[edge, end] = ties.get((pairs[edge, end], pairs[edge, 1 - end]), pairs[edge, end])
    grown = cells[grow_seeds(np.append(seeds, np.arange(len(cells))), pairs, strengths)[: len(seeds)]]
    moved = np.flatnonzero((grown > 0) & (grown != corrected.owners))
    draft.owners[moved] = grown[moved]
    for label in np.intersect1d(cells[cells > 0], np.hstack([recut, grown[moved], corrected.owners[moved]])):
        draft.set_verdict(int(label), Verdict.KEPT)
    for label in np.unique(corrected.lut[is_open & (grown == 0) & (corrected.lut > 0)]).tolist():
        draft.set_verdict(label, Verdict.LEFT_OVER)
    edit = draft.finish("one cell for each nucleus")
    if not edit.verdicts:
        raise InputError("Each cell has one nucleus already, or was corrected or confirmed by you.")
    return edit


def _cell_ids(claims: _Claims, draft: Draft) -> np.ndarray:
    """The cell of each nucleus, by its number. The first nucleus of a cell keeps its id."""
    cells, seeded = np.zeros(len(claims.ids), np.int64), np.unique(claims.nuclei)
    homes, firsts = np.unique(claims.homes[seeded], return_index=True)
    cells[seeded[firsts]] = homes
    for nucleus in seeded[cells[seeded] == 0]:
        cells[nucleus] = draft.new_object(Verdict.KEPT)
    return cells


def _find_claims(corrected: Corrected, nuclei: PlacedLabels, is_open: np.ndarray, monitor: Monitor) -> _Claims:
    samples = [ChildOverlaps.count(corrected.fragments, nuclei, n, monitor) for n in range(corrected.fragments.samples)]
    ids, numbers = [np.zeros(1, np.uint64)], []
    count = 1
    for sample in samples:
        found, inverse = np.unique(sample.children, return_inverse=True)
        ids.append(found)
        numbers.append(inverse + count)
        count += len(found)
    fragments = np.concatenate([sample.parents for sample in samples]).astype(np.int64)
    overlaps = ChildOverlaps(np.concatenate(numbers), fragments, np.concatenate([sample.voxels for sample in samples]))
    # Dropped fragments count as one more cell, whose id follows all others.
    dropped = corrected.unused_id
    cells = np.where(corrected.lut > 0, corrected.lut, np.where(is_open, dropped, 0))[fragments]
    by_cell = ChildOverlaps.summed(overlaps.children, cells, overlaps.voxels)
    homes, entries = np.zeros(count, np.int64), by_cell.homes()
    homes[by_cell.children[entries]] = by_cell.parents[entries]
    if not homes.any():
        raise InputError(f"No nucleus of {nuclei.labels.name} lies in a cell. Choose the nuclei of this picture.")
    if lost := int(np.sum(homes[1:] == 0)):
        monitor.notice(f"{counted(lost, 'nucleus lies', 'nuclei lie')} outside all cells, and got none.")
    is_at_home = (cells == homes[overlaps.children]) & is_open[fragments]
    is_large = (overlaps.voxels >= _SHARE_OF_NUCLEUS * overlaps.child_sizes()) | (
        overlaps.voxels >= _SHARE_OF_FRAGMENT * corrected.fragment_sizes[fragments]
    )
    # A nucleus may take a cell that has none, but no part of one that has its own.
    is_free = is_open[fragments] & ~np.isin(cells, np.append(homes, dropped))
    is_seed = np.isin(overlaps.children, overlaps.children[is_at_home])
    # One that is mostly in no visible cell needs all the dropped fragments under it, to lie in a cell afterwards.
    in_sight = np.bincount(overlaps.children, overlaps.voxels * (corrected.lut[fragments] > 0))[overlaps.children]
    is_needed = (cells == dropped) & (2 * in_sight < overlaps.child_sizes())
    is_claim = is_seed & (is_needed | (is_large & (is_at_home | is_free)))
    by_size = np.flatnonzero(is_at_home)[np.lexsort((-overlaps.voxels[is_at_home], overlaps.children[is_at_home]))]
    is_claim[by_size[run_starts(overlaps.children[by_size])]] = True
    return _Claims(overlaps.children[is_claim], fragments[is_claim], np.concatenate(ids), homes * (homes != dropped))


def _contacts(corrected: Corrected, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of fragments, (n, 2), along which seeds grow, and their strengths, which are highest within a cell."""
    graph, threshold = corrected.segmentation.graph, corrected.segmentation.settings.segment.threshold
    edges = graph.edges.within(is_open)
    # Between planes that were predicted one by one, there is only the overlap to go by.
    overlap = np.minimum(edges.support / np.sqrt(graph.sizes[edges.pairs].prod(1, dtype=float)), 1)
    affinity = np.where(np.isnan(edges.affinity), overlap, edges.affinity)
    low, high = np.sort(corrected.lut[edges.pairs].astype(np.int64)).T
    boundary = np.unique(low * corrected.unused_id + high, return_inverse=True)[1]
    mean = (np.bincount(boundary, affinity * edges.support) / np.bincount(boundary, edges.support))[boundary]
    is_inner = (low == high) & ((low > 0) | (affinity >= threshold))
    is_used = is_inner | ((low > 0) & (mean >= _JOINING_SHARE * threshold))
    # Patches have no edges, and the pieces of a cell need not touch, so a weak chain holds each cell together.
    members = np.flatnonzero(is_open & (corrected.lut > 0))
    members = members[np.argsort(corrected.lut[members], kind="stable")]
    chain = np.column_stack([members[:-1], members[1:]])[np.diff(corrected.lut[members]) == 0]
    strengths = np.where(is_inner, 3 + affinity, mean)[is_used]
    return np.vstack([edges.pairs[is_used].astype(np.int64), chain]), np.append(strengths, np.full(len(chain), 2))


def _cuts(corrected: Corrected, nuclei: PlacedLabels, claims: _Claims, monitor: Monitor) -> Iterator[_Cut]:
    """The network saw no boundary within a fragment, so one with several nuclei is cut midway between them."""
    contested = np.flatnonzero(np.bincount(claims.fragments) > 1).tolist()
    for done, fragment in enumerate(contested):
        monitor.progress("Cutting between nuclei", done, len(contested))
        sample, box = corrected.locate_fragments(np.array([fragment]))
        box = box.grow(1) & corrected.box
        fragments, ids = corrected.fragments.read(box, sample), placed_ids(nuclei, box, sample)
        seeds = np.zeros(box.shape, np.int32)
        for nucleus in claims.nuclei[claims.fragments == fragment]:
            seeds[ids == int(claims.ids[nucleus])] = nucleus
        spacing = corrected.segmentation.image.voxel_size
        nearest = scipy.ndimage.distance_transform_edt(seeds == 0, spacing, return_distances=False, return_indices=True)
        yield _Cut(fragment, sample, box, fragments, seeds[tuple(nearest)])


def _neighbours(cut: _Cut) -> Iterator[tuple[int, int]]:
    """Each fragment that touches the cut one, with the nucleus whose part it touches most."""
    is_inside = cut.fragments == cut.fragment
    rim = scipy.ndimage.binary_dilation(is_inside) & ~is_inside
    contacts = ChildOverlaps.summed(cut.fragments[rim], cut.nearest[rim], np.ones(np.count_nonzero(rim), np.int64))
    entries = contacts.homes()
    return zip(contacts.children[entries].tolist(), contacts.parents[entries].tolist(), strict=True)
