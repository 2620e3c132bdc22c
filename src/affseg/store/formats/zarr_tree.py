"""Zarr v2 and v3, in a folder or a zip file."""

import contextlib
import functools
import json
import math
import operator
import os
import warnings
import zipfile
from abc import abstractmethod
from collections import defaultdict
from pathlib import Path
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath, ZipStore

from affseg.errors import InputError
from affseg.store import limits
from affseg.store.formats import n5
from affseg.store.formats.file_array import FileArray, version_of
from affseg.store.formats.read_errors import reading, reason
from affseg.store.formats.tree import Key, Node, Tree
from affseg.store.formats.zarr_codecs import ChecksChunks, check_codecs
from affseg.store.formats.zarr_folder import FolderArray
from affseg.store.paths import is_hidden

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


class FolderStore(ChecksChunks, LocalStore):
    pass


class _ZipStore(ChecksChunks, ZipStore):
    pass


class ZarrTree(Tree):
    """A zarr hierarchy. We parse its metadata, so that groups may be missing and a broken array spoils no other."""

    def __init__(self) -> None:
        super().__init__()
        self._metadata: dict[Key, dict[str, Any]] = {}

    def document(self, key: Key) -> Any:
        try:
            content = self._read_file(key)
            if content is not None and len(content) > limits.MAX_METADATA_BYTES:
                raise limits.past_limit(self.path(key), "bytes of metadata", limits.MAX_METADATA_BYTES)
            return None if content is None else json.loads(content)
        except InputError:
            raise
        except (ValueError, RecursionError, zipfile.BadZipFile) as error:
            raise InputError(
                f"The metadata {self.path(key)} is not valid JSON ({reason(error)}). It is damaged: copy it again."
            ) from error

    def array(self, key: Key) -> Any:
        metadata = self._metadata[key]
        check_codecs(self.path(key), metadata)
        store, inner = self._store_of(key)
        try:
            with warnings.catch_warnings(action="ignore"):
                array = zarr.Array.from_dict(StorePath(store, "/".join(inner)), metadata)
        except Exception as error:  # Unknown codecs, types and fields all differ.
            raise InputError(
                f"The zarr metadata of {self.path(key)} cannot be used ({reason(error)}). "
                "Copy it again if it is damaged, or install the codec that it names."
            ) from error
        limits.check_chunks(self.path(key), array.chunks, array.dtype.itemsize)
        if array.metadata.zarr_format == 2 and (metadata.get("compressor") or {}).get("id") == "blosc":
            # A filter may store wider numbers than the array has.
            store.blosc_bytes = None if array.filters else math.prod(array.chunks) * array.dtype.itemsize
        return array

    def _read_node(self, key: Key) -> Node | None:
        with reading(f"The metadata of {self.path(key)}"):
            if (stated := self.document((*key, "zarr.json"))) is not None:
                self._metadata[key] = stated
                attributes = dict(stated.get("attributes") or {})
                if stated["node_type"] == "group":
                    return Node(attributes)
                if stated.get("dimension_names"):
                    attributes["dimension_names"] = stated["dimension_names"]
                return Node(attributes, tuple(map(operator.index, stated["shape"])))
            attributes = self.document((*key, ".zattrs"))
            if (stated := self.document((*key, ".zarray"))) is not None:
                self._metadata[key] = stated | {"attributes": dict(attributes or {})}
                return Node(dict(attributes or {}), tuple(map(operator.index, stated["shape"])))
            return self._other_node(key) if attributes is None else Node(dict(attributes))

    def _other_node(self, key: Key) -> Node | None:
        """The node at a `key` that has neither zarr metadata nor attributes."""
        return Node() if self.children(key) else None

    @abstractmethod
    def _read_file(self, key: Key) -> bytes | None:
        """A file's content, cut off just past `MAX_METADATA_BYTES`; None if it is absent."""

    @abstractmethod
    def _store_of(self, key: Key) -> tuple[Any, Key]:
        """The zarr store that holds the array `key`, and the array's key within it."""


