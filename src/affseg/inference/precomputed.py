"""Segmenting without a network, from affinities or labels that were made elsewhere. Nothing here loads torch."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from affseg.annotation.pair import Pair
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box, nearest_offsets
from affseg.inference.affinity_format import (
    AffinityHints,
    ConvertingPredictor,
    describe_format,
    resolve_format,
    watershed_for,
)
from affseg.inference.identity import identity_of
from affseg.inference.normalise import measured_boxes
from affseg.inference.predictor import AffinityModel, InputCache, LoadedModel, Prediction, Predictor, is_prediction
from affseg.network.outputs import WATERSHED_INPUTS, watershed_inputs
from affseg.progress import Monitor
from affseg.settings.choices import Choices, apply
from affseg.settings.schema import Settings
from affseg.store.image import Image, Labels
from affseg.store.keys import key_of


@dataclass(frozen=True)
class PrecomputedAffinities(AffinityModel):
    """The image that this is applied to holds the affinities, or is the raw that the `separate` ones belong to.

    The user's `hints` overrule the array's attributes.
    """

    hints: AffinityHints
    choices: Choices
    separate: Image | None = None

    @property
    def identity(self) -> str:
        return key_of(self.hints, self.choices, self.separate and identity_of(self.separate))

    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> ConvertingPredictor:
        affinities = self.separate or image
        samples = [affinities.read(box, affinities.samples // 2) for box in measured_boxes(affinities)]
        hints = self.hints | AffinityHints.from_metadata(affinities.stored.attributes)
        affinity_format = resolve_format(hints, affinities.channels, samples, affinities.name, len(affinities.shape))
        if affinity_format.ndim > len(affinities.shape):
            raise InputError(
                f"The offsets are for 3D, but {affinities.name} is {affinities.describe()}. Correct them, or the axes."
            )
        settings = watershed_for(affinity_format, samples, self.choices)
        monitor.notice(describe_format(affinities.name, affinity_format, settings))
        reader = _Reader(affinities, _box_in_raw(affinities, image) if self.separate else image.box)
        return ConvertingPredictor(image, reader.read, affinity_format, settings)


def axes_for(image: Image, hints: AffinityHints) -> str | None:
    """Axes that give `image` a channel per offset; None if it has those. Many channels are misread as planes."""
    hints |= AffinityHints.from_metadata(image.stored.attributes)
    count = len(hints.channels)
    shape = image.stored.array.shape
    if image.channels >= count or image.source.axes or image.source.channels or len(shape) < 3:
        return None
    axis = next((axis for axis, length in enumerate(shape) if length in (count, count + 1)), 0)
    are_pictures = (len(shape), axis, len(hints.offsets[0]) if hints.offsets else 3) == (4, 1, 2)
    others = "syx" if are_pictures else "szyx"[1 - len(shape) :]
    return others[:axis] + "c" + others[axis:]


@dataclass(frozen=True)
class _Reader:
    affinities: Image
    #: The position of the affinities in the image. A network without padding leaves out a rim of it.
    box: Box

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        part = box & self.box
        valid = np.zeros(box.shape, bool)
        values = np.zeros((self.affinities.channels, *box.shape), self.affinities.dtype)
        if part.size:
            values[:, *part.within(box)] = stored = self.affinities.read(part.within(self.box), sample)
            # Our own predictions are all zeros outside their mask.
            valid[part.within(box)] = stored.any(0) if is_prediction(self.affinities) else np.isfinite(stored).all(0)
        return values, valid


def _box_in_raw(affinities: Image, raw: Image) -> Box:
    one_channel = Labels(
        affinities.stored, affinities.source.model_copy(update={"axes": affinities.axes, "channels": (0,)})
    )
    refusal = InputError(
        f"{affinities.name} ({affinities.describe()}) does not lie voxel for voxel on {raw.name} ({raw.describe()}). "
        "Under Data, choose the image that it was made from, or choose the affinities themselves."
    )
    try:
        box = PlacedLabels(one_channel, raw).box
    except InputError as error:
        raise refusal from error
    if box.shape != affinities.shape:
        raise refusal
    return box


class PrecomputedLabels(LoadedModel):
    """Objects that another program has found, as perfect affinities, so that they can be reviewed like any result."""

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self.settings = apply(Settings(), {"segment.seeds": "mutex", "segment.min_size": 0})

    @property
    def identity(self) -> str:
        return key_of("labels", identity_of(self._labels))

    def adjusted(self, choices: Choices, device: object = None) -> "PrecomputedLabels":
        """No watershed setting applies: the objects stay as they are."""
        return self

    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> Predictor:
        return _LabelPredictor(Pair(image, self._labels), self.settings)


class _LabelPredictor(Predictor):
    def __init__(self, pair: Pair, settings: Settings) -> None:
        self._pair = pair
        self.image = pair.raw
        self.settings = settings
        self.offsets = nearest_offsets(len(self.image.shape))
        self.outputs = watershed_inputs(self.offsets)

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        context = box.grow(1)
        ids = self._pair.read_codes(context, sample)
        own = ids[box.within(context)]
        is_same = [own == ids[box.shift(offset).within(context)] for offset in self.offsets]
        is_object = own > 0
        values = (np.stack([*is_same, is_object]) & is_object).astype(np.float32)
        return Prediction(box, self.offsets, self.outputs, values, np.ones(box.shape, bool))
