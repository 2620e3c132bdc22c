"""Drawing crops where the labels are."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from affseg.annotation.survey import SPOT, BlockKey, Survey
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.store.project import HoldoutRecord
from affseg.training.cache import BlockCache

#: The share of patches that are centred on known background, so that empty places are learned too.
_BACKGROUND_SHARE = 0.1
#: The same for sparse labels, whose few strokes are all that is known of the background.
_STROKE_SHARE = 0.5
#: Between sparse objects on a background, this share of patches lies up to so many pixels from any label.
_ROAMING_SHARE, _ROAMING_REACH = 0.25, 160
#: The share of patches that are drawn where the user has just painted.
_FRESH_SHARE = 0.35
#: A patch of which less than this share is known is mostly drawn again.
_MIN_KNOWN = 0.05
_TRIES = 8


@dataclass(frozen=True)
class Spots:
    """Places to centre a patch on: rows of (pair, sample, *first voxel), with the running sum of their chances."""

    rows: np.ndarray
    cumulative: np.ndarray
    #: Whether some patches are drawn from the unlabelled surroundings too.
    roams: bool = False

    def draw(self, rng: np.random.Generator) -> list[int]:
        return self.rows[np.searchsorted(self.cumulative, rng.random() * self.cumulative[-1], "right")].tolist()

    def near(self, places: Iterable[BlockKey]) -> "Spots | None":
        """Those that touch any of the `places`, all equally likely."""
        chosen = np.zeros(len(self.rows), bool)
        for number, sample, box in places:
            low = (number, sample, *box.snap((1, SPOT, SPOT)[-len(box.shape) :]).start)
            chosen |= ((self.rows >= low) & (self.rows < (number + 1, sample + 1, *box.stop))).all(1)
        return Spots(self.rows[chosen], np.arange(1.0, chosen.sum() + 1)) if chosen.any() else None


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


class Sampler:
    """Chooses where the crops are read from its `cache`."""

    def __init__(self, cache: BlockCache, spots: Spots, least_known: float = _MIN_KNOWN) -> None:
        self.cache, self.spots, self._least_known = cache, spots, least_known
        self._fresh: Spots | None = None
        self._changes = 0

    @property
    def version(self) -> int:
        """Grows whenever the same draws might give other crops."""
        return self._changes + self.cache.edits

    def favour(self, places: Iterable[BlockKey]) -> None:
        """Draw more often near these, and no longer near those given before."""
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
        return number, sample, box.grow([0, *margin][-len(box.shape) :])

    def _place(self, rng: np.random.Generator, patch: Shape, spots: Spots) -> BlockKey:
        """The pair, sample and box of a patch that has a labelled spot near its middle."""
        number, sample, *corner = spots.draw(rng)
        shape = (1, *patch)[-len(corner) :]
        along = zip(corner, (0, SPOT // 2, SPOT // 2)[-len(corner) :], shape, strict=True)
        centre = [first + middle + int(rng.random() * (2 * (n // 4) + 1)) - n // 4 for first, middle, n in along]
        return number, sample, Box.around(centre, shape).moved_into(self.cache.pairs[number].raw.box)
