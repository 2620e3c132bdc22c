"""The outputs of a network, declared once: their names, channels, heads and activations. Does not load torch.

The network, the losses, snapshots, prediction, export and weight transfer all follow `declare_outputs`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from affseg.errors import InputError
from affseg.geometry import Shape
from affseg.settings.schema import PretrainingObjective, Settings

#: The outputs that the watershed reads. A model that has learned from dots alone has not trained them.
WATERSHED_INPUTS = ("affinities", "foreground")
_EMBEDDING_SIZE = 16
#: A stored channel is named "output: channel", or "output" alone. These outputs have another prefix on disk.
_NAME_OF_PREFIX = {"shape": "descriptors", "class": "classes"}

CANNOT_SEGMENT = (
    "This model has learned from dots alone, so it counts objects but cannot outline them. "
    "Count with it ('affseg count'), or label a few objects in its project and train again."
)
CANNOT_COUNT = (
    "This model has not learned from dots, so it has no density to count by. Train one on dots (--dots), "
    "or segment with this one: 'affseg measure' then gives a row for each object."
)


@dataclass(frozen=True)
class Head:
    """A pointwise convolution on the U-Net's last features, which computes one or more outputs."""

    layer: str  #: its prefix in the state_dict: "side_heads.NAME" for all but the two below
    activation: Literal["sigmoid", "softmax"] | None = "sigmoid"
    #: Whether it stays on the stem's coarse grid. Such a head is upsampled when predicted, and is not exported.
    is_pooled: bool = False
    #: The logit that it gives before any training.
    initial_bias: float = 0.0


BOUNDARY_HEAD = Head("boundary_head")
DESCRIPTOR_HEAD = Head("descriptor_head", is_pooled=True)
CLASS_HEAD = Head("side_heads.classes", "softmax")
DENSITY_HEAD = Head("side_heads.density", initial_bias=-3.0)


@dataclass(frozen=True)
class Output:
    """A named group of channels."""

    name: str
    channel_names: tuple[str, ...]  #: as a stored prediction spells them
    head: Head
    description: str = ""  #: of one channel, for the model card
    offsets: tuple[Shape, ...] = ()  #: one per channel, if the channels are affinities
    #: An untrained output keeps its place in the state_dict, but is neither predicted nor transferred.
    is_trained: bool = True


class OutputSpec:
    """Outputs in the order of their channels."""

    def __init__(self, outputs: Iterable[Output]) -> None:
        self._outputs = tuple(outputs)
        self.names = tuple(output.name for output in self)
        self.channel_names = [name for output in self for name in output.channel_names]
        self.channels = len(self.channel_names)
        self.heads = tuple(dict.fromkeys(output.head for output in self))

    def __iter__(self) -> Iterator[Output]:
        return iter(self._outputs)

    def __getitem__(self, name: str) -> Output:
        if name not in self.names:
            raise KeyError(f"There is no output {name!r}, only {', '.join(self.names)}.")
        return self._outputs[self.names.index(name)]

    def channels_of(self, name: str) -> slice:
        """The position of an output along the channel axis."""
        count = len(self[name].channel_names)
        start = sum(len(output.channel_names) for output in self._outputs[: self.names.index(name)])
        return slice(start, start + count)

    def of_head(self, head: Head) -> OutputSpec:
        return OutputSpec(output for output in self if output.head == head)

    def select(self, names: Collection[str]) -> OutputSpec:
        """The named outputs, and any that share a head with one of them."""
        if "density" in self.names and "affinities" in {*names} - {*self.names}:
            raise InputError(CANNOT_SEGMENT)
        heads = {self[name].head for name in names}
        return OutputSpec(output for output in self if output.head in heads)

    def trained(self) -> OutputSpec:
        return OutputSpec(output for output in self if output.is_trained)


def declare_outputs(
    settings: Settings,
    channels: int = 1,
    classes: Sequence[str] = (),
    pretraining: PretrainingObjective | None = None,
    *,
    counts: bool = False,
    segments: bool = True,
) -> OutputSpec:
    """The outputs of a network for images of so many `channels`. Their order is stored, so new ones go last.

    One that `counts` learns from dots, and one that `segments` from labelled objects.
    """
    is_supervised = pretraining in (None, "simulated")
    has_labels = is_supervised and segments
    outputs = [*watershed_inputs(settings.offsets, is_trained=has_labels)]

    names = tuple(f"shape: {name}" for name in descriptor_names(settings.ndim))
    has_descriptors = has_labels and settings.targets.descriptor_weight > 0
    outputs.append(Output("descriptors", names, DESCRIPTOR_HEAD, is_trained=has_descriptors))
    if classes and is_supervised:
        names = tuple(f"class: {name}" for name in classes)
        outputs.append(Output("classes", names, CLASS_HEAD, "chance of this class", is_trained=segments))
    if pretraining == "contrastive":
        names = tuple(f"embedding: {n}" for n in range(_EMBEDDING_SIZE))
        outputs.append(Output("embedding", names, Head("side_heads.embedding", activation=None)))
    if pretraining == "denoising":
        names = tuple(f"noise: {n}" for n in range(channels))
        outputs.append(Output("noise", names, Head("side_heads.noise", activation=None)))
    if counts:
        outputs.append(Output("density", ("density",), DENSITY_HEAD, "density, with a peak on each object to count"))
    return OutputSpec(outputs)


def watershed_inputs(offsets: Sequence[Shape], *, is_trained: bool = True) -> OutputSpec:
    """An affinity for each offset, then the foreground."""
    names = tuple(f"affinity {offset}" for offset in offsets)
    affinities = Output("affinities", names, BOUNDARY_HEAD, "affinity", tuple(offsets), is_trained)
    foreground = Output("foreground", ("foreground",), BOUNDARY_HEAD, "chance of lying in an object", (), is_trained)
    return OutputSpec([affinities, foreground])


def stored_outputs(offsets: Sequence[Shape], channel_names: Sequence[str]) -> OutputSpec:
    """The outputs of a stored prediction, read back from its attributes."""
    first = watershed_inputs(offsets)
    outputs = [*first]
    for prefix, names in itertools.groupby(channel_names[first.channels :], lambda name: name.partition(": ")[0]):
        name = _NAME_OF_PREFIX.get(prefix, prefix)
        outputs.append(Output(name, tuple(names), Head(f"side_heads.{name}")))
    return OutputSpec(outputs)


def descriptor_names(ndim: int) -> list[str]:
    """The channels of `ops.descriptors.shape_descriptors`."""
    axes = "zyx"[-ndim:]
    pairs = [a + b for a, b in itertools.combinations(axes, 2)]
    return [*(f"offset {a}" for a in axes), *(f"variance {a}" for a in axes), *(f"pearson {p}" for p in pairs), "size"]
