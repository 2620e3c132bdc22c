"""Filling the holes of objects, a block at a time."""

from collections.abc import Iterator

import numpy as np
import scipy

from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor

_BLOCK = {2: (2048, 2048), 3: (64, 256, 256)}
#: A hole that reaches further than this beyond the block in which it starts is left as it is.
_MARGIN = {2: (256, 256), 3: (16, 48, 48)}


def fill_holes(corrected: Corrected, name: int | None = None, monitor: Monitor = NO_MONITOR) -> Edit:
    """Give the background that one object encloses to that object: for the object `name`, or for all.

    Where planes are segmented one by one, a hole need be enclosed only within its plane.
    """
    ndim, draft = len(corrected.box.shape), Draft(corrected)
    structure = scipy.ndimage.generate_binary_structure(ndim, 1)
    margin = _MARGIN[ndim]
    if ndim == 3 and corrected.segmentation.settings.has_flat_fragments:
        structure[0] = structure[2] = False
        margin = (0, *margin[1:])
    blocks = corrected.tiles_of(corrected.members(name) if name else np.flatnonzero(corrected.lut), _BLOCK[ndim])
    is_any = False
    for done, (sample, block) in enumerate(blocks):
        monitor.progress("Filling holes", done, len(blocks))
        context = block.grow(margin) & corrected.box
        fragments = np.array(corrected.fragments.read(context, sample))
        for owner, mask, part in _holes(corrected.lut[fragments], structure):
            box = part.shift(context.start)
            if name in (None, owner) and (Box.at(box.start, (1,) * ndim) & block).size:
                verdict = corrected.verdicts.get(owner)
                draft.judge(owner, Verdict.CORRECTED if name else verdict if verdict in APPROVED else Verdict.KEPT)
                draft.cover(mask, box, sample, owner, fragments[part.slices])
                is_any = True
    if not is_any:
        raise InputError("There are no holes to fill.")
    return draft.finish("fill holes")


def _holes(objects: np.ndarray, structure: np.ndarray) -> Iterator[tuple[int, np.ndarray, Box]]:
    """Each piece of background that touches one object and no face of the array: that object, its mask and its box."""
    pieces, whole = scipy.ndimage.label(objects == 0, structure)[0], Box.of_shape(objects.shape)
    reach = [int(np.take(structure, 0, axis).any()) for axis in range(objects.ndim)]
    for number, slices in enumerate(scipy.ndimage.find_objects(pieces), 1):
        box = Box.of_slices(slices, objects.shape)
        if (around := box.grow(reach)) & whole == around:
            mask = pieces[around.slices] == number
            walls = objects[around.slices][scipy.ndimage.binary_dilation(mask, structure) & ~mask]
            if walls.min() == walls.max():
                yield int(walls[0]), mask[box.within(around)], box
