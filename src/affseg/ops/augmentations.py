"""Augmentations of normalised raw, (batch, channels, *space), in torch: warps within planes, gamma and blur.

A warp builds one field of sampling positions, then resamples once. All planes of a volume share the field, which makes
a volume no dearer than a picture with that many channels.
"""

import torch
from torch import Tensor
from torch.nn import functional

from affseg.geometry import Shape


def affine_positions(matrices: Tensor, plane: Shape) -> Tensor:
    """(batch, 2, *plane): where each pixel is read, in pixels from the crop's centre. `matrices` is (batch, 2, 2)."""
    along = [torch.arange(n, device=matrices.device) - (n - 1) / 2 for n in plane]
    grid = torch.stack(torch.meshgrid(*along, indexing="ij")).flatten(1)
    return (matrices @ grid).view(len(matrices), 2, *plane)


def elastic_field(control_points: Tensor, plane: Shape) -> Tensor:
    """Smooth displacements, (batch, 2, *plane), through (batch, 2, rows, columns) of them."""
    return functional.interpolate(control_points, size=plane, mode="bilinear", align_corners=True)


def resample(raw: Tensor, codes: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Read `raw` (batch, channels, *crop) linearly, and `codes` (batch, *crop) by nearest pixel, at `positions`."""
    y, x = positions.unbind(1)
    rows, columns = codes.shape[-2:]
    grid = torch.stack([x * (2 / columns), y * (2 / rows)], dim=-1)
    warped = functional.grid_sample(raw.flatten(1, -3), grid, padding_mode="border", align_corners=False)
    # Codes are gathered, because float32 would not carry large ids through grid_sample.
    row, column = ((along + n / 2).clamp_(0, n - 0.5).long() for along, n in ((y, rows), (x, columns)))
    flat = codes.reshape(len(codes), -1, rows * columns)
    picked = flat.gather(2, (row * columns + column).flatten(1)[:, None].expand(-1, flat.shape[1], -1))
    return warped.view(*raw.shape[:-2], *y.shape[1:]), picked.view(*codes.shape[:-2], *y.shape[1:])


def gamma(raw: Tensor, exponent: Tensor) -> Tensor:
    """Bend the values between 0 and 1; those outside keep their distance from that range."""
    inside = raw.clamp(1e-4, 1)
    return raw - inside + torch.exp(inside.log() * exponent)


def blur(raw: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """An in-plane Gaussian blur, cut off at `radius`, with one `sigma` in voxels for each item of the batch."""
    taps = torch.arange(-radius, radius + 1, device=raw.device)
    kernel = torch.softmax(-0.5 * (taps / sigma.clamp(min=1e-3)[:, None]) ** 2, dim=1)
    rows, columns = raw.shape[-2:]
    planes = functional.pad(raw.reshape(len(raw), -1, rows, columns), [radius] * 4, mode="replicate")
    for axis, n in ((2, rows), (3, columns)):
        blurred = planes.narrow(axis, 0, n) * kernel[:, 0, None, None, None]
        for tap in range(1, len(taps)):
            blurred.addcmul_(planes.narrow(axis, tap, n), kernel[:, tap, None, None, None])
        planes = blurred
    return planes.view(raw.shape)
