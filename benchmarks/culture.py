"""Nuclei of three kinds in a flat culture, for telling classes of objects apart."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from affseg.geometry import Box, Frame, Shape
from affseg.simulation.imaging import Specimen, photograph, smooth_noise

KINDS = ("resting", "dividing", "dying")
_SHARES = (0.5, 0.25, 0.25)
#: For each kind, the ranges of: the radius, as a share of the usual one; the elongation; the brightness; and the
#: contrast of coarse clumps. Every range overlaps that of another kind, so no one measurement tells them apart.
_RANGES = (
    ((0.8, 1.15), (1.0, 1.7), (0.35, 0.75), (0.0, 0.15)),
    ((0.65, 0.95), (1.6, 2.8), (0.6, 1.0), (0.05, 0.3)),
    ((0.65, 1.05), (1.0, 1.7), (0.4, 0.9), (0.45, 0.8)),
)


@dataclass(frozen=True)
class Culture(Specimen):
    kinds: np.ndarray  #: by object id, its place in `KINDS`; -1 for the background


def culture(shape: Shape = (512, 512), diameter: float = 24, seed: int = 0) -> Culture:
    """Resting nuclei are smooth ovals, dividing ones bright bars, and dying ones broken into clumps."""
    rng, whole = np.random.default_rng(seed), Box.of_shape(shape)
    centres = diameter / 2 + rng.random((max(4, round(whole.size / diameter**2)), 2)) * np.subtract(shape, diameter)
    is_kept = np.ones(len(centres), bool)
    for first, second in sorted(KDTree(centres).query_pairs(1.05 * diameter)):
        is_kept[second] &= not is_kept[first]
    kinds = rng.choice(len(KINDS), is_kept.sum(), p=_SHARES)
    radius, elongation, brightness, clumping = rng.uniform(*np.array(_RANGES)[kinds].T)

    labels, depth = np.zeros(shape, np.uint32), np.ones(shape)
    lumps = 1 + 0.05 * smooth_noise(rng, shape, diameter / 5)
    for row, centre in enumerate(centres[is_kept]):
        box, angle = Box.around(centre, (round(2.2 * diameter),) * 2) & whole, rng.uniform(0, np.pi)
        y, x = np.indices(box.shape) + (box.start - centre)[:, None, None]
        turned, stretch = (x + 1j * y) * np.exp(1j * angle), np.sqrt(elongation[row])
        distance = np.hypot(turned.real / stretch, turned.imag * stretch) / (radius[row] * diameter / 2)
        distance *= lumps[box.slices]
        own = distance < depth[box.slices]
        labels[box.slices][own], depth[box.slices][own] = row + 1, distance[own]

    clumps = np.tanh(2 * smooth_noise(rng, shape, diameter / 14)) * np.append(0, clumping)[labels]
    chromatin = (1 + clumps) * np.exp(0.12 * smooth_noise(rng, shape, 1))
    rim = ndimage.maximum_filter(labels, 2) != ndimage.minimum_filter(labels, 2)
    dye = np.append(0, brightness)[labels] * chromatin * np.where(rim, 0.5, 1)
    raw = photograph(rng, 0.7 * dye + 0.04, blur=0.9, photons=40)
    return Culture(raw, labels, Frame((0.4, 0.4), (0.0, 0.0), "micrometer"), np.append(-1, kinds))
