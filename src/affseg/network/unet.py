"""A residual U-Net for two or three spatial axes, with one head for each kind of output."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from affseg.geometry import Shape
from affseg.ops.descriptors import descriptor_names
from affseg.settings import layout
from affseg.settings.schema import Settings


class UNet(nn.Module):
    """Maps (batch, channels, *space) to logits. Every side of the input is a multiple of `layout.stride`.

    The only normalisation is batch norm, which at prediction time looks at no more than one voxel. An output
    therefore depends on nothing beyond `layout.halo`, and tiles fit together exactly.
    """

    def __init__(self, settings: Settings, channels: int) -> None:
        super().__init__()
        network, ndim = settings.network, settings.ndim
        widths = layout.widths(network)
        transitions = list(zip(widths, widths[1:], network.pooling, strict=False))
        reach = tuple(size // 2 for size in network.kernels[0])
        self.stem_factors = network.stem
        self.stem = _activated(_conv(channels, widths[0], layout.stem_kernel(network), network.stem, reach))
        self.encoder = nn.ModuleList(map(_Residual, widths, network.kernels))
        self.down = nn.ModuleList(_activated(_conv(fine, coarse, f, f)) for fine, coarse, f in transitions)
        transposed = nn.ConvTranspose2d if ndim == 2 else nn.ConvTranspose3d
        self.up = nn.ModuleList(transposed(coarse, fine, f, f) for fine, coarse, f in transitions)  # type: ignore[arg-type]
        self.decoder = nn.ModuleList(map(_Residual, widths[:-1], network.kernels))
        point, outputs = (1,) * ndim, len(settings.offsets) + 1
        self.boundary_head = _conv(widths[0], outputs * math.prod(network.stem), point, bias=True)
        self.descriptor_head = _conv(widths[0], len(descriptor_names(ndim)), point, bias=True)

    def forward(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The affinities followed by the foreground, at full size; and the descriptors, pooled as the stem is."""
        features, skips = self.encoder[0](self.stem(raw)), []
        for down, block in zip(self.down, self.encoder[1:], strict=True):
            skips.append(features)
            features = block(down(features))
        for up, block in zip(reversed(self.up), reversed(self.decoder), strict=True):
            features = block(up(features) + skips.pop())
        return _channels_to_space(self.boundary_head(features), self.stem_factors), self.descriptor_head(features)

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Tensor]) -> None:
        """Measure batch norm's statistics anew. Those of averaged weights are not the average of the statistics."""
        norms = [layer for layer in self.modules() if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d)]
        self.train()
        for count, raw in enumerate(batches, 1):
            for norm in norms:
                norm.momentum = 1 / count
            self(raw)
        self.eval()

    def hidden_kernels(self) -> list[nn.Parameter]:
        """The kernels of the convolutions between the stem and the heads."""
        body = (self.encoder, self.down, self.up, self.decoder)
        return [weight for layers in body for weight in layers.parameters() if weight.ndim > 1]


def build(settings: Settings, channels: int) -> UNet:
    """A network with shapes but no weights yet, made without touching torch's global generator."""
    with torch.device("meta"):
        return UNet(settings, channels)


def initialised(settings: Settings, channels: int) -> UNet:
    """A network on the CPU, with first weights that depend on the seed alone."""
    network, generator = build(settings, channels), torch.Generator().manual_seed(settings.training.seed)
    for layer in network.to_empty(device="cpu").modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            layer.reset_parameters()
        elif isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            nn.init.kaiming_uniform_(layer.weight, a=math.sqrt(5), generator=generator)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network


def count_parameters(settings: Settings, channels: int) -> int:
    return sum(parameter.numel() for parameter in build(settings, channels).parameters())


class _Residual(nn.Module):
    def __init__(self, width: int, kernel: Shape) -> None:
        super().__init__()
        padding = tuple(size // 2 for size in kernel)
        self.first = _activated(_conv(width, width, kernel, padding=padding))
        self.second = _activated(_conv(width, width, kernel, padding=padding))[:-1]

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.second(self.first(features))).relu_()


def _conv(
    inputs: int, outputs: int, kernel: Shape, stride: Shape | int = 1, padding: Shape | int = 0, *, bias: bool = False
) -> nn.Conv2d | nn.Conv3d:
    kind = nn.Conv2d if len(kernel) == 2 else nn.Conv3d
    return kind(inputs, outputs, kernel, stride, padding, bias=bias)  # type: ignore[arg-type]


def _activated(conv: nn.Conv2d | nn.Conv3d) -> nn.Sequential:
    norm = nn.BatchNorm2d if isinstance(conv, nn.Conv2d) else nn.BatchNorm3d
    return nn.Sequential(conv, norm(conv.out_channels), nn.ReLU(inplace=True))


def _channels_to_space(values: Tensor, factors: Shape) -> Tensor:
    """(batch, channels x prod(factors), *space) to (batch, channels, *space x factors)."""
    batch, _, *space = values.shape
    ndim = len(space)
    interleaved = [axis for n in range(ndim) for axis in (2 + ndim + n, 2 + n)]
    spread = values.view(batch, -1, *factors, *space).permute(0, 1, *interleaved)
    return spread.reshape(batch, -1, *(n * f for n, f in zip(space, factors, strict=True)))
