"""Perimeters and surfaces by Crofton's formula: from how often lines in a few directions cross an outline.

Counting the faces of voxels would make a disc's perimeter 27% too long, and a sphere's surface 50% too large.
"""

import functools
import itertools
import math

import numpy as np
import scipy

from affseg.geometry import Shape


@functools.cache
def crossing_weights(voxel_size: tuple[float, ...]) -> dict[Shape, float]:
    """For each step to a neighbouring voxel, 4 in 2D and 13 in 3D, the length or area that one crossing stands for.

    A step counts for the share of all directions that are closest to it in the world, so voxels may have any shape
    (Lehmann and Legland 2012).
    """
    ndim = len(voxel_size)
    steps = [step for step in itertools.product((-1, 0, 1), repeat=ndim) if step > (0,) * ndim]
    vectors = np.multiply(steps, voxel_size)
    lengths = np.linalg.norm(vectors, axis=1)
    directions = vectors / lengths[:, None]
    shares = scipy.spatial.SphericalVoronoi(np.concatenate([directions, -directions])).calculate_areas()[: len(steps)]
    spacing_of_lines = math.prod(voxel_size) / lengths
    weights = (math.pi / 2 if ndim == 2 else 2) * shares / shares.sum() * spacing_of_lines
    return dict(zip(steps, weights.tolist(), strict=True))
