"""Otsu's threshold, and a distance watershed of the mask that is expressed as affinities.

Arrays are (*space). `spacing` is the voxel size in pixel widths, and lengths are in pixels.
"""

from collections.abc import Sequence

import numpy as np
import scipy
from bioimage_cpp import distance, segmentation
from numpy.polynomial import legendre

from affseg.geometry import Shape, with_z
from affseg.ops.background import Shading, centred
from affseg.ops.labels import find_holes

_BINS = 256
#: A threshold lies at least this many standard deviations of the noise above the background.
_MIN_SIGNAL_TO_NOISE = 7
#: The sigma that takes the maxima of a rough outline out of the distance transform, as a share of the diameter.
_DEPTH_SIGMA = 0.06
#: A piece of the mask is a speck if it is narrower than this share of the diameter.
_MIN_WIDTH = 0.3
#: The side of the square by which a hole is dilated to take in its blurred rim, as a share of the diameter.
_HOLE_RIM = 0.2
#: In pixels: where the estimate of the diameter starts.
_FIRST_DIAMETER = 64.0
#: The affinity across a neck, by its depth over that of the smaller side. The default threshold of 0.5 cuts below the
#: middle ratio. The highest affinity is below that of a fragment's core, so that the slider can cut at every neck.
_NECK_RATIOS = (0.0, 0.92, 1.0)
_NECK_AFFINITIES = (0.0, 0.5, 0.65)


def otsu_threshold(values: np.ndarray) -> float:
    """The threshold that maximises the variance between the two classes of `values` (Otsu 1979)."""
    counts, edges = np.histogram(values, _BINS)
    sums = np.cumsum(counts * (edges[:-1] + edges[1:]) / 2)
    below = np.cumsum(counts)[:-1].astype(float)
    above = values.size - below
    between = (sums[-1] * below - sums[:-1] * values.size) ** 2 / np.maximum(below * above, 1)
    # Every threshold in an empty stretch of the histogram is as good, and its middle is the safest.
    return float(np.median(edges[1:-1][between == between.max()]))


def foreground_threshold(values: np.ndarray, noise: float) -> tuple[float, float]:
    """The background level and the threshold of normalised `values`, whose `noise` is a standard deviation.

    A few very bright objects would pull Otsu's threshold above the dim ones, so it is taken a second time, with the
    values clipped at the median of the foreground.
    """
    ceiling = 1.0
    for _ in range(2):
        otsu = otsu_threshold(np.minimum(values, ceiling))
        background = float(np.median(values[values <= otsu])) if values.min() <= otsu else otsu
        threshold = max(otsu, background + max(_MIN_SIGNAL_TO_NOISE * noise, 1e-3))
        if values.max() > threshold:
            ceiling = float(np.median(values[values > threshold]))
    return background, threshold


def fit_illumination(y: np.ndarray, x: np.ndarray, values: np.ndarray, extent: Shape) -> Shading:
    """A quadratic surface through the background among `values` (n,), at pixels `y` and `x` of a plane of `extent`.

    The background is what lies below Otsu's threshold once the last fit is subtracted. The first fit is only a plane,
    since a curved one would follow a large object.
    """
    degrees = np.add.outer(np.arange(3), np.arange(3)).ravel()
    terms = legendre.legvander2d(centred(y, extent[0]), centred(x, extent[1]), (2, 2))
    is_below = np.ones(len(values), bool)
    for degree in (1, 1, 2, 2, 2, 2):
        weights = np.linalg.lstsq(terms[is_below] * (degrees <= degree), values[is_below], rcond=1e-2)[0]
        fitted = terms @ weights
        residuals = values - fitted
        is_below = residuals <= max(otsu_threshold(residuals.round(6)), residuals.min())
    return Shading(weights.reshape(3, 3), extent, (fitted[is_below].min(), fitted[is_below].max()))


def is_background(mask: np.ndarray) -> bool:
    """Whether `mask` is the background of dark objects: most of the image, nearly all in one piece that spans it."""
    if mask.mean() <= 0.5:
        return False
    pieces = scipy.ndimage.label(mask)[0]
    is_largest = pieces == np.bincount(pieces[mask]).argmax()
    is_spanning = all(is_largest.take(face, axis).any() for axis in (-2, -1) for face in (0, -1))
    return bool(is_spanning and is_largest.sum() > 0.8 * mask.sum())


def typical_diameter(masks: Sequence[np.ndarray], spacing: Sequence[float]) -> float | None:
    """The diameter within a plane of the objects in some `masks`; None if they are empty.

    It is the median by area, so that specks do not count. Touching objects are cut apart first, which takes a diameter
    itself, so the estimate is refined once.
    """
    if not any(mask.any() for mask in masks):
        return None
    diameter = _FIRST_DIAMETER
    for _ in range(2):
        basins = (distance_watershed(fill_holes(mask, diameter), diameter, spacing)[0] for mask in masks)
        areas = np.sort(np.concatenate([_widest_areas(labels) for labels in basins]))
        median = areas[np.searchsorted(areas.cumsum(), areas.sum() / 2)]
        diameter = float(2 * np.sqrt(median / np.pi))
    return diameter


