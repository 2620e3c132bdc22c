"""Telling files of outlines from others, unpacking them, and writing them."""

import contextlib
import functools
import gzip
import zipfile
from pathlib import Path

from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.store import limits
from affseg.store.formats import imagej_rois
from affseg.store.formats.file_array import version_of
from affseg.store.formats.geojson import read_geojson, write_geojson
from affseg.store.formats.outlines import Grid, OutlineSet, traced
from affseg.store.formats.read_errors import reading
from affseg.store.formats.tree import Key
from affseg.store.image import Labels, StoredArray
from affseg.store.paths import OUTLINE_SUFFIXES, is_hidden

_MAX_BYTES = 2**30


def holds_outlines(path: Path) -> bool:
    """Whether `path` is a file of outlines. A zip may also be a zarr, a model, or anything else."""
    if not path.is_file():
        return False
    if path.name.lower().endswith((*OUTLINE_SUFFIXES, ".json")):
        return True
    with contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                suffixes = [Path(member.filename).suffix.lower() for member in _members(archive)]
                return ".roi" in suffixes or suffixes == [".geojson"] or archive.comment.startswith(imagej_rois.COMMENT)
    return False


def holds_only_objects(path: Path) -> bool:
    """Whether `path` is a file of outlines with nothing else in it, such as lines, points or other files."""
    with contextlib.suppress(InputError):
        if holds_outlines(path):
            sets = read_outlines(path)
            return len(sets) == 1 and not sets[()].left_out
    return False


def read_outlines(path: Path) -> dict[Key, OutlineSet]:
    """The sets of outlines in a file, by their paths within it. The empty key has its objects."""
    with reading(str(path)):
        return _read(path, path.absolute(), version_of(path))


def open_outlines(path: Path, inner: Key) -> StoredArray:
    sets = read_outlines(path)
    if inner not in sets:
        raise InputError(f"{path.joinpath(*inner)} does not exist. Name {' or '.join(s.name for s in sets.values())}")
    return sets[inner].stored()


def write_outlines(path: Path, labels: Labels, monitor: Monitor, *, suffix: str) -> None:
    """Write an ImageJ ROI set if `suffix` is .zip, and else GeoJSON."""
    write = imagej_rois.write_rois if suffix.lower() == ".zip" else write_geojson
    write(path, traced(labels, monitor), Grid.of(labels))


@functools.lru_cache(2)
def _read(name: Path, path: Path, version: tuple[int, int]) -> dict[Key, OutlineSet]:
    """A file is opened several times in a row, and a slide's takes seconds. `version` tells if it has changed."""
    if path.suffix.lower() != ".zip":
        content = bytearray()
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while part := file.read(2**20):
                content += part
                _check_size(name, len(content))
        if path.suffix.lower() == ".roi":
            return {(): imagej_rois.read_rois(str(name), [(path.name, bytes(content))])}
        return read_geojson(str(name), content)
    with zipfile.ZipFile(path) as archive:
        members = _members(archive)
        _check_size(name, sum(member.file_size for member in members))
        if len(members) == 1 and members[0].filename.lower().endswith(".geojson"):
            return read_geojson(str(name), archive.read(members[0]))
        files = [(member.filename, archive.read(member)) for member in members]
        return {(): imagej_rois.read_rois(str(name), files, archive.comment)}


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [m for m in archive.infolist() if not (m.is_dir() or any(map(is_hidden, Path(m.filename).parts)))]


def _check_size(name: Path, size: int) -> None:
    if size > _MAX_BYTES:
        raise limits.past_limit(str(name), "bytes", _MAX_BYTES, "Export fewer objects, or no measurements with them.")
