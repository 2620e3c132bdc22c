"""Scoring whole segmentations against the truth, block by block."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from affseg.annotation.matching import match_images
from affseg.annotation.placement import Placed
from affseg.errors import InputError
from affseg.ops.codes import IdCoder
from affseg.ops.metrics import Overlaps, Scores, score
from affseg.progress import Watcher
from affseg.store.browsing import stacking_note
from affseg.store.opening import as_labels
from affseg.store.saving import blocks_of


def compare(found: Any, expected: Any, watcher: Watcher) -> Scores:
    """The scores over the part of a segmentation that the truth covers. Both are paths, globs, arrays or labels."""
    matches = match_images(found, expected, None, watcher)
    scores = score([table for match in matches for table in _overlaps(match.image, match.labels, watcher)])
    if not scores.objects:
        raise InputError("The truth is empty, so there is nothing to compare with. Choose other labels.")
    return scores


def _overlaps(found: Any, expected: Any, watcher: Watcher) -> Iterator[Overlaps]:
    """One table for each sample."""
    segmentation, truth = as_labels(found), as_labels(expected)
    # Whichever of the two names its axes speaks for the other.
    if segmentation.axes_are_guessed:
        segmentation = as_labels(segmentation, like=truth)
    if note := stacking_note(truth):
        watcher.notice(note)
    placed = Placed(as_labels(truth, like=segmentation), segmentation)
    blocks = [(sample, box & placed.box) for sample, box in blocks_of(segmentation) if (box & placed.box).size]
    true_ids, segment_ids = IdCoder(truth.name), IdCoder(segmentation.name)
    for sample, numbered in itertools.groupby(enumerate(blocks, 1), key=lambda entry: entry[1][0]):
        parts = []
        for done, (_, box) in numbered:
            segments = np.maximum(segment_ids.encode(segmentation.read(box, sample)), 0)
            parts.append(Overlaps.count(true_ids.encode(placed.read(box, sample)), segments))
            watcher.progress("Comparing", done, len(blocks))
        yield Overlaps.join(parts)
