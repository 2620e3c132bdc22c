"""Segmenting a box that fits in memory, such as the user's view."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from affseg.geometry import Box
from affseg.inference.result import Segmentation
from affseg.inference.segment import for_box, fragments_of, graph_of, lifted, object_table
from affseg.inference.source import AffinitySource, as_bytes, attributes_of
from affseg.ops.graph import FragmentBoxes
from affseg.ops.metrics import Overlaps
from affseg.store.image import StoredArray


def segment_box(source: AffinitySource, box: Box, sample: int, outputs: Collection[str] | None = None) -> Segmentation:
    """Segment `box`. The result holds the named `outputs` as bytes; by default, all that the model has."""
    image, settings = source.image, for_box(source.settings, box.shape)
    prediction = source.predict(box, sample, outputs or source.outputs.names)
    volumetric = lifted(prediction, settings)
    fragments = fragments_of(volumetric, settings)
    graph = replace(graph_of(fragments, volumetric), places=FragmentBoxes.of(fragments))
    frame = image.frame.starting_at(box.start)
    stored = StoredArray(fragments, "the fragments", image.space, frame.voxel_size, frame.offset, frame.unit)
    stored = replace(stored, is_volume=image.space == "zyx")
    values, attributes = as_bytes(prediction.values), attributes_of(prediction.offsets, prediction.outputs)
    as_image = replace(stored, array=values, axes="c" + image.space, attributes=attributes)
    table = object_table(graph, settings)
    return Segmentation(image, box, sample, stored, graph, settings, table, as_image, lambda: source)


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
