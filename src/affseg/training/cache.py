"""The training data in memory, block by block, within a fixed budget."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from affseg.annotation.pair import Pair
from affseg.annotation.survey import BlockKey, block_grid
from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.ops.codes import HIDDEN, UNFINISHED

MEMORY_BUDGET = 2**30


class BlockCache:
    """Reads crops of normalised raw and of codes, in which held-back cells and NaN are hidden."""

    def __init__(self, pairs: Sequence[Pair], percentiles: tuple[float, float]) -> None:
        self.pairs = pairs
        self.raws = [NormalisedImage(pair.raw, percentiles) for pair in pairs]
        self._grid = block_grid(len(pairs[0].raw.shape))
        self._held: dict[tuple[int, int], set[Box]] = {}
        self._blocks: OrderedDict[BlockKey, tuple[np.ndarray, np.ndarray, np.ndarray | None]] = OrderedDict()
        self._unfinished: set[BlockKey] = set()
        self._bytes = 0
        self._lock = threading.RLock()
        #: Whether blocks have had to be dropped, so that reading ahead pays.
        self.overflows = False

    def read(self, number: int, sample: int, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Raw (channels, *space) and codes (*space). Beyond the image the raw is mirrored, and the codes hidden."""
        image = self.pairs[number].raw
        inside = box & image.box
        raw = np.empty((image.channels, *inside.shape), np.float32)
        codes = np.full(box.shape, HIDDEN, np.int32)
        for cell in inside.cells(self._grid):
            block_raw, block_codes = self._block((number, sample, cell))
            part = cell & inside
            raw[:, *part.within(inside)] = block_raw[:, *part.within(cell)]
            codes[part.within(box)] = block_codes[part.within(cell)]
        if inside != box:
            before, after = np.subtract(inside.start, box.start), np.subtract(box.stop, inside.stop)
            raw = np.pad(raw, [(0, 0), *zip(before, after, strict=True)], mode="symmetric")
        return raw, codes

    def hold_back(self, cells: Iterable[BlockKey]) -> None:
        with self._lock:
            for number, sample, box in cells:
                held = self._held.setdefault((number, sample), set())
                if box not in held:
                    held.add(box)
                    self.forget_labels((number, sample, cell) for cell in box.cells(self._grid))

    def forget_labels(self, keys: Iterable[BlockKey]) -> None:
        """Have the labels of these blocks read again. Their raw stays."""
        with self._lock:
            # An object may have been finished by an edit in another block than some of its voxels.
            unfinished, self._unfinished = self._unfinished, set()
            for key in (*keys, *unfinished):
                if key in self._blocks:
                    self._blocks[key] = (*self._blocks[key][:2], None)

    def _block(self, key: BlockKey) -> tuple[np.ndarray, np.ndarray]:
        number, sample, cell = key
        with self._lock:
            if key not in self._blocks:
                raw, valid = self.raws[number].read(cell & self.pairs[number].raw.box, sample)
                self._blocks[key] = raw, valid, None
                self._bytes += _footprint(raw)
                while self._bytes > MEMORY_BUDGET and len(self._blocks) > 1:
                    self._bytes -= _footprint(self._blocks.popitem(last=False)[1][0])
                    self.overflows = True
            self._blocks.move_to_end(key)
            raw, valid, codes = self._blocks[key]
            if codes is None:
                box = Box.at(cell.start, valid.shape)
                codes = self.pairs[number].read_codes(box, sample)
                codes[~valid] = HIDDEN
                if codes.max() == UNFINISHED:
                    self._unfinished.add(key)
                for held in self._held.get((number, sample), ()):
                    codes[(held & box).within(box)] = HIDDEN
                self._blocks[key] = raw, valid, codes
            return raw, codes


def _footprint(raw: np.ndarray) -> int:
    """The bytes of a block: its raw, and for each voxel an int32 code and a flag."""
    return raw.nbytes + 5 * raw[0].size
