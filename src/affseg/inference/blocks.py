"""The work on one block in each pass over an image, and the assembly of the blocks' graphs into one.

A block does not know its neighbours' fragments while it has its affinities, so it records the few affinities that cross
its faces, at a byte each: its seam notes. Once all fragments exist, those give the edges of one large block.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from affseg.blockwise.ledger import Entry, Ledger, checksum_entry
from affseg.blockwise.plan import Block, BlockPlan
from affseg.geometry import Box, Shape, with_z
from affseg.inference.predictor import Prediction, as_bytes
from affseg.inference.region import Region
from affseg.inference.result import UNNUMBERED, apply_lut, with_global_ids
from affseg.inference.segment import fragments_of, lift_to_3d, object_lut
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.ops.fragments import (
    Edges,
    FragmentBoxes,
    FragmentGraph,
    cores_of,
    counts_everywhere,
    insideness,
    links_by_overlap,
    peaks_of,
    renumber,
    score_edges,
)
from affseg.settings.schema import Settings
from affseg.store.block_image import BlockImage
from affseg.store.image import Labels, StoredArray

_EDGE_FIELDS = ("pairs", "affinity", "support")
#: Fragments are flooded this many voxels beyond a block, so that its faces do not shape them.
_MARGIN = 16
#: A seam note is an affinity as 1 to 255, or 0 for a pair of voxels that does not count.
_NOTE_LEVELS = 254


@dataclass(frozen=True)
class WriteOutputs:
    region: Region
    outputs: BlockImage

    def __call__(self, block: Block) -> Entry:
        if self.region.is_masked_out(block):
            return {}
        values = self.region.predict_all(block.box, block.sample, self.outputs.levels[0].dtype)
        return checksum_entry(self.outputs.write(block.sample, block.box, values))


@dataclass(frozen=True)
class MakeFragments:
    """Writes fragments that are numbered within the block. Its ledger entry is their graph and the seam notes."""

    region: Region
    fragments: BlockImage
    outputs: BlockImage | None

    def __call__(self, block: Block) -> Entry:
        region, box, settings = self.region, block.box, self.region.settings
        if region.is_masked_out(block) or region.is_blank(block):
            return {}
        z_margin = 0 if settings.has_flat_fragments else _MARGIN // 2
        # Planes that are only there for the offsets to reach are not flooded.
        flooded = box.grow(with_z((_MARGIN, _MARGIN), len(box.shape), z_margin)) & region.image.box
        context = flooded | (_reach(box, region.offsets) & region.image.box)
        inner = box.within(context)
        prediction = region.predict(context, block.sample, region.outputs.names if self.outputs else WATERSHED_INPUTS)
        checksum = self.outputs.write(block.sample, box, as_bytes(prediction.values[:, *inner])) if self.outputs else 0

        prediction = lift_to_3d(prediction, settings)
        fragments = np.zeros(context.shape, np.uint64)
        fragments[flooded.within(context)] = fragments_of(prediction.within(flooded), settings)
        local = renumber(fragments[inner])
        checksum += self.fragments.write(block.sample, box, local)

        inside = insideness(prediction.affinities, prediction.offsets, in_plane=True)
        is_core = cores_of(inside)
        edges = score_edges(local, prediction.affinities[:, *inner], prediction.offsets, is_core[inner])
        boxes = FragmentBoxes.of(local)
        has_rims = settings.typical and not settings.data.objects_fill
        return {
            "sizes": np.bincount(local.ravel().view(np.int64)),
            "peaks": peaks_of(local, inside[inner]),
            **_entry_of(edges),
            "starts": boxes.starts,
            "stops": boxes.stops,
            "notes": _seam_notes(box, prediction, is_core, fragments if has_rims else None),
            **checksum_entry(checksum),
        }


@dataclass(frozen=True)
class ScoreSeams:
    """Its ledger entry is the edges across the block's low faces, between global fragment ids."""

    plan: BlockPlan
    offsets: tuple[Shape, ...]
    fragments: Labels
    fragment_ledger: Ledger

    def __call__(self, block: Block) -> Entry:
        notes = self.fragment_ledger.read(block.number, "notes")
        context = _reach(block.box, self.offsets) & self.plan.box
        if not notes or context == block.box:
            return {}
        fragments = self.fragments.read(context, block.sample).view(np.int64)
        return _entry_of(_seam_edges(block.box, context, fragments, self.offsets, notes["notes"]))


