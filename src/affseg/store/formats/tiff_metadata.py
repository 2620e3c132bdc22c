"""The axes, the calibration and the channel names of a TIFF, by the convention of the program that wrote it."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import RESUNIT

from affseg.geometry import NANOMETERS
from affseg.store.axes import parse_unit
from affseg.store.formats.scenes import Calibration, Spacing, calibration

#: The key under which our own TIFFs keep their attributes, as JSON in their description.
OWN_KEY = "affseg"
_MICROMETERS = {RESUNIT.INCH: 25_400.0, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3, RESUNIT.MICROMETER: 1.0}
#: A plain TIFF with larger pixels, in micrometres, states the resolution of a screen or a printer.
_MAX_PIXEL = 20.0
#: tifffile's axis codes. Regions, positions and mosaic tiles are stage positions; wavelengths are channels.
_LETTERS = dict(zip("XYZCETRPMA", "xyzccsppps", strict=True))


def axes_of(series: Any) -> str:
    # tifffile stores any array whose first axis is 3 or 4 long as planes of colour, whatever they are.
    is_colour = series.axes.endswith("S") or series.kind != "shaped"
    return "".join(_LETTERS.get(code, "?") for code in series.axes.replace("S", "C" if is_colour else "?"))


def calibration_of(file: tifffile.TiffFile, number: int) -> tuple[Calibration, list[str]]:
    """The calibration of a series, and notes on it. The writer's own metadata overrules the resolution tags."""
    series = file.series[number]
    by_tags = _from_tags(series.keyframe)
    if file.is_micromanager and (own := _from_micromanager(file)) is not None:
        return own, []
    if series.kind == "ome":
        own = _from_ome(file, number)
    elif file.is_imagej:
        return _from_imagej(file, by_tags)
    else:
        own = _from_instrument(file)
    if own and by_tags and not _agree(own, by_tags):
        size = by_tags["x"].size
        return own, [f"The resolution tags of {file.filename} give {size:.4g} µm a pixel. Its description is followed."]
    return own or by_tags, []


def own_attributes(file: tifffile.TiffFile) -> dict[str, Any] | None:
    text = (file.imagej_metadata or {}).get("Info")
    with contextlib.suppress(ValueError, TypeError, KeyError, ElementTree.ParseError):
        if file.is_ome:
            text = ElementTree.fromstring(file.ome_metadata or "").findtext("{*}Image/{*}Description")
        return dict(json.loads(text or "")[OWN_KEY])
    return None


def channel_names(file: tifffile.TiffFile, number: int) -> list[str]:
    """Empty if the file names none."""
    series = file.series[number]
    if series.kind == "ome":
        return [channel.get("Name", "") for channel in _ome_pixels(file, number).iterfind("{*}Channel")]
    if file.is_micromanager:
        return ndtiff_names(series, "channel") or _micromanager_summary(file).get("ChNames") or []
    if file.is_lsm:
        return (file.lsm_metadata or {}).get("ChannelColors", {}).get("ColorNames", [])
    if file.is_metaseries:
        return [(file.metaseries_metadata or {}).get("PlaneInfo", {}).get("_IllumSetting_", "")]
    labels = (file.imagej_metadata or {}).get("Labels")
    return labels[: series.shape[series.axes.index("C")]] if isinstance(labels, list) and "C" in series.axes else []


def ndtiff_names(series: Any, axis: str) -> list[str]:
    """The names along an axis of an NDTiff, in the order of acquisition. Empty if it has numbers, or is no NDTiff."""
    if series.kind != "ndtiff":
        return []
    entries = tifffile.read_ndtiff_index(Path(series.parent.filehandle.dirname, "NDTiff.index"))
    names = dict.fromkeys(place.get(axis) for place, *_ in entries)
    return [name for name in names if isinstance(name, str)]


def _ome_pixels(file: tifffile.TiffFile, number: int) -> ElementTree.Element:
    return ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image/{*}Pixels")[number]


def _from_ome(file: tifffile.TiffFile, number: int) -> Calibration:
    pixels = _ome_pixels(file, number)
    planes = (plane.attrib for plane in pixels.iterfind("{*}Plane"))
    first: Mapping[str, str] = next((plane for plane in planes if plane.get("TheZ", "0") == "0"), {})
    spacings = {}
    for axis in "ZYX":
        if size := float(pixels.get(f"PhysicalSize{axis}", 0)):
            unit, start = pixels.get(f"PhysicalSize{axis}Unit", "µm"), first.get(f"Position{axis}")
            factor = _factor(first.get(f"Position{axis}Unit", "reference frame"), unit)
            spacings[axis.lower()] = Spacing(size, unit, float(start) * factor if start and factor else None)
    return spacings


def _factor(unit: str, target: str) -> float | None:
    """The factor that converts lengths in `unit` to `target`; None if they cannot be converted."""
    own, other = parse_unit(unit), parse_unit(target)
    if own and other:
        return NANOMETERS[own] / NANOMETERS[other]
    return 1.0 if unit == target else None


