"""Zarr on the disk: opening our own images, and finding an array's stored chunks without reading them."""

from pathlib import Path
from typing import Any

import zarr
from zarr.storage import LocalStore

from affseg.geometry import Box
from affseg.store.formats.containers import open_in
from affseg.store.formats.zarr_folder import FolderArray
from affseg.store.formats.zarr_tree import ZARR_METADATA, OwnTree
from affseg.store.image import StoredArray
from affseg.store.lazy import Cropped


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ZARR_METADATA)


def open_own(path: Path) -> StoredArray:
    """An image that `create_image` made in a project. It is refused if it has since been stored in another way."""
    return open_in(OwnTree(path.absolute()), ())


def path_of(array: Any) -> Path | None:
    """The folder of a zarr array that lies on this computer."""
    if isinstance(array, zarr.Array) and isinstance(array.store, LocalStore):
        return (array.store.root / array.path).resolve()
    return None


def stored_boxes(array: Any) -> list[Box] | None:
    """Boxes, over all the array's axes, outside which it is 0; None if only reading it would show that."""
    if isinstance(array, Cropped):
        boxes = stored_boxes(array.array)
        return boxes and array.boxes_within(boxes)
    if hasattr(array, "stored_boxes"):
        return array.stored_boxes()
    folder = path_of(array)
    return FolderArray(array, folder).stored_boxes() if folder else None
