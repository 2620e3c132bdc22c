"""Filling the holes of objects, a block at a time."""

import numpy as np
import scipy

from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.errors import InputError
from affseg.ops.labels import find_holes
from affseg.progress import NO_MONITOR, Monitor

_BLOCK = {2: (2048, 2048), 3: (64, 256, 256)}
#: A hole that reaches further than this beyond the block in which it starts is left as it is.
_MARGIN = {2: (256, 256), 3: (16, 48, 48)}


def fill_holes(corrected: Corrected, monitor: Monitor = NO_MONITOR) -> Edit:
    """Assign the background that one object encloses to that object.

    Where planes are segmented one by one, a hole need be enclosed only within its plane.
    """
    structure = scipy.ndimage.generate_binary_structure(corrected.ndim, 1)
    margin = _MARGIN[corrected.ndim]
    if corrected.ndim == 3 and corrected.segmentation.settings.has_flat_fragments:
        structure[0] = structure[2] = False
        margin = (0, *margin[1:])
    members = np.flatnonzero(corrected.lut)
    blocks = corrected.tiles_of(members, _BLOCK[corrected.ndim])
    draft = Draft(corrected)
    for done, (sample, block) in enumerate(blocks):
        monitor.progress("Filling holes", done, len(blocks))
        context = block.grow(margin) & corrected.box
        fragments = np.array(corrected.fragments.read(context, sample))
        for owner, mask, part in find_holes(corrected.lut[fragments], structure):
            box = part.shift(context.start)
            if block.contains(box.start):
                verdict = corrected.verdicts.get(owner)
                draft.set_verdict(owner, verdict if verdict in APPROVED else Verdict.KEPT)
                draft.cover(mask, box, sample, owner, fragments[part.slices])
    edit = draft.finish("fill holes")
    if not edit.verdicts:
        raise InputError("There are no holes to fill.")
    return edit
