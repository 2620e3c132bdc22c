"""Batches: crops, then augmentation, targets and weights on the training device."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from affseg.network.devices import memory_format, to_device
from affseg.network.losses import Targets
from affseg.ops.affinities import affinities, balance, grow_boundaries, known_edges, neighbours
from affseg.ops.codes import HIDDEN, UNPAINTED
from affseg.ops.descriptors import known_descriptors, shape_descriptors
from affseg.settings.schema import Settings
from affseg.training.augment import Augmenter
from affseg.training.profile import Profile
from affseg.training.sampler import Sampler

#: Descriptors are smooth and costly, so training compares them at every third of the network's pixels.
_DESCRIPTOR_STEP = 3

_Crops = tuple[np.ndarray, np.ndarray, np.random.Generator]


def make_targets(
    codes: Tensor, settings: Settings, voxel_size: Sequence[float], *, sparse: bool, descriptor_step: int = 1
) -> Targets:
    """The targets and weights for `codes`, (batch, *space)."""
    options, data = settings.targets, settings.data
    has_open_ends = sparse and not data.whole_objects
    eroded = grow_boundaries(codes, options.grow_boundary, in_plane=data.thick_planes or has_open_ends)
    known = known_edges(codes, settings.offsets, sparse=sparse, whole_objects=data.whole_objects)
    target = _as_floats(affinities(eroded, settings.offsets), codes[:, None] > 0)
    weights = _as_floats(known, codes[:, None] >= 0)
    if options.balance:
        weights = balance(target, weights)
    if options.contact_weight > 1:
        edges = weights[:, :-1]
        edges.addcmul_(edges, _contacts(codes, settings), value=options.contact_weight - 1)
    if not options.descriptor_weight:
        return Targets(target, weights, None, None)
    sigma = [options.descriptor_sigma / size for size in voxel_size[-settings.ndim :]]
    stem = settings.network.stem
    stride = (*stem[:-2], *(descriptor_step * factor for factor in stem[-2:]))
    # In a volume, an object that may go on into unpainted planes has no known shape near them.
    settled = codes.masked_fill(codes == UNPAINTED, HIDDEN) if has_open_ends and settings.ndim == 3 else codes
    descriptors, is_known = shape_descriptors(codes, sigma, stride), known_descriptors(settled, sigma, stride)
    return Targets(target, weights, descriptors, is_known.float(), descriptor_step)


def _contacts(codes: Tensor, settings: Settings) -> Tensor:
    """(batch, offsets, *space), 1 for an edge from one object to another and otherwise 0."""
    here, there = codes[:, None], neighbours(codes, settings.offsets)
    # Comparing in place is vectorised.
    return torch.minimum(there, here).gt_(0).mul_(there.ne_(here)).float()


def _as_floats(*masks: Tensor) -> Tensor:
    # torch converts bytes several times as fast as booleans.
    return torch.cat(masks, dim=1).view(torch.uint8).float()


class Batches:
    """Batch `n` depends only on the seed, the labels and `n`, so that training can go on from any step."""

    def __init__(
        self, sampler: Sampler, settings: Settings, device: torch.device, profile: Profile | None = None
    ) -> None:
        self._sampler, self._settings, self._device = sampler, settings, device
        self._profile = profile or Profile(device)
        pairs = sampler.cache.pairs
        self._voxel_size, self._sparse = pairs[0].raw.voxel_size, any(pair.sparse for pair in pairs)
        special = settings.data.thick_planes or (self._sparse and not settings.data.whole_objects)
        self.augmenter = Augmenter(settings, self._voxel_size, planes_are_special=special)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="affseg-prefetch")
        self._ahead: dict[int, Future[_Crops]] = {}

    def get(self, number: int) -> tuple[Tensor, Targets]:
        """Raw, (batch, channels, *patch), and its targets."""
        with self._profile.part("reading"):
            ready = self._ahead.pop(number, None)
            raw, codes, rng = ready.result() if ready else self.crops(number)
            if self._sampler.cache.overflows or self._device.type == "cuda":
                self._ahead = {number + 1: self._reader.submit(self.crops, number + 1)}
            crops = to_device(raw, self._device), to_device(codes, self._device)
        with self._profile.part("augmentation"):
            patches, labels = self.augmenter(*crops, rng)
            patches = patches.contiguous(memory_format=memory_format(self._device, self._settings.ndim))
        with self._profile.part("targets"):
            return patches, make_targets(
                labels, self._settings, self._voxel_size, sparse=self._sparse, descriptor_step=_DESCRIPTOR_STEP
            )

    def crops(self, number: int) -> _Crops:
        options = self._settings.training
        rng = np.random.default_rng([options.seed, number])
        drawn = [
            self._sampler.draw(rng, options.patch, self.augmenter.crop, options.min_labelled)
            for _ in range(options.batch)
        ]
        raw, codes = map(np.stack, zip(*drawn, strict=True))
        return raw, codes, rng

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
