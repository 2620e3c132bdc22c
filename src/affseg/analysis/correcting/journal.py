"""The edit journal: a folder with one small file for each edit. Replaying them in order gives the corrections."""

import enum
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field

from affseg.analysis.correcting.patches import Extent, Patch
from affseg.errors import InputError
from affseg.store.atomic import remove, replace_file, replacing, write_bytes
from affseg.store.limits import MAX_METADATA_BYTES
from affseg.store.project import unused_path
from affseg.store.records import Record, read_record

FORMAT_VERSION = 1
_HEADER = "corrections.json"
_EDIT = re.compile(r"edit-([0-9]{6})\.json")
#: The next step when none of a result's corrections can be used.
REMEDY = "Restore it from a backup, or delete the folder 'corrections' to continue without them."


class Verdict(enum.StrEnum):
    """What the user has decided about an object. One that has a verdict keeps its fragments at any threshold."""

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

    #: The title, as in "Undo: merge".
    name: str
    #: New fragments, whose ids follow the existing ones.
    patches: tuple[Patch, ...] = ()
    #: What is left of the fragments that the patches cover.
    covered: dict[int, Extent] = Field(default_factory=dict)
    #: All the fragments of the objects in `verdicts`, and the object of each.
    fragments: tuple[int, ...] = ()
    owners: tuple[int, ...] = ()
    verdicts: dict[int, Verdict] = Field(default_factory=dict)
    filters: Filters | None = None
    #: Only format 1 wrote this: whether the corrections became annotation.
    teaches: bool | None = None
    #: The key of the proposal that this answers.
    answers: str | None = None
    #: Whether all earlier edits are discarded.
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
    #: Also the version of the edit files.
    format_version: int = FORMAT_VERSION
    #: Checksums of the sizes of the fragments that the edits refer to, and of the LUT that `renamed` applies to.
    fragments_checksum: int
    table_checksum: int
    #: Objects of that LUT whose ids had been taken by corrected ones, and the ids that they have instead.
    renamed: dict[int, int] = Field(default_factory=dict)


class Journal:
    """Each change is one atomic write or one deletion, so a crash loses at most the gesture that was under way.

    An edit may still be cut off or lost, as by a copy that was interrupted. Earlier edits hold. Later ones build
    on it, so they are skipped, and moved to a folder of their own before anything else is changed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header = None
        if folder.exists():
            if not (folder / _HEADER).exists():
                raise InputError(f"{folder / _HEADER} is missing. {REMEDY}")
            self.header = read_record(folder / _HEADER, Header, REMEDY)
        #: A warning for the user, if `read` could not return all the edits.
        self.damage: str | None = None
        self._skipped: list[Path] = []

    def read(self) -> list[Edit]:
        """The edits up to the first that is missing or damaged."""
        names = (_EDIT.fullmatch(path.name) for path in self.folder.iterdir()) if self.header else ()
        numbers = sorted(int(name[1]) - 1 for name in names if name)
        edits: list[Edit] = []
        try:
            while numbers and len(edits) <= numbers[-1]:
                edits.append(read_record(self._path(len(edits)), Edit))
        except (FileNotFoundError, InputError):
            self._skipped = [self._path(number) for number in numbers if number >= len(edits)]
            self.damage = (
                f"Only the first {len(edits):,} of {numbers[-1] + 1:,} corrections are used, because "
                f"{self._path(len(edits))} is damaged or missing. Restore it from a backup, or make the others again."
            )
        return edits

    def write(self, number: int, edit: Edit, header: Header) -> None:
        """Store `edit` as the one that follows `number` others."""
        content = edit.model_dump_json(exclude_defaults=True).encode()
        if len(content) > MAX_METADATA_BYTES:
            raise InputError("That changes too many objects to be saved as one correction. Work on fewer at a time.")
        self._prepare(number)
        if self.folder.exists():
            if header != self.header:
                write_bytes(self.folder / _HEADER, header.model_dump_json().encode())
                self.header = header
            write_bytes(self._path(number), content)
        else:
            # The folder is the sign that a result has corrections of its own, so it appears only with the first.
            with replacing(self.folder) as scratch:
                write_bytes(scratch / _HEADER, header.model_dump_json().encode())
                write_bytes(scratch / self._path(number).name, content)
            self.header = header

    def remove(self, number: int) -> None:
        self._prepare(number + 1)
        remove(self._path(number))

    def _prepare(self, length: int) -> None:
        """Check that the folder holds exactly `length` edits, after moving the skipped ones aside."""
        if self._skipped:
            aside = unused_path(self.folder, "passed-over")
            aside.mkdir()
            # From the last back, so that a crash never leaves later edits without the damage that keeps them out.
            while self._skipped:
                replace_file(self._skipped[-1], aside / self._skipped[-1].name)
                self._skipped.pop()
        if self._path(length).exists() or (length and not self._path(length - 1).exists()):
            raise InputError(
                f"Another window or program has changed the corrections in {self.folder}. Open the project again."
            )

    def _path(self, number: int) -> Path:
        return self.folder / f"edit-{number + 1:06}.json"


def _rows(extents: Iterable[Extent]) -> np.ndarray:
    return np.array([(e.size, e.sample, *e.box.start, *e.box.stop) for e in extents], np.int64)
