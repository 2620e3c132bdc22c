"""Segmenting a box that fits in memory, such as the user's view."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from affseg.geometry import Box
from affseg.inference.predictor import Predictor, as_bytes, attributes_of
from affseg.inference.result import Segmentation
from affseg.inference.segment import fragments_of, graph_of, lift_to_3d, object_lut, settings_for_box
from affseg.ops.fragments import FragmentBoxes
from affseg.ops.metrics import Overlaps
from affseg.store.image import StoredArray


def segment_box(predictor: Predictor, box: Box, sample: int, outputs: Collection[str] | None = None) -> Segmentation:
    """Segment `box`. The result holds the named `outputs` as bytes; by default, all that the model has."""
    image = predictor.image
    settings = settings_for_box(predictor.settings, box.shape)
    prediction = predictor.predict(box, sample, outputs or predictor.outputs.names)
    volumetric = lift_to_3d(prediction, settings)
    fragments = fragments_of(volumetric, settings)
    graph = replace(graph_of(fragments, volumetric), places=FragmentBoxes.of(fragments))
    frame = image.frame.starting_at(box.start)
    stored = StoredArray(fragments, "the fragments", image.space, frame.voxel_size, frame.offset, frame.unit)
    stored = replace(stored, is_volume=image.space == "zyx")
    attributes = attributes_of(prediction.offsets, prediction.outputs)
    as_image = replace(stored, array=as_bytes(prediction.values), axes="c" + image.space, attributes=attributes)
    lut = object_lut(graph, settings)
    return Segmentation(image, box, sample, stored, graph, settings, lut, as_image, lambda: predictor)


def with_stable_ids(new: Segmentation, old: Segmentation | None) -> Segmentation:
    """`new`, in which an object that was in `old`, on this plane or another, keeps its id and so its colour."""
    if old is None or (old.image, old.sample) != (new.image, new.sample):
        return new
    planes = [int(a == b == 1) for a, b in zip(new.box.shape, old.box.shape, strict=True)]
    old_box = old.box.shift(np.subtract(new.box.start, old.box.start) * planes)
    shared = new.box & old_box
    labels = np.zeros(int(new.lut.max()) + 1, np.uint32)
    if shared.size:
        before = old.lut[old.fragments.array[shared.within(old_box)]]
        overlaps = Overlaps.count(before, new.lut[new.fragments.array[shared.within(new.box)]])
        taken = {0}
        for row in np.argsort(-overlaps.voxels):
            new_label, old_label = overlaps.segment[row], overlaps.truth[row]
            if new_label and not labels[new_label] and old_label not in taken:
                labels[new_label] = old_label
                taken.add(old_label)
    unmatched = np.flatnonzero(labels == 0)[1:]
    labels[unmatched] = np.setdiff1d(np.arange(1, len(labels) + len(old.lut)), old.lut)[: len(unmatched)]
    return replace(new, lut=labels[new.lut])
