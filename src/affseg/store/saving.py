"""Saving an image or labels, block by block, as OME-Zarr or TIFF."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import UNWATCHED, Watcher
from affseg.store import tiff
from affseg.store.atomic import replacing
from affseg.store.image import Image, Labels, Raster, standard_axes, standard_index, standard_shape
from affseg.store.pyramid import add_pyramid
from affseg.store.zarr_read import find_images, is_zarr
from affseg.store.zarr_write import create_image, default_chunks

#: What travels with an image when it is saved.
_KEPT_ATTRIBUTES = ("offsets", "channel_names")


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def check_output(path: Path, inputs: Iterable[Raster], *, overwrite: bool) -> None:
    """Refuse, before any work is done, an output that would destroy something."""
    target = path.resolve()
    for source in (Path(image.source.path) for image in inputs if image.source.path):
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise InputError(f"Writing to {path} would change the input {source}. Choose another place.")
    if not path.exists():
        return
    if not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or allow it to be replaced (--overwrite).")
    is_one_image = (path.is_file() and is_tiff(path)) or (is_zarr(path) and list(find_images(path)) == [path])
    if not (is_one_image or (path.is_dir() and not any(path.iterdir()))):
        raise InputError(f"{path} holds something other than one image, so it is not replaced. Choose another name.")


def save(image: Image | Labels, path: Path, watcher: Watcher = UNWATCHED) -> None:
    """Write `image` to `path`, as TIFF if its suffix says so. Nothing is left if this fails or is cancelled."""
    attributes = {key: value for key, value in image.stored.attributes.items() if key in _KEPT_ATTRIBUTES}
    if is_tiff(path) and image.dtype.kind in "iu" and image.dtype.itemsize == 8:
        image = _narrowed(image)
    with replacing(path) as scratch:
        if is_tiff(path):
            tiff.write_tiff(scratch, image, _planes(image, watcher), attributes)
        else:
            _write_zarr(scratch, image, attributes, watcher)
            add_pyramid(scratch, watcher)


def blocks_of(image: Raster) -> list[tuple[int, Box]]:
    """Each sample and box of an image, in pieces that are aligned to our chunks and fit in memory."""
    *planes, rows, columns = default_chunks(len(image.shape))
    tiles = image.box.tiles((*planes, 4 * rows, 4 * columns))
    return [(sample, box) for sample in range(image.samples) for box in tiles]


def _write_zarr(path: Path, image: Image | Labels, attributes: dict[str, Any], watcher: Watcher) -> None:
    channels = image.channels if image.channels > 1 else 0
    if isinstance(image, Labels):
        attributes["image-label"] = {"version": "0.4"}
    axes, shape = standard_axes(image, channels=bool(channels)), standard_shape(image, channels)
    array = create_image(path, axes, shape, image.dtype, image.frame, **attributes)
    blocks = blocks_of(image)
    for done, (sample, box) in enumerate(blocks, 1):
        data = image.read(box, sample)
        array[standard_index(image, box, sample)] = data if channels else data.reshape(box.shape)
        watcher.progress("Saving", done, len(blocks))


def _planes(image: Image | Labels, watcher: Watcher) -> Iterator[np.ndarray]:
    slabs = image.box.tiles((*default_chunks(len(image.shape))[:-2], *image.shape[-2:]))
    parts = [(s, c, slab) for s in range(image.samples) for c in range(image.channels) for slab in slabs]
    for done, (sample, channel, slab) in enumerate(parts, 1):
        watcher.progress("Saving", done, len(parts))
        yield from image.read(slab, sample).reshape(image.channels, -1, *image.shape[-2:])[channel]


def _narrowed(image: Image | Labels) -> Image | Labels:
    """`image` read as 32-bit integers, the widest that OME-TIFF has."""
    narrow = np.dtype(np.uint32 if image.dtype.kind == "u" else np.int32)
    for sample, box in blocks_of(image):
        data = image.read(box, sample)
        if not np.array_equal(data, data.astype(narrow)):
            raise InputError(f"{image.name} has ids that do not fit TIFF's 32 bits. Save it as .zarr instead.")
    narrowed = type(image)(image.stored, image.source)
    narrowed.dtype = narrow
    return narrowed
