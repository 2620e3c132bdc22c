"""HDF5, as CREMI, ilastik and PlantSeg write it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from affseg.geometry import Box
from affseg.store import limits
from affseg.store.cache import Decoder, grouped_chunks
from affseg.store.formats.file_array import CompressedArray, OpenedFile
from affseg.store.formats.read_errors import reading, require
from affseg.store.formats.tree import Key, Node, Tree
from affseg.store.lazy import LazyArray, plane_chunks


class Hdf5Tree(Tree):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self._path, self._h5py = file, require("h5py", "HDF5")
        with reading(f"The HDF5 file {file}"):
            self._file = self._h5py.File(file, "r")

    def close(self) -> None:
        self._file.close()

    def path(self, key: Key) -> str:
        return str(self._path.joinpath(*key))

    def children(self, key: Key) -> list[str]:
        with reading(self.path(key)):
            return list(self._entry(key))

    def array(self, key: Key) -> Any:
        dataset = self._entry(key)
        filters = dataset.id.get_create_plist()
        if not all(self._h5py.h5z.filter_avail(filters.get_filter(n)[0]) for n in range(filters.get_nfilters())):
            require("hdf5plugin", f"the compression of {self.path(key)}")
        return (_CompressedDataset if filters.get_nfilters() else _Dataset)(self._path, dataset)

    def _entry(self, key: Key) -> Any:
        return self._file.get("/" + "/".join(key))

    def _read_node(self, key: Key) -> Node | None:
        with reading(self.path(key)):
            entry = self._entry(key)
            if isinstance(entry, self._h5py.Dataset):
                return Node(_attributes(entry), entry.shape or ())
            return Node(_attributes(entry)) if isinstance(entry, self._h5py.Group) else None


class _Dataset(LazyArray):
    def __init__(self, file: Path, dataset: Any) -> None:
        super().__init__(dataset.shape, dataset.dtype, dataset.chunks or plane_chunks(dataset.shape))
        limits.check_chunks(str(file), self.chunks, self.dtype.itemsize)
        self._file = OpenedFile(file)
        self._place = _place_of(dataset)

    def read_box(self, box: Box) -> np.ndarray:
        with self._file.reading(), _opened(*self._place) as dataset:
            return dataset[box.slices]


class _CompressedDataset(CompressedArray):
    def __init__(self, file: Path, dataset: Any) -> None:
        chunks = grouped_chunks(dataset.chunks, dataset.shape, axes=reversed(range(dataset.ndim)))
        super().__init__(file, dataset.shape, dataset.dtype, chunks)
        self._place = _place_of(dataset)

    @contextlib.contextmanager
    def decoder(self) -> Iterator[Decoder]:
        with _opened(*self._place) as dataset:
            yield lambda piece: dataset[piece.slices]


def _place_of(dataset: Any) -> tuple[Path, str]:
    """The file and the name of a dataset, which an external link may have led to."""
    return Path(dataset.file.filename).absolute(), dataset.name


@contextlib.contextmanager
def _opened(file: Path, name: str) -> Iterator[Any]:
    """Each read opens the file, since HDF5 locks an open one, and a glob may match more than can be open at once."""
    with require("h5py", "HDF5").File(file, "r") as opened:
        yield opened[name]


def _attributes(entry: Any) -> dict[str, Any]:
    attributes = {}
    for name in entry.attrs:
        # h5py cannot read every type that HDF5 has, and none that we look at is among those.
        with contextlib.suppress(OSError, TypeError):
            attributes[name] = _plain(entry.attrs[name])
    return attributes


def _plain(value: Any) -> Any:
    """An HDF5 attribute as plain Python values."""
    if isinstance(value, np.ndarray | np.generic):
        # By way of text, a float32 of 0.1 stays 0.1.
        value = (value.astype(str).astype(float) if value.dtype == np.float32 else value).tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
