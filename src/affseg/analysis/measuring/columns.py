"""The columns of the table of measurements: their values from the sums, and their units."""

import math
import re
from collections.abc import Mapping

import numpy as np

from affseg.analysis.measuring.sums import Contacts, Intensities, Moments
from affseg.geometry import UNIT_SYMBOLS, Frame, Shape

Columns = dict[str, np.ndarray]

#: The columns that say which object a row is, and measure nothing.
KEY_COLUMNS = ("file", "sample", "time", "id", "unit")

_AXES = {2: ("major", "minor"), 3: ("major", "middle", "minor")}
_POWERS_OF_LENGTH = {"centroid": "", "box": "", "axis": "", "perimeter": "", "area": "²", "surface": "²", "volume": "³"}
_MEANINGS = {
    "file": "The file that holds the object.",
    "sample": "The picture or time point, counted from 0.",
    "time": "The time point, counted from 0 at each stage position.",
    "id": "The object's number in the labels.",
    "area": "The area of the object.",
    "volume": "The volume of the object.",
    "perimeter": "The length of its outline, with that of any holes.",
    "surface": "The area of its surface, with that of any holes.",
    "axis": "The full length of an axis of the ellipse or ellipsoid that is spread out as the object is.",
    "circularity": "1 for a disc, and the lower the longer its outline is for its area.",
    "sphericity": "1 for a ball, and the lower the larger its surface is for its volume.",
    "solidity": "The share of its convex hull that it fills: 1 without dents or holes.",
    "mean_intensity": "The mean of the image's values in the object.",
    "total_intensity": "The sum of the image's values in the object.",
    "max_intensity": "The highest of the image's values in the object.",
    "median_intensity": "The median of the image's values in the object.",
    "std_intensity": "The standard deviation of the image's values in the object.",
    "background_subtracted_mean": "Its mean intensity, less the median of the picture outside all objects.",
    "neighbours": "How many other objects it touches.",
    "touches_border": "Whether it reaches the edge of the image, and so may be cut off.",
    "confidence": "The chance, from 0 to 1, that its likeliest fix is not needed.",
    "class_confidence": "How sure the classifier is of the class, from 0 to 1.",
    "class": "The class that it was given.",
    "centroid": "The position of its centre of mass.",
    "box_start": "The position of the first voxel of the box around it.",
    "box_stop": "The position of the first voxel beyond the box around it.",
    "voxels": "The number of its pixels or voxels.",
}
#: The columns that relate objects to their surroundings or to another kind, whose name the user gives.
_RELATED_MEANINGS = {
    "ring_(area|volume)": "The size of the ring around it, without what is in or nearer to another object.",
    "ring_mean_intensity_.+": "The mean of the image's values in the ring around it.",
    "outside_.+_mean_intensity_.+": "The mean of the image's values in the object, outside those of the other kind.",
    ".+_mean_intensity_.+": "The mean of the image's values where objects of the other kind cover it.",
    ".+_count": "How many of the other kind it holds.",
    ".+_(area|volume)": "How much of it the objects of the other kind cover.",
}


def shape_columns(moments: Moments, contacts: Contacts, frame: Frame, shape: Shape) -> tuple[Columns, Columns]:
    """The columns of shape and of position, for labels of `shape`. `moments` has one entry for each id."""
    ndim, voxel = len(shape), np.array(frame.voxel_size)
    size, outline = size_name(ndim), "perimeter" if ndim == 2 else "surface"
    rows = moments.ids > 0
    extent, neighbours = contacts.of_objects(moments.ids[rows])
    count, start, stop = moments.count[rows], moments.start[:, rows], moments.stop[:, rows]
    mean = moments.first[:, rows] / count
    covariance = (moments.second[..., rows] / count - mean[:, None] * mean).T * np.outer(voxel, voxel)
    # Along an axis of length L, a filled ellipse has a variance of L²/16, and an ellipsoid one of L²/20.
    lengths = np.sqrt(4 * (ndim + 2) * np.linalg.eigvalsh(covariance).clip(0)).T[::-1]
    shapes = {"id": moments.ids[rows], size: count * voxel.prod(), outline: extent}
    shapes |= {f"axis_{name}": length for name, length in zip(_AXES[ndim], lengths, strict=True)}
    shapes |= _roundness(shapes[size], extent, ndim)
    is_on_border = ((start == 0) | (stop == np.array(shape)[:, None])).any(0)
    positions = {"neighbours": neighbours, "touches_border": is_on_border}
    for name, places in (("centroid", start + mean), ("box_start", start), ("box_stop", stop)):
        for axis, place, step, offset in zip("zyx"[-ndim:], places, voxel, frame.offset, strict=True):
            positions[f"{name}_{axis}"] = offset + place * step
    return shapes, positions | {"voxels": count.astype(np.int64)}


def _roundness(size: np.ndarray, outline: np.ndarray, ndim: int) -> Columns:
    """The estimated outline of an object of a few voxels can be shorter than any real one, so 1 is the limit."""
    if ndim == 2:
        return {"circularity": np.minimum(4 * math.pi * size / outline**2, 1)}
    return {"sphericity": np.minimum(np.cbrt(36 * math.pi * size**2) / outline, 1)}


def size_name(ndim: int) -> str:
    return "area" if ndim == 2 else "volume"


def intensity_columns(
    sums: Intensities, medians: np.ndarray, background: np.ndarray, suffixes: Mapping[str, int]
) -> Columns:
    """The intensity columns of one image. `medians` are (channels, n), and `background` is (channels,)."""
    kinds = {
        "mean_intensity": sums.mean,
        "total_intensity": np.where(sums.count > 0, sums.total, np.nan),
        "max_intensity": sums.highest,
        "median_intensity": medians,
        "std_intensity": sums.std,
        "background_subtracted_mean": sums.mean - background[:, None],
    }
    return {f"{kind}_{end}": values[channel] for end, channel in suffixes.items() for kind, values in kinds.items()}


def unit_name(frame: Frame) -> str:
    """The unit of the lengths in the table."""
    return frame.unit or ("pixel" if set(frame.voxel_size) == {1} else "unstated")


def title_of(column: str, unit: str) -> str:
    """Such as "area (µm²)", for a table whose `unit_name` is `unit`."""
    symbol = {**UNIT_SYMBOLS, "pixel": "px"}.get(unit)
    if of_channel := re.fullmatch("(background_subtracted_mean|.+?_intensity)_(.+)", column):
        return f"{of_channel[1].replace('_', ' ')}, {of_channel[2]}"
    parts = column.split("_")
    power = _POWERS_OF_LENGTH.get(parts[-1] if parts[-1] in ("area", "volume", "count") else parts[0])
    words = " ".join(parts)
    if symbol and column.startswith("objects_per_"):
        return f"objects per {symbol}{power}"
    return f"{words} ({symbol}{power})" if symbol and power is not None else words


def meaning_of(column: str) -> str:
    own = (text for start, text in _MEANINGS.items() if f"{column}_".startswith(f"{start}_"))
    related = (text for pattern, text in _RELATED_MEANINGS.items() if re.fullmatch(pattern, column))
    return next(own, "") or next(related, "")


def format_value(value: object) -> str:
    """A cell's text for display: numbers are rounded to four digits or to whole ones."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        spec = ".0f" if 1000 <= abs(float(value)) < 1e12 else ".4g"
        return "" if np.isnan(value) else format(value, spec)
    return "" if value is None else str(value)
