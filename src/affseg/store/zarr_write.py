"""Creating OME-Zarr 0.4 images that funlib.persistence and gunpowder also place correctly."""

import asyncio
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from numpy.typing import DTypeLike
from zarr.abc.buffer import Buffer

from affseg.errors import InputError
from affseg.geometry import NANOMETERS, UNIT_SYMBOLS, Frame, Shape
from affseg.store.atomic import remove, write_bytes
from affseg.store.formats.zarr_tree import FolderStore, OwnTree

# zstd through blosc releases the GIL, and every zarr v2 reader has it.
_COMPRESSOR: Any = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1}
#: A network's outputs are many channels of noisy values, on which zstd takes longer than the network itself.
_FAST_COMPRESSOR: Any = {"id": "blosc", "cname": "lz4", "clevel": 1, "shuffle": 1}
_OME_AXES = {"s": {"name": "t", "type": "time"}, "c": {"name": "c", "type": "channel"}}
_FUNLIB_AXES = {"s": "sample^", "c": "c^"}


def default_chunks(ndim: int) -> Shape:
    return (512, 512) if ndim == 2 else (16, 256, 256)


def create_array(path: Path, shape: Shape, dtype: DTypeLike, chunks: Shape, **attributes: Any) -> zarr.Array:
    is_prediction = "offsets" in attributes
    return zarr.create_array(
        path,
        shape=shape,
        dtype=np.dtype(dtype),
        chunks=tuple(map(min, chunks, shape)),
        fill_value=0,
        compressors=_FAST_COMPRESSOR if is_prediction else _COMPRESSOR,
        zarr_format=2,
        chunk_key_encoding={"name": "v2", "separator": "/"},
        attributes=attributes,
    )


def open_for_writing(path: Path, level: int = 0, store: type[FolderStore] = FolderStore) -> zarr.Array:
    """A level of an image that `create_image` made."""
    return OwnTree(path, store).zarr_array((str(level),))


def create_group(path: Path, **attributes: Any) -> None:
    zarr.create_group(path, zarr_format=2, attributes=attributes)


def read_attributes(path: Path) -> dict[str, Any]:
    if (node := OwnTree(path).node(())) is None:
        raise InputError(f"{path} is missing. Restore it from a backup.")
    return dict(node.attributes)


def create_image(
    path: Path, axes: str, shape: Shape, dtype: DTypeLike, frame: Frame, chunks: Shape | None = None, **attributes: Any
) -> zarr.Array:
    """An empty image to write into. `axes` are in the order s, c, z, y, x, and `chunks` cover the last axes."""
    ndim = len(frame.voxel_size)
    leading = len(axes) - ndim
    create_group(path, multiscales=[_multiscale(axes, frame)], **attributes)
    all_chunks = ((1,) * leading + (chunks or default_chunks(ndim)))[-len(shape) :]
    return create_array(path / "0", shape, dtype, all_chunks, **_funlib_attributes(axes, frame), **attributes)


def write_small_image(path: Path, axes: str, data: np.ndarray, frame: Frame) -> None:
    """Store `data` as `create_image` would, in one chunk. Through zarr's event loop, that holds up training."""
    array = {
        "zarr_format": 2,
        "shape": data.shape,
        "chunks": data.shape,
        "dtype": data.dtype.str,
        "fill_value": 0,
        "order": "C",
        "filters": None,
        "compressor": _COMPRESSOR,
        "dimension_separator": "/",
    }
    documents = {
        ".zgroup": {"zarr_format": 2},
        ".zattrs": {"multiscales": [_multiscale(axes, frame)]},
        "0/.zarray": array,
        "0/.zattrs": _funlib_attributes(axes, frame),
    }
    chunk = path.joinpath("0", *"0" * data.ndim)
    chunk.parent.mkdir(parents=True)
    chunk.write_bytes(numcodecs.get_codec(_COMPRESSOR).encode(np.ascontiguousarray(data)))
    for name, document in documents.items():
        (path / name).write_text(json.dumps(document))


