"""Reading and writing TIFF."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from affseg.errors import InputError
from affseg.geometry import UNIT_SYMBOLS, Box, Frame
from affseg.store.axes import letters_of, unit_of
from affseg.store.image import Image, Labels, StoredArray


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def open_tiff(path: Path) -> StoredArray:
    """The first series of a TIFF, with its OME or ImageJ calibration. Uncompressed files are mapped, not loaded."""
    try:
        with tifffile.TiffFile(path) as file:
            series = file.series[0]
            promised = (file.imagej_metadata or {}).get("images", 0)
            if promised > series.size // series.keyframe.size:
                raise ValueError(f"it should have {promised} planes")
            array = tifffile.memmap(path, mode="r") if series.dataoffset is not None else series.asarray()
            frame = _ome_frame(file) if file.is_ome else _imagej_frame(file) if file.is_imagej else None
    except (ValueError, IndexError, KeyError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as a TIFF ({error}). It may be damaged or incomplete: copy it again."
        ) from error
    axes = letters_of(list(series.axes.replace("S", "C")))
    if frame is None:
        return StoredArray(array, str(path), axes)
    ndim = 3 if "Z" in series.axes else 2
    return StoredArray(array, str(path), axes, frame.voxel_size[-ndim:], frame.offset[-ndim:], frame.unit)


def write_tiff(path: Path, image: Image | Labels, planes: Iterator[np.ndarray], attributes: dict[str, Any]) -> None:
    """An OME-TIFF of `image`, whose `planes` come in the order of samples, channels, z."""
    shape = (image.samples, image.channels, *(1, *image.shape)[-3:])
    metadata: dict[str, Any] = {"axes": "TCZYX", "Description": json.dumps(attributes)}
    if image.frame.calibrated:
        unit, count = UNIT_SYMBOLS.get(image.unit or "", "pixel"), int(np.prod(shape[:3]))
        position: dict[str, Any] = {}
        for axis, size, offset in zip(image.space.upper(), image.voxel_size, image.offset, strict=True):
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
            position |= {f"Position{axis}": [offset] * count, f"Position{axis}Unit": [unit] * count}
        metadata["Plane"] = position
    is_big = Box.of_shape(shape).size * image.dtype.itemsize > 2**31
    with tifffile.TiffWriter(path, ome=True, bigtiff=is_big) as file:
        dtype = np.dtype(np.uint8) if image.dtype == bool else image.dtype
        converted = (plane.astype(dtype, copy=False) for plane in planes)
        file.write(converted, shape=shape, dtype=dtype, photometric="minisblack", metadata=metadata)


def _first(entry: Any) -> Any:
    return entry[0] if isinstance(entry, list) else entry


def _ome_frame(file: tifffile.TiffFile) -> Frame | None:
    pixels = _first(tifffile.xml2dict(file.ome_metadata or "")["OME"]["Image"])["Pixels"]
    if "PhysicalSizeX" not in pixels:
        return None
    plane, unit = _first(pixels.get("Plane", {})), unit_of(pixels.get("PhysicalSizeXUnit", "µm"))

    def length(owner: Any, key: str, default: float) -> float:
        stated = Frame((float(owner.get(key, default)),), (0.0,), unit_of(owner.get(key + "Unit", "µm")))
        return stated.in_unit(unit).voxel_size[0] if key in owner else default

    size = tuple(length(pixels, f"PhysicalSize{axis}", 1.0) for axis in "ZYX")
    return Frame(size, tuple(length(plane, f"Position{axis}", 0.0) for axis in "ZYX"), unit)


def _imagej_frame(file: tifffile.TiffFile) -> Frame:
    metadata = file.imagej_metadata or {}
    per_unit_x, per_unit_y = file.pages.first.resolution
    size = (float(metadata.get("spacing", 1.0)), 1 / per_unit_y, 1 / per_unit_x)
    return Frame(size, (0.0, 0.0, 0.0), unit_of(metadata.get("unit")))
