"""Data augmentation. A numpy generator draws its parameters, and the work is done on the batch's device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from affseg.geometry import Shape
from affseg.network.devices import to_device
from affseg.ops import augmentations
from affseg.settings.schema import Settings

_NOISE_CHANCE = 0.3
_BLUR_CHANCE = 0.2
_SLIP_CHANCE = 0.05
_ELASTIC_SPACING = 24


class Augmenter:
    """Turns crops of the shape `crop` into patches of the settings' size, with one resampling for all geometry."""

    def __init__(self, settings: Settings, voxel_size: Sequence[float], *, planes_are_special: bool) -> None:
        """`planes_are_special` keeps z from being swapped with another axis even where voxels are cubes."""
        self._options, self._patch = settings.augment, settings.training.patch
        ndim = len(self._patch)
        #: The size of a pixel along y and x, in widths.
        self._pixel = np.array(voxel_size[-2:]) / voxel_size[-1]
        #: For each axis, whether it may be swapped with x.
        self._is_like_x = [
            math.isclose(size, voxel_size[-1], rel_tol=0.1)
            and length == self._patch[-1]
            and not (planes_are_special and axis < ndim - 2)
            for axis, (size, length) in enumerate(zip(voxel_size[-ndim:], self._patch, strict=True))
        ]
        self.crop = self._crop_shape()

    def __call__(self, raw: Tensor, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """`raw` is (batch, channels, *crop) and `codes` (batch, *crop). Slipped planes are moved in place."""
        is_volume = len(self._patch) == 3
        if is_volume:
            raw, codes = self._slip_planes(raw, codes, rng)
        raw, codes = augmentations.resample(raw, codes, self._positions(len(raw), rng, raw.device))
        if is_volume:
            raw, codes = self._turn_planes(raw, codes, rng)
        return self._change_intensities(raw, rng), codes

    def _strength(self, name: str) -> float:
        is_on = getattr(self._options, name) and (len(self._patch) == 3 or not name.endswith("_planes"))
        return getattr(self._options, f"{name}_strength") if is_on else 0.0

    def _crop_shape(self) -> Shape:
        half = np.array(self._patch[-2:]) / 2
        reach = np.hypot(*(half * self._pixel)) / self._pixel if self._strength("rotation") else half
        reach = reach * (1 + self._strength("zoom")) + self._strength("elastic") + self._strength("slipped_planes")
        # Equal margins on both sides keep an unwarped patch exactly on the pixel grid.
        return (*self._patch[:-2], *(n + 2 * math.ceil(m) for n, m in zip(self._patch[-2:], reach - half, strict=True)))

    def _positions(self, batch: int, rng: np.random.Generator, device: torch.device) -> Tensor:
        plane = self._patch[-2:]
        warped = rng.random(batch) < self._options.warped_share
        positions = augmentations.affine_positions(_tensor([self._matrix(rng, w) for w in warped], device), plane)
        bend = self._strength("elastic")
        if bend and warped.any():
            points = [n // _ELASTIC_SPACING + 2 for n in plane]
            control = rng.uniform(-bend, bend, (batch, 2, *points)) * warped[:, None, None, None]
            positions += augmentations.elastic_field(_tensor(control, device), plane)
        return positions

    def _matrix(self, rng: np.random.Generator, warped: bool) -> np.ndarray:
        is_swapped = self._is_like_x[-2] and rng.random() < self._strength("transpose") / 2
        signs = np.where(rng.random(2) < self._strength("mirror"), -1, 1)
        matrix = signs * (np.eye(2)[::-1] if is_swapped else np.eye(2))
        if not warped:
            return matrix
        angle = math.radians(self._strength("rotation")) * rng.uniform(-1, 1)
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        zoom = (1 + self._strength("zoom")) ** rng.uniform(-1, 1)
        return zoom * (turn * self._pixel / self._pixel[:, None]) @ matrix

    def _slip_planes(self, raw: Tensor, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        strength = self._strength("slipped_planes")
        slipped = np.argwhere(rng.random(codes.shape[:2]) < _SLIP_CHANCE)
        if strength:
            for item, z in slipped.tolist():
                # What wraps around stays in the crop's margin.
                shift = rng.uniform(-strength, strength, 2).round().astype(int).tolist()
                for plane in (raw[item, :, z], codes[item, z]):
                    plane.copy_(plane.roll(shift, (-2, -1)))
        return raw, codes

    def _turn_planes(self, raw: Tensor, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Mirror z, and swap it with another axis where voxels are cubes."""
        partners = [axis for axis in (-3, -2, -1) if self._is_like_x[axis]] if self._is_like_x[-3] else [-3]
        turned = []
        for both in zip(raw, codes, strict=True):
            flipped = [-3] if rng.random() < self._strength("mirror") else []
            partner = int(rng.choice(partners)) if rng.random() < self._strength("transpose") else -3
            turned.append([tensor.flip(flipped).transpose(-3, partner) for tensor in both])
        return torch.stack([both[0] for both in turned]), torch.stack([both[1] for both in turned])

    def _change_intensities(self, raw: Tensor, rng: np.random.Generator) -> Tensor:
        batch, channels, *space = raw.shape
        device = raw.device
        per_channel = (batch, channels, *(1,) * len(space))
        if strength := self._strength("blur"):
            raw = _blur_some(raw, strength, rng)
        if strength := self._strength("gamma"):
            raw = augmentations.gamma(raw, _tensor((1 + strength) ** rng.uniform(-1, 1, per_channel), device))
        if strength := self._strength("contrast"):
            raw = raw * _tensor((1 + strength) ** rng.uniform(-1, 1, per_channel), device)
        if strength := self._strength("brightness"):
            raw = raw + _tensor(rng.uniform(-strength, strength, per_channel), device)
        if strength := self._strength("noise"):
            raw = _add_noise_to_some(raw, strength, rng)
        if chance := self._strength("missing_planes"):
            raw = raw * _tensor(rng.random((batch, 1, space[0], 1, 1)) >= chance, device)
        return raw


def _blur_some(raw: Tensor, max_sigma: float, rng: np.random.Generator) -> Tensor:
    chosen = to_device(np.flatnonzero(rng.random(len(raw)) < _BLUR_CHANCE), raw.device)
    if not len(chosen):
        return raw
    sigma = _tensor(rng.uniform(0, max_sigma, len(chosen)), raw.device)
    return raw.index_copy(0, chosen, augmentations.blur(raw[chosen], sigma, math.ceil(2 * max_sigma)))


def _add_noise_to_some(raw: Tensor, max_sigma: float, rng: np.random.Generator) -> Tensor:
    chosen = to_device(np.flatnonzero(rng.random(len(raw)) < _NOISE_CHANCE), raw.device)
    if not len(chosen):
        return raw
    # The meta device, on which tests look for mix-ups, has no generator of its own.
    generator = torch.Generator("cpu" if raw.is_meta else raw.device).manual_seed(int(rng.integers(2**62)))
    noise = torch.randn(len(chosen), *raw.shape[1:], generator=generator, device=raw.device)
    noise *= _tensor(rng.uniform(0, max_sigma, (*noise.shape[:2], *(1,) * (raw.ndim - 2))), raw.device)
    return raw.index_add(0, chosen, noise)


def _tensor(values: np.ndarray | list[np.ndarray], device: torch.device) -> Tensor:
    return to_device(np.asarray(values, np.float32), device)
