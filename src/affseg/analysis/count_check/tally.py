"""Comparing a model's objects in a box with the same objects after the user has fixed them."""

import numpy as np
from pydantic import Field

from affseg.geometry import Box, Shape
from affseg.ops.labels import bounding_boxes
from affseg.ops.metrics import Overlaps
from affseg.store.records import Record


class Tally(Record):
    """The objects of one box. Each counts by the share of its voxels that lie inside, so boxes add up to the whole."""

    #: Predicted objects that overlap a true one with an IoU above 0.5.
    right: float = Field(ge=0, allow_inf_nan=False)
    #: The other predicted objects, and the other true ones.
    extra: float = Field(ge=0, allow_inf_nan=False)
    missed: float = Field(ge=0, allow_inf_nan=False)


def tally_box(predicted: np.ndarray, true: np.ndarray, box: Box) -> Tally:
    """Tally `box` of two label images, (*space), which hold the whole of each object that reaches into it."""
    overlaps = Overlaps.count(true, predicted)
    true_sizes, predicted_sizes = (np.bincount(ids, overlaps.voxels) for ids in (overlaps.truth, overlaps.segment))
    union = true_sizes[overlaps.truth] + predicted_sizes[overlaps.segment] - overlaps.voxels
    is_match = (overlaps.truth > 0) & (overlaps.segment > 0) & (2 * overlaps.voxels > union)
    true_ids, predicted_ids = overlaps.truth[is_match], overlaps.segment[is_match]
    true_shares = _shares(true[box.slices], true_sizes)
    predicted_shares = _shares(predicted[box.slices], predicted_sizes)
    return Tally(
        right=(true_shares[true_ids].sum() + predicted_shares[predicted_ids].sum()) / 2,
        extra=np.delete(predicted_shares, [0, *predicted_ids]).sum(),
        missed=np.delete(true_shares, [0, *true_ids]).sum(),
    )


def join_sections(corrected: np.ndarray, predicted: np.ndarray, is_section: np.ndarray, extent: Shape) -> np.ndarray:
    """`corrected`, (z, y, x), in which what was drawn on single planes has joined the 3D object that it belongs to.

    `is_section` marks those drawings, and `extent` is the shape of a typical object. A section that stands for a
    missed object, or for a part of two that were merged, stays an object of its own.
    """
    joined = corrected.copy()
    sections = np.setdiff1d(corrected[is_section], [0, *np.unique(corrected[~is_section])])
    for label in sections.tolist():
        ((_, box),) = bounding_boxes((joined == label).view(np.uint8))
        axis = int(np.argmin(np.divide(box.shape, extent)))
        planes = slice(box.start[axis], box.stop[axis])
        labels, before = (np.moveaxis(array, axis, 0) for array in (joined, predicted))
        other = _redrawn_object(labels, before, label, planes)
        other = other or _nearby_section(labels, label, planes, sections, reach=-(-extent[axis] // 2))
        if other:
            joined[joined == label] = other
    return joined


def _shares(inside: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.bincount(inside.ravel().astype(np.int64), minlength=len(sizes)) / np.maximum(sizes, 1)


def _commonest(labels: np.ndarray) -> tuple[int, int]:
    """The id other than 0 that occurs most often, and how often; or zeros."""
    counts = np.bincount(labels[labels > 0].astype(np.int64), minlength=1)
    return int(counts.argmax()), int(counts.max())


def _redrawn_object(labels: np.ndarray, predicted: np.ndarray, section: int, planes: slice) -> int:
    """The object whose place the `section` has taken on its `planes`, which lie along the first axis; or 0."""
    owner, covered = _commonest(predicted[planes][labels[planes] == section])
    if not owner:
        return 0
    rest, _ = _commonest(labels[(predicted == owner) & (labels != section)])
    return rest if 2 * np.count_nonzero(labels[planes] == rest) < covered else 0


def _nearby_section(labels: np.ndarray, section: int, planes: slice, sections: np.ndarray, reach: int) -> int:
    """Another of the `sections` that lies over or under this one, at most `reach` planes away; or 0."""
    footprint = (labels[planes] == section).any(0)
    near = labels[max(planes.start - reach, 0) : planes.stop + reach]
    candidates = np.setdiff1d(sections, labels[planes])
    over = near[:, footprint]
    other, _ = _commonest(over[np.isin(over, candidates)])
    if not other:
        return 0
    theirs = (near == other).any(0)
    return other if 2 * np.count_nonzero(theirs & footprint) > min(theirs.sum(), footprint.sum()) else 0
