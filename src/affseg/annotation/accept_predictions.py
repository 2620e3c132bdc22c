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
    painted = labels.read(box, sample)
    count = int(objects.max()) + 1
    sizes, inside, covered = (
        np.bincount(part.ravel().astype(np.int64), minlength=count)
        for part in (objects, objects[(chosen & box).within(box)], objects[painted > 0])
    )
    wanted = (inside > (0 if chosen.size == 1 else sizes / 2)) & (covered < sizes / 2)
    wanted[0] = False
    for axis, face in box.inner_faces(labels.box):
        if box.shape[axis] > 1:
            wanted[objects.take(face, axis)] = False
    new = np.zeros(count, np.uint32)
    new[wanted] = painting.unused_id() + np.arange(wanted.sum())
    is_one_plane = len(box.shape) == 3 and box.shape[0] == 1
    for neighbour in [box.shift((-1, 0, 0)), box.shift((1, 0, 0))] if is_one_plane else []:
        if neighbour & labels.box == neighbour:
            _reuse_ids(new, objects, sizes, labels.read(neighbour, sample), taken=painted)
    return np.where(painted == 0, new[objects], 0)


def _reuse_ids(new: np.ndarray, objects: np.ndarray, sizes: np.ndarray, beside: np.ndarray, taken: np.ndarray) -> None:
    """Reuse an object's id from the plane `beside`, or the step between the two would be learned as a boundary."""
    both = (new[objects] > 0) & (beside > 0) & ~np.isin(beside, taken)
    pairs, shared = np.unique(np.stack([objects[both], beside[both]]), axis=1, return_counts=True)
    ids, areas = np.unique(beside, return_counts=True)
    same = 2 * shared > np.maximum(sizes[pairs[0]], areas[np.searchsorted(ids, pairs[1])])
    new[pairs[0, same]] = pairs[1, same]
