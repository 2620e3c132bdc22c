"""Labels that only say object or background."""

import numpy as np

from affseg.annotation.placement import Placed
from affseg.store.components import MAX_VOXELS
from affseg.store.image import Labels
from affseg.store.zarr_write import default_chunks


def can_split(labels: Labels) -> bool:
    """Whether `labels` hold 0 and one other value, and are small enough to be split into connected pieces."""
    if labels.source.components or labels.box.size > MAX_VOXELS:
        return False
    seen: set[float] = set()
    for samples, box in Placed(labels, labels).occupied():
        for part in (labels.read(tile, s) for s in samples for tile in box.tiles(default_chunks(len(box.shape)))):
            seen.update(np.unique(part[part != 0])[:2].tolist())
            if len(seen) > 1:
                return False
    return any(value > 0 and float(value).is_integer() for value in seen)


def split_into_pieces(mask: Labels) -> Labels:
    """Each connected piece as an object of its own. A project remembers this, and splits the file again."""
    return Labels(mask.stored, mask.source.model_copy(update={"components": True}))
