"""Batches: crops, then augmentation, targets and weights on the training device."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from affseg.network.devices import memory_format
from affseg.network.losses import Targets
from affseg.ops.affinities import affinities, balance, grow_boundaries, known_edges, neighbours
from affseg.ops.descriptors import known_descriptors, shape_descriptors
from affseg.settings.schema import Settings
from affseg.training.augment import Augmenter
from affseg.training.sampler import Sampler

_Crops = tuple[np.ndarray, np.ndarray, np.random.Generator]


def make_targets(codes: Tensor, settings: Settings, voxel_size: Sequence[float], *, sparse: bool) -> Targets:
    """The targets and weights for `codes`, (batch, *space)."""
    options, data = settings.targets, settings.data
    in_plane = data.thick_planes or (sparse and not data.whole_objects)
    eroded = grow_boundaries(codes, options.grow_boundary, in_plane=in_plane)
    known = known_edges(codes, settings.offsets, sparse=sparse, whole_objects=data.whole_objects)
    target = torch.cat([affinities(eroded, settings.offsets), codes[:, None] > 0], dim=1).view(torch.uint8).float()
    weights = torch.cat([known, codes[:, None] >= 0], dim=1).view(torch.uint8).float()
    if options.balance:
        weights = balance(target, weights)
    if options.contact_weight > 1:
        there = neighbours(codes, settings.offsets)
        is_contact = (there != codes[:, None]) & (there > 0) & (codes[:, None] > 0)
        weights[:, :-1] *= 1 + (options.contact_weight - 1) * is_contact
    if not options.descriptor_weight:
        return Targets(target, weights, None, None)
    sigma = [options.descriptor_sigma / size for size in voxel_size[-settings.ndim :]]
    stem = settings.network.stem
    return Targets(
        target, weights, shape_descriptors(codes, sigma, stem), known_descriptors(codes, sigma, stem).float()
    )


class Batches:
    """Batch `n` depends only on the seed, the labels and `n`, so that training can go on from any step."""

    def __init__(self, sampler: Sampler, settings: Settings, device: torch.device) -> None:
        self._sampler, self._settings, self._device = sampler, settings, device
        pairs = sampler.cache.pairs
        self._voxel_size, self._sparse = pairs[0].raw.voxel_size, any(pair.sparse for pair in pairs)
        special = settings.data.thick_planes or (self._sparse and not settings.data.whole_objects)
        self.augmenter = Augmenter(settings, self._voxel_size, planes_are_special=special)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="affseg-prefetch")
        self._ahead: dict[int, Future[_Crops]] = {}

    def get(self, number: int) -> tuple[Tensor, Targets]:
        """Raw, (batch, channels, *patch), and its targets."""
        ready = self._ahead.pop(number, None)
        raw, codes, rng = ready.result() if ready else self.crops(number)
        if self._sampler.cache.overflows:
            self._ahead = {number + 1: self._reader.submit(self.crops, number + 1)}
        patches, labels = self.augmenter(
            torch.from_numpy(raw).to(self._device), torch.from_numpy(codes).to(self._device), rng
        )
        patches = patches.contiguous(memory_format=memory_format(self._device, self._settings.ndim))
        return patches, make_targets(labels, self._settings, self._voxel_size, sparse=self._sparse)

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
