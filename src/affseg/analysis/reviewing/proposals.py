"""What the review queue proposes: a fix, and the place at which to judge it."""

import enum
from dataclasses import dataclass

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.geometry import Box, Shape

#: The most that is shown around the place in question, by the number of axes.
_MAX_SHOWN = {2: (384, 384), 3: (16, 256, 256)}


class Fix(enum.StrEnum):
    MERGE = "merge"
    SPLIT = "split"
    DELETE = "delete"
    ADD = "add"


_SENTENCES = {
    Fix.MERGE: "These two may be one object. Merge them?",
    Fix.SPLIT: "This may be two objects. Split it as shown?",
    Fix.DELETE: "This may not be an object. Delete it?",
    Fix.ADD: "An object may have been missed here. Add it?",
}


@dataclass(frozen=True, eq=False)
class Proposal:
    """One question for the user. `sample`, `point` and `box` are in the voxels of the corrected objects."""

    fix: Fix
    #: Identifies the question, for as long as the fragments are the same.
    key: str
    #: The chance that the fix is right.
    probability: float
    sample: int
    point: Shape
    #: The box to show, which is always small enough to read at once.
    box: Box
    #: The two objects to merge, the larger first; or the one to split or delete.
    objects: tuple[int, ...] = ()
    #: The fragments of each of those objects; for a split, those that stay and those that leave.
    parts: tuple[np.ndarray, ...] = ()
    #: The object to add, over `box`.
    outline: np.ndarray | None = None
    #: The two parts lie one above the other at `point`, so that no plane there may show both.
    is_between_planes: bool = False

    @property
    def sentence(self) -> str:
        hint = " The parts meet between planes: step through them to see." if self.is_between_planes else ""
        return _SENTENCES[self.fix] + hint


def meeting_place(corrected: Corrected, first: int, second: int) -> tuple[int, Shape, bool]:
    """The sample, and a voxel of fragment `second` where it touches `first`; and whether that is only across planes."""
    sample, one = corrected.locate_fragments(np.array([first]))
    _, other = corrected.locate_fragments(np.array([second]))
    box = one.grow(1) & other.grow(1) & corrected.box
    fragments = corrected.fragments.read(box, sample)
    touching = np.zeros(box.shape, bool)
    for axis in reversed(range(touching.ndim)):
        is_across_planes = axis < touching.ndim - 2
        if is_across_planes and touching.any():
            return sample, middle_of(touching, box), False
        ids, marks = np.moveaxis(fragments, axis, 0), np.moveaxis(touching, axis, 0)
        marks[1:] |= (ids[1:] == second) & (ids[:-1] == first)
        marks[:-1] |= (ids[:-1] == second) & (ids[1:] == first)
    return sample, middle_of(touching, box), is_across_planes


def middle_of(mask: np.ndarray, box: Box) -> Shape:
    """The voxel of `mask`, which lies over `box`, that is nearest to its centre of mass."""
    if not len(voxels := np.argwhere(mask)):
        return box.centre
    return tuple((voxels[((voxels - voxels.mean(0)) ** 2).sum(1).argmin()] + box.start).tolist())


def surroundings(corrected: Corrected, fragments: np.ndarray, point: Shape) -> Box:
    return corrected.locate_fragments(fragments)[1] & Box.around(point, _MAX_SHOWN[len(point)])
