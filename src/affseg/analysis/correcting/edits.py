"""The gestures that need no affinities. Each works out one `Edit` from the current state, and changes nothing."""

from collections.abc import Sequence

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit, Filters, Verdict
from affseg.analysis.correcting.patches import Extent, Patch, box_around, box_of_points
from affseg.errors import InputError
from affseg.geometry import Box

_LARGEST_STROKE = 2**24


class Draft:
    """An edit in the making. Whole fragments are moved in the table; only parts of them need a patch."""

    def __init__(self, corrected: Corrected) -> None:
        self._corrected, self._unused_id = corrected, corrected.unused_id
        self.owners = corrected.owners.copy()
        self._patches: list[Patch] = []
        self._patch_owners: list[int] = []
        self._covered: dict[int, Extent] = {}
        self._verdicts: dict[int, Verdict] = {}

    def judge(self, name: int, verdict: Verdict) -> None:
        self._verdicts[name] = verdict
        self._unused_id = max(self._unused_id, name + 1)

    def new_object(self, verdict: Verdict) -> int:
        self.judge(name := self._unused_id, verdict)
        return name

    def move(self, fragments: np.ndarray | Sequence[int], name: int) -> None:
        """Give fragments to an object that has been judged."""
        self.owners[fragments] = name

    def cover(self, mask: np.ndarray, box: Box, sample: int, name: int, fragments: np.ndarray) -> None:
        """Give the voxels of `mask`, over `box`, to an object that has been judged. No voxel may be given twice.

        `fragments` are those in `box`. What is given is zeroed in them, so they can serve for the next mask too.
        """
        met, counts = np.unique(fragments[mask], return_counts=True)
        is_whole = (met > 0) & (counts == self._corrected.fragment_sizes[met])
        self.move(met[is_whole], name)
        parts = list(Patch.cut_from(mask & ~np.isin(fragments, met[is_whole]), box, sample))
        self._patches += parts
        self._patch_owners += [name] * len(parts)
        fragments[mask] = 0
        for fragment, count in zip(met[~is_whole].tolist(), counts[~is_whole].tolist(), strict=True):
            if fragment:
                before = self.extent(fragment)
                around = before.box
                if around & box == around:
                    around = box_around(fragments[around.within(box)] == fragment, around) or around
                self._covered[fragment] = Extent(sample=sample, box=around, size=before.size - count)

    def extent(self, fragment: int) -> Extent:
        if fragment in self._covered:
            return self._covered[fragment]
        sample, box = self._corrected.locate_fragments(np.array([fragment]))
        return Extent(sample=sample, box=box, size=int(self._corrected.fragment_sizes[fragment]))

    def finish(self, name: str) -> Edit:
        owners = np.concatenate([self.owners, np.array(self._patch_owners, np.uint32)])
        fragments = np.flatnonzero(np.isin(owners, list(self._verdicts)))
        return Edit(
            name=name,
            patches=tuple(self._patches),
            covered=self._covered,
            fragments=tuple(fragments.tolist()),
            owners=tuple(owners[fragments].tolist()),
            verdicts=self._verdicts,
        )


def merge(corrected: Corrected, names: Sequence[int]) -> Edit:
    """Make the objects one, which has the id of the first."""
    if len(set(names)) < 2:
        raise InputError("That is one object already. Click on two different ones.")
    if len({corrected.locate(name)[0] for name in names}) > 1:
        raise InputError("These objects are in different pictures. Only objects of one picture can be merged.")
    draft = Draft(corrected)
    draft.judge(names[0], Verdict.CORRECTED)
    draft.move(np.flatnonzero(np.isin(corrected.owners, names)), names[0])
    return draft.finish("merge")


def detach(corrected: Corrected, fragments: Sequence[int]) -> Edit:
    """Split an object along the faces of its fragments: these become a new one."""
    draft = Draft(corrected)
    for name in set(corrected.lut[list(fragments)].tolist()) - {0}:
        draft.judge(name, Verdict.CORRECTED)
    draft.move(list(fragments), draft.new_object(Verdict.CORRECTED))
    return draft.finish("split")


def delete(corrected: Corrected, names: Sequence[int]) -> Edit:
    return _judged(corrected, names, Verdict.DELETED, "delete")


def confirm(corrected: Corrected, names: Sequence[int]) -> Edit:
    """Say that the objects are right as they are."""
    return _judged(corrected, names, Verdict.CONFIRMED, "confirm")


def paint(corrected: Corrected, name: int | None, mask: np.ndarray, box: Box, sample: int, called: str = "") -> Edit:
    """Give the voxels of `mask`, over `box`, to an object: to a new one if `name` is None, and to none if it is 0."""
    if name and corrected.locate(name)[0] != sample:
        raise InputError("The selected object is in another picture. Select one in this picture, or paint a new one.")
    draft, fragments = Draft(corrected), np.array(corrected.fragments.read(box, sample))
    before = corrected.lut[fragments]
    mask = mask if name is None else mask & (before != name)
    if not mask.any():
        raise InputError("There is nothing to erase here." if name == 0 else "That changes nothing.")
    if name == 0:
        for trimmed in np.unique(before[mask]).tolist():
            draft.judge(trimmed, Verdict.CORRECTED)
    elif name:
        draft.judge(name, Verdict.CORRECTED)
    owner = name or draft.new_object(Verdict.DELETED if name == 0 else Verdict.CORRECTED)
    draft.cover(mask, box, sample, owner, fragments)
    return draft.finish(called or ("erase" if name == 0 else "paint"))


def stroke(corrected: Corrected, name: int | None, path: np.ndarray, radii: Sequence[float], sample: int) -> Edit:
    """`paint` with a round brush at each voxel of `path`, (n, axes). `radii` are in voxels, and 0 across the plane."""
    reach = [int(radius) for radius in radii]
    offsets = np.indices([2 * n + 1 for n in reach]).reshape(len(reach), -1).T - reach
    brush = offsets[((offsets / np.maximum(radii, 1)) ** 2).sum(1) <= 1]
    around = box_of_points(path).grow(reach)
    if around.size > _LARGEST_STROKE:
        raise InputError("That stroke is too long. Zoom in, and paint in shorter strokes.")
    mask, box = np.zeros(around.shape, bool), around & corrected.box
    for centre in np.unique(path, axis=0) - around.start:
        mask[tuple((brush + centre).T)] = True
    if not box.size:
        raise InputError("That is outside the objects. Paint on the image.")
    return paint(corrected, name, mask[box.within(around)], box, sample)


def set_filters(filters: Filters) -> Edit:
    if filters.largest is not None and filters.largest < filters.smallest:
        raise InputError("The largest size is below the smallest, which would hide every object. Change one of them.")
    return Edit(name="filter", filters=filters)


def set_teaching(is_on: bool) -> Edit:
    return Edit(name="teach" if is_on else "stop teaching", teaches=is_on)


def discard_all() -> Edit:
    return Edit(name="discard all corrections", starts_over=True)


def as_answer(edit: Edit | None, key: str) -> Edit:
    """`edit` as the answer to a proposal. Without one, the answer is no."""
    return (edit or Edit(name="answer no")).model_copy(update={"answers": key})


def _judged(corrected: Corrected, names: Sequence[int], verdict: Verdict, called: str) -> Edit:
    draft = Draft(corrected)
    for name in names:
        if not corrected.has(name):
            raise InputError(f"There is no object here to {called}. Click on one.")
        draft.judge(name, verdict)
    return draft.finish(called)
