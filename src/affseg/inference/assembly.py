"""Putting the graphs of blocks together: into the graph of the whole image, or into a first look at it."""

from collections.abc import Sequence

import numpy as np

from affseg.blockwise.ledger import Entry, Ledger
from affseg.blockwise.plan import Block, BlockPlan
from affseg.inference.blocks import EDGES
from affseg.inference.lazy_ids import UNNUMBERED, looked_up, numbered
from affseg.inference.segment import object_table
from affseg.ops.graph import Edges, FragmentBoxes, FragmentGraph
from affseg.settings.schema import Settings
from affseg.store.block_image import BlockImage
from affseg.store.image import StoredArray


def count_earlier(plan: BlockPlan, blocks: Sequence[Block], made: Ledger) -> np.ndarray:
    """For each block of the plan's grid, the number of fragments in the blocks before it."""
    counts = np.zeros(len(plan), np.int64)
    for block in blocks:
        counts[block.number] = len(made.read(block.number, "sizes").get("sizes", [0])) - 1
    return (counts.cumsum() - counts).reshape(plan.grid)


def whole_graph(blocks: Sequence[Block], earlier: np.ndarray, made: Ledger, seams: Ledger) -> FragmentGraph:
    """It depends on nothing but the entries, whoever made them and in whichever order."""
    nowhere = np.zeros((1, earlier.ndim - 1), np.int32)
    sizes, samples, starts, stops = [np.zeros(1, np.int64)], [np.zeros(1, np.int32)], [nowhere], [nowhere]
    parts, peaks = [Edges.join([])], [np.zeros(1, np.float32)]
    for block in blocks:
        if entry := made.read(block.number, "sizes", "peaks", "starts", "stops", *EDGES):
            corner = np.array(block.box.start, np.int32)
            sizes.append(entry["sizes"][1:])
            peaks.append(_peaks_in(entry)[1:])
            samples.append(np.full(len(sizes[-1]), block.sample, np.int32))
            starts.append(entry["starts"][1:] + corner)
            stops.append(entry["stops"][1:] + corner)
            parts.append(Edges(entry["pairs"] + earlier.flat[block.number], entry["affinity"], entry["support"]))
        if entry := seams.read(block.number, *EDGES):
            parts.append(Edges(**entry))
    edges = Edges(*(np.concatenate([getattr(part, name) for part in parts]) for name in EDGES))
    del parts
    # No pair occurs twice, so sorting is all that is left of joining them.
    edges = edges.where(np.lexsort(edges.pairs.T[::-1]))
    places = FragmentBoxes(np.concatenate(samples), np.concatenate(starts), np.concatenate(stops))
    return FragmentGraph(np.concatenate(sizes), edges, places, np.concatenate(peaks))


def _peaks_in(entry: Entry) -> np.ndarray:
    """Blocks that format 1 left behind have none, and its models make no use of them."""
    return entry["peaks"] if "peaks" in entry else np.ones(len(entry["sizes"]), np.float32)


class FirstLook:
    """`objects` shows the blocks that have been added, each clustered by itself. Any thread may read it meanwhile."""

    def __init__(self, like: StoredArray, fragments: BlockImage, plan: BlockPlan, settings: Settings) -> None:
        self._settings, self._count = settings, 0
        self._earlier, self._table = np.full(plan.grid, UNNUMBERED), np.zeros(1, np.uint32)
        self.objects = looked_up(
            numbered(like, fragments.levels, fragments.factors, self._earlier, plan.block), self._table
        )

    def add(self, block: Block, made: Ledger) -> None:
        if not (entry := made.read(block.number, "sizes", "peaks", *EDGES)):
            return
        graph = FragmentGraph(entry["sizes"], Edges(*(entry[name] for name in EDGES)), peaks=_peaks_in(entry))
        table = object_table(graph, self._settings)[1:]
        if len(self._table) <= self._count + len(table):
            self._table = np.pad(self._table, (0, self._count + len(table)))
            for level in (self.objects.array, *self.objects.coarser_levels):
                level.table = self._table
        self._table[self._count + 1 :][: len(table)] = np.where(table > 0, table + self._count, 0)
        self._earlier.flat[block.number], self._count = self._count, self._count + len(table)
