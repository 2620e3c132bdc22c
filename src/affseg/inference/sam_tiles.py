"""SAM on images of any size: overlapping tiles at the scale of the objects, whose embeddings are kept."""

import itertools
import math
import threading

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
#: An embedding takes 4 MB. A view gets fewer than are kept, so that it never pushes out its own.
_MAX_KEPT, _MAX_PER_VIEW = 48, 36


class SamTiles:
    """Any thread may use it. Two that need one tile embed it once."""

    def __init__(self, sam: Sam) -> None:
        self._sam = sam
        self._embedding = cached(LRUCache(_MAX_KEPT), key=_tile_key, condition=threading.Condition())(self._embed)

    def prepare(self, section: Section, view: Box, diameter: float, monitor: Monitor) -> None:
        """Embed the tiles that prompts in a `view` of the plane would use, from its centre outwards."""
        starts, lengths = zip(*_grid(section, diameter), strict=True)
        first, last = (_nearest(section, corner, diameter).start for corner in (view.start, view.stop))
        in_view = [each[(each >= a) & (each <= b)] for each, a, b in zip(starts, first, last, strict=True)]
        tiles = [Box.at(start, lengths) for start in itertools.product(*in_view)]
        tiles = sorted(tiles, key=lambda tile: math.dist(tile.centre, view.centre))[:_MAX_PER_VIEW]
        for number, tile in enumerate(tiles):
            monitor.progress("Preparing to outline", number, len(tiles))
            self._embedding(section, tile)
        monitor.progress("Preparing to outline", len(tiles), len(tiles))

    def tile_for(self, section: Section, box: Box, diameter: float) -> Box:
        """The tile whose centre is nearest to that of a `box` of the plane."""
        return _nearest(section, box.centre, diameter)

    def candidates(self, section: Section, tile: Box, prompt: PlanePrompt) -> list[tuple[Chances, float]]:
        """SAM's masks for a prompt, each with the IoU that it expects."""
        window = Window(tile, (SIDE, SIDE))
        logits, ratings = self._sam.masks(self._embedding(section, tile), window.prompt(prompt))
        return [(Chances.of_logits(each, tile), float(rating)) for each, rating in zip(logits, ratings, strict=True)]

    def _embed(self, section: Section, tile: Box) -> Embedding:
        return self._sam.embed(stretched(section.read(Window(tile, (SIDE, SIDE)))).clip(0, 1))


def _tile_key(section: Section, tile: Box) -> tuple[object, ...]:
    return section.raw.image, section.sample, section.in_image(tile)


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
