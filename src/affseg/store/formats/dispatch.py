"""Choosing the reader for a path. Files are known by their first bytes, whatever they are called."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from affseg.errors import InputError, did_you_mean
from affseg.store.formats import pictures, tiff
from affseg.store.formats.containers import NotFound, image_keys, is_container, open_in
from affseg.store.formats.folders import open_folder, pictures_in
from affseg.store.formats.hdf5 import Hdf5Tree
from affseg.store.formats.ome import ome_attributes
from affseg.store.formats.read_errors import reading
from affseg.store.formats.remote import remote_tree
from affseg.store.formats.tree import Key, Node, Tree
from affseg.store.formats.zarr_tree import FolderTree, ZipTree
from affseg.store.image import StoredArray
from affseg.store.paths import expand_glob, is_url, split_existing, stem_of
from affseg.store.unfinished import notes_on_opening

#: How far above a path the root of its container is looked for.
_MAX_PARENTS = 8


def open_stored(path: Path | str, *, labels: bool = False) -> StoredArray:
    """The one image, or the one array of `labels`, that a path or an address names."""
    if is_url(path):
        remote, key = remote_tree(str(path))
        root = key[: next((depth for depth, name in enumerate(key, 1) if stem_of(name) != name), len(key))]
        try:
            return open_in(remote, key, root, labels=labels)
        except NotFound:
            raise remote.explain_absence(key) from None
    path = Path(path)
    notes = notes_on_opening(path, split_existing(path)[0])
    stored = _open_local(path, labels=labels)
    return replace(stored, notes=[*stored.notes, *notes]) if notes else stored


def _open_local(path: Path, *, labels: bool) -> StoredArray:
    start, inner = split_existing(path)
    if matches := expand_glob(path):
        raise InputError(f"{path} is a pattern for separate images. Name one, such as {next(iter(matches.values()))}")
    if found := _tree_at(start, inner):
        return open_in(*found, labels=labels)
    if start.is_file():
        return _open_file(start, inner)
    if inner:
        hint = did_you_mean(inner[0], os.listdir(start)) if os.access(start, os.R_OK) else ""  # noqa: PTH208
        raise InputError(f"{path} does not exist.{hint or ' Check the path.'}")
    return open_folder(start, pictures_in(start), _open_file)


def image_paths(path: Path | str) -> list[str]:
    """The path of each image at or below `path`."""
    if is_url(path):
        return _paths_in(*remote_tree(str(path)))
    start, inner = split_existing(Path(path).expanduser())
    if found := _tree_at(start, inner):
        return _paths_in(*found)
    is_tiff = not inner and start.is_file() and _signature(start).startswith(tiff.MAGIC)
    return [str(start.joinpath(*key)) for key in (tiff.tiff_images(start) if is_tiff else [inner])]


def plate_fields(path: Any) -> dict[str, str] | None:
    """The paths of the images of an OME-Zarr plate or well, under names such as B_3_0; None for anything else."""
    if not isinstance(path, str | os.PathLike):
        return None
    with contextlib.suppress(InputError):
        is_local = not is_url(path)
        if is_local and not (Path(path).expanduser().is_dir() and is_container(Path(path).expanduser())):
            return None
        tree, root = (FolderTree(Path(path).expanduser()), ()) if is_local else remote_tree(str(path))
        attributes = ome_attributes(tree.node(root) or Node())
        if "plate" in attributes or "well" in attributes:
            depth = 3 if "plate" in attributes else 1
            fields = (key for key in image_keys(tree, root) if len(key) == len(root) + depth)
            return {"_".join(key[-depth:]): tree.path(key) for key in fields} or None
    return None


def _paths_in(tree: Tree, start: Key) -> list[str]:
    return [tree.path(key) for key in image_keys(tree, start)]


def _tree_at(start: Path, inner: Key) -> tuple[Tree, Key] | None:
    """The container that a path leads into, and the path's key there. Only `start` is on the disk."""
    if start.is_file():
        signature = _signature(start)
        if signature.startswith(b"PK"):
            return ZipTree(start), inner
        is_hdf5 = signature == b"\x89HDF" or start.suffix.lower() in (".h5", ".hdf", ".hdf5")
        return (Hdf5Tree(start), inner) if is_hdf5 else None
    with reading(str(start)):
        folder = Path(os.path.abspath(start))  # noqa: PTH100 - this keeps the names of links, and resolve does not.
        if not inner and not is_container(folder) and pictures_in(folder):
            return None
        roots = [place for place in (folder, *folder.parents[:_MAX_PARENTS]) if is_container(place)]
    if not roots:
        return None if inner else (FolderTree(start), ())
    key = folder.relative_to(roots[-1]).parts
    # Messages name the path as it was typed, where that goes far enough up.
    is_typed = len(key) <= len(start.parts) and ".." not in start.parts
    return FolderTree(Path(*start.parts[: len(start.parts) - len(key)]) if is_typed else roots[-1]), (*key, *inner)


def _open_file(file: Path, inner: Key = ()) -> StoredArray:
    signature = _signature(file)
    if signature.startswith(tiff.MAGIC):
        return tiff.open_tiff(file, inner)
    if signature.startswith((pictures.PNG, pictures.JPEG)):
        if inner:
            raise InputError(f"{file.joinpath(*inner)} does not exist: {file} is one picture. Name the file alone.")
        return pictures.open_picture(file)
    if stem_of(file.name) != file.name:
        raise InputError(f"{file} is not what its suffix says. It may be damaged or incomplete: copy it again.")
    raise InputError(
        f"{file} is not zarr, N5, HDF5, TIFF, PNG or JPEG. Convert it, or open it in napari with the reader plugin "
        "for its format and choose that layer in the panel."
    )


def _signature(file: Path) -> bytes:
    with reading(str(file)), file.open("rb") as content:
        return content.read(4)
