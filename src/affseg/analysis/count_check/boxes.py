"""The boxes of a count check: their size, and drawing them at random from grids that tile the pictures."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from affseg.geometry import Box, Shape
from affseg.ops.labels import bounding_boxes

#: The objects in a typical box, by the number of axes. Those of a volume must be followed through its planes.
_OBJECTS = {2: 12, 3: 6}
#: The sides that a box may have, in objects' diameters. In a wider one, errors would be too small to see.
_SIDES = {2: np.geomspace(2, 14, 40), 3: np.geomspace(1.5, 6, 40)}
#: A search for boxes ends after so many.
_MAX_DRAWN = 5000


def typical_extent(windows: Sequence[np.ndarray]) -> Shape | None:
    """The voxels that a typical object of these label images spans along each axis. None if there is no object."""
    shapes = np.array([box.shape for labels in windows for _, box in bounding_boxes(labels)])
    if not len(shapes):
        return None
    # Weighted, so that specks and cut objects count for less.
    weights = shapes[:, -2:].mean(1)
    return tuple(np.quantile(shapes, 0.5, axis=0, weights=weights, method="inverted_cdf").tolist())


def box_shape(windows: Sequence[np.ndarray], extent: Shape, image_shape: Shape) -> Shape:
    """The shape of a box that holds a handful of objects, where they lie as densely as in these label images."""
    counts = np.array([np.count_nonzero(np.unique(labels)) for labels in windows])
    densities = counts / [labels.size for labels in windows]
    # As an object sees it: empty windows must not make the boxes in crowded places too full.
    density = np.average(densities, weights=counts) if counts.any() else 0
    shapes = np.ceil(np.outer(_SIDES[len(extent)], extent)).astype(int)
    is_enough = density * np.minimum(shapes, image_shape).prod(1) >= _OBJECTS[len(extent)]
    return tuple(shapes[is_enough.argmax() if is_enough.any() else -1].tolist())


def random_boxes(
    pictures: Sequence[tuple[int, Shape]], shape: Shape, rng: np.random.Generator
) -> Iterator[tuple[int, int, Box]]:
    """Boxes of about `shape` in random order, each with its picture and sample. A picture is (samples, its shape).

    The boxes tile the pictures, and each is as likely as any other. So every voxel is, also at a picture's edge.
    """
    grids = [
        (samples, *(max(1, round(length / side)) for length, side in zip(lengths, shape, strict=True)))
        for samples, lengths in pictures
    ]
    firsts = np.cumsum([0, *map(math.prod, grids)])
    for number in rng.choice(firsts[-1], min(firsts[-1], _MAX_DRAWN), replace=False):
        picture = int(np.searchsorted(firsts, number, side="right")) - 1
        sample, *cell = np.unravel_index(number - firsts[picture], grids[picture])
        start, stop = (np.add(cell, end) * pictures[picture][1] // grids[picture][1:] for end in (0, 1))
        yield picture, int(sample), Box.at(start, stop - start)
