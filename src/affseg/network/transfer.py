"""Transfer learning: initialising a network from other weights, as far as they fit or can be adapted."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from affseg.geometry import Shape, with_z
from affseg.network import unet
from affseg.network.model import GENERAL_PREFIX, ModelInfo
from affseg.network.outputs import Head

#: What one channel of a head stands for: an offset, or a name.
_Meaning = Shape | str


@dataclass(frozen=True)
class InitialWeights:
    """Weights to start from, by their names in `UNet`. Without `info`, only those of the same shape can be used."""

    name: str
    weights: Mapping[str, Tensor]
    info: ModelInfo | None = None
    is_general: bool = False

    @property
    def fingerprint(self) -> str:
        prefix = GENERAL_PREFIX if self.is_general else ""
        return prefix + weights_fingerprint(self.weights)


@dataclass(frozen=True)
class WeightTransfer:
    """All the `weights` of the new network, and by name where they came from."""

    weights: dict[str, Tensor]
    copied: tuple[str, ...]
    #: Reshaped for other channels, outputs or axes.
    adapted: tuple[str, ...]
    #: Left at their random initial values.
    fresh: tuple[str, ...]
    #: The initial weights that the new network has no layer for.
    unused: tuple[str, ...]


def weights_fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A short hash of a state_dict, the same on every device."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def transfer(start: InitialWeights, info: ModelInfo) -> WeightTransfer:
    """The initial weights of the network that `info` describes."""
    initial = unet.initialised(info.settings, info.channels, info.outputs).state_dict()
    available = {
        name: tensor.detach().float().cpu() for name, tensor in start.weights.items() if tensor.isfinite().all()
    }
    taken: dict[str, Tensor] = {}
    for layer in dict.fromkeys(map(layer_of, initial)):
        old, new = _parameters_of(layer, available), _parameters_of(layer, initial)
        if start.info and old.keys() == new.keys():
            old = _adapted(layer, old, new, start.info, info)
        # A layer is taken whole or not at all: its bias is of no use beside random kernels.
        if all(new[part].shape == tensor.shape for part, tensor in old.items() if part in new):
            taken |= {f"{layer}.{part}": tensor for part, tensor in old.items() if part in new}
    copied = [name for name in initial if name in taken and torch.equal(taken[name], available[name])]
    return WeightTransfer(
        initial | taken,
        copied=tuple(copied),
        adapted=tuple(name for name in initial if name in taken and name not in copied),
        fresh=tuple(name for name in initial if name not in taken),
        unused=tuple(name for name in start.weights if name not in taken),
    )


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _parameters_of(layer: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.rpartition(".")[2]: tensor for name, tensor in weights.items() if layer_of(name) == layer}


def _adapted(
    layer: str, old: dict[str, Tensor], new: dict[str, Tensor], source: ModelInfo, target: ModelInfo
) -> dict[str, Tensor]:
    """The layer's `old` tensors in the shapes of the `new` ones, where there is a way; nothing if they are no use."""
    for head in target.outputs.heads:
        if head.layer == layer:
            return _adapted_head(head, old, new, source, target)
    shape = new["weight"].shape
    if old["weight"].shape == shape:
        return old
    if "gain" not in old:
        # A transposed convolution: each plane that it makes gets the same kernel.
        return old | {"weight": _mean_over_planes(old["weight"], shape)}
    kernels = unet.standardised(old["weight"], old["gain"], centred=layer != "stem")
    if layer == "stem" and kernels.shape[1] != shape[1]:
        # Nothing says which channel is which, so all start alike, and their mean acts as a grey image did.
        kernels = kernels.sum(1, keepdim=True).repeat_interleave(shape[1], dim=1) / shape[1]
    weight, gain = unet.unstandardised(_sum_over_planes(kernels, shape), like=old["weight"])
    return old | {"weight": weight, "gain": gain}


def _sum_over_planes(kernels: Tensor, shape: Sequence[int]) -> Tensor:
    """Kernels with the planes of `shape`, that give the same on a volume whose planes are all alike."""
    if kernels.shape[2:-2] == tuple(shape[2:-2]):
        return kernels
    flat = kernels.sum(2) if kernels.ndim == 5 else kernels
    if len(shape) == 4:
        return flat
    middle = range((shape[2] - 1) // 2, shape[2] // 2 + 1)
    return torch.stack([flat * (plane in middle) / len(middle) for plane in range(shape[2])], dim=2)


def _mean_over_planes(kernels: Tensor, shape: Sequence[int]) -> Tensor:
    flat = kernels.mean(2) if kernels.ndim == 5 else kernels
    return flat if len(shape) == 4 else torch.stack([flat] * shape[2], dim=2)


def _adapted_head(
    head: Head, old: dict[str, Tensor], new: dict[str, Tensor], source: ModelInfo, target: ModelInfo
) -> dict[str, Tensor]:
    """Each channel takes the weights of the old one with the same meaning, and stays random if there is none."""
    old_channels, new_channels = _meanings(head, source), _meanings(head, target)
    closest = [_closest(meaning, old_channels) for meaning in new_channels]
    matches = {row: match for row, match in enumerate(closest) if match is not None}
    # A head at full size has a set of weights for each of the voxels that the stem has pooled.
    before, after = (
        (1, 1, 1) if head.is_pooled else with_z(info.settings.network.stem, 3, 1) for info in (source, target)
    )
    if not matches or before[1:] != after[1:] or old["weight"].shape[1] != new["weight"].shape[1]:
        return {}
    adapted = {}
    for part, tensor in new.items():
        known = old[part].reshape(len(old_channels), *before, -1)
        rows = tensor.clone().view(len(new_channels), *after, -1)
        rows[list(matches)] = (known if before == after else known.mean(1, keepdim=True))[list(matches.values())]
        adapted[part] = rows.view(tensor.shape)
    return adapted


def _meanings(head: Head, info: ModelInfo) -> list[_Meaning]:
    """The meaning of each of a head's channels; empty if the head is not trained."""
    meanings: list[_Meaning] = []
    for output in info.outputs.of_head(head).trained():
        offsets = [with_z(offset, 3, 0) for offset in output.offsets]
        meanings += offsets or output.channel_names
    return meanings


def _closest(meaning: _Meaning, others: Sequence[_Meaning]) -> int | None:
    """The index of the same name; or of the offset that points the same way and is nearest in length."""
    if isinstance(meaning, str):
        return others.index(meaning) if meaning in others else None
    ratios = {
        index: abs(math.log(math.hypot(*other) / math.hypot(*meaning)))
        for index, other in enumerate(others)
        if not isinstance(other, str) and np.array_equal(np.sign(other), np.sign(meaning))
    }
    return min(ratios, key=ratios.__getitem__, default=None)
