"""What segmenting needs of a model, whether it is ours, somebody else's, or only its stored outputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from affseg.geometry import Box, Shape
from affseg.network.outputs import WATERSHED_INPUTS, OutputSpec
from affseg.progress import Monitor
from affseg.settings.schema import Settings
from affseg.store.image import Image


@dataclass(frozen=True)
class Prediction:
    """`values` is float32 (channels, *box.shape), in 0-1. `prediction[name]` is the channels of one output."""

    box: Box
    offsets: tuple[Shape, ...]
    outputs: OutputSpec
    values: np.ndarray
    valid: np.ndarray  #: (*box.shape), false where the raw is NaN or masked out

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[self.outputs.channels_of(name)]

    @property
    def affinities(self) -> np.ndarray:
        return self["affinities"]

    @property
    def foreground(self) -> np.ndarray:
        """(*box.shape), without a channel axis."""
        return self["foreground"][0]

    def within(self, box: Box) -> "Prediction":
        """A part of it, which shares its memory."""
        inner = box.within(self.box)
        return replace(self, box=box, values=self.values[:, *inner], valid=self.valid[inner])


class AffinitySource(Protocol):
    """One model on one image. Several threads may use it at once.

    Its `offsets` are along the image's axes, and start with the nearest neighbours, at -1.
    """

    @property
    def image(self) -> Image: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def offsets(self) -> tuple[Shape, ...]: ...

    @property
    def outputs(self) -> OutputSpec:
        """All outputs that it can predict."""

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        """A prediction that holds at least the named `outputs`."""


class AffinityModel(Protocol):
    """A model of any kind. It is pickled to reach the workers of a cluster."""

    @property
    def identity(self) -> str:
        """Changes whenever its outputs or its watershed settings would."""

    def source_for(self, image: Image, monitor: Monitor) -> AffinitySource:
        """Refuses an image that the model cannot read, and is quick."""


def attributes_of(offsets: Sequence[Shape], outputs: OutputSpec) -> dict[str, Any]:
    """The attributes that describe the channels of a stored prediction."""
    return {"offsets": [list(offset) for offset in offsets], "channel_names": list(outputs.channel_names)}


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
