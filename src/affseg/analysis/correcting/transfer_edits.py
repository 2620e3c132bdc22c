"""Carrying corrections over into a new segmentation of the same image."""

from collections.abc import Iterator

import numpy as np
import scipy

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.correcting.patches import TILE
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor

#: A new object of which less than this share lies outside the carried ones is only another outline of them.
_MIN_LEFT = 0.25


def transfer_edits(old: Corrected, new: Corrected, monitor: Monitor = NO_MONITOR) -> Edit:
    """The edit that gives the unedited `new` every object that has a verdict in `old`, voxel for voxel and by its id.

    Only the blocks that hold such objects are read.
    """
    alive = set(old.owners[np.isin(old.owners, list(old.verdicts))].tolist())
    carried = {
        name: verdict for name, verdict in old.verdicts.items() if name in alive and verdict != Verdict.LEFT_OVER
    }
    members = np.flatnonzero(np.isin(old.owners, list(carried)))
    draft, taken = Draft(new), np.zeros(len(new.owners), np.int64)
    for name, verdict in carried.items():
        draft.judge(name, verdict)
    # Small numbers for the carried objects, since finding their boxes takes memory by the largest.
    names, numbers = [0, *sorted(carried)], np.zeros(len(old.owners), np.int32)
    numbers[members] = np.searchsorted(names, old.owners[members])
    tiles = old.tiles_of(members, TILE[len(old.box.shape)])
    shift = np.subtract(old.segmentation.box.start, new.segmentation.box.start)
    for done, (sample, tile) in enumerate(tiles):
        monitor.progress("Carrying the corrections over", done, len(tiles))
        if (there := tile.shift(shift.tolist()) & new.box).size:
            objects = numbers[old.fragments.read(there.shift((-shift).tolist()), sample)]
            fragments = np.array(new.fragments.read(there, sample))
            met, counts = np.unique(fragments[objects > 0], return_counts=True)
            taken[met] += counts
            for number, part in _boxes(objects):
                mask = objects[part.slices] == number
                draft.cover(mask, part.shift(there.start), sample, names[number], fragments[part.slices])
    if len(rims := _rims(new, taken)):
        draft.move(rims[~np.isin(draft.owners[rims], names)], draft.new_object(Verdict.LEFT_OVER))
    kept = {"filters": old.filters, "teaches": old.teaches, "starts_over": True, "can_be_undone": False}
    return draft.finish("carry over").model_copy(update=kept)


def _rims(new: Corrected, taken: np.ndarray) -> np.ndarray:
    """The fragments that would be left as slivers, given how many voxels are `taken` from each."""
    sizes, lost = (np.bincount(new.owners, voxels) for voxels in (new.fragment_sizes, taken))
    is_rim = (2 * taken > new.fragment_sizes) | (sizes - lost < _MIN_LEFT * sizes)[new.owners]
    return np.flatnonzero(is_rim & (new.owners > 0))


def _boxes(objects: np.ndarray) -> Iterator[tuple[int, Box]]:
    for number, slices in enumerate(scipy.ndimage.find_objects(objects), 1):
        if slices:
            yield number, Box.of_slices(slices, objects.shape)