@dataclass(frozen=True)
class CopyLabels:
    labels: Labels
    copy: BlockImage

    def __call__(self, block: Block) -> Entry:
        return checksum_entry(self.copy.write(block.sample, block.box, self.labels.read(block.box, block.sample)))


def count_earlier(plan: BlockPlan, blocks: Sequence[Block], ledger: Ledger) -> np.ndarray:
    """For each block of the plan's grid, the number of fragments in the blocks before it."""
    counts = np.zeros(len(plan), np.int64)
    for block in blocks:
        counts[block.number] = len(ledger.read(block.number, "sizes").get("sizes", [0])) - 1
    return (counts.cumsum() - counts).reshape(plan.grid)


def whole_graph(blocks: Sequence[Block], earlier: np.ndarray, ledger: Ledger, seams: Ledger) -> FragmentGraph:
    """The fragment graph of the whole image. It does not depend on who made the entries, or in which order."""
    # Each list starts with the background, fragment 0.
    nowhere = np.zeros((1, earlier.ndim - 1), np.int32)
    starts, stops = [nowhere], [nowhere]
    sizes, samples, peaks = [np.zeros(1, np.int64)], [np.zeros(1, np.int32)], [np.zeros(1, np.float32)]
    parts = [Edges.join([])]
    for block in blocks:
        if entry := ledger.read(block.number, "sizes", "peaks", "starts", "stops", *_EDGE_FIELDS):
            corner = np.array(block.box.start, np.int32)
            sizes.append(entry["sizes"][1:])
            peaks.append(_peaks_in(entry)[1:])
            samples.append(np.full(len(sizes[-1]), block.sample, np.int32))
            starts.append(entry["starts"][1:] + corner)
            stops.append(entry["stops"][1:] + corner)
            parts.append(Edges(entry["pairs"] + earlier.flat[block.number], entry["affinity"], entry["support"]))
        if entry := seams.read(block.number, *_EDGE_FIELDS):
            parts.append(Edges(**entry))
    edges = Edges(*(np.concatenate([getattr(part, name) for part in parts]) for name in _EDGE_FIELDS))
    del parts
    # No pair occurs twice, so sorting is all that is left of joining them.
    edges = edges.where(np.lexsort(edges.pairs.T[::-1]))
    boxes = FragmentBoxes(np.concatenate(samples), np.concatenate(starts), np.concatenate(stops))
    return FragmentGraph(np.concatenate(sizes), edges, boxes, np.concatenate(peaks))


class BlockPreview:
    """`objects` shows the blocks added so far, each agglomerated by itself. Any thread may read it meanwhile."""

    def __init__(self, like: StoredArray, fragments: BlockImage, plan: BlockPlan, settings: Settings) -> None:
        self._settings = settings
        self._count = 0
        self._earlier = np.full(plan.grid, UNNUMBERED)
        self._lut = np.zeros(1, np.uint32)
        numbered = with_global_ids(like, fragments.levels, fragments.factors, self._earlier, plan.block)
        self.objects = apply_lut(numbered, self._lut)

    def add(self, block: Block, ledger: Ledger) -> None:
        entry = ledger.read(block.number, "sizes", "peaks", *_EDGE_FIELDS)
        if not entry:
            return
        graph = FragmentGraph(entry["sizes"], Edges(*(entry[name] for name in _EDGE_FIELDS)), peaks=_peaks_in(entry))
        lut = object_lut(graph, self._settings)[1:]
        if len(self._lut) <= self._count + len(lut):
            self._lut = np.pad(self._lut, (0, self._count + len(lut)))
            for level in (self.objects.array, *self.objects.coarser_levels):
                level.lut = self._lut
        self._lut[self._count + 1 :][: len(lut)] = np.where(lut > 0, lut + self._count, 0)
        self._earlier.flat[block.number] = self._count
        self._count += len(lut)


