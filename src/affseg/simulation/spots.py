"""Point sources in cells, blurred by a point-spread function, as in single-molecule FISH."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from affseg.geometry import Box, Frame, Shape, with_z
from affseg.simulation.imaging import smooth_noise

#: In micrometres.
_VOXEL_SIZE = (0.3, 0.1, 0.1)
#: The Gaussian that stands for the point-spread function, in voxels, and how much it widens with each plane of defocus.
_PSF_SIGMA, _DEFOCUS = (1.3, 1.4, 1.4), 0.2
_PSF_REACH = (4, 8, 8)
#: In sigmas. No one could tell closer spots apart.
_MIN_DISTANCE = 2.5
#: Within the cells, by the number of axes.
_VOXELS_PER_SPOT = {2: 200, 3: 1500}
#: In photons: a median spot at its centre, and the cells' own glow.
_SPOT_PHOTONS, _GLOW_PHOTONS = 45, 25
_READ_NOISE, _CAMERA_OFFSET = 2, 100


@dataclass(frozen=True)
class SpotSpecimen:
    raw: np.ndarray  #: uint16, (*space)
    dots: np.ndarray  #: float64 (spots, axes): the true positions, in voxels
    frame: Frame


def spots(shape: Shape = (256, 256), seed: int = 0) -> SpotSpecimen:
    """Spots of unequal brightness on the uneven glow of cells, with shot noise, in a picture or a volume."""
    rng, ndim = np.random.default_rng(seed), len(shape)
    cells = 1 / (1 + np.exp(-8 * (smooth_noise(rng, shape[-2:], 20) + 0.5)))
    photons = _GLOW_PHOTONS * (0.2 + cells * np.exp(0.3 * smooth_noise(rng, shape, np.array(with_z((5, 5), ndim, 2)))))
    dots = _positions(rng, shape, cells)
    for dot, brightness in zip(dots, rng.lognormal(0, 0.35, len(dots)), strict=True):
        box = Box.of_voxel(dot.round().tolist()).grow(_PSF_REACH[-ndim:]) & Box.of_shape(shape)
        offsets = [along - centre for along, centre in zip(np.ogrid[box.slices], dot, strict=True)]
        photons[box.slices] += _SPOT_PHOTONS * brightness * _point_spread(*with_z(offsets, 3, np.zeros(1)))
    counts = _CAMERA_OFFSET + rng.poisson(photons) + rng.normal(0, _READ_NOISE, shape)
    return SpotSpecimen(counts.round().astype(np.uint16), dots, Frame(_VOXEL_SIZE[-ndim:], (0.0,) * ndim, "micrometer"))


def _point_spread(z: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The light at these distances from a source, in voxels. It is 1 at the source."""
    lateral = _PSF_SIGMA[-1] ** 2 * (1 + (_DEFOCUS * z) ** 2)
    return np.exp(-((z / _PSF_SIGMA[0]) ** 2 + (y**2 + x**2) / lateral) / 2)


def _positions(rng: np.random.Generator, shape: Shape, cells: np.ndarray) -> np.ndarray:
    """Random points, (n, axes), with the chances `cells`, (y, x), and without any that are too close to resolve."""
    ndim = len(shape)
    points = rng.random((int(np.prod(shape)) // _VOXELS_PER_SPOT[ndim], ndim)) * np.subtract(shape, 1)
    points = points[rng.random(len(points)) < cells[tuple(points[:, -2:].round().astype(int).T)]]
    too_close = KDTree(points / _PSF_SIGMA[-ndim:]).query_pairs(_MIN_DISTANCE, output_type="ndarray")
    return np.delete(points, too_close[:, 1], axis=0)
