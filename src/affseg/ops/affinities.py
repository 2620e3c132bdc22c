"""Training targets from codes (see `codes`), in torch. Codes have the shape (batch, *space).

Comparisons are made in place, or into a tensor of the same type: those are vectorised, unlike any that give booleans.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from affseg.geometry import Box, Shape
from affseg.ops.codes import HIDDEN, UNFINISHED, UNPAINTED


def pad_hidden(codes: Tensor, margin: Sequence[int]) -> Tensor:
    return functional.pad(codes, [m for m in reversed(margin) for _ in range(2)], value=HIDDEN)


def neighbours(codes: Tensor, offsets: Sequence[Shape]) -> Tensor:
    """(batch, offsets, *space): the code at `p + offset` for each voxel `p`; `HIDDEN` outside."""
    return torch.stack(_shifted(codes, offsets), dim=1)


def _shifted(codes: Tensor, offsets: Sequence[Shape]) -> list[Tensor]:
    reach = [(max(0, -min(along)), max(0, *along)) for along in zip(*offsets, strict=True)]
    padded = functional.pad(codes, [margin for both in reversed(reach) for margin in both], value=HIDDEN)
    box = Box.at([before for before, _ in reach], codes.shape[1:])
    return [padded[:, *box.shift(offset).slices] for offset in offsets]


def grow_boundaries(codes: Tensor, steps: int, *, in_plane: bool) -> Tensor:
    """Erode each finished object by `steps` voxels. Unknown voxels stay as they are.

    An object is not eroded where it meets a hidden voxel, since it may continue there.
    """
    ndim = codes.ndim - 1
    axes = range(ndim - 2 if in_plane else 0, ndim)
    faces = [tuple(sign * (a == axis) for a in range(ndim)) for axis in axes for sign in (-1, 1)]
    for _ in range(steps):
        at_edge, scratch = torch.zeros_like(codes), torch.empty_like(codes)
        for other in _shifted(codes, faces):
            at_edge.addcmul_(torch.ne(other, codes, out=scratch), other.clone().ne_(HIDDEN))
        at_edge.gt_(0).mul_(torch.gt(codes, 0, out=scratch)).mul_(torch.ne(codes, UNFINISHED, out=scratch))
        codes = at_edge.eq_(0).mul_(codes)
    return codes


def affinities(codes: Tensor, offsets: Sequence[Shape]) -> Tensor:
    """(batch, offsets, *space), true where `p` and `p + offset` lie in one object."""
    # A code that no neighbour has stands for all that is not an object.
    here = codes.clamp(min=0).add_(codes.clone().le_(0), alpha=HIDDEN - 1)
    same = codes.new_empty(len(codes), len(offsets), *codes.shape[1:], dtype=torch.uint8)
    scratch = codes.clone()
    for channel, there in enumerate(_shifted(codes, offsets)):
        same[:, channel] = torch.eq(here, there, out=scratch)
    return same.view(torch.bool)


def known_edges(codes: Tensor, offsets: Sequence[Shape], *, sparse: bool, whole_objects: bool = False) -> Tensor:
    """(batch, offsets, *space), true where the labels settle the affinity, so that it may enter the loss.

    That is so when both ends are known. With `sparse` labels an edge from a finished object to an unpainted
    voxel is also settled, as a boundary: within a plane always, and across planes if objects are `whole_objects`.
    Otherwise, planes with an unknown one between them were labelled separately, and their ids are not compared.
    """
    # Ids do not matter here, and bytes are several times as quick: objects become 1, or 2 if they are unfinished.
    codes = codes.clone().eq_(UNFINISHED).add_(codes.clamp(max=1)).to(torch.int8)
    here, there = codes[:, None], neighbours(codes, offsets)
    known = torch.minimum(here, there).ge_(0).view(torch.bool)
    planes = [offset[0] if len(offset) == 3 and not whole_objects else 0 for offset in offsets]
    if far := [channel for channel, step in enumerate(planes) if abs(step) > 1]:
        gaps = codes.clone().lt_(0).cumsum(1, dtype=torch.int16)
        gaps_there = neighbours(gaps, [(planes[channel], 0, 0) for channel in far])
        for channel, count in zip(far, gaps_there.unbind(1), strict=True):
            known[:, channel] &= count.eq_(gaps).to(torch.int8).view(torch.bool)
    if not sparse:
        return known
    leaves_object = ((here > 0) & (there == UNPAINTED)) | ((there > 0) & (here == UNPAINTED))
    for channel, step in enumerate(planes):
        if not step:
            known[:, channel] |= leaves_object[:, channel]
    return known & ((here == 2) == (there == 2))


def balance(target: Tensor, known: Tensor) -> Tensor:
    """Loss weights that give both classes of each channel half the loss, by gunpowder's rule.

    `target` and `known` are floats of 0 and 1, (batch, channels, *space).
    """
    axes = [0, *range(2, target.ndim)]
    share = ((target * known).sum(axes, keepdim=True) / known.sum(axes, keepdim=True).clamp(min=1)).clamp(0.05, 0.95)
    return known * torch.lerp(0.5 / (1 - share), 0.5 / share, target)
