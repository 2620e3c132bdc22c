"""The history of a segmentation's corrections: saved as they are made, undone and redone."""

import itertools
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import REMEDY, Edit, Filters, Header, Journal, Verdict
from affseg.analysis.correcting.overlay import MIN_REMAINING_SHARE
from affseg.analysis.correcting.patches import TILE
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.result import Segmentation
from affseg.ops.labels import bounding_boxes
from affseg.progress import NO_MONITOR, Monitor

#: Arrays are indexed by id, so that an absurd one in a file would take all the memory.
_SPARE_IDS = 2**24


class Corrections:
    """The undo history of one segmentation. One thread at a time changes it; any may read `current`."""

    def __init__(self, segmentation: Segmentation, folder: Path | None = None) -> None:
        """Open the corrections saved in `folder`, which the first edit creates. Without one, nothing is saved."""
        self._journal = Journal(folder) if folder else None
        self._done: list[Edit] = self._journal.read() if self._journal else []
        self._undone: list[Edit] = []
        #: A sentence for the user, if some of the saved edits could not be read.
        self.damage = self._journal.damage if self._journal else None
        stored = self._journal.header if self._journal else None
        fragments = _checksum(segmentation.graph.sizes)
        if stored and not (stored.fragments_checksum == fragments and _edits_fit(self._done, stored, segmentation)):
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
        """Switch to the same fragments under another LUT. Corrected objects keep their fragments and their ids."""
        self._segmentation = segmentation
        if _checksum(segmentation.lut) != self._header.table_checksum:
            self._free_ids(())
        self._replay()

    def transfer_from(self, old: Corrected, monitor: Monitor = NO_MONITOR) -> None:
        """Replace these corrections by those of another segmentation of the same image."""
        self._free_ids(old.verdicts)
        edit = transfer_edits(old, Corrected(self._segmentation, self._unedited(), ()), monitor)
        if self._done or edit.verdicts or old.filters != Filters():
            self.apply(edit)

    def apply(self, edit: Edit) -> None:
        """Apply an edit that was computed from `current`. If it cannot be saved, nothing changes."""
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

    def _free_ids(self, reserved: Collection[int]) -> None:
        """Relabel the objects of the LUT whose ids are `reserved`, or taken by an edit."""
        taken = {label for edit in (*self._done, *self._undone) for label in edit.verdicts}.union(reserved)
        largest = int(self._segmentation.lut.max())
        renamed = dict(zip(sorted(n for n in taken if n <= largest), itertools.count(max(largest, *taken, 0) + 1)))
        self._header = self._header.model_copy(
            update={"table_checksum": _checksum(self._segmentation.lut), "renamed": renamed}
        )

    def _replay(self) -> None:
        self.current = Corrected(self._segmentation, self._unedited(), self._done)

    def _unedited(self) -> np.ndarray:
        lut, renamed = self._segmentation.lut, self._header.renamed
        labels = np.arange(max(int(lut.max()), *renamed, 0) + 1, dtype=np.uint32)
        labels[list(renamed)] = list(renamed.values())
        return labels[lut]


def _checksum(numbers: np.ndarray) -> int:
    return zlib.crc32(numbers.astype("<i8").tobytes())


def _edits_fit(edits: list[Edit], header: Header, segmentation: Segmentation) -> bool:
    """Whether edits that were read from files refer only to fragments, ids and voxels that can exist."""
    whole = Box.of_shape(segmentation.box.shape)
    count = stored = len(segmentation.graph.sizes)
    labels = [*header.renamed, *header.renamed.values()]
    for edit in edits:
        count = (stored if edit.starts_over else count) + len(edit.patches)
        labels += edit.verdicts
        if len(edit.fragments) != len(edit.owners) or not edit.verdicts.keys() >= set(edit.owners):
            return False
        if not all(0 < fragment < count for fragment in (*edit.fragments, *edit.covered)):
            return False
        for part in (*edit.patches, *edit.covered.values()):
            is_inside = len(part.box.start) == len(part.box.stop) == len(whole.shape) and part.box & whole == part.box
            if not (is_inside and 0 <= part.size <= whole.size and 0 <= part.sample < segmentation.image.samples):
                return False
    return all(0 < label < 4 * count + _SPARE_IDS for label in labels)


def transfer_edits(old: Corrected, new: Corrected, monitor: Monitor = NO_MONITOR) -> Edit:
    """The edit that gives the unedited `new` every object that has a verdict in `old`, voxel for voxel and by its id.

    Only the blocks that hold such objects are read.
    """
    alive = set(old.owners[np.isin(old.owners, list(old.verdicts))].tolist()) - {*old.with_verdict(Verdict.LEFT_OVER)}
    transferred = {label: verdict for label, verdict in old.verdicts.items() if label in alive}
    members = np.flatnonzero(np.isin(old.owners, list(transferred)))
    draft = Draft(new)
    for label, verdict in transferred.items():
        draft.set_verdict(label, verdict)
    # Small numbers for the transferred objects, since finding their boxes takes memory by the largest.
    labels = [0, *sorted(transferred)]
    numbers = np.zeros(len(old.owners), np.int32)
    numbers[members] = np.searchsorted(labels, old.owners[members])
    tiles = old.tiles_of(members, TILE[old.ndim])
    shift = np.subtract(old.segmentation.box.start, new.segmentation.box.start)
    taken = np.zeros(len(new.owners), np.int64)
    for done, (sample, tile) in enumerate(tiles):
        monitor.progress("Carrying the corrections over", done, len(tiles))
        if (there := tile.shift(shift.tolist()) & new.box).size:
            objects = numbers[old.fragments.read(there.shift((-shift).tolist()), sample)]
            fragments = np.array(new.fragments.read(there, sample))
            touched, counts = np.unique(fragments[objects > 0], return_counts=True)
            taken[touched] += counts
            for number, part in bounding_boxes(objects):
                mask = objects[part.slices] == number
                draft.cover(mask, part.shift(there.start), sample, labels[number], fragments[part.slices])
    slivers = _slivers(new, taken)
    if len(slivers):
        draft.move(slivers[~np.isin(draft.owners[slivers], labels)], draft.new_object(Verdict.LEFT_OVER))
    inherited = {"filters": old.filters, "starts_over": True, "can_be_undone": False}
    return draft.finish("carry over").model_copy(update=inherited)


def _slivers(new: Corrected, taken: np.ndarray) -> np.ndarray:
    """The fragments that would be left as slivers, given how many voxels are `taken` from each."""
    sizes, lost = (np.bincount(new.owners, voxels) for voxels in (new.fragment_sizes, taken))
    is_sliver = (2 * taken > new.fragment_sizes) | (sizes - lost < MIN_REMAINING_SHARE * sizes)[new.owners]
    return np.flatnonzero(is_sliver & (new.owners > 0))
