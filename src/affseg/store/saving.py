"""Saving an image or labels, block by block, as OME-Zarr or TIFF; or labels as outlines for ImageJ or QuPath."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, with_z
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.atomic import replacing
from affseg.store.formats.dispatch import image_paths, open_stored
from affseg.store.formats.outline_files import holds_only_objects, read_outlines, write_outlines
from affseg.store.formats.tiff import written_attributes
from affseg.store.formats.tiff_write import write_tiff
from affseg.store.image import ORIGIN, Image, ImageSpec, Labels, Raster, standard_axes, standard_index, standard_shape
from affseg.store.paths import FILE_SUFFIXES, is_hidden, split_existing
from affseg.store.pyramid import add_pyramid
from affseg.store.zarr_read import is_zarr
from affseg.store.zarr_write import create_image, default_chunks, read_attributes

_SAVED_ATTRIBUTES = ("offsets", "channel_names", ORIGIN)
#: The names of a zarr's metadata, chunks and levels.
_ZARR_PART = re.compile(r"zarr\.json|c|s?[\d.]+")
#: Within this many pixels, at most this share of the neighbours differ in labels. In a micrograph nearly all do.
_PROBE, _MAX_EDGE_SHARE = (512, 512), 0.25
_READ_ONLY_SUFFIXES = tuple({*FILE_SUFFIXES, ".n5", ".csv"} - {".tif", ".tiff"})


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def is_outlines(path: Path) -> bool:
    """Whether labels that are saved at `path` become an ImageJ ROI set or GeoJSON."""
    return path.suffix.lower() in (".zip", ".geojson") and not path.stem.lower().endswith((".zarr", ".geojson"))


def is_one_file(path: Path) -> bool:
    """Whether what is saved at `path` is a file, and not the folder of a zarr."""
    return is_tiff(path) or is_outlines(path)


def check_takes_image(path: Path) -> None:
    if is_outlines(path):
        raise InputError(f"{path} cannot be written, since only objects have outlines. Name a .zarr or a .tif.")


def check_output(path: Path, inputs: Iterable[Raster], *, overwrite: bool) -> None:
    """Refuse, before any work is done, an output that would destroy something or cannot be written."""
    target = path.resolve()
    for source in (Path(image.source.path) for image in inputs if image.source.path):
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise InputError(f"Writing to {path} would change the input {source}. Choose another place.")
    start, rest = split_existing(path)
    is_remote = any(part.lower() in ("http:", "https:", "s3:") for part in path.parts[:1])
    names = rest[:-1] if is_outlines(path) else (*rest, path.name)
    is_foreign = any(name.lower().endswith(_READ_ONLY_SUFFIXES) for name in names)
    if is_foreign or is_remote or (rest and start.is_file()):
        raise InputError(
            f"{path} cannot be written. Name a .zarr or a .tif in a folder on this computer; or for the outlines of "
            "objects, a .zip (ImageJ) or a .geojson (QuPath)."
        )
    if rest:
        return
    if not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or allow it to be replaced (--overwrite).")
    is_empty = not any(path.iterdir()) if path.is_dir() else not path.stat().st_size
    if not (is_empty or _is_replaceable(path)):
        raise InputError(
            f"{path} holds something other than one image of objects or affinities, so it is not replaced. "
            "Choose another name, or delete it yourself."
        )


def _is_replaceable(path: Path) -> bool:
    if is_outlines(path):
        return holds_only_objects(path)
    return own_attributes(path) is not None or _is_one_label_image(path)


def _is_one_label_image(path: Path) -> bool:
    """Whether another program's TIFF or zarr holds object ids and nothing else. Raw intensities do not count."""
    if path.is_dir():
        is_plain = is_zarr(path) and all(is_hidden(p.name) or _ZARR_PART.fullmatch(p.name) for p in path.iterdir())
    else:
        is_plain = is_tiff(path)
    with contextlib.suppress(InputError):
        if is_plain and len(image_paths(path)) == 1:
            image = Image(open_stored(path), ImageSpec())
            middle = Box.around(image.box.centre, with_z(_PROBE, len(image.shape), 1)) & image.box
            if image.channels == 1 and image.dtype.kind in "biu":
                values = image.read(middle, 0)
                edges = int(np.count_nonzero(values[..., 1:] != values[..., :-1]))
                return edges <= _MAX_EDGE_SHARE * values.size
    return False


def own_attributes(path: Path) -> Mapping[str, Any] | None:
    """The attributes of the image that we wrote at `path`. None for anything else, and if more was put in it since."""
    with contextlib.suppress(InputError, OSError, LookupError, TypeError):
        if path.is_file():
            return written_attributes(path)
        attributes = read_attributes(path)
        levels = {dataset["path"] for dataset in attributes["multiscales"][0]["datasets"]}
        has_only_levels = {part.name for part in path.iterdir() if not is_hidden(part.name)} <= levels
        # No other program writes funlib's and gunpowder's attributes into the levels of an OME-Zarr.
        if has_only_levels and {"axis_names", "voxel_size", "resolution"} <= read_attributes(path / "0").keys():
            return attributes
    return None


def is_own_result(path: Path) -> bool:
    """Whether `path` holds objects or a prediction that we wrote."""
    if is_outlines(path):
        return holds_only_objects(path) and read_outlines(path)[()].grid is not None
    return bool({"image-label", "offsets"} & (own_attributes(path) or {}).keys())


def save(image: Image | Labels, path: Path, monitor: Monitor = NO_MONITOR) -> None:
    """Write `image` to `path`, in the format that its suffix says. Nothing is left if this fails or is cancelled."""
    attributes = {key: value for key, value in image.stored.attributes.items() if key in _SAVED_ATTRIBUTES}
    if isinstance(image, Labels):
        attributes["image-label"] = {"version": "0.4"}
    else:
        check_takes_image(path)
    with replacing(path) as scratch:
        if isinstance(image, Labels) and is_outlines(path):
            write_outlines(scratch, image, monitor, suffix=path.suffix)
        elif is_tiff(path):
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
