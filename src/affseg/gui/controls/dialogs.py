"""Helpers for file dialogs."""

from collections.abc import Mapping
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QWidget

from affseg.errors import InputError
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.store.paths import is_url, split_existing, stem_of

OBJECT_FORMATS = {
    "TIFF (*.tif)": ".tif",
    "OME-Zarr (*.zarr)": ".zarr",
    "ImageJ ROI set (*.zip)": ".zip",
    "GeoJSON for QuPath (*.geojson)": ".geojson",
}


def folder_of(reference: ReferenceLayer | None) -> str:
    """The folder in which a dialog starts: that of the chosen image. Empty if the image has no local file."""
    if not (reference and (path := reference.image.source.path)) or is_url(path):
        return ""
    place = split_existing(Path(path))[0]
    files = [part for part in (place, *place.parents) if stem_of(part.name) != part.name]
    return str(files[-1].parent if files else place)


def ask_where_to_save(parent: QWidget, title: str, name: str, formats: Mapping[str, str]) -> Path | None:
    """A path that is free, or that the user has agreed to replace; None if they cancel.

    `formats` gives the suffix for each filter of the dialog, such as "CSV (*.csv)". The first is the default.
    """
    typed, chosen = QFileDialog.getSaveFileName(parent, title, name, ";;".join(formats))
    if not typed:
        return None
    if Path(typed).suffix.lower().replace(".tiff", ".tif") in formats.values():
        return Path(typed)
    path = Path(typed + formats.get(chosen, next(iter(formats.values()))))
    # The dialog has asked about replacing only the name as it was typed.
    if path.exists():
        raise InputError(f"{path} exists already. Type its full name to replace it.")
    return path
