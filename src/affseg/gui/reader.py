"""napari's reader, through which the panel opens files too."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import napari
from napari.utils.notifications import show_warning
from qtpy.QtWidgets import QApplication

from affseg.errors import InputError
from affseg.gui.picker import pick
from affseg.gui.viewer.layers import layers_of
from affseg.pipelines.image_names import file_name
from affseg.store.browsing import Entry, list_images
from affseg.store.formats.containers import is_container
from affseg.store.formats.folders import NotOneStack, pictures_in
from affseg.store.formats.outline_files import holds_outlines
from affseg.store.image import Raster
from affseg.store.paths import VENDOR_SUFFIXES, is_named_as_labels, stem_of

_MAX_UNASKED = 4
_MAX_ARRAYS = 64
_SUFFIXES = {".zarr", ".n5", ".h5", ".hdf", ".hdf5"}
_OWN_FILES = (".ome.tif", ".ome.tiff", *VENDOR_SUFFIXES)
_SEPARATE = (
    "Only {first} was opened. Train on it, and then 'Folder...' under Results does all {count} pictures. "
    "If they have labels, use 'Add with labels...' under Images.\n\n{reason}."
)
_SEPARATE_LABELS = "{reason}. For separate pictures, use 'Add with labels...' under Images in the AffSeg panel."


def get_reader(path: str | list[str]) -> Callable[[str], list[Any]] | None:
    """Plain TIFF, PNG and JPEG are left to napari, which would otherwise ask for a reader at each of them."""
    if not (isinstance(path, str) and (place := Path(path)).exists()):
        return None
    named = [place, *place.parents] if place.is_dir() else [place]
    is_named = any(_SUFFIXES.intersection(Path(part.name.lower()).suffixes) for part in named)
    is_ours = is_container(place) or pictures_in(place) if place.is_dir() else path.lower().endswith(_OWN_FILES)
    return _read_for_napari if is_named or is_ours or holds_outlines(place) else None


def read(path: str, warn: Callable[[str], object] = show_warning) -> dict[str, Raster]:
    """The images and labels at or below `path` by their names, images first. Of many, those that the user picks."""
    try:
        entries = _readable(path, warn)
    except NotOneStack as error:
        return _first_picture(Path(path).resolve(), error.reason, warn)
    if len(entries) > _MAX_UNASKED and napari.current_viewer():
        entries = pick(Path(path).name, entries, QApplication.activeWindow())
    if len(entries) > _MAX_ARRAYS:
        raise InputError(f"That is {len(entries)} arrays of {path}. Open at most {_MAX_ARRAYS} at a time.")
    rasters = {}
    for entry in sorted((e for e in entries if e.kind != "unreadable"), key=lambda entry: entry.kind == "labels"):
        name = _layer_name(path, entry)
        rasters[name] = raster = entry.open()
        for note in raster.notes:
            warn(note)
        if raster.channels == 3 and is_named_as_labels(name):
            warn(f"'{name}' is in colour, so it opens as an image. Labels need one whole number for each object.")
    return rasters


def _layer_name(path: str, entry: Entry) -> str:
    if not entry.names:
        return file_name(entry.path)
    is_descriptive = not all(name.isdecimal() for name in entry.names)
    return "/".join(entry.names if is_descriptive else (stem_of(Path(path).name), *entry.names))


def _read_for_napari(path: str) -> list[Any]:
    # This is how a reader tells napari that there is nothing to add, and nothing wrong.
    return [layer for name, raster in read(path).items() for layer in layers_of(raster, name)] or [(None,)]


def _readable(path: str, warn: Callable[[str], object]) -> Sequence[Entry]:
    """The entries at `path`, of which at least one can be read."""
    entries = list_images(path)
    if not entries:
        raise InputError(f"{path} holds no image. Open a container of arrays, or a folder of TIFF, PNG or JPEG files.")
    if faults := [entry.error for entry in entries if entry.error]:
        if len(faults) == len(entries):
            raise faults[0]
        warn(str(faults[0]))
    return entries


def _first_picture(folder: Path, reason: str, warn: Callable[[str], object]) -> dict[str, Raster]:
    """Open the first picture of a folder that is no stack, for that `reason`, and advise on the others."""

    pictures = [file for file in pictures_in(folder) if not is_named_as_labels(file.name)]
    if not pictures or is_named_as_labels(folder.name):
        raise InputError(_SEPARATE_LABELS.format(reason=reason))
    rasters = read(str(pictures[0]), warn)
    warn(_SEPARATE.format(first=pictures[0].name, count=len(pictures), reason=reason))
    return rasters