def add_level(path: Path, factors: Shape, chunks: Shape = ()) -> zarr.Array:
    """An empty level for an image that `create_image` made. `factors` and `chunks` cover its last axes."""
    full = open_for_writing(path)
    group = zarr.open_group(path, mode="r+", zarr_format=2)
    factors = (1,) * (full.ndim - len(factors)) + factors
    chunks = full.chunks[: full.ndim - len(chunks)] + chunks
    multiscales: Any = group.attrs["multiscales"]
    datasets = multiscales[0]["datasets"]
    scale, shift = (np.array(step[step["type"]]) for step in datasets[0]["coordinateTransformations"])
    # OME places the centre of the first voxel, which moves as voxels grow; funlib places its corner, which stays.
    datasets.append(_dataset(len(datasets), scale * factors, shift + scale * np.subtract(factors, 1) / 2))
    attributes: dict[str, Any] = dict(full.attrs)
    size = attributes["voxel_size"]
    attributes |= dict.fromkeys(("voxel_size", "resolution"), np.multiply(size, factors[-len(size) :]).tolist())
    shape = tuple(-(-n // factor) for n, factor in zip(full.shape, factors, strict=True))
    level = create_array(path / datasets[-1]["path"], shape, full.dtype, chunks, **attributes)
    group.attrs["multiscales"] = multiscales
    return level


def _multiscale(axes: str, frame: Frame) -> dict[str, Any]:
    """The OME metadata of an image with one level."""
    leading = len(axes) - len(frame.voxel_size)
    unit = {"unit": frame.unit} if frame.unit else {}
    return {
        "version": "0.4",
        "axes": [_OME_AXES.get(axis, {"name": axis, "type": "space", **unit}) for axis in axes],
        "datasets": [_dataset(0, (1.0,) * leading + frame.voxel_size, (0.0,) * leading + frame.offset)],
    }


def _dataset(level: int, scale: Iterable[float], translation: Iterable[float]) -> dict[str, Any]:
    steps = {"scale": scale, "translation": translation}
    transforms = [{"type": kind, kind: list(map(float, values))} for kind, values in steps.items()]
    return {"path": str(level), "coordinateTransformations": transforms}


def _funlib_attributes(axes: str, frame: Frame) -> dict[str, Any]:
    """The attributes that funlib and gunpowder read, which must be integers, in the first unit that makes them so.

    Where none does, they are rounded in the finest, and the offset stays the same number of voxels.
    """
    exact = np.array([frame.voxel_size, frame.offset])
    ladder: list[tuple[str | None, float]] = [(None, 1), (None, 1e3), (None, 1e6)]
    if frame.unit:
        own = NANOMETERS[frame.unit]
        ladder = [(UNIT_SYMBOLS[frame.unit].replace("µ", "u"), 1), ("nm", own), ("pm", 1e3 * own)]
    unit, factor = next((step for step in ladder if _is_whole(exact * step[1])), ladder[-1])
    size = np.maximum(np.round(exact[0] * factor), 1)
    sizes, offset = (values.round().astype(int).tolist() for values in (size, exact[1] / exact[0] * size))
    units = {"units": [unit] * len(sizes)} if unit else {}
    names = [_FUNLIB_AXES.get(axis, axis) for axis in axes]
    return {"axis_names": names, "voxel_size": sizes, "resolution": sizes, "offset": offset, **units}


def _is_whole(numbers: np.ndarray) -> bool:
    return bool(np.allclose(numbers, numbers.round(), rtol=1e-7, atol=1e-9))


class _DurableStore(FolderStore):
    """A store whose writes are atomic, fsynced, and retried on Windows. zarr's own are not."""

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(write_bytes, self.root / key, value.to_bytes())

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(remove, self.root / key)


def open_durably(path: Path) -> zarr.Array:
    """Open level 0 of an image that `create_image` made, to edit data that exists nowhere else."""
    return open_for_writing(path, store=_DurableStore)
