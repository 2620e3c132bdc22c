"""The supervised objectives: the targets of each output, the batches that carry them, and the loss of a batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from affseg.annotation.survey import BlockKey
from affseg.network.devices import memory_format, to_device
from affseg.network.losses import PRIOR_WEIGHT, Targets, class_loss, density_loss, total_loss
from affseg.network.outputs import BOUNDARY_HEAD, declare_outputs
from affseg.network.unet import OutputTensors, UNet
from affseg.ops.affinities import affinities, balance, grow_boundaries, known_edges, neighbours
from affseg.ops.codes import HIDDEN, UNPAINTED
from affseg.ops.descriptors import known_descriptors, shape_descriptors
from affseg.ops.sparse_labels import paste_objects, rim_edges
from affseg.settings.schema import Settings
from affseg.training.augment import Augmenter
from affseg.training.dot_training_set import DENSITY_CODE
from affseg.training.profile import Profile
from affseg.training.resident import ResidentBlocks
from affseg.training.sampler import Sampler

#: Descriptors are smooth and costly, so training compares them at every third of the network's pixels.
DESCRIPTOR_STEP = 3
#: A small batch costs mostly the calls that make it, so batches are made in groups of about this many voxels on a CPU.
_GROUP_VOXELS = 500_000
_MAX_GROUP_SIZE = 8
#: The rim of a painted object is mostly background, but may be an unpainted neighbour, so it weighs less than labels.
_RIM_WIDTH, _RIM_WEIGHT = 4, 0.3
#: With sparse labels, the share of patches into which the objects of another are pasted.
_PASTED_SHARE = 0.6

_Crops = tuple[np.ndarray, np.ndarray, np.random.Generator]
#: The number of a group's first batch, and the sampler's version.
_GroupKey = tuple[int, int]


def make_targets(
    codes: Tensor, settings: Settings, voxel_size: Sequence[float], *, sparse: bool, descriptor_step: int = 1
) -> Targets:
    """The targets and loss weights of each output that is learned from the label `codes`, (batch, *space)."""
    options, data = settings.targets, settings.data
    spec = declare_outputs(settings)
    values, weights = OutputTensors(spec), OutputTensors(spec)

    has_open_ends = sparse and not data.whole_objects
    eroded = grow_boundaries(codes, options.grow_boundary, in_plane=data.thick_planes or has_open_ends)
    known = known_edges(codes, settings.offsets, sparse=sparse, whole_objects=data.whole_objects)
    # torch converts bytes to floats several times as fast as booleans.
    values["affinities"] = affinities(eroded, settings.offsets).view(torch.uint8)
    weights["affinities"] = known.view(torch.uint8)
    values["foreground"] = codes[:, None].clone().gt_(0)
    weights["foreground"] = codes[:, None].clone().ge_(0)
    if options.balance:
        weights.heads[BOUNDARY_HEAD] = balance(values.heads[BOUNDARY_HEAD], weights.heads[BOUNDARY_HEAD])
    if options.contact_weight > 1:
        edges = weights["affinities"]
        edges.addcmul_(edges, _contacts(codes, settings), value=options.contact_weight - 1)
    unlabelled = None
    if sparse and not data.objects_fill:
        both = weights.heads[BOUNDARY_HEAD]
        both.add_(rim_edges(codes, settings.offsets, _RIM_WIDTH) & (both == 0), alpha=_RIM_WEIGHT)
        unlabelled = ((codes == UNPAINTED) & (weights["foreground"][:, 0] == 0)).float()

    if spec["descriptors"].is_trained:
        sigma = [options.descriptor_sigma / size for size in voxel_size[-settings.ndim :]]
        stem = settings.network.stem
        stride = (*stem[:-2], *(descriptor_step * factor for factor in stem[-2:]))
        values["descriptors"] = shape_descriptors(codes, sigma, stride)
        closed = codes
        if has_open_ends and settings.ndim == 3:
            # An object that may continue into unpainted planes has no known shape near them.
            closed = codes.masked_fill(codes == UNPAINTED, HIDDEN)
        weights["descriptors"] = known_descriptors(closed, sigma, stride).float()
    return Targets(values, weights, descriptor_step, unlabelled)


def make_density_targets(codes: Tensor, settings: Settings) -> Targets:
    """The density and its loss weights, from the `codes` of a `DensityPair`, (batch, *space)."""
    spec = declare_outputs(settings, counts=True)
    values, weights = OutputTensors(spec), OutputTensors(spec)
    values["density"] = codes[:, None].clamp(min=0) / DENSITY_CODE
    weights["density"] = (codes[:, None] >= 0).float()
    return Targets(values, weights)


def _contacts(codes: Tensor, settings: Settings) -> Tensor:
    """(batch, offsets, *space), 1 for an edge from one object to another and otherwise 0."""
    here, there = codes[:, None], neighbours(codes, settings.offsets)
    # Comparing in place is vectorised.
    return torch.minimum(there, here).gt_(0).mul_(there.ne_(here)).float()


class Batches:
    """Batch `n` depends only on the seed, the labels and `n`, so that training can resume at any step."""

    def __init__(
        self,
        sampler: Sampler,
        settings: Settings,
        device: torch.device,
        profile: Profile | None = None,
        *,
        pastes: bool = True,
    ) -> None:
        self._pastes = pastes
        self._sampler, self._settings, self._device = sampler, settings, device
        self._profile = profile or Profile(device)
        pairs, options = sampler.cache.pairs, settings.training
        self._voxel_size = pairs[0].raw.voxel_size
        self._sparse = any(pair.sparse for pair in pairs)
        special = settings.data.thick_planes or (self._sparse and not settings.data.whole_objects)
        self.augmenter = Augmenter(settings, self._voxel_size, planes_are_special=special)
        voxels = _GROUP_VOXELS * (1 if device.type == "cpu" else 8)
        self._group_size = min(max(voxels // (options.batch * math.prod(options.patch)), 1), _MAX_GROUP_SIZE)
        self._group: dict[_GroupKey, tuple[Tensor, Targets]] = {}
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="affseg-prefetch")
        self._prefetched: dict[_GroupKey, Future[_Crops]] = {}
        #: A card has memory of its own, which holds the data for as long as all of it fits in the cache.
        self.resident = None if device.type in ("cpu", "mps") else ResidentBlocks(sampler.cache, device)

    def get(self, number: int) -> tuple[Tensor, Targets]:
        """Raw, (batch, channels, *patch), and its targets."""
        index = number % self._group_size
        key = (number - index, self._sampler.version)
        if key not in self._group:
            self._group.clear()
            self._group[key] = self._make_group(number - index)
        raw, targets = self._group[key]
        batch = self._settings.training.batch
        part = slice(index * batch, (index + 1) * batch)
        return raw[part], targets.of(part)

    def crops(self, number: int, count: int = 1) -> _Crops:
        """Raw (patches, channels, *crop) and codes (patches, *crop) of `count` batches, and their generator."""
        boxes, rng = self._crop_boxes(number, count)
        crop = self.augmenter.crop
        raw, codes = self._sampler.cache.read_all(boxes)
        return raw.reshape(len(raw), -1, *crop), codes.reshape(-1, *crop), rng

    def crops_on_device(self, number: int, count: int = 1) -> tuple[Tensor, Tensor, np.random.Generator]:
        """As `crops`, but cut on the device if the data is there, and prefetched if it does not fit in memory."""
        version, overflows = self._sampler.version, self._sampler.cache.overflows
        if self.resident and not overflows:
            boxes, rng = self._crop_boxes(number, count)
            crop = self.augmenter.crop
            raw, codes = self.resident.read(boxes)
            return raw.view(len(raw), -1, *crop), codes.view(-1, *crop), rng
        self.resident = None
        ready = self._prefetched.pop((number, version), None)
        # One thread does all reading. glibc has a heap for each, and would hold a cache that changes thread twice.
        raw_crops, code_crops, rng = (ready or self._reader.submit(self.crops, number, count)).result()
        if overflows:
            self._prefetched = {(number + count, version): self._reader.submit(self.crops, number + count, count)}
        return to_device(raw_crops, self._device), to_device(code_crops, self._device), rng

    def augmented(self, raw: Tensor, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Patches from crops, with the raw laid out in memory as the network takes it."""
        patches, codes = self.augmenter(raw, codes, rng)
        return patches.contiguous(memory_format=memory_format(self._device, self._settings.ndim)), codes

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _crop_boxes(self, number: int, count: int) -> tuple[list[BlockKey], np.random.Generator]:
        options, crop = self._settings.training, self.augmenter.crop
        rng = np.random.default_rng([options.seed, number])
        return [self._sampler.choose(rng, options.patch, crop) for _ in range(count * options.batch)], rng

    def _paste_objects(self, patches: Tensor, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        count = len(patches)
        sources = np.where(rng.random(count) < _PASTED_SHARE, rng.permutation(count), np.arange(count))
        patches, codes = paste_objects(patches, codes, to_device(sources, self._device))
        return patches.contiguous(memory_format=memory_format(self._device, 2)), codes

    def _make_group(self, first: int) -> tuple[Tensor, Targets]:
        with self._profile.between_steps("reading"):
            raw, codes, rng = self.crops_on_device(first, self._group_size)
        with self._profile.between_steps("augmentation"):
            patches, codes = self.augmented(raw, codes, rng)
            if self._pastes and self._sparse and self._settings.ndim == 2 and not self._settings.data.objects_fill:
                patches, codes = self._paste_objects(patches, codes, rng)
        with self._profile.between_steps("targets"):
            return patches, self._targets(codes)

    def _targets(self, codes: Tensor) -> Targets:
        return make_targets(
            codes, self._settings, self._voxel_size, sparse=self._sparse, descriptor_step=DESCRIPTOR_STEP
        )


class DensityBatches(Batches):
    """Batches from a `DotTrainingSet`, whose codes are a density."""

    def _targets(self, codes: Tensor) -> Targets:
        return make_density_targets(codes, self._settings)


class Objective(ABC):
    """Batches and their loss. Batch `n` depends only on the seed, the data and `n`."""

    #: Whether sparsely labelled objects are pasted into other patches.
    pastes = True
    batches_type = Batches

    def __init__(self, sampler: Sampler, settings: Settings, device: torch.device, profile: Profile) -> None:
        self.settings, self.device, self.profile = settings, device, profile
        self.batches = self.batches_type(sampler, settings, device, profile, pastes=self.pastes)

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

    prior_weight = PRIOR_WEIGHT

    def get(self, number: int) -> tuple[Tensor, Targets]:
        return self.batches.get(number)

    def loss(self, network: UNet, raw: Tensor, targets: Targets) -> Tensor:
        return total_loss(network(raw, targets.values.names), targets, self.settings, self.prior_weight)


class GeneralStartObjective(AffinityObjective):
    """The same for a network that started from the general model, which finds many unpainted objects already.

    The usual pull towards background would erase those, and pasted objects would teach it to take clutter for objects.
    """

    prior_weight = 0.1
    pastes = False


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


class DensityObjective(Objective):
    """The density of dots, on patches of their own around the dots and in the complete regions."""

    pastes = False
    batches_type = DensityBatches

    def get(self, number: int) -> tuple[Tensor, Targets]:
        return self.batches.get(number)

    def loss(self, network: UNet, raw: Tensor, targets: Targets) -> Tensor:
        return density_loss(network(raw, ["density"]), targets)


class SummedLoss(nn.Module):
    """A network's loss on one batch of each objective, as the one module that several processes synchronise."""

    def __init__(self, network: UNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, batches: Sequence[tuple[Objective, Tensor, Any]]) -> Tensor:
        first, *others = (objective.loss(self.network, raw, targets) for objective, raw, targets in batches)
        return sum(others, first)
