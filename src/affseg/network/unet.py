"""A residual U-Net for two or three spatial axes, with one head for each kind of output."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from affseg.geometry import Box, Shape
from affseg.network.outputs import BOUNDARY_HEAD, DESCRIPTOR_HEAD, Head, OutputSpec, declare_outputs
from affseg.settings import layout
from affseg.settings.schema import Settings

#: Normalised raw lies mostly in 0-1, and is moved to about unit variance around zero.
_RAW_CENTRE, _RAW_GAIN = 0.4, 2.5
#: The initial gains: one that makes up for a ReLU, and a smaller one that starts a residual block near the identity.
_RELU_GAIN, _BRANCH_GAIN = 1.5, 0.7


@dataclass(frozen=True)
class OutputTensors:
    """Logits, targets or loss weights by output name, each (batch, channels, *space).

    Outputs that share a head are views of one tensor, so that one kernel call serves them all.
    """

    spec: OutputSpec
    heads: dict[Head, Tensor] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [output.name for output in self.spec if output.head in self.heads]

    def __getitem__(self, name: str) -> Tensor:
        head = self.spec[name].head
        shared = self.spec.of_head(head)
        if shared.names == (name,):
            return self.heads[head]
        return self.heads[head][:, shared.channels_of(name)]

    def __setitem__(self, name: str, values: Tensor) -> None:
        head = self.spec[name].head
        shared = self.spec.of_head(head)
        if shared.names == (name,):
            self.heads[head] = values
            return
        if head not in self.heads:
            self.heads[head] = torch.empty(len(values), shared.channels, *values.shape[2:], device=values.device)
        self[name].copy_(values)

    def map(self, function: Callable[[Tensor], Tensor]) -> OutputTensors:
        return OutputTensors(self.spec, {head: function(values) for head, values in self.heads.items()})

    def activate_(self) -> OutputTensors:
        """Turn logits into probabilities, in place."""
        for head, logits in self.heads.items():
            if head.activation == "sigmoid":
                self.heads[head] = logits.sigmoid_()
            elif head.activation == "softmax":
                self.heads[head] = logits.softmax(1)
        return self


class UNet(nn.Module):
    """Maps (batch, channels, *space) to logits. Every side of the input is a multiple of `layout.stride`.

    It is the kernels that are normalised, and never the features. An output therefore depends on nothing beyond
    `layout.halo`, so tiles fit together exactly, and small batches and averaged weights work as well as any.
    """

    def __init__(self, settings: Settings, channels: int, outputs: OutputSpec) -> None:
        super().__init__()
        self.outputs = outputs
        network, ndim = settings.network, settings.ndim
        widths = layout.widths(network)
        transitions = list(zip(widths, widths[1:], network.pooling, strict=False))
        reach = tuple(size // 2 for size in network.kernels[0])
        self._architecture = network
        # A kernel that sums to zero could not see how bright the raw is.
        self.stem = _Conv(channels, widths[0], layout.stem_kernel(network), network.stem, reach, centred=False)
        kernels = [layout.block_kernels(network, level) for level in range(network.depth)]
        self.encoder = nn.ModuleList(map(_Residual, widths, kernels))
        self.down = nn.ModuleList(_Conv(fine, coarse, f, f, (0,) * ndim) for fine, coarse, f in transitions)
        transposed = nn.ConvTranspose2d if ndim == 2 else nn.ConvTranspose3d
        self.up = nn.ModuleList(transposed(coarse, fine, f, f) for fine, coarse, f in transitions)  # type: ignore[arg-type]
        self.decoder = nn.ModuleList(map(_Residual, widths[:-1], kernels))
        pointwise = nn.Conv2d if ndim == 2 else nn.Conv3d
        heads = {}
        for head in outputs.heads:
            voxels = 1 if head.is_pooled else math.prod(network.stem)
            heads[head.layer] = pointwise(widths[0], outputs.of_head(head).channels * voxels, 1)
        # Weights are initialised in the order of these attributes.
        self.boundary_head = heads.pop(BOUNDARY_HEAD.layer)
        self.descriptor_head = heads.pop(DESCRIPTOR_HEAD.layer)
        self.side_heads = nn.ModuleDict({name.removeprefix("side_heads."): layer for name, layer in heads.items()})

    def forward(self, raw: Tensor, outputs: Collection[str], keep: Box | None = None) -> OutputTensors:
        """The logits of the named `outputs`. Other heads are not computed.

        With `keep`, a box of the input on the stem's grid, only that part is computed.
        """
        return self.logits(self.features(raw, keep), outputs)

    def logits(self, features: Tensor, outputs: Collection[str]) -> OutputTensors:
        """The logits of the named `outputs`, from any part of the last `features`."""
        logits = OutputTensors(self.outputs)
        for head in self.outputs.select(outputs).heads:
            values = self.get_submodule(head.layer)(features)
            logits.heads[head] = values if head.is_pooled else _channels_to_space(values, self._architecture.stem)
        return logits

    def features(self, raw: Tensor, keep: Box | None = None) -> Tensor:
        """The last features, which all heads read: (batch, width, *space), pooled as the stem is."""
        *skips, features = self.encode(raw)
        if keep:
            return self._decode(features, skips, 0, pooled_box(keep, self._architecture.stem))
        # Nothing here depends on the size of the input, so a trace of it holds for any size.
        for level in reversed(range(len(skips))):
            features = self.decoder[level](self.up[level](features).add_(skips[level]))
        return features

    def encode(self, raw: Tensor) -> list[Tensor]:
        """The encoder's maps, (batch, width, *pooled space), of each level from the finest on."""
        levels = [self.encoder[0](self.stem((raw - _RAW_CENTRE) * _RAW_GAIN).relu_())]
        for down, block in zip(self.down, self.encoder[1:], strict=True):
            levels.append(block(down(levels[-1]).relu_()))
        return levels

    def at_full_size(self, head: Head, values: Tensor) -> Tensor:
        """Upsample the `values` of a pooled head to the input's grid. Those of other heads are on it already."""
        return (
            functional.interpolate(values.contiguous(), scale_factor=self._architecture.stem)
            if head.is_pooled
            else values
        )

    def _decode(self, deepest: Tensor, skips: list[Tensor], level: int, wanted: Box) -> Tensor:
        """The `wanted` box of the decoder's features at a level, made from no more than it depends on."""
        if level == len(skips):
            return deepest[:, :, *wanted.slices]
        skip = skips[level]
        factors = self._architecture.pooling[level]
        needed = wanted.grow(layout.block_reach(self._architecture, level)).snap(factors) & Box.of_shape(skip.shape[2:])
        coarser = self._decode(deepest, skips, level + 1, pooled_box(needed, factors))
        features = self.decoder[level](self.up[level](coarser).add_(skip[:, :, *needed.slices]))
        return features[:, :, *wanted.within(needed)]

    def hidden_kernels(self) -> list[nn.Parameter]:
        """The kernels of the convolutions between the stem and the heads."""
        body = (self.encoder, self.down, self.up, self.decoder)
        return [weight for layers in body for weight in layers.parameters() if weight.ndim > 1]

    def freeze_encoder(self) -> None:
        for layers in (self.stem, self.encoder, self.down):
            layers.requires_grad_(False)