def _agree(first: Calibration, second: Calibration) -> bool:
    if "x" not in first:
        return True
    factor = _factor(first["x"].unit, second["x"].unit)
    return factor is None or abs(first["x"].size * factor / second["x"].size - 1) < 0.01


def _micromanager_summary(file: tifffile.TiffFile) -> dict[str, Any]:
    return (file.micromanager_metadata or {}).get("Summary", {})


def _from_micromanager(file: tifffile.TiffFile) -> Calibration | None:
    """Empty if Micro-Manager states a size of 0, as it does without a calibration; None if it states none."""
    summary = _micromanager_summary(file)
    plane = file.pages.first.tags.valueof("MicroManagerMetadata") or {}
    sizes = [plane.get("PixelSizeUm"), plane.get("PixelSize_um"), summary.get("PixelSize_um")]
    if sizes == [None] * 3:
        return None
    size = next(filter(None, (float(size or 0) for size in sizes)), 0)
    return calibration("µm", z=float(summary.get("z-step_um") or 0), y=size, x=size) if size else {}


def _from_instrument(file: tifffile.TiffFile) -> Calibration:
    page = file.pages.first
    if page.is_svs:
        found = re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)
        size = found and float(found[1].replace(",", "."))
        return calibration("µm", y=size, x=size)
    if lsm := file.lsm_metadata:
        return calibration("µm", **{axis: 1e6 * lsm[f"VoxelSize{axis.upper()}"] for axis in "zyx"})
    if plane := (file.metaseries_metadata or {}).get("PlaneInfo"):
        state, unit, y, x = (plane.get(f"spatial-calibration-{key}") for key in ("state", "units", "y", "x"))
        return calibration(unit, y=y, x=x) if state and parse_unit(unit) else {}
    if stk := file.stk_metadata:
        state, unit = stk.get("SpatialCalibration", 1), stk.get("CalibrationUnits")
        if not (state and parse_unit(unit)):
            return {}
        # MetaMorph's focus is in micrometres, whatever the unit of the pixels.
        planes = calibration("µm", z=np.ravel(stk.get("ZDistance", 0))[0])
        return {**planes, **calibration(unit, y=stk.get("YCalibration"), x=stk.get("XCalibration"))}
    if scan := (file.fei_metadata or {}).get("Scan"):
        return calibration("nm", y=1e9 * scan.get("PixelHeight", 0), x=1e9 * scan.get("PixelWidth", 0))
    if pixel := (file.sem_metadata or {}).get("ap_image_pixel_size"):
        _, size, unit = pixel
        return calibration(unit, y=size, x=size)
    return {}


def _from_imagej(file: tifffile.TiffFile, by_tags: Calibration) -> tuple[Calibration, list[str]]:
    stated = file.imagej_metadata or {}
    page = file.pages.first
    unit = stated.get("unit")
    if str(unit).startswith("inch"):
        return _from_tags(page, RESUNIT.INCH), []
    spacings = _from_resolution(page, 1, unit)
    notes = []
    if by_tags and "ResolutionUnit" in page.tags and not (parse_unit(unit) and _agree(spacings, by_tags)):
        # As ImageJ reads the files of Micro-Manager and Bio-Formats, which count per centimetre whatever the unit.
        spacings = dict(by_tags)
        if parse_unit(unit):
            per = RESUNIT(page.resolutionunit).name.lower()
            notes.append(f"{file.filename} states two units. Its pixels are counted per {per}: check the voxel size.")
    elif "yunit" in stated and "y" in spacings:
        spacings["y"] = spacings["y"]._replace(unit=stated["yunit"])
    if "spacing" in stated or parse_unit(unit):
        # ImageJ leaves out a spacing of 1.
        spacings["z"] = Spacing(abs(float(stated.get("spacing", 1))) or 1.0, stated.get("zunit", unit))
    for axis, spacing in spacings.items():
        if f"{axis}origin" in stated:
            spacings[axis] = spacing._replace(offset=0 - float(stated[f"{axis}origin"]) * spacing.size)
    is_plain = all(size == 1 and not parse_unit(unit) and offset is None for size, unit, offset in spacings.values())
    return {} if is_plain else spacings, notes


def _from_tags(page: Any, unit: RESUNIT | None = None) -> Calibration:
    length = _MICROMETERS.get(unit or page.resolutionunit)
    if not length or "XResolution" not in page.tags or min(page.resolution) * _MAX_PIXEL < length:
        return {}
    return _from_resolution(page, length, "µm")


def _from_resolution(page: Any, length: float, unit: Any) -> dict[str, Spacing]:
    """The spacings of y and x, where the resolution tags count the pixels in a `length` of so many `unit`."""
    # Resolutions are stored as fractions, which are seldom exact.
    counts = zip("xy", page.resolution, strict=True)
    return {axis: Spacing(float(f"{length / count:.9g}"), unit) for axis, count in counts if count > 0}
