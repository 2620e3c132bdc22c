"""Intensity augmentation of normalised raw, (batch, channels, *space), in torch."""

import torch
from torch import Tensor
from torch.nn import functional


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
