"""Affinities that were predicted earlier, as a source to segment from."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from affseg.geometry import Box, Shape
from affseg.inference.source import Prediction
from affseg.network.outputs import WATERSHED_INPUTS, stored_outputs
from affseg.settings.schema import Settings
from affseg.store.image import Image

#: The side of the pattern that breaks ties.
_PERIOD = 61


class StoredOutputs:
    """`image` has an affinity for each of the `offsets`, then the foreground: floats in 0-1, or bytes."""

    def __init__(self, image: Image, settings: Settings, offsets: Sequence[Sequence[int]] | None = None) -> None:
        self.image, self.settings = image, settings
        self.offsets: tuple[Shape, ...] = tuple(map(tuple, offsets or image.stored.attributes["offsets"]))
        names = image.stored.attributes.get("channel_names") or range(image.channels)
        self.outputs = stored_outputs(self.offsets, list(map(str, names)))

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        selected = self.outputs.select(outputs)
        heads = [output.head for output in self.outputs for _ in output.channel_names]
        stored = self.image.read(box, sample)[[n for n, head in enumerate(heads) if head in selected.heads]]
        values = np.nan_to_num(stored.astype(np.float32, copy=False), copy=False)
        # Outside a mask, and where the raw is NaN, all that was written is zeros.
        valid = np.asarray(values.any(0)) if is_prediction(self.image) else np.ones(box.shape, bool)
        if stored.dtype == np.uint8:
            values += jitter(box)
            values /= 255
        return Prediction(box, self.offsets, selected, np.clip(values, 0, 1, out=values), valid)


def is_prediction(image: Image) -> bool:
    """Whether `affseg predict` wrote this image, and all its channels are read."""
    offsets, names = (image.stored.attributes.get(key) for key in ("offsets", "channel_names"))
    if not (isinstance(offsets, list) and isinstance(names, list) and len(offsets) < len(names) == image.channels):
        return False
    ndim = len(image.shape)
    are_offsets = all(isinstance(o, list) and [type(n) for n in o] == [int] * ndim for o in offsets)
    nearest = (-np.eye(ndim, dtype=int)).tolist()
    return (
        are_offsets
        and names[len(offsets)] == "foreground"
        and (nearest == offsets[:ndim] or nearest[1:] == offsets[:2])
    )


def jitter(box: Box) -> np.ndarray:
    """Less than half a grey level, and the same for a voxel in any box.

    A watershed crosses a plateau of equal values in the order of the array, which leaves streaks along its axes.
    """
    period = (_PERIOD,) * len(box.shape)
    pattern = np.random.default_rng(0).random(math.prod(period), np.float32).reshape(period)
    return (0.98 * (pattern - 0.5))[
        np.ix_(*(np.arange(a, b) % _PERIOD for a, b in zip(box.start, box.stop, strict=True)))
    ]
