"""Geometric augmentation: build one field of sampling positions, then resample once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from affseg.geometry import Shape


def affine_positions(matrices: Tensor, patch: Shape) -> Tensor:
    """(batch, axes, *patch): where each patch voxel is read, in voxels from the centre of the crop.

    `matrices` is (batch, axes, axes).
    """
    along = [torch.arange(n, device=matrices.device) - (n - 1) / 2 for n in patch]
    grid = torch.stack(torch.meshgrid(*along, indexing="ij")).flatten(1)
    return (matrices @ grid).view(len(matrices), len(patch), *patch)


def elastic_field(control_points: Tensor, patch: Shape) -> Tensor:
    """Smooth in-plane displacements, (batch, 2, [1,] y, x), through (batch, 2, rows, columns) of them."""
    field = functional.interpolate(control_points, size=patch[-2:], mode="bilinear", align_corners=True)
    return field if len(patch) == 2 else field[:, :, None]


def resample(raw: Tensor, codes: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Read `raw` (batch, channels, *crop) linearly, and `codes` (batch, *crop) by nearest voxel, at `positions`."""
    crop: Sequence[int] = codes.shape[1:]
    index = torch.zeros_like(positions[:, 0], dtype=torch.int32)
    unit = []
    for along, n in zip(positions.unbind(1), crop, strict=True):
        # Codes are gathered, because float32 would not carry large ids through grid_sample.
        index = index * n + (along + n / 2).clamp(0, n - 0.5).int()
        unit.append(along * (2 / n))
    grid = torch.stack(unit[::-1], dim=-1)
    warped = functional.grid_sample(raw, grid, padding_mode="border", align_corners=False)
    return warped, codes.flatten(1).gather(1, index.flatten(1).long()).view_as(index)
