"""The pretext tasks: objectives that need only raw data."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from affseg.network.devices import to_device
from affseg.network.losses import Targets, contrastive_loss
from affseg.network.unet import UNet
from affseg.ops.codes import HIDDEN
from affseg.settings.schema import Settings
from affseg.simulation.scenes import Scene, make_scene, on_background
from affseg.training.objectives import DESCRIPTOR_STEP, AffinityObjective, Objective, make_targets
from affseg.training.profile import Profile
from affseg.training.sampler import Sampler

#: The number of points of a batch that are contrasted with one another.
_POINTS = 512
#: The range of the added noise's standard deviation, as a share of the normalised range.
_MIN_NOISE, _MAX_NOISE = 0.05, 0.5
#: What an output of 1 stands for, so that the head can work with numbers of about that size.
_NOISE_UNIT = 0.1
#: The sizes of the noise's grains, in pixels. Coarse noise can only be removed by knowing what whole objects look like.
_GRAINS = (1, 2, 4, 8)
#: Simulating is slow, so a scene is used again, on other backgrounds and augmented anew.
_MAX_SCENES, _SCENE_VOXELS = 400, 2**24


class Contrastive(Objective):
    """Recognising a point in two augmented views of a crop, among other points of this crop and of others."""

    def get(self, number: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Both views in one batch; and the flat indices, into that, of voxels that show the same points."""
        raw, codes, rng = self._crops(number)
        # Two views of half the crops take as long as a batch of any other objective.
        raw, codes = (crops[: math.ceil(len(raw) / 2)] for crops in (raw, codes))
        # Augmented as if they were labels, the voxels' own numbers say where each voxel of a view came from.
        numbers = torch.arange(codes.numel(), dtype=codes.dtype, device=self.device).view_as(codes)
        numbers = numbers.masked_fill(codes == HIDDEN, -1)
        views, origins = self._augmented(torch.cat([raw, raw]), torch.cat([numbers, numbers]), rng)
        first, second = origins.flatten().cpu().numpy().reshape(2, -1)
        seen_at = np.full(codes.numel() + 1, -1)
        seen_at[second] = np.arange(len(second))
        shared = np.flatnonzero((first >= 0) & (seen_at[first] >= 0))
        points = rng.choice(shared, min(_POINTS, len(shared)), replace=False)
        return views, (to_device(points, self.device), to_device(seen_at[first[points]] + len(first), self.device))

    def loss(self, network: UNet, raw: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
        embedding = network(raw, ["embedding"])["embedding"].movedim(1, -1).flatten(0, -2)
        if not len(targets[0]):
            return 0 * embedding.sum()
        return contrastive_loss(embedding[targets[0]], embedding[targets[1]])


class Denoising(Objective):
    """Finding the noise that was added to a patch, at a level and with a grain that the network does not know."""

    def get(self, number: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Noisy patches; their noise; and weights with which each level of noise counts the same."""
        raw, codes, rng = self._crops(number)
        patches, codes = self._augmented(raw, codes, rng)
        levels = _MIN_NOISE * (_MAX_NOISE / _MIN_NOISE) ** rng.random(len(patches))
        noise = torch.stack([grainy_noise(rng, patches[0], level, rng.choice(_GRAINS)) for level in levels])
        weights = to_device(levels.astype(np.float32) ** -2, self.device).view(-1, *(1,) * codes.ndim)
        return patches + noise, (noise, weights * (codes != HIDDEN)[:, None])

    def loss(self, network: UNet, raw: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
        noise, weights = targets
        return ((found_noise(network, raw) - noise).square() * weights).mean()


class Simulated(AffinityObjective):
    """The usual targets, of simulated objects that are laid on the background of real crops."""

    def __init__(self, sampler: Sampler, settings: Settings, device: torch.device, profile: Profile) -> None:
        super().__init__(sampler, settings, device, profile)
        self._voxel_size = sampler.cache.pairs[0].raw.voxel_size
        self._scenes: dict[int, Scene] = {}

    def get(self, number: int) -> tuple[Tensor, Targets]:
        with self.profile.part("simulation"):
            raw, _, rng = self.batches.crops(number)
            count = min(8 + number // 6, _MAX_SCENES, max(_SCENE_VOXELS // raw[0, 0].size, 8))
            scenes = [self._scene(int(rng.integers(count))) for _ in raw]
            diameter = self.settings.pretrain.diameter
            raw = np.stack([on_background(rng, *both, diameter) for both in zip(scenes, raw, strict=True)])
            crops = to_device(raw, self.device), to_device(np.stack([scene.labels for scene in scenes]), self.device)
        patches, codes = self._augmented(*crops, rng)
        with self.profile.part("targets"):
            return patches, make_targets(
                codes, self.settings, self._voxel_size, sparse=False, descriptor_step=DESCRIPTOR_STEP
            )

    def _scene(self, number: int) -> Scene:
        if number not in self._scenes:
            options = self.settings.pretrain
            rng = np.random.default_rng([self.settings.training.seed, number, 1])
            filling = options.objects == "filling" or (options.objects == "both" and number % 2 == 1)
            spacing = self._voxel_size[0] / self._voxel_size[-1]
            shape = self.batches.augmenter.crop
            self._scenes[number] = make_scene(rng, shape, options.diameter, spacing, filling=filling)
        return self._scenes[number]


PRETEXTS: dict[str, Callable[[Sampler, Settings, torch.device, Profile], Objective]] = {
    "simulated": Simulated,
    "contrastive": Contrastive,
    "denoising": Denoising,
}


def grainy_noise(rng: np.random.Generator, like: Tensor, level: float, grain: int) -> Tensor:
    """Gaussian noise in the shape of `like`, (..., y, x), that varies over `grain` pixels within each plane."""
    *others, rows, columns = like.shape
    coarse = rng.standard_normal((1, math.prod(others), -(-rows // grain), -(-columns // grain)), np.float32)
    noise = functional.interpolate(to_device(coarse, like.device), (rows, columns), mode="bilinear")
    return (noise * (float(level) / noise.std())).view(like.shape)


def found_noise(network: UNet, raw: Tensor) -> Tensor:
    """(batch, channels, *space), in the units of the normalised raw."""
    return network(raw, ["noise"])["noise"].float() * _NOISE_UNIT
