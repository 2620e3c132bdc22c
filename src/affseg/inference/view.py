"""Segmenting a box that fits in memory, such as the user's view."""

from dataclasses import replace

import numpy as np

from affseg.geometry import Box
from affseg.inference.predict import Predictor
from affseg.inference.result import Segmentation
from affseg.inference.segment import fragments_of, graph_of, object_table
from affseg.ops.metrics import Overlaps
from affseg.store.image import StoredArray


def segment_box(predictor: Predictor, box: Box, sample: int, *, descriptors: bool = True) -> Segmentation:
    image, settings = predictor.raw.image, predictor.model.settings
    prediction = predictor.predict(box, sample, descriptors=descriptors)
    fragments = fragments_of(prediction, settings)
    graph, frame = graph_of(fragments, prediction), image.frame.starting_at(box.start)
    stored = StoredArray(fragments, "the fragments", image.space, frame.voxel_size, frame.offset, frame.unit)
    values = (prediction.values * 255 + 0.5).astype(np.uint8)
    outputs = replace(stored, array=values, axes="c" + image.space, attributes=predictor.attributes(descriptors))
    return Segmentation(image, box, sample, stored, graph, settings, object_table(graph, settings), outputs)


def with_stable_ids(new: Segmentation, old: Segmentation | None) -> Segmentation:
    """`new`, in which an object that was in `old`, on this plane or another, keeps its id and so its colour."""
    if old is None or (old.image, old.sample) != (new.image, new.sample):
        return new
    planes = [int(a == b == 1) for a, b in zip(new.box.shape, old.box.shape, strict=True)]
    old_box = old.box.shift(np.subtract(new.box.start, old.box.start) * planes)
    shared = new.box & old_box
    names = np.zeros(int(new.table.max()) + 1, np.uint32)
    if shared.size:
        before = old.table[old.fragments.array[shared.within(old_box)]]
        overlaps = Overlaps.count(before, new.table[new.fragments.array[shared.within(new.box)]])
        given = {0}
        for row in np.argsort(-overlaps.voxels):
            if overlaps.segment[row] and not names[overlaps.segment[row]] and overlaps.truth[row] not in given:
                names[overlaps.segment[row]] = overlaps.truth[row]
                given.add(overlaps.truth[row])
    nameless = np.flatnonzero(names == 0)[1:]
    names[nameless] = np.setdiff1d(np.arange(1, len(names) + len(old.table)), old.table)[: len(nameless)]
    return replace(new, table=names[new.table])
