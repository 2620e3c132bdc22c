"""Noticing an image that was given in the place of labels."""

import numpy as np

from affseg.geometry import Box
from affseg.progress import Monitor
from affseg.store.image import Labels

#: Among objects that fill an image, ids change this often only if they are two pixels wide.
_CHANGING = 0.4
_MIN_PAIRS = 200


def warn_if_intensities(labels: Labels, monitor: Monitor) -> None:
    """Judge by the middle of the first sample, in which ids should mostly be those of their neighbours."""
    middle = Box.around(labels.box.centre, (1, 256, 256)[-len(labels.shape) :]) & labels.box
    values = labels.read(middle)
    left, right = values[..., :-1], values[..., 1:]
    changes = (left != right)[(left > 0) & (right > 0)]
    if len(changes) >= _MIN_PAIRS and np.mean(changes) > _CHANGING:
        monitor.notice(
            f"{labels.name} looks like an image and not like labels: its values change from pixel to pixel. "
            "Check that the raw and the labels have not changed places."
        )
