"""A simulated assay of nuclear translocation: a stain of the nuclei, and a reporter that a drug moves into them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from affseg.geometry import Box, Frame, Shape
from affseg.simulation.imaging import smooth_noise

CHANNEL_NAMES = ("DAPI", "GFP")
#: For each condition, the median ratio of the reporter's concentration in the nucleus to that in the cytoplasm.
RATIOS = {"DMSO": 0.7, "drug": 1.5}

#: In pixels.
_CELL_RADIUS, _NUCLEUS_RADIUS, _BLUR = 27, 12, 0.5
#: In counts: the camera's offset, and the typical signal of a stain.
_OFFSET, _PHOTONS = 10, 1500
#: The standard deviation of the logarithm of the ratio, from cell to cell.
_SCATTER = 0.12


@dataclass(frozen=True)
class Field:
    """One field of view. A cell and its nucleus have the same id."""

    raw: np.ndarray  #: uint16, (2, y, x), in the order of `CHANNEL_NAMES`
    nuclei: np.ndarray  #: uint16, (y, x)
    cells: np.ndarray  #: uint16, (y, x), each with its nucleus
    #: The true ratio of the cell with id n + 1, before blur and noise.
    ratios: np.ndarray
    frame: Frame


def translocation(ratio: float, shape: Shape = (384, 384), seed: int = 0) -> Field:
    """Cells about 54 pixels across, some of which touch. Their nuclear to cytoplasmic ratios scatter about `ratio`."""
    rng = np.random.default_rng(seed)
    centres = _centres(rng, shape)
    cells = _blobs(rng, shape, centres, _CELL_RADIUS, roughness=0.07)
    nuclei = _blobs(rng, shape, centres + rng.uniform(-2, 2, centres.shape), _NUCLEUS_RADIUS, roughness=0.02)
    nuclei[nuclei != cells] = 0
    count = len(centres)
    stain = np.append(0, rng.uniform(0.7, 1.2, count))[nuclei] * np.exp(0.12 * smooth_noise(rng, shape, 1.5))
    texture = np.exp(0.06 * smooth_noise(rng, shape, 2))
    reporter = np.append(0, rng.uniform(0.7, 1.3, count))[cells] * texture
    # The reporter is kept out of the membranes between two cells.
    is_contact = (ndimage.maximum_filter(cells, 2) != cells) | (ndimage.minimum_filter(cells, 2) != cells)
    reporter[is_contact & (ndimage.minimum_filter(cells, 2) > 0)] *= 0.3
    reporter *= np.append(1, ratio * np.exp(_SCATTER * rng.standard_normal(count)))[nuclei]
    ids = np.arange(1, count + 1)
    ratios = ndimage.mean(reporter, nuclei, ids) / ndimage.mean(reporter, cells * (nuclei == 0), ids)
    light = _OFFSET + _PHOTONS * ndimage.gaussian_filter(np.array([stain, reporter]), (0, _BLUR, _BLUR))
    return Field(rng.poisson(light).astype(np.uint16), nuclei, cells, ratios, Frame((0.5, 0.5), (0, 0), "micrometer"))


def experiment(pictures: int = 3, shape: Shape = (384, 384), seed: int = 0) -> dict[str, Field]:
    """So many `pictures` of each condition of `RATIOS`, by names such as DMSO/field1."""
    rng = np.random.default_rng(seed)
    return {
        f"{condition}/field{number}": translocation(ratio, shape, int(rng.integers(2**32)))
        for condition, ratio in RATIOS.items()
        for number in range(1, pictures + 1)
    }


def _centres(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """(cells, 2): random points that lie nearly a cell's width apart, and far enough from the edge for a nucleus."""
    margin = 1.6 * _NUCLEUS_RADIUS
    candidates = rng.uniform(margin, np.subtract(shape, margin), (round(np.prod(shape) / _CELL_RADIUS**2 / 3) + 1, 2))
    centres = candidates[:1]
    for point in candidates[1:]:
        if np.linalg.norm(centres - point, axis=1).min() > 2 * _CELL_RADIUS:
            centres = np.vstack([centres, point])
    return centres


def _blobs(rng: np.random.Generator, shape: Shape, centres: np.ndarray, radius: float, roughness: float) -> np.ndarray:
    """Uint16 labels of uneven ellipses. Where two overlap, each keeps the pixels that lie deeper within it."""
    labels, depth = np.zeros(shape, np.uint16), np.ones(shape)
    lumps = 1 + roughness * smooth_noise(rng, shape, radius / 3)
    for number, centre in enumerate(centres, 1):
        box = Box.around(centre, (round(4 * radius),) * 2) & Box.of_shape(shape)
        y, x = np.indices(box.shape) + (box.start - centre)[:, None, None]
        turned = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
        size, stretch = radius * rng.uniform(0.9, 1.1), rng.uniform(1, 1.2)
        distance = np.hypot(turned.real / stretch, turned.imag * stretch) / size * lumps[box.slices]
        own = distance < depth[box.slices]
        labels[box.slices][own], depth[box.slices][own] = number, distance[own]
    return labels
