"""Edits, and the folder in which each is a small file of its own. Replaying them in order gives the corrections."""

from __future__ import annotations

import enum
import itertools
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import Field

from affseg.analysis.correcting.patches import Extent, Patch
from affseg.errors import InputError
from affseg.store.atomic import replacing, write_bytes
from affseg.store.project import Record

FORMAT_VERSION = 1
_HEADER = "corrections.json"

_R = TypeVar("_R", bound=Record)


class Verdict(enum.StrEnum):
    """What the user has said of an object. One that has a verdict keeps its fragments, whatever the slider does."""

    #: Changed along with many others, unseen, so that there is nothing to learn from it.
    KEPT = "kept"
    CORRECTED = "corrected"
    CONFIRMED = "confirmed"
    DELETED = "deleted"
    #: What a new segmentation had beyond the outline of an object that was carried over.
    LEFT_OVER = "left over"


class Filters(Record):
    """Which objects are hidden. Sizes are in voxels, and spare the objects that the user has corrected or confirmed."""

    smallest: int = 0
    largest: int | None = None
    at_border: bool = False


class Edit(Record):
    """One gesture, and so one step of undo."""

    #: What it is called in "Undo: merge".
    name: str
    #: New fragments, numbered on from those that there are.
    patches: tuple[Patch, ...] = ()
    #: What is left of the fragments that the patches cover.
    covered: dict[int, Extent] = Field(default_factory=dict)
    #: All the fragments of the objects in `verdicts`, and the object of each.
    fragments: tuple[int, ...] = ()
    owners: tuple[int, ...] = ()
    verdicts: dict[int, Verdict] = Field(default_factory=dict)
    filters: Filters | None = None
    #: Whether the corrections become annotation from now on.
    teaches: bool | None = None
    #: The key of the proposal that this answers.
    answers: str | None = None
    #: All earlier edits are set aside.
    starts_over: bool = False
    can_be_undone: bool = True

    @cached_property
    def assignments(self) -> np.ndarray:
        """(2, n): `fragments` and `owners`."""
        return np.array([self.fragments, self.owners], np.int64)

    @cached_property
    def patch_rows(self) -> np.ndarray:
        return _rows(self.patches)

    @cached_property
    def covered_rows(self) -> np.ndarray:
        return _rows(self.covered.values())


class Header(Record):
    format_version: int = FORMAT_VERSION
    #: Checksums of the fragments that the edits refer to, and of the table from which `renamed` was worked out.
    fragments: int
    table: int
    #: Objects of that table whose ids had been taken by corrected ones, and the ids that they have instead.
    renamed: dict[int, int] = Field(default_factory=dict)


class Journal:
    """Each change is one atomic write or one deletion, so a crash loses at most the gesture that was under way."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header = load_record(folder / _HEADER, Header) if folder.exists() else None

    def read(self) -> list[Edit]:
        paths = list(itertools.takewhile(Path.exists, map(self._path, itertools.count())))
        if len(paths) != len(list(self.folder.glob("edit-*.json"))):
            raise InputError(f"{self._path(len(paths))} is missing. Restore it from a backup.")
        return [load_record(path, Edit) for path in paths]

    def write(self, number: int, edit: Edit, header: Header) -> None:
        """Store `edit` as the one that follows `number` others."""
        self._check_length(number)
        if not self.folder.exists():
            with replacing(self.folder) as scratch:
                write_bytes(scratch / _HEADER, header.model_dump_json().encode())
        elif header != self.header:
            write_bytes(self.folder / _HEADER, header.model_dump_json().encode())
        self.header = header
        write_bytes(self._path(number), edit.model_dump_json(exclude_defaults=True).encode())

    def remove(self, number: int) -> None:
        self._check_length(number + 1)
        self._path(number).unlink()

    def _check_length(self, length: int) -> None:
        if self._path(length).exists() or (length and not self._path(length - 1).exists()):
            raise InputError("Another window has changed these corrections. Open the project again to see them.")

    def _path(self, number: int) -> Path:
        return self.folder / f"edit-{number + 1:06}.json"


def load_record(path: Path, kind: type[_R]) -> _R:
    try:
        content = json.loads(path.read_bytes())
        if content.get("format_version", 0) <= FORMAT_VERSION:
            return kind.model_validate(content)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Restore it from a backup.") from error
    raise InputError(f"The corrections in {path.parent} were made by a newer napari-affseg. Upgrade to open them.")


def _rows(extents: Iterable[Extent]) -> np.ndarray:
    return np.array([(e.size, e.sample, *e.box.start, *e.box.stop) for e in extents], np.int64)
