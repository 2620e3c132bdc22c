"""SAM on images of any size: overlapping tiles at the scale of the objects, whose embeddings are kept."""

import itertools
import math
import threading
from collections.abc import Hashable

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import ArrayLike

from affseg.geometry import Box
from affseg.inference.sections import Chances, Section, Window
from affseg.network.sam import SIDE, Embedding, Sam
from affseg.ops.prompts import PlanePrompt, stretched
from affseg.progress import Monitor

#: The diameter at which SAM sees objects, in pixels, so a tile is about twelve objects wide.
_SEEN_DIAMETER = 40
#: Scales are rounded to these steps, so that embeddings stay of use while the measured diameter drifts.
_SCALES_PER_OCTAVE = 2
_OVERLAP = 0.25
#: A plane that is at most this many tiles wide is squeezed into one.
_MAX_SQUEEZE = 1.15
#: SAM is not asked about an object that it would see this many times too large or too small.
_MAX_SIZE_RATIO = 4
#: Nor about one of whose box a tile holds less than this share.
_MIN_SHARE_IN_TILE = 0.8
#: An embedding takes 4 MB. A view gets fewer than are kept, so that it never pushes out its own.
_MAX_KEPT, _MAX_PER_VIEW = 48, 36


class SamTiles:
    """Any thread may use it. Only `prepare` embeds, so that a prompt never waits for that."""

    def __init__(self, sam: Sam) -> None:
        self._sam = sam
        self._lock = threading.Lock()
        self._embeddings: LRUCache[tuple[Hashable, Box], Embedding] = LRUCache(_MAX_KEPT)
        keep = cached(self._embeddings, lambda section, tile: (_plane_key(section), tile), self._lock)
        self._embed = keep(self._compute)

    def prepare(self, section: Section, view: Box, diameter: float, monitor: Monitor) -> None:
        """Embed the tiles that prompts in a `view` of the plane would use, from its centre outwards."""
        starts, lengths = zip(*_grid(section, diameter), strict=True)
        first, last = (_nearest(section, corner, diameter).start for corner in (view.start, view.stop))
        in_view = [each[(each >= a) & (each <= b)] for each, a, b in zip(starts, first, last, strict=True)]
        tiles = [Box.at(start, lengths) for start in itertools.product(*in_view)]
        tiles = sorted(tiles, key=lambda tile: math.dist(tile.centre, view.centre))[:_MAX_PER_VIEW]
        for number, tile in enumerate(tiles):
            monitor.progress("Preparing to outline", number, len(tiles))
            self._embed(section, tile)
        monitor.progress("Preparing to outline", len(tiles), len(tiles))

    def candidates(self, section: Section, prompt: PlanePrompt, guess: Chances) -> list[tuple[Chances, float]]:
        """SAM's masks for a prompt, each with the IoU that it expects. Empty if no embedded tile suits the `guess`."""
        if not (bounds := guess.bounds):
            return []
        with self._lock:
            tiles = [tile for plane, tile in self._embeddings if plane == _plane_key(section)]
            if not (tiles := [tile for tile in tiles if _suits(section, tile, bounds, guess.pixels)]):
                return []
            tile = min(tiles, key=lambda tile: (math.dist(tile.centre, bounds.centre), tile.start))
            embedding = self._embeddings[_plane_key(section), tile]
        logits, ratings = self._sam.masks(embedding, Window(tile, (SIDE, SIDE)).prompt(prompt))
        return [(Chances.of_logits(each, tile), float(rating)) for each, rating in zip(logits, ratings, strict=True)]

    def _compute(self, section: Section, tile: Box) -> Embedding:
        return self._sam.embed(stretched(section.read(Window(tile, (SIDE, SIDE)))).clip(0, 1))


def _plane_key(section: Section) -> Hashable:
    return section.raw.image, section.sample, section.in_image(section.box)


def _suits(section: Section, tile: Box, bounds: Box, pixels: int) -> bool:
    """Whether `tile` holds an object of so many `pixels` within `bounds`, and shows it at a size that SAM can read."""
    seen = section.diameter(pixels) * SIDE / (tile.shape[1] * section.spacing[1])
    is_readable = 1 / _MAX_SIZE_RATIO < seen / _SEEN_DIAMETER < _MAX_SIZE_RATIO
    return bool(is_readable and (bounds & tile).size >= _MIN_SHARE_IN_TILE * bounds.size)


def _grid(section: Section, diameter: float) -> list[tuple[np.ndarray, int]]:
    """For each axis of the plane, where its tiles start, and their length."""
    octaves = round(_SCALES_PER_OCTAVE * math.log2(diameter / _SEEN_DIAMETER)) / _SCALES_PER_OCTAVE
    grid = []
    for extent, spacing in zip(section.box.shape, section.spacing, strict=True):
        length = math.ceil(SIDE * 2**octaves / spacing)
        if extent <= _MAX_SQUEEZE * length:
            grid.append((np.zeros(1, int), max(length, extent)))
        else:
            count = math.ceil((extent - length) / ((1 - _OVERLAP) * length)) + 1
            grid.append((np.linspace(0, extent - length, count).astype(int), length))
    return grid


def _nearest(section: Section, position: ArrayLike, diameter: float) -> Box:
    starts, lengths = zip(*_grid(section, diameter), strict=True)
    corner = np.subtract(position, np.divide(lengths, 2))
    return Box.at([each[np.abs(each - at).argmin()] for each, at in zip(starts, corner, strict=True)], lengths)
