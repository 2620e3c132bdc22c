"""What the image around some dots says about the objects under them: how large they are, and whether there are any."""

from collections.abc import Sequence

import numpy as np
import scipy

from affseg.geometry import Box, Shape, with_z
from affseg.ops.dots import nearest_voxels
from affseg.settings.defaults import DataFacts
from affseg.store.image import Image

#: An image, a sample, and dots in it as (n, axes).
Dotted = tuple[Image, int, np.ndarray]
_Voxel = tuple[Image, int, Sequence[int]]

_MAX_DOTS = 64
#: How far from a dot the image is looked at: in pixels, and in planes.
_MIN_REACH, _LONE_REACH, _MAX_REACH = 6, 48, 128
_MAX_PLANES = 24
_LIKENESS_REACHES = (4, 12, 36)
#: In pixels, for a volume without a voxel size.
_USUAL_PLANE_SPACING = 2


def object_diameters(pictures: Sequence[Dotted]) -> tuple[float, ...]:
    """The typical object's diameter along each axis, in voxels.

    The mean of the image around all dots shows one blurred object, be it bright, dark or only a rim. This is its full
    width at half maximum. Objects are taken to be no wider than their dots lie apart.
    """
    ndim = len(pictures[0][0].shape)
    dots, spacing = _some_dots(pictures), _spacing(pictures)
    reach = round(np.clip(spacing or _LONE_REACH, _MIN_REACH, _MAX_REACH))
    patch = _mean_of(_patches(dots, with_z((reach, reach), ndim, 0))).reshape(-1, *(2 * reach + 1,) * 2)
    rings = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]).round().astype(int)
    background = np.median(patch[:, rings >= reach / 2], axis=1)[:, None, None]
    squares = scipy.ndimage.gaussian_filter(patch - background, (0, 0.7, 0.7)) ** 2
    profile = np.sqrt(scipy.ndimage.mean(squares.sum(0), rings, range(reach + 1)))
    diameter = max(min(2 * _half_width(profile), spacing or np.inf), 2.0)
    if ndim == 2:
        return diameter, diameter
    radius = max(round(diameter / 4), 1)
    planes = min(_MAX_PLANES, max(image.shape[0] for image, _, _ in pictures) - 1)
    column = _mean_of(_patches(dots, (planes, radius, radius)))
    squares = (column - np.median(column, axis=1, keepdims=True)) ** 2
    along_z = np.sqrt(squares.mean((0, 2, 3)))
    depth = 2 * _half_width((along_z[planes:] + along_z[planes::-1]) / 2)
    return max(depth, 1.0), diameter, diameter


def dot_facts(pictures: Sequence[Dotted], diameters: Sequence[float]) -> DataFacts:
    """What labels would say, if the objects under the dots were round and had these `diameters`."""
    raw = pictures[0][0]
    voxels = float(np.prod(diameters) * np.pi / (2 * len(diameters)))
    return DataFacts(
        shape=tuple(map(max, zip(*(image.shape for image, _, _ in pictures), strict=True))),
        voxel_size=raw.voxel_size,
        calibrated=_is_calibrated(raw),
        object_size=tuple(diameters),
        small_object=int(voxels / 2),
        objects=sum(len(points) for _, _, points in pictures),
        objects_fill=False,
        single_planes=False,
        median_object=voxels,
        sparse=True,
    )


def likeness(pictures: Sequence[Dotted]) -> float:
    """How much more alike the surroundings of the dots are than those of places nearby, which share their lighting.

    It is about 0 for dots that lie anywhere, and 1 for dots on equal objects.
    """
    dots, rng = _some_dots(pictures), np.random.default_rng(0)
    reach = np.array(with_z(_LIKENESS_REACHES[-1:] * 2, len(dots[0][2]), 0))
    nearby = [
        (raw, sample, np.clip(rng.integers(-reach, reach + 1) + voxel, 0, np.subtract(raw.shape, 1)).tolist())
        for raw, sample, voxel in dots
    ]
    return float(np.max(_correlations(dots) - _correlations(nearby)))


def _correlations(dots: Sequence[_Voxel]) -> np.ndarray:
    """For each of the `_LIKENESS_REACHES`, the mean correlation between the surroundings of two dots."""
    widest = _LIKENESS_REACHES[-1]
    patches = _patches(dots, with_z((widest, widest), len(dots[0][2]), 0))
    positions = [voxel[-2:] for _, _, voxel in dots]
    distances = scipy.spatial.distance.cdist(positions, positions, "chebyshev")
    means = []
    for reach in _LIKENESS_REACHES:
        near = slice(widest - reach, widest + reach + 1)
        rows = _standardised(patches[..., near, near]).filled(0).reshape(len(dots), -1)
        # Surroundings that overlap are alike whatever they show. They count as 0, lest a few others decide by chance.
        means.append(np.mean(rows @ rows.T * (distances > reach)) / rows.shape[1])
    return np.array(means)


def _is_calibrated(raw: Image) -> bool:
    return len(set(raw.voxel_size)) > 1 or raw.unit is not None


def _spacing(pictures: Sequence[Dotted]) -> float | None:
    """The median distance from a dot to the next, in pixels. None if no picture has two."""
    distances = []
    for raw, _, points in pictures:
        if len(points) > 1:
            plane_spacing = raw.voxel_size[0] / raw.voxel_size[-1] if _is_calibrated(raw) else _USUAL_PLANE_SPACING
            scaled = points * with_z((1, 1), len(raw.shape), plane_spacing)
            distances.append(scipy.spatial.KDTree(scaled).query(scaled, 2)[0][:, 1])
    return float(np.median(np.concatenate(distances))) if distances else None


def _some_dots(pictures: Sequence[Dotted]) -> list[_Voxel]:
    """A seeded choice of the dots."""
    dots = [(raw, sample, voxel) for raw, sample, points in pictures for voxel in nearest_voxels(points).tolist()]
    return [dots[n] for n in sorted(np.random.default_rng(0).permutation(len(dots))[:_MAX_DOTS])]


def _patches(dots: Sequence[_Voxel], reach: Shape) -> np.ndarray:
    """(dots, channels, *space) around the `dots`, and NaN beyond the image."""
    patches = []
    for raw, sample, voxel in dots:
        box = Box.of_voxel(voxel).grow(reach)
        patch = np.full((raw.channels, *box.shape), np.nan, np.float32)
        patch[:, *(box & raw.box).within(box)] = raw.read(box & raw.box, sample)
        patches.append(patch)
    return np.array(patches)


def _standardised(patches: np.ndarray) -> np.ma.MaskedArray:
    """Each channel around 0, and each patch with a variance of 1, so that bright pictures count no more than dim."""
    values = np.ma.masked_invalid(patches.reshape(*patches.shape[:2], -1))
    values -= values.mean(2, keepdims=True)
    return (values / values.std((1, 2), keepdims=True)).reshape(patches.shape)


def _mean_of(patches: np.ndarray) -> np.ndarray:
    """The mean over the dots; 0 where it lies beyond the image for all of them."""
    return _standardised(patches).mean(0).filled(0)


def _half_width(profile: np.ndarray) -> float:
    """Where a `profile` first falls to half its maximum, beyond that maximum."""
    top = int(profile.argmax())
    below = np.flatnonzero(profile[top:] < profile[top] / 2)
    if not len(below):
        return len(profile) - 1
    end = top + int(below[0])
    return float(np.interp(profile[top] / 2, profile[[end, end - 1]], [end, end - 1]))
