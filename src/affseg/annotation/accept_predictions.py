"""Turning predicted objects into annotation."""

import numpy as np

from affseg.annotation.painting import Painting
from affseg.geometry import Box


def accepted_ids(painting: Painting, objects: np.ndarray, box: Box, sample: int, chosen: Box) -> np.ndarray:
    """The ids to paint over `box`, 0 where nothing changes, so that the predicted `objects` in `chosen` are labelled.

    A single voxel chooses the object under it, and a larger box those that lie mostly within it. Objects that are
    painted already, or that the edge of `box` cuts off, are left out. Painted voxels are never overwritten.
    """
    labels = painting.pair.labels
    painted, count = labels.read(box, sample), int(objects.max()) + 1
    sizes, inside, covered = (
        np.bincount(part.ravel().astype(np.int64), minlength=count)
        for part in (objects, objects[(chosen & box).within(box)], objects[painted > 0])
    )
    wanted = (inside > (0 if chosen.size == 1 else sizes / 2)) & (covered < sizes / 2)
    wanted[0] = False
    for axis in (a for a, n in enumerate(box.shape) if n > 1):
        for face, is_cut in ((0, box.start[axis] > 0), (-1, box.stop[axis] < labels.shape[axis])):
            wanted[objects.take(face, axis)] &= not is_cut
    new = np.zeros(count, np.uint32)
    new[wanted] = painting.unused_id() + np.arange(wanted.sum())
    for neighbour in (box.shift((step, 0, 0)) for step in (-1, 1) if len(box.shape) == 3 and box.shape[0] == 1):
        if neighbour & labels.box == neighbour:
            _continue_objects(new, objects, sizes, labels.read(neighbour, sample), taken=painted)
    return np.where(painted == 0, new[objects], 0)


def _continue_objects(
    new: np.ndarray, objects: np.ndarray, sizes: np.ndarray, beside: np.ndarray, taken: np.ndarray
) -> None:
    """Give an object its id on the plane `beside`, or the step between the two would be learned as a boundary."""
    both = (new[objects] > 0) & (beside > 0) & ~np.isin(beside, taken)
    pairs, shared = np.unique(np.stack([objects[both], beside[both]]), axis=1, return_counts=True)
    ids, areas = np.unique(beside, return_counts=True)
    same = 2 * shared > np.maximum(sizes[pairs[0]], areas[np.searchsorted(ids, pairs[1])])
    new[pairs[0, same]] = pairs[1, same]
