"""The patch sampler: random crops where the labels are, read through an LRU cache of blocks."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from affseg.annotation.paint_cache import PaintCache
from affseg.annotation.pair import Pair
from affseg.annotation.survey import SPOT, BlockKey, Survey, block_grid
from affseg.errors import InputError
from affseg.geometry import Box, Shape, with_z
from affseg.inference.normalise import Contrasts, NormalisedImage
from affseg.ops.codes import HIDDEN, UNFINISHED
from affseg.store.image import Raster
from affseg.store.project import HoldoutRecord

#: In bytes. With this much, training stays within 2 GB.
MEMORY_BUDGET = 768 * 2**20
#: The share of patches that are centred on known background, so that empty places are learned too.
_BACKGROUND_SHARE = 0.1
#: The same for sparse labels, whose few strokes are all that is known of the background.
_STROKE_SHARE = 0.5
#: Between sparse objects on a background, this share of patches lies up to so many pixels from any label.
_ROAMING_SHARE, _ROAMING_REACH = 0.25, 160
#: The share of patches that are drawn where the user has just painted.
_FRESH_SHARE = 0.6
#: A patch of which less than this share is known is mostly drawn again.
_MIN_KNOWN = 0.05
_TRIES = 8


class BlockCache:
    """Blocks of normalised raw and of codes, within a memory budget. The codes hide held-back cells and NaN."""

    def __init__(
        self, pairs: Sequence[Pair], percentiles: tuple[float, float], contrast: Contrasts | None = None
    ) -> None:
        self.pairs = pairs
        self.raws = [NormalisedImage(pair.raw, percentiles, contrast) for pair in pairs]
        self.grid = block_grid(len(pairs[0].raw.shape))
        self._held: dict[tuple[int, int], set[Box]] = {}
        #: Each block's raw, its mask of valid voxels, and its codes, which are None after an edit.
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
        """Raw (places, channels, *space) and codes (places, *space), for boxes of one shape."""
        shape = places[0][2].shape
        raw = np.empty((len(places), self.pairs[0].raw.channels, *shape), np.float32)
        codes = np.full((len(places), *shape), HIDDEN, np.int32)
        for item, (number, sample, box) in enumerate(places):
            inside = box & self.pairs[number].raw.box
            for cell in inside.cells(self.grid):
                block_raw, block_codes = self.block((number, sample, cell))
                source, target = (cell & inside).within(cell), (cell & inside).within(box)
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
        """Invalidate the codes of these blocks. Their raw stays cached."""
        with self._lock:
            self.edits += 1
            # An object may have been finished by an edit in another block than some of its voxels.
            unfinished, self._unfinished = self._unfinished, set()
            for key in (*keys, *unfinished):
                if key in self._blocks:
                    self._blocks[key] = (*self._blocks[key][:2], None)

    def block(self, key: BlockKey) -> tuple[np.ndarray, np.ndarray]:
        """The raw and codes of a cell of the grid. After an edit the codes are a new array, never changed in place."""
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


@dataclass(frozen=True)
class Spots:
    """Locations to centre a patch on: rows of (pair, sample, *first voxel), with the running sum of their chances."""

    rows: np.ndarray
    cumulative: np.ndarray
    #: Whether some patches are drawn from the unlabelled surroundings too.
    roams: bool = False

    def draw(self, rng: np.random.Generator) -> list[int]:
        return self.rows[np.searchsorted(self.cumulative, rng.random() * self.cumulative[-1], "right")].tolist()

    def near(self, places: Iterable[BlockKey]) -> "Spots | None":
        """The spots that touch any of the `places`, which are equally likely: a complete box must not drown a click."""
        chances = np.zeros(len(self.rows))
        for number, sample, box in places:
            low = (number, sample, *box.snap(with_z((SPOT, SPOT), len(box.shape), 1)).start)
            touches = ((self.rows >= low) & (self.rows < (number + 1, sample + 1, *box.stop))).all(1)
            chances += touches / max(touches.sum(), 1)
        return Spots(self.rows[chances > 0], np.cumsum(chances[chances > 0])) if chances.any() else None


def find_spots(survey: Survey, held_back: HoldoutRecord, *, roams: bool = False) -> Spots:
    """Every labelled spot outside the held-back cells. `roams` is for sparse labels of objects on a background."""
    rows, objects, background = [], [], []
    held = set(held_back.held)
    for (pair, sample, _), block in sorted(survey.blocks.items(), key=lambda item: item[0]):
        usable = np.ones(len(block.spots), bool)
        if held:
            cells, inverse = np.unique(block.spots // held_back.cell, axis=0, return_inverse=True)
            usable = np.array([(pair, sample, *cell) not in held for cell in cells.tolist()])[inverse]
        rows.append(np.column_stack([np.full((usable.sum(), 2), (pair, sample)), block.spots[usable]]))
        # Halfway between every object and every voxel being as likely, so that small and large ones are both seen.
        objects.append(np.sqrt(block.objects * block.voxels)[usable])
        background.append(block.background[usable])
    on_objects, on_background = (np.concatenate([[], *parts]) for parts in (objects, background))
    if not on_objects.any():
        raise InputError("No labelled object is left to learn from, outside the held-back areas. Label a few more.")
    share = _STROKE_SHARE if roams else _BACKGROUND_SHARE
    chances = on_objects / on_objects.sum() + share * on_background / max(on_background.sum(), 1)
    return Spots(np.concatenate(rows), np.cumsum(chances), roams)


def held_boxes(record: HoldoutRecord | None) -> Iterator[BlockKey]:
    """The pair, sample and box of each cell that is held back."""
    if record:
        for pair, sample, *position in record.held:
            yield pair, sample, Box.at(np.multiply(position, record.cell), record.cell)


class Sampler:
    """Chooses the random locations of the crops that are read from its `cache`."""

    def __init__(self, cache: BlockCache, spots: Spots, least_known: float = _MIN_KNOWN) -> None:
        self.cache, self.spots, self._least_known = cache, spots, least_known
        self._fresh: Spots | None = None
        self._changes = 0

    @property
    def version(self) -> int:
        """Grows whenever the same draws might give other crops."""
        return self._changes + self.cache.edits

    def favour(self, places: Iterable[BlockKey]) -> None:
        """Oversample near these places, instead of those of the last call."""
        self._fresh = self.spots.near(places)
        self._changes += 1

    def choose(self, rng: np.random.Generator, patch: Shape, crop: Shape) -> BlockKey:
        """The pair, sample and box of a crop around a patch. A 2D patch of a volume lies in one plane.

        A near-empty patch is mostly drawn again; not always, or a small object on its own would never be learned.
        """
        fresh = self._fresh if self._fresh and rng.random() < _FRESH_SHARE else None
        roams = self.spots.roams and not fresh and rng.random() < _ROAMING_SHARE
        for _ in range(_TRIES):
            number, sample, box = self._place(rng, patch, fresh or self.spots)
            if roams and len(box.shape) == 2:
                shift = rng.integers(-_ROAMING_REACH, _ROAMING_REACH + 1, 2).tolist()
                box = box.shift(shift).moved_into(self.cache.pairs[number].raw.box)
            if fresh or roams or self.cache.known_share(number, sample, box) >= self._least_known * rng.random():
                break
        margin = [(c - p) // 2 for c, p in zip(crop, patch, strict=True)]
        return number, sample, box.grow(with_z(margin, len(box.shape), 0))

    def _place(self, rng: np.random.Generator, patch: Shape, spots: Spots) -> BlockKey:
        """The pair, sample and box of a patch that has a labelled spot near its middle."""
        number, sample, *corner = spots.draw(rng)
        shape = with_z(patch, len(corner), 1)
        along = zip(corner, with_z((SPOT // 2, SPOT // 2), len(corner), 0), shape, strict=True)
        centre = [first + middle + int(rng.random() * (2 * (n // 4) + 1)) - n // 4 for first, middle, n in along]
        return number, sample, Box.around(centre, shape).moved_into(self.cache.pairs[number].raw.box)
