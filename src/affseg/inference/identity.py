"""Detecting whether an image has changed since a job was started on it."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from affseg.errors import InputError
from affseg.inference.normalise import measured_boxes
from affseg.store.image import Image, Labels
from affseg.store.keys import key_of
from affseg.store.paths import is_hidden, is_present, is_url, split_existing

#: Of an image with more files than this, only the first are looked at.
_MAX_FILES = 100_000
_CONFIRMING_SHARE = 0.05


def identity_of(image: Image | Labels) -> str:
    return InputState(image).key


class InputState:
    """The size and time of each file of an image; or, if it has no local files, a hash of some of its voxels."""

    def __init__(self, image: Image | Labels, *, is_shared: bool = False) -> None:
        """One that `is_shared` by the jobs of many frames is confirmed only as often as takes little of their time."""
        self._image = image
        self._is_shared = is_shared
        self._confirmed_until = 0.0
        self._is_in_memory = isinstance(image.stored.array, np.ndarray)
        self._files = dict(itertools.islice(_files_of(image), _MAX_FILES))
        self._voxel_hash = None if self._files or self._is_in_memory else _voxel_hash(image)

    @cached_property
    def key(self) -> str:
        """A hash that changes with the image, and with how it is read."""
        image, array = self._image, self._image.stored.array
        digest = hashlib.sha256()
        for file, state in self._files.items():
            digest.update(f"{file.name} {state}".encode(errors="replace"))
        if self._is_in_memory and not self._files:
            for part in array if array.ndim > 2 else [array]:
                digest.update(part.tobytes())
        reading = (image.source.model_dump(), image.axes, array.shape, image.dtype, image.frame)
        return key_of(digest.hexdigest(), self._voxel_hash, *reading)

    def confirm(self) -> None:
        """Raise InputError if any of the image has gone or changed."""
        began = time.time()
        if self._is_in_memory or began < self._confirmed_until:
            return
        changed = next((file for file, state in self._files.items() if _state(file) != state), None)
        if changed or (self._voxel_hash and self._voxel_hash != _voxel_hash(self._image)):
            which = f" ({changed})" if changed else ""
            raise InputError(
                f"{self._image.name} went away or changed while it was being read{which}. "
                "Bring it back and start the same job again, which resumes where it stopped."
            )
        if self._is_shared:
            self._confirmed_until = began + (time.time() - began) / _CONFIRMING_SHARE


def _voxel_hash(image: Image | Labels) -> str:
    digest = hashlib.sha256()
    for sample, box in itertools.product(sorted({0, image.samples - 1}), measured_boxes(image)):
        digest.update(image.read(box, sample).tobytes())
    return digest.hexdigest()


def _files_of(image: Image | Labels) -> Iterator[tuple[Path, tuple[int, int]]]:
    """The image's local files, each with its `_state`, in a fixed order."""
    path = image.source.path
    if not path or is_url(path) or not is_present(Path(path)):
        return
    paths = image.source.files.beside(Path(path)) if image.source.files else [Path(path)]
    starts = (split_existing(each)[0] for each in paths)
    deep = not image.stored.files
    files = (file for start in starts for file in ([start] if start.is_file() else _files_below(start, deep=deep)))
    yield from ((file, state) for file in files if (state := _state(file)))


def _files_below(folder: Path, *, deep: bool) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        # Labels that are added to an OME-Zarr image do not change it.
        folders[:] = sorted(name for name in folders if deep and name != "labels" and not is_hidden(name))
        yield from (Path(parent, name) for name in sorted(names) if not is_hidden(name))


def _state(file: Path) -> tuple[int, int] | None:
    """A file's size and modification time; None if it is missing."""
    with contextlib.suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None
