"""What is done to one block, in each pass over an image. Each gives the block's entry in the ledger."""

from dataclasses import dataclass

import numpy as np

from affseg.blockwise.ledger import Entry, Ledger, checksum_entry
from affseg.blockwise.plan import Block, BlockPlan
from affseg.geometry import Box, Shape
from affseg.inference.region import Region
from affseg.inference.seams import note_seams, reached, score_seams
from affseg.inference.segment import fragments_of, lifted
from affseg.inference.source import as_bytes
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.ops.fragments import insideness, renumber
from affseg.ops.graph import Edges, FragmentBoxes, cores_of, peaks_of, score_edges
from affseg.store.block_image import BlockImage
from affseg.store.image import Labels

EDGES = ("pairs", "affinity", "support")
#: Fragments are flooded this many voxels beyond a block, so that its faces do not shape them.
_MARGIN = 16


@dataclass(frozen=True)
class WriteOutputs:
    region: Region
    outputs: BlockImage

    def __call__(self, block: Block) -> Entry:
        if self.region.is_masked_out(block):
            return {}
        values = self.region.predict_block(block, self.outputs.levels[0].dtype)
        return checksum_entry(self.outputs.write(block.sample, block.box, values))


@dataclass(frozen=True)
class MakeFragments:
    """Writes fragments that are numbered within the block. Its entry is their graph, and the notes on its seams."""

    region: Region
    fragments: BlockImage
    outputs: BlockImage | None

    def __call__(self, block: Block) -> Entry:
        region, box = self.region, block.box
        if region.is_masked_out(block) or region.is_blank(block):
            return {}
        context = (box.grow(self._margin(box)) | reached(box, region.offsets)) & region.image.box
        names = region.outputs.names if self.outputs else WATERSHED_INPUTS
        prediction = region.predict(context, block.sample, names)
        inner = box.within(context)
        checksum = self.outputs.write(block.sample, box, as_bytes(prediction.values[:, *inner])) if self.outputs else 0
        prediction = lifted(prediction, region.settings)
        inside = insideness(prediction.affinities, prediction.offsets, in_plane=True)
        is_core = cores_of(inside)
        # Planes that are only there for the offsets to reach need no fragments.
        flooded = box.grow(self._margin(box)) & context
        fragments = np.zeros(context.shape, np.uint64)
        fragments[flooded.within(context)] = fragments_of(prediction.within(flooded), region.settings)
        own = renumber(fragments[inner])
        checksum += self.fragments.write(block.sample, box, own)
        places, sizes = FragmentBoxes.of(own), np.bincount(own.ravel().view(np.int64))
        edges = score_edges(own, prediction.affinities[:, *inner], prediction.offsets, is_core[inner])
        graph = {"sizes": sizes, "peaks": peaks_of(own, inside[inner]), **_entry_of(edges)}
        graph |= {"starts": places.starts, "stops": places.stops}
        has_rims = region.settings.typical and not region.settings.data.objects_fill
        notes = note_seams(box, prediction, is_core, fragments if has_rims else None)
        return {**graph, "notes": notes, **checksum_entry(checksum)}

    def _margin(self, box: Box) -> Shape:
        return (0 if self.region.settings.has_flat_fragments else _MARGIN // 2, _MARGIN, _MARGIN)[-len(box.shape) :]


@dataclass(frozen=True)
class ScoreSeams:
    """Its entry is the edges across the block's low faces, between ids that hold in the whole image."""

    plan: BlockPlan
    offsets: tuple[Shape, ...]
    fragments: Labels
    made: Ledger

    def __call__(self, block: Block) -> Entry:
        notes = self.made.read(block.number, "notes")
        context = reached(block.box, self.offsets) & self.plan.box
        if not notes or context == block.box:
            return {}
        fragments = self.fragments.read(context, block.sample).view(np.int64)
        return _entry_of(score_seams(block.box, context, fragments, self.offsets, notes["notes"]))


@dataclass(frozen=True)
class CopyLabels:
    labels: Labels
    copy: BlockImage

    def __call__(self, block: Block) -> Entry:
        return checksum_entry(self.copy.write(block.sample, block.box, self.labels.read(block.box, block.sample)))


def _entry_of(edges: Edges) -> Entry:
    return {name: getattr(edges, name) for name in EDGES}
