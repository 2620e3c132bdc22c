"""The history of a segmentation's corrections: saved as they are made, undone and redone."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import REMEDY, Edit, Filters, Header, Journal
from affseg.analysis.correcting.transfer_edits import transfer_edits
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation

#: Arrays are indexed by id, so that an absurd one in a file would take all the memory.
_SPARE_IDS = 2**24


class Corrections:
    """One thread at a time changes it; `current` may be handed to any other."""

    def __init__(self, segmentation: Segmentation, folder: Path | None = None) -> None:
        """Take up the corrections in `folder`, which is made by the first edit. Without one, nothing is saved."""
        self._journal = Journal(folder) if folder else None
        self._done: list[Edit] = self._journal.read() if self._journal else []
        self._undone: list[Edit] = []
        #: A sentence for the user, if some of the saved edits could not be read.
        self.damage = self._journal.damage if self._journal else None
        stored = self._journal.header if self._journal else None
        fragments = _checksum(segmentation.graph.sizes)
        if stored and not (stored.fragments_checksum == fragments and _fit(self._done, stored, segmentation)):
            raise InputError(f"The corrections in {folder} do not fit its objects. {REMEDY}")
        self._header = stored or Header(fragments_checksum=fragments, table_checksum=0)
        self.set_segmentation(segmentation)

    @property
    def to_undo(self) -> Edit | None:
        return self._done[-1] if self._done and self._done[-1].can_be_undone else None

    @property
    def to_redo(self) -> Edit | None:
        return self._undone[-1] if self._undone else None

    def set_segmentation(self, segmentation: Segmentation) -> None:
        """Go on with the same fragments under another table. Corrected objects keep their fragments and their ids."""
        self._segmentation = segmentation
        if _checksum(segmentation.table) != self._header.table_checksum:
            self._make_room(())
        self._replay()

    def transfer_from(self, old: Corrected, monitor: Monitor = NO_MONITOR) -> None:
        """Go on from the corrections of another segmentation of the same image, in the place of any that are here."""
        self._make_room(old.verdicts)
        edit = transfer_edits(old, Corrected(self._segmentation, self._unedited(), ()), monitor)
        if self._done or edit.verdicts or old.filters != Filters():
            self.apply(edit)

    def apply(self, edit: Edit) -> None:
        """Make an edit that was worked out from `current`. If it cannot be saved, nothing changes."""
        self._push(edit)
        self._undone.clear()

    def undo(self) -> Edit | None:
        """Take back the last edit, if there is one, and return it."""
        if edit := self.to_undo:
            if self._journal:
                self._journal.remove(len(self._done) - 1)
            self._undone.append(self._done.pop())
            self._replay()
        return edit

    def redo(self) -> Edit | None:
        if edit := self.to_redo:
            self._push(edit)
            self._undone.pop()
        return edit

    def _push(self, edit: Edit) -> None:
        if self._journal:
            self._journal.write(len(self._done), edit, self._header)
        self._done.append(edit)
        self._replay()

    def _make_room(self, wanted: Collection[int]) -> None:
        """Give other ids to the objects of the table that have one that is `wanted`, or that an edit has taken."""
        taken = {name for edit in (*self._done, *self._undone) for name in edit.verdicts}.union(wanted)
        largest = int(self._segmentation.table.max())
        renamed = dict(zip(sorted(n for n in taken if n <= largest), itertools.count(max(largest, *taken, 0) + 1)))
        self._header = self._header.model_copy(
            update={"table_checksum": _checksum(self._segmentation.table), "renamed": renamed}
        )

    def _replay(self) -> None:
        self.current = Corrected(self._segmentation, self._unedited(), self._done)

    def _unedited(self) -> np.ndarray:
        table, renamed = self._segmentation.table, self._header.renamed
        names = np.arange(max(int(table.max()), *renamed, 0) + 1, dtype=np.uint32)
        names[list(renamed)] = list(renamed.values())
        return names[table]


def _checksum(numbers: np.ndarray) -> int:
    return zlib.crc32(numbers.astype("<i8").tobytes())


def _fit(edits: list[Edit], header: Header, segmentation: Segmentation) -> bool:
    """Whether edits that were read from files name only fragments, ids and voxels that there can be."""
    stored, whole = len(segmentation.table), Box.of_shape(segmentation.box.shape)
    count, names = stored, [*header.renamed, *header.renamed.values()]
    for edit in edits:
        count = (stored if edit.starts_over else count) + len(edit.patches)
        names += edit.verdicts
        if not (
            len(edit.fragments) == len(edit.owners)
            and edit.verdicts.keys() >= set(edit.owners)
            and all(0 < fragment < count for fragment in (*edit.fragments, *edit.covered))
            and all(
                len(part.box.start) == len(part.box.stop) == len(whole.shape)
                and part.box & whole == part.box
                and 0 <= part.size <= whole.size
                and 0 <= part.sample < segmentation.image.samples
                for part in (*edit.patches, *edit.covered.values())
            )
        ):
            return False
    return all(0 < name < 4 * count + _SPARE_IDS for name in names)
