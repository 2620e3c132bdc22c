"""The training data in memory, block by block, within a fixed budget."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from zlib import crc32

import numpy as np

from affseg.annotation.paint_cache import PaintCache
from affseg.annotation.pair import Pair
from affseg.annotation.survey import BlockKey, block_grid
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.normalise import Contrasts, NormalisedImage
from affseg.ops.codes import HIDDEN, UNFINISHED
from affseg.store.image import Raster

MEMORY_BUDGET = 2**30


class BlockCache:
    """Reads crops of normalised raw and of codes, in which held-back cells and NaN are hidden."""

    def __init__(
        self, pairs: Sequence[Pair], percentiles: tuple[float, float], contrast: Contrasts | None = None
    ) -> None:
        self.pairs = pairs
        self.raws = [NormalisedImage(pair.raw, percentiles, contrast) for pair in pairs]
        self.grid = block_grid(len(pairs[0].raw.shape))
        self._held: dict[tuple[int, int], set[Box]] = {}
        self._blocks: OrderedDict[BlockKey, tuple[np.ndarray, np.ndarray, np.ndarray | None]] = OrderedDict()
        self._unfinished: set[BlockKey] = set()
        self._checksums: dict[tuple[Raster, BlockKey], int] = {}
        self._bytes = 0
        self._lock = threading.RLock()
        #: Whether blocks have had to be dropped, so that reading ahead pays.
        self.overflows = False
        #: Grows whenever any block's codes may have changed.
        self.edits = 0

    def read(self, number: int, sample: int, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Raw (channels, *space) and codes (*space). Beyond the image the raw is mirrored, and the codes hidden."""
        raw, codes = self.read_all([(number, sample, box)])
        return raw[0], codes[0]

    def read_all(self, places: Sequence[BlockKey]) -> tuple[np.ndarray, np.ndarray]:
        """What `read` gives for each of some boxes of one shape, stacked."""
        shape = places[0][2].shape
        raw = np.empty((len(places), self.pairs[0].raw.channels, *shape), np.float32)
        codes = np.full((len(places), *shape), HIDDEN, np.int32)
        for item, (number, sample, box) in enumerate(places):
            inside = box & self.pairs[number].raw.box
            for cell in inside.cells(self.grid):
                (block_raw, block_codes), part = self.block((number, sample, cell)), cell & inside
                source, target = part.within(cell), part.within(box)
                raw[item][:, *target], codes[item][target] = block_raw[:, *source], block_codes[source]
            _mirror_outwards(raw[item], inside.within(box))
        return raw, codes

    def known_share(self, number: int, sample: int, box: Box) -> float:
        """The share of the box that is an object or known background."""
        inside = box & self.pairs[number].raw.box
        parts = (
            self.block((number, sample, cell))[1][(cell & inside).within(cell)] for cell in inside.cells(self.grid)
        )
        return sum(int(np.count_nonzero(codes >= 0)) for codes in parts) / box.size

    def hold_back(self, cells: Iterable[BlockKey]) -> None:
        with self._lock:
            for number, sample, box in cells:
                held = self._held.setdefault((number, sample), set())
                if box not in held:
                    held.add(box)
                    self.forget_labels((number, sample, cell) for cell in box.cells(self.grid))

    def forget_labels(self, keys: Iterable[BlockKey]) -> None:
        """Have the labels of these blocks read again. Their raw stays."""
        with self._lock:
            self.edits += 1
            # An object may have been finished by an edit in another block than some of its voxels.
            unfinished, self._unfinished = self._unfinished, set()
            for key in (*keys, *unfinished):
                if key in self._blocks:
                    self._blocks[key] = (*self._blocks[key][:2], None)

    def block(self, key: BlockKey) -> tuple[np.ndarray, np.ndarray]:
        """The raw and codes of a cell of the grid. An edit gives new codes, and leaves those given earlier alone."""
        number, sample, cell = key
        with self._lock:
            if key not in self._blocks:
                raw, valid = self.raws[number].read(cell & self.pairs[number].raw.box, sample)
                self._check_unchanged(self.pairs[number].raw, key, raw)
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
                self._check_unchanged(self.pairs[number].labels, key, codes)
                codes[~valid] = HIDDEN
                if codes.max() == UNFINISHED:
                    self._unfinished.add(key)
                for held in self._held.get((number, sample), ()):
                    codes[(held & box).within(box)] = HIDDEN
                self._blocks[key] = raw, valid, codes
            return raw, codes

    def _check_unchanged(self, raster: Raster, key: BlockKey, values: np.ndarray) -> None:
        """A zarr that is being deleted loses its chunks one by one, and those read as zeros without any error."""
        if raster.source.path and not isinstance(raster.stored.array, PaintCache):
            checksum = crc32(np.ascontiguousarray(values).data)
            if self._checksums.setdefault((raster, key), checksum) != checksum:
                raise InputError(
                    f"{raster.name} has changed since training began: some of it was deleted or overwritten. "
                    "See that it is complete, and train again."
                )


def mirrored(positions: np.ndarray, low: np.ndarray | int, high: np.ndarray | int) -> np.ndarray:
    """Whole `positions` along an axis, reflected until they lie from `low` up to, and without, `high`."""
    folded = (positions - low) % (2 * (high - low))
    return low + np.minimum(folded, 2 * (high - low) - 1 - folded)


def _mirror_outwards(raw: np.ndarray, inside: Sequence[slice]) -> None:
    """Fill `raw`, (channels, *space), from its part `inside`. This is several times as quick as `np.pad`."""
    for axis, part in enumerate(inside, 1):
        if part.stop - part.start < raw.shape[axis]:
            lines = raw.swapaxes(0, axis)
            source = mirrored(np.arange(len(lines)), part.start, part.stop)
            lines[: part.start], lines[part.stop :] = lines[source[: part.start]], lines[source[part.stop :]]


def _footprint(raw: np.ndarray) -> int:
    """The bytes of a block: its raw, and for each voxel an int32 code and a flag."""
    return raw.nbytes + 5 * raw[0].size
