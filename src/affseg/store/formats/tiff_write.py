"""Writing TIFF: in ImageJ's own format where that can hold the image, and as OME-TIFF otherwise."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from affseg.errors import InputError
from affseg.geometry import UNIT_SYMBOLS, Frame
from affseg.progress import Monitor
from affseg.store.formats.tiff_metadata import OWN_KEY
from affseg.store.image import Image, Labels, Raster

_IMAGEJ_TYPES = (np.uint8, np.uint16, np.float32)
_MAX_CLASSIC_BYTES = 2**32 - 2**26
#: Fiji turns 32-bit integers into floats, which hold every whole number only up to this.
_EXACT_IN_FIJI = 2**24
_MAX_SLAB_PLANES, _MAX_SLAB_BYTES = 16, 2**27
#: A larger plane is never held whole, and is written in tiles.
_MAX_PLANE_BYTES = 2**28
_TILE = (1024, 1024)


def write_tiff(path: Path, image: Image | Labels, attributes: dict[str, Any], monitor: Monitor, *, ome: bool) -> None:
    tile = _TILE if _plane_bytes(image) > _MAX_PLANE_BYTES else None
    parts = _tiles if tile else _planes
    dtype = _tiff_type(image, parts(image, monitor.quiet()), monitor)
    shape = (image.samples, (1, *image.shape)[-3], image.channels, *image.shape[-2:])
    is_big = math.prod(shape) * dtype.itemsize > _MAX_CLASSIC_BYTES
    description = json.dumps({OWN_KEY: attributes})
    is_imagej = dtype in _IMAGEJ_TYPES and not (ome or is_big or tile)
    if is_imagej:
        metadata = {"Info": description, **_imagej_calibration(image.frame)}
    else:
        metadata = {"Description": description, **_ome_calibration(image.frame, math.prod(shape[:3]))}
    typed = (part.astype(dtype, copy=False) for part in parts(image, monitor))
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


def _planes(image: Image | Labels, monitor: Monitor) -> Iterator[np.ndarray]:
    """The planes of `image`, in the order of samples, z, channels."""
    rows_and_columns = image.shape[-2:]
    depth = min(_MAX_SLAB_PLANES, max(_MAX_SLAB_BYTES // _plane_bytes(image), 1))
    slabs = image.box.tiles((depth, *rows_and_columns)[-len(image.shape) :])
    parts = list(itertools.product(range(image.samples), slabs))
    for done, (sample, slab) in enumerate(parts, 1):
        monitor.progress("Saving", done, len(parts))
        for plane in image.read(slab, sample).reshape(image.channels, -1, *rows_and_columns).swapaxes(0, 1):
            yield from plane


def _tiles(image: Image | Labels, monitor: Monitor) -> Iterator[np.ndarray]:
    """The TIFF tiles of each plane in turn."""
    planes = list(itertools.product(range(image.samples), image.box.tiles((1, *image.shape[-2:])[-len(image.shape) :])))
    for done, ((sample, plane), channel) in enumerate(itertools.product(planes, range(image.channels))):
        tiles = plane.tiles((1, *_TILE)[-len(image.shape) :])
        for number, tile in enumerate(tiles, done * len(tiles)):
            monitor.progress("Saving", number, len(planes) * image.channels * len(tiles))
            yield image.read(tile, sample).reshape(image.channels, *tile.shape[-2:])[channel]


def _plane_bytes(image: Raster) -> int:
    return math.prod(image.shape[-2:]) * image.channels * image.dtype.itemsize


def _tiff_type(image: Image | Labels, parts: Iterator[np.ndarray], monitor: Monitor) -> np.dtype:
    """A type that holds every value of the `parts` of `image`, and that as many programs read as can be."""
    if image.dtype.kind in "bf":
        return np.result_type(image.dtype, np.uint8 if image.dtype == bool else np.float32)
    if image.dtype.itemsize < (4 if isinstance(image, Labels) else 8):
        return image.dtype
    ends = [int(end) for part in parts for end in (part.min(), part.max())]
    ranges = (np.iinfo(name) for name in ("uint16", "uint32", "int32"))
    fitting = [info.dtype for info in ranges if info.min <= min(ends) and max(ends) <= info.max]
    if not fitting:
        raise InputError(f"{image.name} has values that do not fit TIFF's 32 bits. Save it as .zarr instead.")
    if max(ends) > _EXACT_IN_FIJI:
        monitor.notice(f"The TIFF holds every id, but Fiji rounds those above {_EXACT_IN_FIJI:,} when it opens it.")
    return fitting[0]
