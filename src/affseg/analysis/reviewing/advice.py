"""Where to label next: the places in which the review queue has the most doubts."""

from collections.abc import Iterator

import numpy as np

from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.annotation.pair import Pair
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor

#: A place is about this many usual objects wide: a handful to label, which is one sitting's work.
_OBJECTS_ACROSS = 4
_NARROWEST, _WIDEST = 32, 512


def places_to_label(
    queue: ReviewQueue, labelled: Pair | None, monitor: Monitor = NO_MONITOR
) -> Iterator[tuple[int, Box]]:
    """Samples, and boxes in one plane of the image, from the most doubtful on. None holds an object of `labelled`.

    Every picture has its turn before any has a second, since the network learns most from pictures that differ.
    """
    now, doubt = queue.corrected, queue.uncertainty()
    if not len(fragments := np.flatnonzero(doubt)):
        return
    samples, starts, stops = now.fragment_boxes
    width = np.median((stops - starts)[now.lut > 0, -2:])
    side = int(np.clip(_OBJECTS_ACROSS * width, _NARROWEST, _WIDEST))
    shape, centres = (1, side, side)[-starts.shape[1] :], (starts + stops)[fragments] // 2
    cells, cell = np.unique(np.column_stack([samples[fragments], centres // shape]), axis=0, return_inverse=True)
    totals = np.bincount(cell, doubt[fragments])
    order = np.lexsort((-totals, cells[:, 0]))
    turn = np.arange(len(order)) - np.searchsorted(cells[:, 0], cells[order, 0])
    for number in order[np.lexsort((-totals[order], turn))]:
        monitor.check()
        middle = np.average(centres[cell == number], 0, doubt[fragments[cell == number]]).round()
        box = (Box.around(middle, shape).moved_into(now.box) & now.box).shift(now.segmentation.box.start)
        sample = int(cells[number, 0])
        if not labelled or labelled.read_codes(box, sample).max() <= 0:
            yield sample, box
