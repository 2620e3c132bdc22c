"""Creating OME-Zarr 0.4 images that funlib.persistence and gunpowder also place correctly."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import DTypeLike

from affseg.geometry import UNIT_SYMBOLS, Frame, Shape

# zstd through blosc releases the GIL, and every zarr v2 reader has it.
_COMPRESSOR: Any = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1}
_OME_AXES = {"s": {"name": "t", "type": "time"}, "c": {"name": "c", "type": "channel"}}
_FUNLIB_AXES = {"s": "sample^", "c": "c^"}


def default_chunks(ndim: int) -> Shape:
    return (512, 512) if ndim == 2 else (16, 256, 256)


def create_array(path: Path, shape: Shape, dtype: DTypeLike, chunks: Shape, **attributes: Any) -> zarr.Array:
    return zarr.create_array(
        path,
        shape=shape,
        dtype=np.dtype(dtype),
        chunks=tuple(map(min, chunks, shape)),
        fill_value=0,
        compressors=_COMPRESSOR,
        zarr_format=2,
        chunk_key_encoding={"name": "v2", "separator": "/"},
        attributes=attributes,
    )


def open_for_writing(path: Path) -> zarr.Array:
    """The full-size level of an image that `create_image` made."""
    return zarr.open_array(path / "0", mode="r+", zarr_format=2)


def create_group(path: Path, **attributes: Any) -> None:
    zarr.create_group(path, zarr_format=2, attributes=attributes)


def read_attributes(path: Path) -> dict[str, Any]:
    return dict(zarr.open_group(path, mode="r", zarr_format=2).attrs)


def create_image(
    path: Path, axes: str, shape: Shape, dtype: DTypeLike, frame: Frame, chunks: Shape | None = None, **attributes: Any
) -> zarr.Array:
    """An empty image to write into. `axes` are in the order s, c, z, y, x, and `chunks` cover the last axes."""
    ndim = len(frame.voxel_size)
    leading = len(axes) - ndim
    unit = {"unit": frame.unit} if frame.unit else {}
    transforms = [
        {"type": "scale", "scale": [1.0] * leading + list(frame.voxel_size)},
        {"type": "translation", "translation": [0.0] * leading + list(frame.offset)},
    ]
    multiscale = {
        "version": "0.4",
        "axes": [_OME_AXES.get(axis, {"name": axis, "type": "space", **unit}) for axis in axes],
        "datasets": [{"path": "0", "coordinateTransformations": transforms}],
    }
    create_group(path, multiscales=[multiscale], **attributes)
    all_chunks = ((1,) * leading + (chunks or default_chunks(ndim)))[-len(shape) :]
    return create_array(path / "0", shape, dtype, all_chunks, **_funlib_attributes(axes, frame), **attributes)


def _funlib_attributes(axes: str, frame: Frame) -> dict[str, Any]:
    names = {"axis_names": [_FUNLIB_AXES.get(axis, axis) for axis in axes]}
    # Both libraries cut to integers, so the numbers are given only in a unit that makes them whole.
    for unit in (frame.unit, "nanometer", "angstrom") if frame.unit else (None,):
        converted = frame.in_unit(unit)
        exact = np.array([converted.voxel_size, converted.offset])
        if np.allclose(exact, exact.round(), rtol=1e-6, atol=1e-6):
            size, offset = exact.round().astype(int).tolist()
            units = {"units": [UNIT_SYMBOLS[unit].replace("µ", "u")] * len(size)} if unit else {}
            return {**names, "voxel_size": size, "resolution": size, "offset": offset, **units}
    return names
