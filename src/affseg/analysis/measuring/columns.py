"""The columns of the table of measurements: their values from the sums, and their units."""

from collections.abc import Sequence

import numpy as np

from affseg.analysis.measuring.sums import Contacts, Intensities, Moments
from affseg.geometry import UNIT_SYMBOLS, Frame, Shape

Columns = dict[str, np.ndarray]

#: The columns that say which object a row is, and measure nothing.
KEY_COLUMNS = ("file", "sample", "id", "unit")

_AXES = {2: ("major", "minor"), 3: ("major", "middle", "minor")}
_POWERS_OF_LENGTH = {"centroid": "", "box": "", "axis": "", "perimeter": "", "area": "²", "surface": "²", "volume": "³"}
_MEANINGS = {
    "file": "The file that holds the object.",
    "sample": "The picture or time point, counted from 0.",
    "id": "The object's number in the labels.",
    "area": "The area of the object.",
    "volume": "The volume of the object.",
    "perimeter": "The length of its outline, with that of any holes.",
    "surface": "The area of its surface, with that of any holes.",
    "axis": "The full length of an axis of the ellipse or ellipsoid that is spread out as the object is.",
    "mean_intensity": "The mean of the image's values in the object.",
    "total_intensity": "The sum of the image's values in the object.",
    "max_intensity": "The highest of the image's values in the object.",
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


def shape_columns(moments: Moments, contacts: Contacts, frame: Frame, shape: Shape) -> tuple[Columns, Columns]:
    """The columns of shape and of position, for labels of `shape`. `moments` has one entry for each id."""
    ndim, voxel = len(shape), np.array(frame.voxel_size)
    size, outline = ("area", "perimeter") if ndim == 2 else ("volume", "surface")
    rows = moments.ids > 0
    extent, neighbours = contacts.of_objects(moments.ids[rows])
    count, start, stop = moments.count[rows], moments.start[:, rows], moments.stop[:, rows]
    mean = moments.first[:, rows] / count
    covariance = (moments.second[..., rows] / count - mean[:, None] * mean).T * np.outer(voxel, voxel)
    # Along an axis of length L, a filled ellipse has a variance of L²/16, and an ellipsoid one of L²/20.
    lengths = np.sqrt(4 * (ndim + 2) * np.linalg.eigvalsh(covariance).clip(0)).T[::-1]
    shapes = {"id": moments.ids[rows], size: count * voxel.prod(), outline: extent}
    shapes |= {f"axis_{name}": length for name, length in zip(_AXES[ndim], lengths, strict=True)}
    is_on_border = ((start == 0) | (stop == np.array(shape)[:, None])).any(0)
    positions = {"neighbours": neighbours, "touches_border": is_on_border}
    for name, places in (("centroid", start + mean), ("box_start", start), ("box_stop", stop)):
        for axis, place, step, offset in zip("zyx"[-ndim:], places, voxel, frame.offset, strict=True):
            positions[f"{name}_{axis}"] = offset + place * step
    return shapes, positions | {"voxels": count.astype(np.int64)}


def intensity_columns(sums: Intensities, ids: np.ndarray, channel_names: Sequence[str]) -> Columns:
    """The intensity columns of the objects `ids`, in rising order. NaN where a channel has no finite value."""
    is_wanted = np.isin(sums.ids, ids)
    rows = np.searchsorted(ids, sums.ids[is_wanted])
    count = np.where(sums.count > 0, sums.count, np.nan)
    kinds = {"mean": sums.total / count, "total": sums.total + 0 * count, "max": sums.highest}
    columns = {}
    for channel, name in enumerate(channel_names):
        for kind, values in kinds.items():
            column = columns[f"{kind}_intensity_{name}"] = np.full(len(ids), np.nan)
            column[rows] = values[channel, is_wanted]
    return columns


def unit_name(frame: Frame) -> str:
    """The unit of the lengths in the table."""
    return frame.unit or ("pixel" if set(frame.voxel_size) == {1} else "unstated")


def title_of(column: str, unit: str) -> str:
    """Such as "area (µm²)", for a table whose `unit_name` is `unit`."""
    symbol = {**UNIT_SYMBOLS, "pixel": "px"}.get(unit)
    power = _POWERS_OF_LENGTH.get(column.split("_")[0])
    kind, intensity, channel = column.partition("_intensity_")
    words = f"{kind} intensity, {channel}" if intensity else column.replace("_", " ")
    return f"{words} ({symbol}{power})" if symbol and power is not None else words


def meaning_of(column: str) -> str:
    return next((text for start, text in _MEANINGS.items() if column.startswith(start)), "")


def format_value(value: object) -> str:
    """A cell's text for display: numbers are rounded to four digits or to whole ones."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        spec = ".0f" if 1000 <= abs(float(value)) < 1e12 else ".4g"
        return "" if np.isnan(value) else format(value, spec)
    return "" if value is None else str(value)