class FolderTree(ZarrTree):
    """Zarr or N5 on the disk."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = root

    def path(self, key: Key) -> str:
        return str(self._root.joinpath(*key))

    def children(self, key: Key) -> list[str]:
        with reading(self.path(key)), os.scandir(self.path(key)) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def array(self, key: Key) -> Any:
        if key not in self._metadata:
            return n5.N5Array(self._root.joinpath(*key), self.document((*key, n5.METADATA)))
        # Older writers nested their chunks in folders without saying so, and zarr would find none of them.
        if not self._metadata[key].get("dimension_separator") and self._metadata[key].get("zarr_format") == 2:
            with os.scandir(self.path(key)) as entries:
                if next((entry.is_dir() for entry in entries if entry.name[0].isdecimal()), False):
                    self._metadata[key]["dimension_separator"] = "/"
        return FolderArray(super().array(key), self._root.joinpath(*key).absolute())

    def _other_node(self, key: Key) -> Node | None:
        if (attributes := self.document((*key, n5.METADATA))) is not None:
            return n5.node_of(attributes)
        return Node() if self._root.joinpath(*key).is_dir() else None

    def _read_file(self, key: Key) -> bytes | None:
        try:
            with self._root.joinpath(*key).open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, limits.MAX_METADATA_BYTES + 1))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _store_of(self, key: Key) -> tuple[Any, Key]:
        return FolderStore(self._root.joinpath(*key).absolute(), read_only=True), ()


class OwnTree(FolderTree):
    """An image in a project. It must be stored as we store ours, so that reading a part takes memory for no more."""

    def __init__(self, root: Path, writing: type[FolderStore] | None = None) -> None:
        """Arrays are read-only, unless a store class is passed as `writing`."""
        super().__init__(root)
        self._writing = writing

    def array(self, key: Key) -> Any:
        return FolderArray(self.zarr_array(key), self._root.joinpath(*key).absolute())

    def zarr_array(self, key: Key) -> zarr.Array:
        node = self.node(key)
        if node is None or node.shape is None or key not in self._metadata:
            raise InputError(f"{self.path(key)} is missing or incomplete. Restore it from a backup.")
        limits.check_shape(self.path(key), node.shape)
        array = ZarrTree.array(self, key)
        has_our_chunks = array.store.blosc_bytes and all(map(operator.le, array.chunks, array.shape))
        if not (has_our_chunks and array.ndim > 1 and array.dtype.kind in "buif" and not array.fill_value):
            raise InputError(f"{self.path(key)} is not stored as napari-affseg stored it. Restore it from a backup.")
        return array

    def _store_of(self, key: Key) -> tuple[Any, Key]:
        return (self._writing(self._root.joinpath(*key).absolute()), ()) if self._writing else super()._store_of(key)


class ZipTree(ZarrTree):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file.absolute()
        self._name = file
        with reading(str(file)):
            self._zip = zipfile.ZipFile(file)
        self._listing: dict[Key, set[str]] = defaultdict(set)
        for parts in (name.split("/") for name in self._zip.namelist()):
            if parts[-1] in (*ZARR_METADATA, ".zattrs") and not any(map(is_hidden, parts[:-1])):
                for depth in range(min(len(parts) - 1, limits.MAX_DEPTH + 2)):
                    self._listing[tuple(parts[:depth])].add(parts[depth])
        if not self._listing and not {*ZARR_METADATA, ".zattrs"} & set(self._zip.namelist()):
            self.close()
            raise _not_zarr(file, self._zip.namelist())
        # A file manager zips the container's folder, where zarr zips what is in it.
        tops = tuple(self._listing[()])
        self._top: Key = tops if len(tops) == 1 and tops[0].lower().endswith(".zarr") else ()

    def path(self, key: Key) -> str:
        return str(self._name.joinpath(*key))

    def children(self, key: Key) -> list[str]:
        return list(self._listing.get(self._inside(key), ()))

    def array(self, key: Key) -> Any:
        load = functools.partial(_zipped_array, self._file, version_of(self._file), key)
        array = super().array(key)
        array.store.close()
        return FileArray(self._file, array.shape, array.dtype, load, array.chunks)

    def close(self) -> None:
        self._zip.close()

    def _inside(self, key: Key) -> Key:
        return key if key[:1] == self._top else (*self._top, *key)

    def _read_file(self, key: Key) -> bytes | None:
        try:
            with self._zip.open("/".join(self._inside(key))) as file:
                return file.read(limits.MAX_METADATA_BYTES + 1)
        except KeyError:
            return None

    def _store_of(self, key: Key) -> tuple[Any, Key]:
        return sync(_ZipStore.open(self._file, mode="r")), self._inside(key)


@functools.lru_cache(8)
def _zipped_array(file: Path, version: object, key: Key) -> zarr.Array:
    """Only the latest few stay open, since a glob may match more files than can be open at once."""
    with contextlib.closing(ZipTree(file)) as tree:
        tree.node(key)
        return ZarrTree.array(tree, key)


def _not_zarr(file: Path, names: list[str]) -> InputError:
    suffixes = {Path(name).suffix.lower() for name in names}
    if ".roi" in suffixes:
        return InputError(f"{file} is a set of ImageJ ROIs. Give it a name that ends in .zip")
    if suffixes == {".npy"}:
        return InputError(f"{file} is an archive of numpy arrays. Save the image alone, with numpy.save.")
    return InputError(f"{file} is a zip file that holds no zarr. Unpack it, and name an image in it.")