def build(settings: Settings, channels: int, outputs: OutputSpec | None = None) -> UNet:
    """A network with shapes but no weights yet, made without touching torch's global generator."""
    with torch.device("meta"):
        return UNet(settings, channels, outputs or declare_outputs(settings))


def initialised(settings: Settings, channels: int, outputs: OutputSpec | None = None) -> UNet:
    """A network on the CPU, with initial weights that depend on the seed alone."""
    network = build(settings, channels, outputs)
    generator = torch.Generator().manual_seed(settings.training.seed)
    # Not `to_empty`, which takes a second to import sympy.
    network.load_state_dict({name: torch.empty(t.shape) for name, t in network.state_dict().items()}, assign=True)
    for name, parameter in network.named_parameters():
        if name.endswith("weight"):
            nn.init.kaiming_uniform_(parameter, a=math.sqrt(5), generator=generator)
        elif name.endswith("gain"):
            nn.init.constant_(parameter, _BRANCH_GAIN if name.endswith("second.gain") else _RELU_GAIN)
        else:
            nn.init.zeros_(parameter)
    for head in network.outputs.heads:
        nn.init.constant_(network.get_parameter(f"{head.layer}.bias"), head.initial_bias)
    _start_without_checkerboard(network, math.prod(settings.network.stem))
    return network


