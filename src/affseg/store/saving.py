"""Saving an image or labels, block by block, as OME-Zarr or TIFF."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.atomic import replacing
from affseg.store.formats.tiff_write import write_tiff
from affseg.store.image import Image, Labels, Raster, standard_axes, standard_index, standard_shape
from affseg.store.paths import split_existing
from affseg.store.pyramid import add_pyramid
from affseg.store.zarr_read import find_images, is_zarr
from affseg.store.zarr_write import create_image, default_chunks

#: What travels with an image when it is saved.
_KEPT_ATTRIBUTES = ("offsets", "channel_names")
_UNWRITTEN = (".h5", ".hdf", ".hdf5", ".n5", ".zip", ".png", ".jpg", ".jpeg", ".npy", ".csv")
#: Fiji turns 32-bit integers into floats, which hold every whole number only up to this.
_EXACT_IN_FIJI = 2**24
_MAX_SLAB_BYTES = 2**27
#: A larger plane is never held whole, and is written to a TIFF in tiles.
_MAX_PLANE_BYTES = 2**28
_TIFF_TILE = (1024, 1024)


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def check_output(path: Path, inputs: Iterable[Raster], *, overwrite: bool) -> None:
    """Refuse, before any work is done, an output that would destroy something or cannot be written."""
    target = path.resolve()
    for source in (Path(image.source.path) for image in inputs if image.source.path):
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise InputError(f"Writing to {path} would change the input {source}. Choose another place.")
    start, rest = split_existing(path)
    is_remote = any(part.lower() in ("http:", "https:", "s3:") for part in path.parts[:1])
    is_foreign = any(part.lower().endswith(_UNWRITTEN) for part in (*rest, path.name))
    if is_foreign or is_remote or (rest and start.is_file()):
        raise InputError(f"{path} cannot be written. Name a .zarr or a .tif in a folder on this computer.")
    if rest:
        return
    if not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or allow it to be replaced (--overwrite).")
    is_one_image = (path.is_file() and is_tiff(path)) or (is_zarr(path) and list(find_images(path)) == [path])
    if not (is_one_image or (path.is_dir() and not any(path.iterdir()))):
        raise InputError(f"{path} holds something other than one image, so it is not replaced. Choose another name.")


def save(image: Image | Labels, path: Path, monitor: Monitor = NO_MONITOR) -> None:
    """Write `image` to `path`, as TIFF if its suffix says so. Nothing is left if this fails or is cancelled."""
    attributes = {key: value for key, value in image.stored.attributes.items() if key in _KEPT_ATTRIBUTES}
    if isinstance(image, Labels):
        attributes["image-label"] = {"version": "0.4"}
    with replacing(path) as scratch:
        if is_tiff(path):
            is_ome = path.stem.lower().endswith(".ome")
            tile = _TIFF_TILE if _plane_bytes(image) > _MAX_PLANE_BYTES else None
            parts = (_tiles if tile else _planes)(image, monitor)
            write_tiff(scratch, image, parts, _tiff_type(image, monitor), attributes, ome=is_ome, tile=tile)
        else:
            _write_zarr(scratch, image, attributes, monitor)
            add_pyramid(scratch, monitor)


def blocks_of(image: Raster) -> list[tuple[int, Box]]:
    """Each sample and box of an image, in pieces that are aligned to our chunks and fit in memory."""
    *planes, rows, columns = default_chunks(len(image.shape))
    tiles = image.box.tiles((*planes, 4 * rows, 4 * columns))
    return [(sample, box) for sample in range(image.samples) for box in tiles]


def _write_zarr(path: Path, image: Image | Labels, attributes: dict[str, Any], monitor: Monitor) -> None:
    channels = image.channels if image.channels > 1 else 0
    axes, shape = standard_axes(image, channels=bool(channels)), standard_shape(image, channels)
    array = create_image(path, axes, shape, image.dtype, image.frame, **attributes)
    blocks = blocks_of(image)
    for done, (sample, box) in enumerate(blocks, 1):
        data = image.read(box, sample)
        array[standard_index(image, box, sample)] = data if channels else data.reshape(box.shape)
        monitor.progress("Saving", done, len(blocks))


def _planes(image: Image | Labels, monitor: Monitor) -> Iterator[np.ndarray]:
    """In the order of samples, z, channels."""
    rows_and_columns = image.shape[-2:]
    fitting = _MAX_SLAB_BYTES // _plane_bytes(image)
    slabs = image.box.tiles(
        (*(min(n, max(fitting, 1)) for n in default_chunks(len(image.shape))[:-2]), *rows_and_columns)
    )
    parts = list(itertools.product(range(image.samples), slabs))
    for done, (sample, slab) in enumerate(parts, 1):
        monitor.progress("Saving", done, len(parts))
        for plane in image.read(slab, sample).reshape(image.channels, -1, *rows_and_columns).swapaxes(0, 1):
            yield from plane


def _tiles(image: Image | Labels, monitor: Monitor) -> Iterator[np.ndarray]:
    """Those of each plane in turn."""
    planes = list(itertools.product(range(image.samples), image.box.tiles((1, *image.shape[-2:])[-len(image.shape) :])))
    for done, ((sample, plane), channel) in enumerate(itertools.product(planes, range(image.channels))):
        tiles = plane.tiles((1, *_TIFF_TILE)[-len(image.shape) :])
        for number, tile in enumerate(tiles, done * len(tiles)):
            monitor.progress("Saving", number, len(planes) * image.channels * len(tiles))
            yield image.read(tile, sample).reshape(image.channels, *tile.shape[-2:])[channel]


def _plane_bytes(image: Raster) -> int:
    return math.prod(image.shape[-2:]) * image.channels * image.dtype.itemsize


def _tiff_type(image: Image | Labels, monitor: Monitor) -> np.dtype:
    """A type that holds every value, and that as many programs read as can be."""
    if image.dtype.kind in "bf":
        return np.result_type(image.dtype, np.uint8 if image.dtype == bool else np.float32)
    if image.dtype.itemsize < (4 if isinstance(image, Labels) else 8):
        return image.dtype
    parts = (image.read(box, sample) for sample, box in blocks_of(image))
    ends = [int(end) for part in parts for end in (part.min(), part.max())]
    fitting = [
        t for t in (np.uint16, np.uint32, np.int32) if np.iinfo(t).min <= min(ends) <= max(ends) <= np.iinfo(t).max
    ]
    if not fitting:
        raise InputError(f"{image.name} has values that do not fit TIFF's 32 bits. Save it as .zarr instead.")
    if max(ends) > _EXACT_IN_FIJI:
        monitor.notice(f"The TIFF holds every id, but Fiji rounds those above {_EXACT_IN_FIJI:,} when it opens it.")
    return np.dtype(fitting[0])
