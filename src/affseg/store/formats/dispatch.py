"""Choosing the reader for a path. Files are known by their first bytes, where their format has any."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from affseg.errors import InputError, did_you_mean
from affseg.store.formats import imaris, pictures, single_arrays, tiff, vendors
from affseg.store.formats.containers import NotFound, image_keys, is_container, open_in
from affseg.store.formats.folders import open_folder, open_group, pictures_in
from affseg.store.formats.hdf5 import Hdf5Tree
from affseg.store.formats.ome import ome_attributes
from affseg.store.formats.outline_files import holds_outlines, open_outlines, read_outlines
from affseg.store.formats.read_errors import reading
from affseg.store.formats.remote import remote_tree
from affseg.store.formats.scenes import SceneFile
from affseg.store.formats.tree import Key, Node, Tree
from affseg.store.formats.zarr_tree import FolderTree, ZipTree
from affseg.store.image import FileGroup, StoredArray
from affseg.store.paths import MRC_SUFFIXES, NIFTI_SUFFIXES, expand_glob, is_url, split_existing, stem_of
from affseg.store.unfinished import batch_notes, notes_on_opening

#: The reader of each format, with the bytes that its files start with, and the suffixes that stand in for those.
_READERS: list[tuple[type[SceneFile], tuple[bytes, ...], tuple[str, ...]]] = [
    (tiff.TiffFile, tiff.MAGIC, ()),
    (pictures.PictureFile, (pictures.PNG, pictures.JPEG), ()),
    (vendors.CziFile, (vendors.CZI,), ()),
    (single_arrays.NpyFile, (single_arrays.NPY,), ()),
    (vendors.Nd2File, (vendors.ND2,), (".nd2",)),
    (vendors.LifFile, (), (".lif",)),
    (imaris.ImarisFile, (), (".ims",)),
    (single_arrays.MrcFile, (), MRC_SUFFIXES),
    (single_arrays.NiftiFile, (), NIFTI_SUFFIXES),
]
#: The files that are searched for several scenes when a command is given them.
_MAY_HOLD_SCENES = (".czi", ".lif", ".ome.tif", ".ome.tiff", ".ome.btf")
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
    if holds_outlines(start):
        outlines = open_outlines(start, inner)
        if not labels:
            raise InputError(f"{path} holds outlines from ImageJ or QuPath, and not an image. Give it as labels.")
        return outlines
    if found := _tree_at(start, inner):
        with contextlib.closing(found[0]):
            return open_in(*found, labels=labels)
    if start.is_file():
        return _open_file(start, inner, labels=labels)
    if inner:
        hint = did_you_mean(inner[0], os.listdir(start)) if os.access(start, os.R_OK) else ""  # noqa: PTH208
        raise InputError(f"{path} does not exist.{hint or ' Check the path.'}")
    files = pictures_in(start)
    if spread := _spread_over(files):
        return spread
    if len(files) == 1:
        return _open_file(files[0], labels=labels)
    stored = open_folder(start, files, partial(_open_file, labels=labels))
    return replace(stored, notes=[*stored.notes, *batch_notes(files[:1])])


def open_files(first: Path, group: FileGroup) -> StoredArray:
    """The picture that is made of a `group` of files, of which the first is at `first`."""
    files = group.beside(first)
    if first not in files or len(set(files)) < len(files):
        raise InputError(f"This picture is made of {len(files)} files. Choose the first of them, {files[0].name}")
    # Planes of one name in several folders are not what an OME-TIFF refers to.
    is_one_folder = len({file.parent for file in files}) == 1
    return (is_one_folder and _spread_over(files)) or open_group(files, group, open_stored)


def _spread_over(files: Sequence[Path]) -> StoredArray | None:
    """The one image that OME-TIFF or Micro-Manager has spread over all these files, if it has."""
    if files[0].is_file() and _signature(files[0]).startswith(tiff.MAGIC):
        with reading(str(files[0])), contextlib.closing(tiff.TiffFile(files[0], whole_data_set=True)) as first:
            if first.file_names() >= {file.name for file in files}:
                return first.open(())
    return None


def image_paths(path: Path | str) -> list[str]:
    """The path of each image at or below `path`."""
    if is_url(path):
        return _paths_in(*remote_tree(str(path)))
    start, inner = split_existing(Path(path).expanduser())
    if holds_outlines(start):
        return [str(start.joinpath(*key)) for key in ([inner] if inner else read_outlines(start))]
    if found := _tree_at(start, inner):
        with contextlib.closing(found[0]):
            return _paths_in(*found)
    if inner or not start.is_file():
        return [str(start.joinpath(*inner))]
    with _scene_file(start) as file:
        return [str(start.joinpath(*key)) for key in file.keys()]  # noqa: SIM118


def separate_images(path: Any) -> dict[str, str] | None:
    """The paths of the independent images that a glob, a plate, or a file of unlike scenes stands for, by name.

    None for a path that is one image, and for an array.
    """
    if matches := expand_glob(path):
        parts = ((name, match, _scenes(match)) for name, match in matches.items())
        return {
            f"{name}_{number}" if scenes else name: scene
            for name, match, scenes in parts
            for number, scene in (scenes or {"": match}).items()
        }
    return _plate_fields(path) or _scenes(path)


def _scenes(path: Any) -> dict[str, str] | None:
    if isinstance(path, str | os.PathLike) and str(path).lower().endswith(_MAY_HOLD_SCENES) and not is_url(path):
        # Opening the file says what is wrong with it.
        with contextlib.suppress(InputError):
            scenes = image_paths(Path(path))
            return {Path(scene).name: scene for scene in scenes} if len(scenes) > 1 else None
    return None


def _plate_fields(path: Any) -> dict[str, str] | None:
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
        if start.suffix.lower() == ".ims" and inner[:1] != (imaris.DATA,):
            return None
        is_hdf5 = signature.startswith(b"\x89HDF") or start.suffix.lower() in (".h5", ".hdf", ".hdf5")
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


def _open_file(path: Path, inner: Key = (), *, labels: bool) -> StoredArray:
    with _scene_file(path) as file:
        stored = file.open(inner)
    return (stored.unconverted or stored) if labels else stored


@contextlib.contextmanager
def _scene_file(path: Path) -> Iterator[SceneFile]:
    signature, name = _signature(path), path.name.lower()
    reader = next((kind for kind, magic, ends in _READERS if signature.startswith(magic) or name.endswith(ends)), None)
    if reader is None and stem_of(name) != name:
        raise InputError(f"{path} is not what its suffix says. It may be damaged or incomplete: copy it again.")
    if reader is None:
        raise InputError(
            f"{path} is not zarr, N5, HDF5, TIFF, PNG, JPEG, CZI, ND2, LIF, Imaris, MRC, NIfTI or .npy. Convert it, "
            "or open it in napari with the reader plugin for its format and choose that layer in the panel."
        )
    with reading(str(path)), contextlib.closing(reader(path)) as file:
        yield file


def _signature(file: Path) -> bytes:
    with reading(str(file)), file.open("rb") as content:
        return content.read(16)
