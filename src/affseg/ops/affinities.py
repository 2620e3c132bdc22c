"""Training targets from codes (see `codes`), in torch. Codes have the shape (batch, *space)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from affseg.geometry import Box, Shape
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED


def pad_hidden(codes: Tensor, margin: Sequence[int]) -> Tensor:
    return functional.pad(codes, [m for m in reversed(margin) for _ in range(2)], value=HIDDEN)


def neighbours(codes: Tensor, offsets: Sequence[Shape]) -> Tensor:
    """(batch, offsets, *space): the code at `p + offset` for each voxel `p`; `HIDDEN` outside."""
    margin = [max(map(abs, along)) for along in zip(*offsets, strict=True)]
    padded, box = pad_hidden(codes, margin), Box.at(margin, codes.shape[1:])
    return torch.stack([padded[:, *box.shift(offset).slices] for offset in offsets], dim=1)


def grow_boundaries(codes: Tensor, steps: int, *, in_plane: bool) -> Tensor:
    """Erode each finished object by `steps` voxels. Unknown voxels stay as they are.

    An object is not eroded where it meets a hidden voxel, since it may go on there.
    """
    ndim = codes.ndim - 1
    axes = range(ndim - 2 if in_plane else 0, ndim)
    faces = [tuple(sign * (a == axis) for a in range(ndim)) for axis in axes for sign in (-1, 1)]
    for _ in range(steps):
        other = neighbours(codes, faces)
        at_edge = other.clone().ne_(HIDDEN).mul_(other.ne_(codes[:, None])).amax(1) > 0
        codes = codes.masked_fill(at_edge & (codes > 0) & (codes != UNFINISHED), BACKGROUND)
    return codes


def affinities(codes: Tensor, offsets: Sequence[Shape]) -> Tensor:
    """(batch, offsets, *space), true where `p` and `p + offset` lie in one object."""
    # A code that no neighbour has stands for all that is not an object. Comparing in place is vectorised.
    here = codes.masked_fill(codes <= 0, HIDDEN - 1)[:, None]
    return neighbours(codes, offsets).eq_(here).to(torch.uint8).view(torch.bool)


def known_edges(codes: Tensor, offsets: Sequence[Shape], *, sparse: bool, whole_objects: bool = False) -> Tensor:
    """(batch, offsets, *space), true where the labels settle the affinity, so that it may enter the loss.

    That is so when both ends are known. With `sparse` labels an edge from a finished object to an unpainted
    voxel is also settled, as a boundary: within a plane always, and across planes if objects are `whole_objects`.
    Otherwise, planes with an unknown one between them were labelled separately, and their ids are not compared.
    """
    # Ids do not matter here, and bytes are several times as quick: objects become 1, or 2 if they are unfinished.
    codes = codes.clamp(max=1).to(torch.int8) + (codes == UNFINISHED)
    here, there = codes[:, None], neighbours(codes, offsets)
    known = torch.minimum(here, there) >= 0
    planes = [offset[0] if len(offset) == 3 and not whole_objects else 0 for offset in offsets]
    if far := [channel for channel, step in enumerate(planes) if abs(step) > 1]:
        gaps = (codes < 0).cumsum(1, dtype=torch.int16)
        gaps_there = neighbours(gaps, [(planes[channel], 0, 0) for channel in far])
        for channel, count in zip(far, gaps_there.unbind(1), strict=True):
            known[:, channel] &= count == gaps
    if not sparse:
        return known
    leaves_object = ((here > 0) & (there == UNPAINTED)) | ((there > 0) & (here == UNPAINTED))
    for channel, step in enumerate(planes):
        if not step:
            known[:, channel] |= leaves_object[:, channel]
    return known & ((here == 2) == (there == 2))


def balance(target: Tensor, known: Tensor) -> Tensor:
    """Weights that give both classes of each channel half the loss, by gunpowder's rule.

    `target` and `known` are floats of 0 and 1, (batch, channels, *space).
    """
    axes = [0, *range(2, target.ndim)]
    share = ((target * known).sum(axes, keepdim=True) / known.sum(axes, keepdim=True).clamp(min=1)).clamp(0.05, 0.95)
    return known * torch.lerp(0.5 / (1 - share), 0.5 / share, target)
