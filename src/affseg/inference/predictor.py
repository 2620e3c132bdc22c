"""The interfaces between models and the watershed: `AffinityModel`, `Predictor` and `Prediction`. Does not load torch.

A new kind of model subclasses `LoadedModel` and `Predictor`, and implements their abstract methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.geometry import Box, Shape, nearest_offsets
from affseg.network.outputs import WATERSHED_INPUTS, OutputSpec, stored_outputs
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.settings.schema import Settings
from affseg.store.image import Image

if TYPE_CHECKING:
    import torch

    from affseg.inference.normalise import NormalisedImage
    from affseg.network.model import Model

#: The side of the pattern that breaks ties.
_JITTER_PERIOD = 61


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

    def within(self, box: Box) -> Prediction:
        """A crop that shares this prediction's memory."""
        inner = box.within(self.box)
        return replace(self, box=box, values=self.values[:, *inner], valid=self.valid[inner])


class Predictor(ABC):
    """One model on one image. Several threads may use it at once."""

    image: Image
    settings: Settings
    #: Along the image's axes. The nearest neighbours, at -1, come first.
    offsets: tuple[Shape, ...]
    #: All outputs that it can predict.
    outputs: OutputSpec
    is_resampled = False

    @abstractmethod
    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        """A prediction that holds at least the named `outputs`."""

    def predict_all(self, box: Box, sample: int, dtype: DTypeLike) -> np.ndarray:
        """Every output, (channels, *box.shape), as float32 in 0-1 or as uint8."""
        values = self.predict(box, sample, self.outputs.names).values
        return as_bytes(values) if np.dtype(dtype) == np.uint8 else values

    def domain_shift(self, samples: Sequence[int]) -> list[str]:
        """A warning for each way in which the `samples` are unlike the model's training data, if that is known."""
        return []


class AffinityModel(ABC):
    """A model of any kind: ours, another program's, or stored affinities. It is pickled for a cluster's workers."""

    #: Whether a block of constant raw is known to hold no object. In stored affinities it may be the inside of one.
    skips_blank_blocks = False

    @property
    @abstractmethod
    def identity(self) -> str:
        """A hash that changes whenever the outputs or the watershed settings would."""

    @abstractmethod
    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> Predictor:
        """Bind the model to `image`, quickly. Raises InputError for an image that it cannot read."""

    def for_image(self, image: Image, sample: int | None, monitor: Monitor) -> AffinityModel:
        """The model with all that it must first measure in `image`, or in one `sample`, so that no block does."""
        return self

    @property
    def own_model(self) -> Model | None:
        """The network that can be saved, exported and trained further, if it is one of ours."""
        return None

    @property
    def steps(self) -> int | None:
        """The number of training steps, if known."""
        return self.own_model.info.step if self.own_model else None

    @property
    def is_accelerated(self) -> bool:
        """Whether it is known to leave the CPU free while it predicts."""
        return self.own_model is not None and self.own_model.device.type != "cpu"


class LoadedModel(AffinityModel):
    """A model that reads raw images, and has watershed settings before it sees one."""

    settings: Settings

    @abstractmethod
    def adjusted(self, choices: Choices, device: torch.device | None = None) -> LoadedModel:
        """The same model with other watershed settings, or on another device."""

    def for_image(self, image: Image, sample: int | None, monitor: Monitor) -> LoadedModel:
        return self


class InputCache:
    """The normalised image of the last prediction, so that intensities are not measured again for new weights."""

    def __init__(self) -> None:
        #: At most one, by all that its scaling depends on.
        self.normalised: dict[object, NormalisedImage] = {}
        #: The samples of that image that have been compared with the training data.
        self.compared: set[int] = set()

    def get_predictor(self, model: AffinityModel, image: Image, sample: int, monitor: Monitor) -> Predictor:
        """The model's predictor for `image`. Domain shift is reported the first time that a `sample` is seen."""
        predictor = model.get_predictor(image, monitor, self)
        if sample not in self.compared:
            self.compared.add(sample)
            for warning in predictor.domain_shift([sample]):
                monitor.notice(warning)
        return predictor


class StoredPredictor(Predictor):
    """Reads an earlier prediction: `image` has the affinities, then the foreground, as floats in 0-1 or as bytes."""

    def __init__(self, image: Image, settings: Settings, offsets: Sequence[Sequence[int]] | None = None) -> None:
        self.image, self.settings = image, settings
        self.offsets = tuple(map(tuple, offsets or image.stored.attributes["offsets"]))
        names = image.stored.attributes.get("channel_names") or range(image.channels)
        self.outputs = stored_outputs(self.offsets, list(map(str, names)))

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        selected = self.outputs.select(outputs)
        is_selected = [output.head in selected.heads for output in self.outputs for _ in output.channel_names]
        stored = self.image.read(box, sample)[is_selected]
        values = np.nan_to_num(stored.astype(np.float32, copy=False), copy=False)
        # Outside a mask, and where the raw is NaN, only zeros were written.
        valid = np.asarray(values.any(0)) if is_prediction(self.image) else np.ones(box.shape, bool)
        if stored.dtype == np.uint8:
            values += jitter(box)
            values /= 255
        return Prediction(box, self.offsets, selected, np.clip(values, 0, 1, out=values), valid)


def attributes_of(offsets: Sequence[Shape], outputs: OutputSpec) -> dict[str, Any]:
    """The attributes that describe the channels of a stored prediction."""
    offsets = offsets if "affinities" in outputs.names else ()
    return {"offsets": [list(offset) for offset in offsets], "channel_names": list(outputs.channel_names)}


def is_prediction(image: Image) -> bool:
    """Whether `affseg predict` wrote this image, and all its channels are read."""
    offsets, names = (image.stored.attributes.get(key) for key in ("offsets", "channel_names"))
    if not (isinstance(offsets, list) and isinstance(names, list) and len(offsets) < len(names) == image.channels):
        return False
    ndim = len(image.shape)
    are_offsets = all(isinstance(o, list) and [type(n) for n in o] == [int] * ndim for o in offsets)
    nearest = list(map(list, nearest_offsets(ndim)))
    starts_with_nearest = nearest == offsets[:ndim] or nearest[1:] == offsets[:2]
    return are_offsets and starts_with_nearest and names[len(offsets)] == "foreground"


def scale_for_bytes(values: Any) -> Any:
    """Scale an array or tensor in 0-1, in place, so that a cast to uint8 gives the nearest of 0-255."""
    values *= 255
    values += 0.5
    return values


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Round (channels, *space) in 0-1 to uint8."""
    rounded = np.empty(values.shape, np.uint8)
    for channel, floats in zip(rounded, values, strict=True):
        channel[...] = scale_for_bytes(floats.copy())
    return rounded


def jitter(box: Box) -> np.ndarray:
    """Noise of less than half a grey level, (*box.shape), that is the same for a voxel in any box.

    A watershed crosses a plateau of equal values in the order of the array, which leaves streaks along its axes.
    """
    pattern = np.random.default_rng(0).random((_JITTER_PERIOD,) * len(box.shape), np.float32)
    indices = (np.arange(start, stop) % _JITTER_PERIOD for start, stop in zip(box.start, box.stop, strict=True))
    return (0.98 * (pattern - 0.5))[np.ix_(*indices)]
