"""Local shape descriptors (Sheridan et al. 2023), in torch."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from affseg.geometry import Shape
from affseg.ops.affinities import pad_hidden
from affseg.ops.codes import HIDDEN, UNFINISHED


def shape_descriptors(codes: Tensor, sigma: Sequence[float], stride: Shape, *, exact: bool = False) -> Tensor:
    """Describe, at every `stride`-th voxel, the part of its object that lies in a Gaussian window.

    `codes` is (batch, *space) and `sigma` is in voxels. The result is (batch, 6 or 10, *space / stride), in
    0-1, 0 outside objects, and ordered as `descriptor_names`. The cost does not grow with the number of objects:
    one comparison finds the window's voxels that share the centre's id, and one product sums their moments.
    Unless `exact`, the window is probed on a coarse lattice out to two sigma, so neither does it grow with sigma.
    """
    ndim = len(sigma)
    if exact:
        spacing, reach = (1,) * ndim, tuple(int(3 * s + 0.5) for s in sigma)
    else:
        spacing = tuple(max(1, round(s * (0.5 if ndim == 2 else 0.9))) for s in sigma)
        reach = tuple(max(1, round(2 * s / step)) for s, step in zip(sigma, spacing, strict=True))
    centres = codes[:, *(slice(None, None, s) for s in stride)].contiguous()
    windows = _windows(codes, stride, spacing, reach).clone(memory_format=torch.contiguous_format)
    same = windows.eq_(centres).flatten(0, ndim - 1).flatten(1)
    sums = _moment_weights(tuple(sigma), spacing, reach, codes.device) @ same.float()
    mass = sums[:1]
    mean, square, product = (sums[1:] / mass).split([ndim, ndim, len(sums) - 1 - 2 * ndim])
    variance = (square - mean**2).clamp(min=1e-5)
    pearson = [
        (product[pair] - mean[a] * mean[b]) * (variance[a] * variance[b]).rsqrt()
        for pair, (a, b) in enumerate(itertools.combinations(range(ndim), 2))
    ]
    stacked = torch.cat([mean / 2 + 0.5, variance, torch.stack(pearson) / 2 + 0.5, mass]).clamp(0, 1)
    return (stacked.view(-1, *centres.shape) * (centres > 0)).transpose(0, 1)


def known_descriptors(codes: Tensor, sigma: Sequence[float], stride: Shape) -> Tensor:
    """(batch, 1, *space / stride), true on known voxels with no hidden part of the patch one sigma away."""
    centres = codes[:, *(slice(None, None, s) for s in stride)]
    hidden = codes.clone().eq_(HIDDEN).to(torch.int8)
    near = _windows(hidden, stride, tuple(max(1, round(s)) for s in sigma), (1,) * len(sigma)) == 1
    clear = near.flatten(0, len(sigma) - 1).sum(0, dtype=torch.uint8) == 0
    return ((centres >= 0) & (centres != UNFINISHED) & clear)[:, None]


def _windows(codes: Tensor, stride: Shape, spacing: Shape, reach: Shape) -> Tensor:
    """A view, (*lattice, batch, *space / stride), of the lattice of probes around each voxel."""
    padded = pad_hidden(codes, [r * step for r, step in zip(reach, spacing, strict=True)]).contiguous()
    batch_step, *steps = padded.stride()
    space = [-(-n // s) for n, s in zip(codes.shape[1:], stride, strict=True)]
    return padded.as_strided(
        (*(2 * r + 1 for r in reach), len(codes), *space),
        (*map(int.__mul__, steps, spacing), batch_step, *map(int.__mul__, steps, stride)),
    )


@functools.lru_cache(maxsize=8)
def _moment_weights(sigma: tuple[float, ...], spacing: Shape, reach: Shape, device: torch.device) -> Tensor:
    """(moments, probes): the Gaussian times 1, each offset, each square and each product, in units of sigma."""
    lattice = [torch.arange(-r, r + 1) * step / s for r, step, s in zip(reach, spacing, sigma, strict=True)]
    offsets = torch.cartesian_prod(*lattice).T
    gaussian = torch.exp(-0.5 * (offsets**2).sum(0))
    products = [a * b for a, b in itertools.combinations(offsets, 2)]
    moments = torch.stack([torch.ones_like(gaussian), *offsets, *offsets**2, *products])
    return (moments * gaussian / gaussian.sum()).to(device)