def threshold_affinities(
    brightness: np.ndarray, diameter: float, spacing: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest-neighbour affinities (axes, *space) and the foreground (*space), as float32 in 0-1.

    `brightness` is 0 at the background and 1 at the threshold. The foreground is above 0.5 exactly in the objects, and
    elsewhere follows the brightness, so that review can propose the faint objects that were missed.
    """
    is_bright = brightness > 1
    mask = remove_specks(fill_holes(is_bright, diameter), diameter, spacing)
    # The dim line between two objects deepens their neck. A hole must not, so it and its rim are made bright.
    weights = brightness
    if (is_hole := mask & ~is_bright).any():
        rim, reach = (with_z((round(share * diameter) | 1,) * 2, mask.ndim, z=1) for share in (_HOLE_RIM, 1))
        is_near_hole = scipy.ndimage.maximum_filter(is_hole, rim)
        weights = np.where(is_near_hole, scipy.ndimage.maximum_filter(brightness, reach), brightness)
    affinities = neck_affinities(*distance_watershed(mask, diameter, spacing, weights))
    foreground = np.where(mask, (weights / 2).clip(0.51, 1), (brightness / 2).clip(0, 0.49))
    return affinities, foreground.astype(np.float32)


def fill_holes(mask: np.ndarray, max_width: float) -> np.ndarray:
    """`mask` without the holes that are enclosed within a plane and at most `max_width` across."""
    structure = scipy.ndimage.generate_binary_structure(mask.ndim, 1)
    if mask.ndim == 3:
        structure[0] = structure[2] = False
    filled = mask.copy()
    for _, hole, box in find_holes(mask, structure):
        if max(box.shape) <= max_width:
            filled[box.slices] |= hole
    return filled


def remove_specks(mask: np.ndarray, diameter: float, spacing: Sequence[float]) -> np.ndarray:
    """`mask` without the connected pieces that are far smaller than an object of this `diameter`."""
    pieces = scipy.ndimage.label(mask)[0]
    min_size = np.prod(np.clip(_MIN_WIDTH * diameter / np.array(spacing), 1, mask.shape))
    return mask & (np.bincount(pieces.ravel()) >= min_size)[pieces]


def distance_watershed(
    mask: np.ndarray, diameter: float, spacing: Sequence[float], weights: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Cut `mask` at its necks. Returns the basins, numbered from 1, and the depth that was flooded.

    The depth is the distance from the background, times the `weights`, and smoothed.
    """
    # Capped, so that it depends only on what is near.
    depth = np.full(mask.shape, diameter, np.float32)
    if not mask.all():
        np.minimum(depth, distance.distance_transform(mask, list(spacing)), out=depth)
    depth *= weights
    depth = scipy.ndimage.gaussian_filter(depth, max(_DEPTH_SIGMA * diameter, 1) / np.array(spacing))
    is_peak = mask & (depth == scipy.ndimage.maximum_filter(depth * mask, 3))
    seeds = scipy.ndimage.label(is_peak, np.ones((3,) * mask.ndim))[0]
    return np.ascontiguousarray(segmentation.watershed(-depth, seeds, mask=mask), np.intp), depth


def neck_affinities(basins: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """The nearest-neighbour affinities, (axes, *space): 1 within a basin, and lower the narrower a neck between two."""
    count = int(basins.max()) + 1
    first, second = _contacts(basins)
    ends = np.sort([basins.flat[first], basins.flat[second]], axis=0)
    pairs, pair = np.unique(ends[0] * count + ends[1], return_inverse=True)
    peaks, saddles = np.zeros(count, np.float32), np.zeros(len(pairs), np.float32)
    np.maximum.at(peaks, basins.ravel(), depth.ravel())
    np.maximum.at(saddles, pair, np.minimum(depth.flat[first], depth.flat[second]))
    scores = np.interp(saddles[pair] / peaks[ends].min(0), _NECK_RATIOS, _NECK_AFFINITIES).astype(np.float32)
    # As with a network's grown boundaries, the voxels on both sides of a contact carry its score.
    inside = (basins > 0).astype(np.float32)
    for voxels in (first, second):
        np.minimum.at(inside.ravel(), voxels, scores)
    affinities = np.zeros((basins.ndim, *basins.shape), np.float32)
    for axis, channel in enumerate(affinities):
        lines = np.moveaxis(inside, axis, 0)
        np.moveaxis(channel, axis, 0)[1:] = np.minimum(lines[1:], lines[:-1])
    return affinities


def _contacts(basins: np.ndarray) -> np.ndarray:
    """The flat indices, (2, n), of the pairs of neighbouring voxels that lie in different basins."""
    contacts = []
    for axis, stride in enumerate(np.array(basins.strides) // basins.itemsize):
        is_contact = np.zeros(basins.shape, bool)
        lines = np.moveaxis(basins, axis, 0)
        np.moveaxis(is_contact, axis, 0)[1:] = (lines[1:] != lines[:-1]) & (lines[1:] > 0) & (lines[:-1] > 0)
        contacts.append(np.flatnonzero(is_contact) - np.array([[stride], [0]]))
    return np.hstack(contacts)


def _widest_areas(labels: np.ndarray) -> np.ndarray:
    """The pixels of each label from 1 on, in the plane where it has the most."""
    count = labels.max() + 1
    planes = labels.reshape(-1, *labels.shape[-2:])
    return np.max([np.bincount(plane.ravel(), minlength=count) for plane in planes], axis=0)[1:]
