"""Counting by dots: the density that dots stand for, its peaks, and how well those match the dots.

Points are (n, axes) in voxels, where a voxel's centre is a whole number. `sigma` has one width for each axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.geometry import Box, Shape, with_z

#: The height that a peak must reach, until it has been tuned.
DEFAULT_THRESHOLD = 0.25
THRESHOLDS = np.linspace(0.05, 0.6, 23).round(3)
#: The cost of moving the threshold from its default by 1, in errors for each root of the number of dots.
_CAUTION = 2.0

# All in sigmas.
_BELL_REACH = 3.5
_SMOOTHING = 0.5
#: Of two peaks that are closer than this, only the higher counts.
_SEPARATION = 3.0
#: A peak finds a dot that is no further away than this.
MATCH_DISTANCE = 3.0

_SMOOTHING_REACH = 3
#: In a volume, a dot is shown and can be clicked so many planes from its own, where its object is still seen.
NEAR_PLANES = 2


def sigma_for(diameters: Sequence[float]) -> tuple[float, ...]:
    """The width of the bell that stands for an object with these diameters. No click is better than a voxel."""
    return tuple(round(max(diameter / 6, 1.0), 2) for diameter in diameters)


def in_voxels(sigma: Sequence[float], sigmas: float) -> Shape:
    """So many `sigmas` along each axis, rounded up."""
    return tuple(math.ceil(sigmas * width) for width in sigma)


def rim_of_regions(sigma: Sequence[float]) -> Shape:
    """The voxels at the edge of a complete region in which an object may have been left out, as lying outside."""
    return with_z(in_voxels(sigma[-2:], 1), len(sigma), 0)


def density_of(points: np.ndarray, sigma: Sequence[float], box: Box) -> np.ndarray:
    """Float32 (*box.shape): a Gaussian bell of height 1 on each point.

    Where bells overlap the higher one counts, and not their sum, so that close neighbours keep a peak each.
    """
    density = np.zeros(box.shape, np.float32)
    reach = in_voxels(sigma, _BELL_REACH)
    for point in points[inside(points, box.grow(reach))]:
        part = Box.of_voxel(nearest_voxels(point).tolist()).grow(reach) & box
        squares = sum(
            ((along - centre) / width) ** 2
            for along, centre, width in zip(np.ogrid[part.slices], point, sigma, strict=True)
        )
        around = density[part.within(box)]
        np.maximum(around, np.exp(-squares / 2), out=around)
    return density


def nearest_voxels(points: np.ndarray) -> np.ndarray:
    return np.floor(points + 0.5).astype(np.int64)


def inside(points: np.ndarray, box: Box) -> np.ndarray:
    """(n,), whether each point's voxel lies in `box`."""
    voxels = nearest_voxels(points)
    return np.asarray(((voxels >= box.start) & (voxels < box.stop)).all(1))


def peak_halo(sigma: Sequence[float]) -> Shape:
    """How far around a voxel the density decides whether `find_peaks` finds a peak on it."""
    smoothing = in_voxels(sigma, _SMOOTHING * _SMOOTHING_REACH)
    return tuple(a + b + 1 for a, b in zip(smoothing, in_voxels(sigma, _SEPARATION), strict=True))


def find_peaks(density: np.ndarray, sigma: Sequence[float], threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The voxels, (n, axes) in raster order, and the heights, (n,), of the peaks that reach `threshold`."""
    radius = in_voxels(sigma, _SMOOTHING * _SMOOTHING_REACH)
    smooth = scipy.ndimage.gaussian_filter(density, np.multiply(sigma, _SMOOTHING), mode="nearest", radius=radius)
    # Smoothing lowers a bell, which is made up for.
    smooth *= (1 + _SMOOTHING**2) ** (density.ndim / 2)
    is_summit = (smooth >= threshold) & (smooth == scipy.ndimage.maximum_filter(smooth, 3, mode="nearest"))
    voxels, heights = np.argwhere(is_summit), smooth[is_summit]
    # A summit falls to any higher one nearby, even to one that falls itself, so that the rule is local.
    # The allowance keeps rounding from deciding about summits that are just so far apart.
    first, second = scipy.spatial.KDTree(voxels / sigma).query_pairs(_SEPARATION + 1e-6, output_type="ndarray").T
    is_peak = np.ones(len(voxels), bool)
    is_peak[np.where(heights[first] < heights[second], first, second)] = False
    return voxels[is_peak], heights[is_peak]


def match_peaks(peaks: np.ndarray, heights: np.ndarray, dots: np.ndarray, sigma: Sequence[float]) -> np.ndarray:
    """For each peak, the index of the dot that it finds, or -1.

    Peaks choose the nearest free dot from the highest down, so the matches hold for every threshold.
    """
    matches = np.full(len(peaks), -1)
    is_free = np.ones(len(dots), bool)
    nearby = scipy.spatial.KDTree(dots / sigma).query_ball_point(peaks / sigma, MATCH_DISTANCE)
    for peak in np.argsort(-heights, kind="stable"):
        if free := [dot for dot in nearby[peak] if is_free[dot]]:
            matches[peak] = free[np.linalg.norm((dots[free] - peaks[peak]) / sigma, axis=1).argmin()]
            is_free[matches[peak]] = False
    return matches


@dataclass(frozen=True, eq=False)
class Density:
    """The density in a `box` of a `sample`, float32 (*box.shape) in 0-1, and the peaks that lie in the box.

    `peaks` is int64 (n, axes) and `sigma` the width of a bell, both in the image's voxels. `heights` is (n,).
    """

    sample: int
    box: Box
    values: np.ndarray
    peaks: np.ndarray
    heights: np.ndarray
    sigma: tuple[float, ...]


@dataclass(frozen=True)
class DotScores:
    """Of so many `dots`, those that are `found`; and the `extra` peaks, which find none."""

    dots: int
    found: int
    extra: int

    @property
    def missed(self) -> int:
        return self.dots - self.found

    @property
    def count(self) -> int:
        return self.found + self.extra

    @property
    def f1(self) -> float:
        return 2 * self.found / max(self.dots + self.count, 1)


@dataclass(frozen=True)
class PeakHeights:
    """For each dot the height of the peak that finds it, or 0; and the heights of the peaks that find none."""

    on_dots: np.ndarray
    extra: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[PeakHeights]) -> PeakHeights:
        on_dots = np.concatenate([[], *(part.on_dots for part in parts)])
        return cls(on_dots, np.concatenate([[], *(part.extra for part in parts)]))

    def scores(self, threshold: float) -> DotScores:
        found, extra = (int(np.count_nonzero(heights >= threshold)) for heights in (self.on_dots, self.extra))
        return DotScores(len(self.on_dots), found, extra)


def tune_threshold(heights: PeakHeights) -> float:
    """The threshold with the fewest missed dots or extra peaks, whichever are more. There the two cancel in the count.

    The fewer the dots, the more it must gain to lie far from the default.
    """
    dots = max(len(heights.on_dots), 1)
    errors = [max(scores.missed, scores.extra) / dots for scores in map(heights.scores, THRESHOLDS)]
    penalties = _CAUTION / math.sqrt(dots) * np.abs(THRESHOLDS - DEFAULT_THRESHOLD)
    return float(THRESHOLDS[np.argmin(scipy.ndimage.gaussian_filter1d(errors, 1.5, mode="nearest") + penalties)])
