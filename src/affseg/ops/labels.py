"""Runs, bounding boxes and holes in label images, (*space)."""

from collections.abc import Iterator

import numpy as np
import scipy

from affseg.geometry import Box


def run_starts(labels: np.ndarray) -> np.ndarray:
    """The flat index of the first voxel of each run of one label along the last axis."""
    is_first = np.ones(labels.shape, bool)
    np.not_equal(labels[..., 1:], labels[..., :-1], out=is_first[..., 1:])
    return np.flatnonzero(is_first)


def pair_starts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The index of the first element of each run in which neither of two arrays, (n,), changes."""
    is_first = np.ones(len(first), bool)
    is_first[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return np.flatnonzero(is_first)


def bounding_boxes(labels: np.ndarray) -> Iterator[tuple[int, Box]]:
    """Each label that occurs, with its bounding box. Memory grows with the largest label."""
    for label, slices in enumerate(scipy.ndimage.find_objects(labels), 1):
        if slices:
            yield label, Box.of_slices(slices, labels.shape)


def box_around(mask: np.ndarray, box: Box) -> Box | None:
    """The smallest box that holds the true voxels of `mask`, which lies over `box`; None if there are none."""
    (slices,) = scipy.ndimage.find_objects(mask.view(np.uint8), 1)
    return slices and Box.of_slices(slices, mask.shape).shift(box.start)


def find_holes(labels: np.ndarray, structure: np.ndarray) -> Iterator[tuple[int, np.ndarray, Box]]:
    """Each piece of background that touches one object and no face of the array: that object, its mask and its box."""
    pieces = scipy.ndimage.label(labels == 0, structure)[0]
    reach = [int(np.take(structure, 0, axis).any()) for axis in range(labels.ndim)]
    for number, box in bounding_boxes(pieces):
        around = box.grow(reach)
        if around & Box.of_shape(labels.shape) == around:
            mask = pieces[around.slices] == number
            walls = labels[around.slices][scipy.ndimage.binary_dilation(mask, structure) & ~mask]
            if walls.min() == walls.max():
                yield int(walls[0]), mask[box.within(around)], box
