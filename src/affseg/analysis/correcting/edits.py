"""The gestures that need no affinities. Each computes one `Edit` from the current state, and changes nothing."""

from collections.abc import Sequence

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit, Filters, Verdict
from affseg.analysis.correcting.patches import Extent, Patch, box_of_points
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.ops.labels import box_around

_MAX_STROKE_VOXELS = 2**24


class Draft:
    """Builds an `Edit`. Whole fragments are moved in the LUT; only parts of fragments need a patch."""

    def __init__(self, corrected: Corrected) -> None:
        self._corrected = corrected
        self._unused_id = corrected.unused_id
        self.owners = corrected.owners.copy()
        self._patches: list[Patch] = []
        self._patch_owners: list[int] = []
        self._covered: dict[int, Extent] = {}
        self._verdicts: dict[int, Verdict] = {}

    def set_verdict(self, label: int, verdict: Verdict) -> None:
        self._verdicts[label] = verdict
        self._unused_id = max(self._unused_id, label + 1)

    def new_object(self, verdict: Verdict) -> int:
        label = self._unused_id
        self.set_verdict(label, verdict)
        return label

    def move(self, fragments: np.ndarray | Sequence[int], label: int) -> None:
        """Assign fragments to an object that has a verdict."""
        self.owners[fragments] = label

    def cover(self, mask: np.ndarray, box: Box, sample: int, label: int, fragments: np.ndarray) -> None:
        """Assign the voxels of `mask`, over `box`, to an object that has a verdict. No voxel may be assigned twice.

        `fragments` are those in `box`. Assigned voxels are zeroed in them, so they can serve for the next mask too.
        """
        touched, counts = np.unique(fragments[mask], return_counts=True)
        is_whole = (touched > 0) & (counts == self._corrected.fragment_sizes[touched])
        self.move(touched[is_whole], label)
        parts = list(Patch.cut_from(mask & ~np.isin(fragments, touched[is_whole]), box, sample))
        self._patches += parts
        self._patch_owners += [label] * len(parts)
        fragments[mask] = 0
        for fragment, count in zip(touched[~is_whole].tolist(), counts[~is_whole].tolist(), strict=True):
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


def merge(corrected: Corrected, labels: Sequence[int]) -> Edit:
    """Merge objects into one, which has the id of the first."""
    if len(set(labels)) < 2:
        raise InputError("That is one object already. Click on two different ones.")
    if len({corrected.locate(label)[0] for label in labels}) > 1:
        raise InputError("These objects are in different pictures. Only objects of one picture can be merged.")
    draft = Draft(corrected)
    draft.set_verdict(labels[0], Verdict.CORRECTED)
    draft.move(np.flatnonzero(np.isin(corrected.owners, labels)), labels[0])
    return draft.finish("merge")


def detach(corrected: Corrected, fragments: Sequence[int]) -> Edit:
    """Split an object along the faces of its fragments: `fragments` become a new object."""
    draft = Draft(corrected)
    for label in set(corrected.lut[list(fragments)].tolist()) - {0}:
        draft.set_verdict(label, Verdict.CORRECTED)
    draft.move(list(fragments), draft.new_object(Verdict.CORRECTED))
    return draft.finish("split")


def delete(corrected: Corrected, labels: Sequence[int]) -> Edit:
    draft = Draft(corrected)
    for label in labels:
        if not corrected.has(label):
            raise InputError("There is no object here to delete. Click on one.")
        draft.set_verdict(label, Verdict.DELETED)
    return draft.finish("delete")


def paint(corrected: Corrected, label: int | None, mask: np.ndarray, box: Box, sample: int, title: str = "") -> Edit:
    """Assign the voxels of `mask`, over `box`, to an object: a new one if `label` is None, and none if it is 0."""
    if label and corrected.locate(label)[0] != sample:
        raise InputError("The selected object is in another picture. Select one in this picture, or paint a new one.")
    is_erasing = label == 0
    fragments = np.array(corrected.fragments.read(box, sample))
    before = corrected.lut[fragments]
    mask = mask if label is None else mask & (before != label)
    if not mask.any():
        raise InputError("There is nothing to erase here." if is_erasing else "That changes nothing.")
    draft = Draft(corrected)
    if is_erasing:
        for trimmed in np.unique(before[mask]).tolist():
            draft.set_verdict(trimmed, Verdict.CORRECTED)
    elif label:
        draft.set_verdict(label, Verdict.CORRECTED)
    owner = label or draft.new_object(Verdict.DELETED if is_erasing else Verdict.CORRECTED)
    draft.cover(mask, box, sample, owner, fragments)
    return draft.finish(title or ("erase" if is_erasing else "paint"))


def stroke(corrected: Corrected, label: int | None, path: np.ndarray, radii: Sequence[float], sample: int) -> Edit:
    """`paint` along `path`, as in `stroke_mask`."""
    return paint(corrected, label, *stroke_mask(path, radii, corrected.box), sample)


def stroke_mask(path: np.ndarray, radii: Sequence[float], bounds: Box) -> tuple[np.ndarray, Box]:
    """The voxels within `bounds` under a round brush at each voxel of `path`, (n, axes): a mask, and its box.

    `radii` are in voxels, and 0 across the plane.
    """
    reach = [int(radius) for radius in radii]
    offsets = np.indices([2 * n + 1 for n in reach]).reshape(len(reach), -1).T - reach
    brush = offsets[((offsets / np.maximum(radii, 1)) ** 2).sum(1) <= 1]
    around = box_of_points(path).grow(reach)
    if around.size > _MAX_STROKE_VOXELS:
        raise InputError("That stroke is too long. Zoom in, and paint in shorter strokes.")
    mask = np.zeros(around.shape, bool)
    for centre in np.unique(path, axis=0) - around.start:
        mask[tuple((brush + centre).T)] = True
    if not (box := around & bounds).size:
        raise InputError("That is outside the image. Paint on it.")
    return mask[box.within(around)], box


def set_filters(filters: Filters) -> Edit:
    if filters.largest is not None and filters.largest < filters.smallest:
        raise InputError("The largest size is below the smallest, which would hide every object. Change one of them.")
    return Edit(name="filter", filters=filters)


def discard_all() -> Edit:
    return Edit(name="discard all corrections", starts_over=True)


def answer(key: str) -> Edit:
    """Note that the proposal with this `key` has been answered, so that it is not made again."""
    return Edit(name="answer", answers=key)
