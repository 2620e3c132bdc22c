"""Transferring corrections to a new segmentation of the same image."""

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.correcting.patches import TILE
from affseg.ops.labels import bounding_boxes
from affseg.progress import NO_MONITOR, Monitor

#: A new object of which less than this share lies outside the transferred ones is only another outline of them.
_MIN_REMAINING_SHARE = 0.25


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
    inherited = {"filters": old.filters, "teaches": old.teaches, "starts_over": True, "can_be_undone": False}
    return draft.finish("carry over").model_copy(update=inherited)


def _slivers(new: Corrected, taken: np.ndarray) -> np.ndarray:
    """The fragments that would be left as slivers, given how many voxels are `taken` from each."""
    sizes, lost = (np.bincount(new.owners, voxels) for voxels in (new.fragment_sizes, taken))
    is_sliver = (2 * taken > new.fragment_sizes) | (sizes - lost < _MIN_REMAINING_SHARE * sizes)[new.owners]
    return np.flatnonzero(is_sliver & (new.owners > 0))