@torch.no_grad()
def _start_without_checkerboard(network: UNet, pooled: int) -> None:
    """Give all voxels that one coarser voxel is spread over the same initial weights (Aitken et al. 2017)."""
    head = network.boundary_head.get_parameter("weight")
    head.copy_(head[::pooled].repeat_interleave(pooled, dim=0))
    for layer in network.up:
        kernels = layer.get_parameter("weight").flatten(2)
        kernels.copy_(kernels[..., :1].clone())


def with_plain_convolutions(network: UNet) -> UNet:
    """An equivalent copy on the CPU that has only torch's own layers, for other programs to run."""
    plain = copy.deepcopy(network)
    for name, layer in network.named_modules():
        if isinstance(layer, _Conv):
            plain.set_submodule(name, layer.plain())
    return plain.to("cpu", memory_format=torch.contiguous_format).requires_grad_(False)  # type: ignore[call-overload]


def count_parameters(settings: Settings, channels: int) -> int:
    return sum(parameter.numel() for parameter in build(settings, channels).parameters())


def standardised(weight: Tensor, gain: Tensor, *, centred: bool) -> Tensor:
    """`weight`, (outputs, inputs, *kernel), with each kernel as long as its `gain`; if `centred`, with a sum of 0."""
    # With the input channels last, the weights' own layout, flattening needs no copy.
    kernels = weight.movedim(1, -1)
    rows = kernels.flatten(1)
    normalise = functional.layer_norm if centred else functional.rms_norm
    rows = normalise(rows, [rows.shape[1]], eps=1e-8) * (gain / math.sqrt(rows.shape[1]))[:, None]
    return rows.view(kernels.shape).movedim(-1, 1)


def unstandardised(kernels: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and a gain that `standardised` turns into `kernels`. The weight's values are as large as `like`'s."""
    # Only the direction of a weight counts, but its size sets how fast it learns.
    lengths = kernels.flatten(1).norm(dim=1)
    size = like.square().mean().sqrt() * math.sqrt(kernels[0].numel())
    return kernels * (size / lengths.clamp(min=1e-12)).view(-1, *(1,) * (kernels.ndim - 1)), lengths


class _Conv(nn.Module):
    """A convolution with scaled weight standardisation (Brock et al. 2021): each kernel has the length of its gain."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Shape, stride: Shape, padding: Shape, *, centred: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel))
        self.gain, self.bias = nn.Parameter(torch.empty(outputs)), nn.Parameter(torch.empty(outputs))
        self._stride, self._padding, self._centred = stride, padding, centred

    def kernels(self) -> Tensor:
        """The weights of an equivalent plain convolution."""
        return standardised(self.weight, self.gain, centred=self._centred)

    def plain(self) -> nn.Module:
        outputs, inputs, *kernel = self.weight.shape
        kind: type[nn.Module] = nn.Conv2d if len(kernel) == 2 else nn.Conv3d
        layer = kind(inputs, outputs, kernel, self._stride, self._padding, device="meta")
        layer.load_state_dict({"weight": self.kernels().contiguous(), "bias": self.bias.clone()}, assign=True)
        return layer

    def forward(self, features: Tensor) -> Tensor:
        convolve = functional.conv2d if len(self._stride) == 2 else functional.conv3d
        return convolve(features, self.kernels(), self.bias, self._stride, self._padding)


class _Residual(nn.Module):
    def __init__(self, width: int, kernels: tuple[Shape, Shape]) -> None:
        super().__init__()
        self.first, self.second = (
            _Conv(width, width, kernel, (1,) * len(kernel), tuple(size // 2 for size in kernel)) for kernel in kernels
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()).add_(features).relu_()


def pooled_box(box: Box, factors: Shape) -> Box:
    """A box on the grid of `factors`, in the voxels of a map that is pooled by them."""
    return Box(*(tuple(n // f for n, f in zip(corner, factors, strict=True)) for corner in (box.start, box.stop)))


def _channels_to_space(values: Tensor, factors: Shape) -> Tensor:
    """(batch, channels x prod(factors), *space) to (batch, channels, *space x factors)."""
    batch, _, *space = values.shape
    ndim = len(space)
    interleaved = [axis for n in range(ndim) for axis in (2 + ndim + n, 2 + n)]
    spread = values.view(batch, -1, *factors, *space).permute(0, 1, *interleaved)
    return spread.reshape(batch, -1, *(n * f for n, f in zip(space, factors, strict=True)))