def _entry_of(edges: Edges) -> Entry:
    return {name: getattr(edges, name) for name in _EDGE_FIELDS}


def _peaks_in(entry: Entry) -> np.ndarray:
    """The peak of each fragment. Blocks that format 1 left behind have none, and its models do not use them."""
    return entry["peaks"] if "peaks" in entry else np.ones(len(entry["sizes"]), np.float32)


def _reach(box: Box, offsets: Sequence[Shape]) -> Box:
    """The voxels that the affinities in `box` refer to, and those just before it."""
    return functools.reduce(operator.or_, map(box.shift, [(-1,) * len(box.shape), *offsets]), box)


def _seam_notes(box: Box, prediction: Prediction, is_core: np.ndarray, fragments: np.ndarray | None) -> np.ndarray:
    """The seam notes of the block `box`, (n,) uint8. The arrays cover its `prediction`, and all that its offsets reach.

    With `fragments`, which were flooded beyond the block, two voxels of one fragment get full affinity: the face cuts
    it through its faint rim too, and the mean over that cut might not join it again.
    """
    context = prediction.box
    codes = [np.empty(0, np.uint8)]
    for channel, slab in _crossing(box, prediction.offsets, context):
        offset = prediction.offsets[channel]
        here, there = slab.within(context), slab.shift(offset).within(context)
        code = (prediction.affinities[channel][here] * _NOTE_LEVELS + 1.5).astype(np.uint8)
        if not counts_everywhere(offset):
            code *= is_core[here] & is_core[there]
        if fragments is not None:
            code[(fragments[here] == fragments[there]) & (fragments[here] > 0)] = _NOTE_LEVELS + 1
        codes.append(code.ravel())
    return np.concatenate(codes)


def _seam_edges(box: Box, context: Box, fragments: np.ndarray, offsets: Sequence[Shape], notes: np.ndarray) -> Edges:
    """The edges across the low faces of the block `box`, between `fragments` (int64) that cover `context`."""
    scored, contacts, used = [], {}, 0
    for channel, slab in _crossing(box, offsets, context):
        codes = notes[used : used + slab.size]
        used += slab.size
        near, far = (fragments[part.within(context)].ravel() for part in (slab, slab.shift(offsets[channel])))
        scored.append(Edges.of_voxels(near[codes > 0], far[codes > 0], (codes[codes > 0] - 1) / _NOTE_LEVELS))
    for axis, at in enumerate(box.start):
        if at > context.start[axis]:
            before, after = (fragments[_slab(box, axis, n, n + 1).within(context)].ravel() for n in (at - 1, at))
            contacts[axis] = Edges.of_voxels(before, after, np.full(len(before), np.nan))
    edges = Edges.join(scored)
    edges = edges.where(_among(edges, Edges.join(list(contacts.values()))))
    return Edges.join([edges, contacts[0]]) if 0 in contacts and links_by_overlap(offsets) else edges


def _crossing(box: Box, offsets: Sequence[Shape], context: Box) -> Iterator[tuple[int, Box]]:
    """Channels, and slabs of `box` from which their offset leads out of it but stays within `context`."""
    for channel, offset in enumerate(offsets):
        rest = box & context.shift(-n for n in offset)
        for axis, step in enumerate(offset):
            face = box.start[axis] if step < 0 else box.stop[axis]
            slab = _slab(rest, axis, *sorted((face, face - step))) & rest
            if slab.size:
                yield channel, slab
            rest &= _slab(rest, axis, box.start[axis] - step, box.stop[axis] - step)


def _slab(box: Box, axis: int, start: int, stop: int) -> Box:
    """`box` with other ends along one axis."""
    ends = ((box.start, start), (box.stop, stop))
    return Box(*((*corner[:axis], end, *corner[axis + 1 :]) for corner, end in ends))


def _among(edges: Edges, others: Edges) -> np.ndarray:
    """A mask of the `edges` whose pair of fragments is also in `others`."""
    both = np.unique(np.concatenate([edges.pairs, others.pairs]), axis=0, return_inverse=True)[1]
    return np.isin(both[: len(edges.pairs)], both[len(edges.pairs) :])
