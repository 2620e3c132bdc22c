"""What segmenting needs of a model, whether it is ours, somebody else's, or only its stored outputs."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from affseg.geometry import Box, Shape
from affseg.progress import Monitor
from affseg.settings.schema import Settings
from affseg.store.image import Image


@dataclass(frozen=True)
class Prediction:
    """`values` is float32 (channels, *box.shape), in 0-1: an affinity per offset, the foreground, and any others."""

    box: Box
    offsets: tuple[Shape, ...]
    values: np.ndarray
    valid: np.ndarray  #: (*box.shape), false where the raw is NaN or masked out

    @property
    def affinities(self) -> np.ndarray:
        return self.values[: len(self.offsets)]

    @property
    def foreground(self) -> np.ndarray:
        return self.values[len(self.offsets)]

    def within(self, box: Box) -> "Prediction":
        """A part of it, which shares its memory."""
        return Prediction(box, self.offsets, self.values[:, *box.within(self.box)], self.valid[box.within(self.box)])


class AffinitySource(Protocol):
    """One model on one image. Several threads may use it at once.

    Its `offsets` are along the image's axes, and start with the nearest neighbours, at -1. With `descriptors` it gives
    all that it has, and without them only the affinities and the foreground.
    """

    @property
    def image(self) -> Image: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def offsets(self) -> tuple[Shape, ...]: ...

    def channel_names(self, *, descriptors: bool) -> list[str]: ...

    def predict(self, box: Box, sample: int, *, descriptors: bool = False) -> Prediction: ...


class AffinityModel(Protocol):
    """A model of any kind. It is pickled to reach the workers of a cluster."""

    @property
    def identity(self) -> str:
        """Changes whenever its outputs or its watershed settings would."""

    def source_for(self, image: Image, monitor: Monitor) -> AffinitySource:
        """Refuses an image that the model cannot read, and is quick."""


def attributes_of(source: AffinitySource, *, descriptors: bool) -> dict[str, Any]:
    """What a stored prediction says about its channels."""
    names = source.channel_names(descriptors=descriptors)
    return {"offsets": [list(offset) for offset in source.offsets], "channel_names": names}


def scale_for_bytes(values: Any) -> Any:
    """Change an array or tensor in 0-1, in place, so that a cast to uint8 gives the nearest of 0-255."""
    values *= 255
    values += 0.5
    return values


def as_bytes(values: np.ndarray) -> np.ndarray:
    """(channels, *space) in 0-1, as 0-255."""
    rounded = np.empty(values.shape, np.uint8)
    for channel, floats in zip(rounded, values, strict=True):
        channel[...] = scale_for_bytes(floats.copy())
    return rounded
