"""Writing TIFF: in ImageJ's own format where that can hold the image, and as OME-TIFF otherwise."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from affseg.geometry import UNIT_SYMBOLS, Frame, Shape
from affseg.store.formats.tiff_metadata import OWN_KEY
from affseg.store.image import Raster

_IMAGEJ_TYPES = (np.uint8, np.uint16, np.float32)
_MAX_CLASSIC_BYTES = 2**32 - 2**26


def write_tiff(
    path: Path,
    image: Raster,
    parts: Iterator[np.ndarray],
    dtype: np.dtype,
    attributes: dict[str, Any],
    *,
    ome: bool,
    tile: Shape | None = None,
) -> None:
    """The `parts` are the planes of `image` in the order of samples, z, channels; or with `tile`, their tiles."""
    shape = (image.samples, (1, *image.shape)[-3], image.channels, *image.shape[-2:])
    is_big, description = math.prod(shape) * dtype.itemsize > _MAX_CLASSIC_BYTES, json.dumps({OWN_KEY: attributes})
    is_imagej = dtype in _IMAGEJ_TYPES and not (ome or is_big or tile)
    if is_imagej:
        metadata = {"Info": description, **_imagej_calibration(image.frame)}
    else:
        metadata = {"Description": description, **_ome_calibration(image.frame, math.prod(shape[:3]))}
    typed = (part.astype(dtype, copy=False) for part in parts)
    with tifffile.TiffWriter(path, imagej=is_imagej, ome=not is_imagej, bigtiff=is_big) as file:
        file.write(
            # A plane that is an array goes through numpy, which keeps quiet if the disk has no room for the end of it.
            typed if tile else (plane.tobytes() for plane in typed),
            tile=tile,
            shape=shape,
            dtype=dtype,
            photometric="minisblack",
            resolution=(1 / image.voxel_size[-1], 1 / image.voxel_size[-2]) if is_imagej else None,
            metadata={"axes": "TZCYX", **metadata},
        )


def _imagej_calibration(frame: Frame) -> dict[str, Any]:
    if not frame.calibrated:
        return {}
    # ImageJ's origin is the voxel at which the world's zero lies.
    along = zip("zyx"[-len(frame.offset) :], frame.offset, frame.voxel_size, strict=True)
    metadata: dict[str, Any] = {f"{axis}origin": 0 - offset / size for axis, offset, size in along}
    spacing = {"spacing": frame.voxel_size[0]} if len(frame.voxel_size) == 3 else {}
    unit = {"micrometer": "micron", "angstrom": "angstrom"}.get(frame.unit or "") or _symbol(frame)
    return metadata | spacing | {"unit": unit}


def _ome_calibration(frame: Frame, planes: int) -> dict[str, Any]:
    if not frame.calibrated:
        return {}
    metadata: dict[str, Any] = {"Plane": {}}
    for axis, size, offset in zip("ZYX"[-len(frame.offset) :], frame.voxel_size, frame.offset, strict=True):
        metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": _symbol(frame)}
        metadata["Plane"] |= {f"Position{axis}": [offset] * planes, f"Position{axis}Unit": [_symbol(frame)] * planes}
    return metadata


def _symbol(frame: Frame) -> str:
    return UNIT_SYMBOLS.get(frame.unit or "", "pixel")
