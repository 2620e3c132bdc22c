"""The supervised training objectives. An objective is a source of batches, with their loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from affseg.network.devices import to_device
from affseg.network.losses import Targets, class_loss, total_loss
from affseg.network.unet import UNet
from affseg.settings.schema import Settings
from affseg.training.batches import Batches
from affseg.training.profile import Profile
from affseg.training.sampler import Sampler


class Objective(ABC):
    """Batches and their loss. Batch `n` depends only on the seed, the data and `n`."""

    def __init__(self, sampler: Sampler, settings: Settings, device: torch.device, profile: Profile) -> None:
        self.settings, self.device, self.profile = settings, device, profile
        self.batches = Batches(sampler, settings, device, profile)

    @abstractmethod
    def get(self, number: int) -> tuple[Tensor, Any]:
        """Raw, (batch, channels, *patch), and the targets for `loss`."""

    @abstractmethod
    def loss(self, network: UNet, raw: Tensor, targets: Any) -> Tensor: ...

    def close(self) -> None:
        self.batches.close()

    def _crops(self, number: int) -> tuple[Tensor, Tensor, np.random.Generator]:
        with self.profile.part("reading"):
            return self.batches.crops_on_device(number)

    def _augmented(self, raw: Tensor, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        with self.profile.part("augmentation"):
            return self.batches.augmented(raw, codes, rng)


class AffinityObjective(Objective):
    """Affinities, foreground and shape descriptors of labelled objects."""

    def get(self, number: int) -> tuple[Tensor, Targets]:
        return self.batches.get(number)

    def loss(self, network: UNet, raw: Tensor, targets: Targets) -> Tensor:
        return total_loss(network(raw, targets.values.names), targets, self.settings)


class ClassObjective(Objective):
    """The class of each marked voxel, on patches of their own around the marks."""

    def __init__(
        self, sampler: Sampler, channel_lut: np.ndarray, settings: Settings, device: torch.device, profile: Profile
    ) -> None:
        """`channel_lut` maps each class number to the head's channel for it, or to -1."""
        super().__init__(sampler, settings, device, profile)
        self._channel_lut = to_device(channel_lut, device)

    def get(self, number: int) -> tuple[Tensor, Tensor]:
        raw, codes = self._augmented(*self._crops(number))
        return raw, self._channel_lut[codes.clamp(min=0)]

    def loss(self, network: UNet, raw: Tensor, targets: Tensor) -> Tensor:
        return self.settings.targets.class_weight * class_loss(network(raw, ["classes"])["classes"], targets)


class SummedLoss(nn.Module):
    """A network's loss on one batch of each objective, as the one module that several processes synchronise."""

    def __init__(self, network: UNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, batches: Sequence[tuple[Objective, Tensor, Any]]) -> Tensor:
        first, *others = (objective.loss(self.network, raw, targets) for objective, raw, targets in batches)
        return sum(others, first)
