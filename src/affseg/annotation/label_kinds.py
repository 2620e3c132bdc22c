"""Label images that hold no instance labels: binary masks, and raw images that were passed by mistake."""

import numpy as np

from affseg.annotation.placement import PlacedLabels
from affseg.geometry import Box, with_z
from affseg.progress import Monitor
from affseg.store.image import Labels
from affseg.store.lazy import MAX_COMPONENT_VOXELS
from affseg.store.zarr_write import default_chunks

#: Among objects that fill an image, ids change this often only if they are two pixels wide.
_MAX_CHANGE_RATE = 0.4
_MIN_PAIRS = 200


def can_split(labels: Labels) -> bool:
    """Whether `labels` hold 0 and one other value, and are small enough to be split into connected pieces."""
    if labels.source.components or labels.box.size > MAX_COMPONENT_VOXELS:
        return False
    seen: set[float] = set()
    for samples, box in PlacedLabels(labels, labels).occupied():
        for part in (labels.read(tile, s) for s in samples for tile in box.tiles(default_chunks(len(box.shape)))):
            seen.update(np.unique(part[part != 0])[:2].tolist())
            if len(seen) > 1:
                return False
    return any(value > 0 and float(value).is_integer() for value in seen)


def split_into_pieces(mask: Labels) -> Labels:
    """The connected components of `mask` as objects. A project remembers this, and splits the file again."""
    return Labels(mask.stored, mask.source.model_copy(update={"components": True}))


def warn_if_intensities(labels: Labels, monitor: Monitor) -> None:
    """Warn if `labels` look like a raw image: in the middle of the first sample, most neighbours differ."""
    middle = Box.around(labels.box.centre, with_z((256, 256), len(labels.shape), z=1)) & labels.box
    values = labels.read(middle)
    left, right = values[..., :-1], values[..., 1:]
    changes = (left != right)[(left > 0) & (right > 0)]
    if len(changes) >= _MIN_PAIRS and np.mean(changes) > _MAX_CHANGE_RATE:
        monitor.notice(
            f"{labels.name} looks like an image and not like labels: its values change from pixel to pixel. "
            "Check that the raw and the labels have not changed places."
        )
