"""Saving an image or labels, block by block, as OME-Zarr or TIFF."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.atomic import replacing
from affseg.store.formats.containers import image_keys
from affseg.store.formats.tiff_write import write_tiff
from affseg.store.formats.zarr_tree import FolderTree
from affseg.store.image import Image, Labels, Raster, standard_axes, standard_index, standard_shape
from affseg.store.paths import split_existing
from affseg.store.pyramid import add_pyramid
from affseg.store.zarr_read import is_zarr
from affseg.store.zarr_write import create_image, default_chunks

_SAVED_ATTRIBUTES = ("offsets", "channel_names")
_READ_ONLY_SUFFIXES = (".h5", ".hdf", ".hdf5", ".n5", ".zip", ".png", ".jpg", ".jpeg", ".npy", ".csv")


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
    is_foreign = any(part.lower().endswith(_READ_ONLY_SUFFIXES) for part in (*rest, path.name))
    if is_foreign or is_remote or (rest and start.is_file()):
        raise InputError(f"{path} cannot be written. Name a .zarr or a .tif in a folder on this computer.")
    if rest:
        return
    if not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or allow it to be replaced (--overwrite).")
    is_one_zarr = is_zarr(path) and list(image_keys(FolderTree(path), ())) == [()]
    is_one_image = is_one_zarr or (path.is_file() and is_tiff(path))
    if not (is_one_image or (path.is_dir() and not any(path.iterdir()))):
        raise InputError(f"{path} holds something other than one image, so it is not replaced. Choose another name.")


def save(image: Image | Labels, path: Path, monitor: Monitor = NO_MONITOR) -> None:
    """Write `image` to `path`, as TIFF if its suffix says so. Nothing is left if this fails or is cancelled."""
    attributes = {key: value for key, value in image.stored.attributes.items() if key in _SAVED_ATTRIBUTES}
    if isinstance(image, Labels):
        attributes["image-label"] = {"version": "0.4"}
    with replacing(path) as scratch:
        if is_tiff(path):
            write_tiff(scratch, image, attributes, monitor, ome=path.stem.lower().endswith(".ome"))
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
    axes = standard_axes(image, channels=bool(channels))
    array = create_image(path, axes, standard_shape(image, channels), image.dtype, image.frame, **attributes)
    blocks = blocks_of(image)
    for done, (sample, box) in enumerate(blocks, 1):
        data = image.read(box, sample)
        array[standard_index(image, box, sample)] = data if channels else data.reshape(box.shape)
        monitor.progress("Saving", done, len(blocks))
