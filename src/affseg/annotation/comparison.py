"""Scoring a whole segmentation against the truth, block by block."""

import itertools
from typing import Any

import numpy as np

from affseg.annotation.placement import place
from affseg.errors import InputError
from affseg.ops.codes import IdCoder
from affseg.ops.metrics import Overlaps, Scores, score
from affseg.progress import Watcher
from affseg.store.opening import as_labels
from affseg.store.saving import blocks_of


def compare(found: Any, expected: Any, watcher: Watcher) -> Scores:
    """The scores over the part of a segmentation that the truth covers. Both are paths, arrays or labels."""
    # Whichever of the two names its axes speaks for the other.
    segmentation = as_labels(found, like=as_labels(expected))
    truth = as_labels(expected, like=segmentation)
    covered = place(truth, segmentation)
    blocks = [(sample, box & covered) for sample, box in blocks_of(segmentation) if (box & covered).size]
    true_ids, segment_ids = IdCoder(truth.name), IdCoder(segmentation.name)
    tables = []
    for sample, numbered in itertools.groupby(enumerate(blocks, 1), key=lambda entry: entry[1][0]):
        parts = []
        for done, (_, box) in numbered:
            segments = np.maximum(segment_ids.encode(segmentation.read(box, sample)), 0)
            parts.append(Overlaps.count(true_ids.encode(truth.read(box.within(covered), sample)), segments))
            watcher.progress("Comparing", done, len(blocks))
        tables.append(Overlaps.join(parts))
    scores = score(tables)
    if not scores.objects:
        raise InputError(f"The truth {truth.name} is empty, so there is nothing to compare with. Choose other labels.")
    return scores
