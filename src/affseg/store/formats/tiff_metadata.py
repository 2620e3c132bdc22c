"""The axes and the calibration of a TIFF."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

import tifffile

from affseg.geometry import NANOMETERS
from affseg.store.axes import parse_unit, partial_axes
from affseg.store.formats.metadata import ArrayMetadata

#: The key under which our own TIFFs keep their attributes, as JSON in their description.
OWN_KEY = "affseg"
_MICROMETERS = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
#: A plain TIFF with larger pixels, in micrometres, states the resolution of a screen or a printer.
_LARGEST_PIXEL = 20.0
_MAX_LIKELY_CHANNELS = 4

#: By axis letter: the size of a voxel, its unit, and the offset in that unit if there is one.
Calibration = dict[str, tuple[float, Any, float | None]]


def metadata_from_tiff(file: tifffile.TiffFile, number: int) -> ArrayMetadata:
    series = file.series[number]
    if series.kind == "ome":
        calibration = _from_ome(file, number)
    else:
        calibration = _from_imagej(file) if file.is_imagej else _from_tags(series.keyframe)
    axes = _axes(series)
    notes = []
    count = series.shape[0]
    if axes == "cyx" and count > _MAX_LIKELY_CHANNELS:
        notes.append(f"{file.filename} says it has {count} channels. If they are planes, set the axes to zyx.")
    if not calibration:
        return ArrayMetadata(axes, notes=notes)
    # Until it is known what an unnamed axis holds, it may be the planes.
    letters = ["z" if axis == "?" and "z" not in axes else axis for axis in axes]
    size, units, offset = zip(*(calibration.get(axis, (1.0, None, None)) for axis in letters), strict=True)
    if "z" in letters and "z" not in calibration:
        notes.append(f"{file.filename} states no distance between its planes. Give the voxel size.")
    origin = None if set(offset) == {None} else [start or 0.0 for start in offset]
    return ArrayMetadata(axes, size, origin, units, notes=notes)


def own_attributes(file: tifffile.TiffFile) -> dict[str, Any]:
    text = (file.imagej_metadata or {}).get("Info")
    if file.is_ome:
        text = ElementTree.fromstring(file.ome_metadata or "").findtext("{*}Image/{*}Description")
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return dict(json.loads(text or "")[OWN_KEY])
    return {}


def channel_names(file: tifffile.TiffFile, number: int) -> list[str]:
    """The channels' names in the OME-XML, or ImageJ's labels of the first slices. Empty if there are neither."""
    series = file.series[number]
    if series.kind == "ome":
        pixels = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image/{*}Pixels")[number]
        return [channel.get("Name", "") for channel in pixels.iterfind("{*}Channel")]
    labels = (file.imagej_metadata or {}).get("Labels")
    return labels[: series.shape[series.axes.index("C")]] if isinstance(labels, list) and "C" in series.axes else []


def _axes(series: Any) -> str:
    letters = series.axes
    # tifffile stores any array whose first axis is 3 or 4 long as planes of colour, whatever they are.
    is_colour = letters.endswith("S") or series.kind != "shaped"
    return partial_axes(letters.replace("S", "C" if is_colour else "?")) or ""


def _from_ome(file: tifffile.TiffFile, number: int) -> Calibration:
    pixels = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image/{*}Pixels")[number]
    planes = (plane.attrib for plane in pixels.iterfind("{*}Plane"))
    first: Mapping[str, str] = next((plane for plane in planes if plane.get("TheZ", "0") == "0"), {})
    calibration: Calibration = {}
    for axis in "ZYX":
        if size := float(pixels.get(f"PhysicalSize{axis}", 0)):
            unit, start = pixels.get(f"PhysicalSize{axis}Unit", "µm"), first.get(f"Position{axis}")
            factor = _factor(first.get(f"Position{axis}Unit", "reference frame"), unit)
            calibration[axis.lower()] = (size, unit, float(start) * factor if start and factor else None)
    return calibration


def _factor(unit: str, target: str) -> float | None:
    """The factor that converts lengths in `unit` to `target`; None if they cannot be converted."""
    own, other = parse_unit(unit), parse_unit(target)
    if own and other:
        return NANOMETERS[own] / NANOMETERS[other]
    return 1.0 if unit == target else None


def _from_imagej(file: tifffile.TiffFile) -> Calibration:
    stated = file.imagej_metadata or {}
    unit = stated.get("unit")
    per_x, per_y = file.pages.first.resolution
    if str(unit).startswith("inch"):
        return _from_tags(file.pages.first, micrometers=_MICROMETERS[2])
    # Resolutions are stored as fractions, which are seldom exact.
    sizes = {axis: float(f"{1 / per_unit:.9g}") for axis, per_unit in (("y", per_y), ("x", per_x)) if per_unit > 0}
    if "spacing" in stated or parse_unit(unit):
        # ImageJ leaves out a spacing of 1.
        sizes["z"] = abs(float(stated.get("spacing", 1))) or 1.0
    origins = {axis: float(stated[f"{axis}origin"]) for axis in sizes if f"{axis}origin" in stated}
    if set(sizes.values()) <= {1} and not parse_unit(unit) and not origins:
        return {}
    return {
        axis: (size, stated.get(f"{axis}unit", unit), 0 - origins[axis] * size if axis in origins else None)
        for axis, size in sizes.items()
    }


def _from_tags(page: Any, micrometers: float | None = None) -> Calibration:
    per_x, per_y = page.resolution
    length = micrometers or _MICROMETERS.get(page.resolutionunit)
    if not length or "XResolution" not in page.tags or min(per_x, per_y) * _LARGEST_PIXEL < length:
        return {}
    return {axis: (float(f"{length / count:.9g}"), "µm", None) for axis, count in (("y", per_y), ("x", per_x))}
