"""Copy-paste augmentation and background rims for sparse labels, in torch. Codes are (batch, *space)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from affseg.geometry import Shape
from affseg.ops.affinities import neighbours
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED

#: Flipped in the code of a pasted object, which may land beside the object that it is a copy of.
_COPY_BIT = 2**29


def paste_objects(raw: Tensor, codes: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Copy-paste augmentation (Ghiasi et al. 2021): patch `n` gets the finished objects of patch `sources[n]`.

    `raw` is (batch, channels, y, x). Copies go behind the patch's own objects, so that each object is seen on other
    backgrounds and touching other neighbours. A patch that is its own source stays as it is.
    """
    theirs = codes[sources]
    is_other = (sources != torch.arange(len(codes), device=codes.device))[:, None, None]
    is_free = (codes <= 0) & is_other
    is_copied = _is_finished(theirs)
    with_edge = dilate(is_copied, 1)
    # The copy brings its real edge along and fades out beyond it, so that no seam gives the outline away.
    opacity = functional.avg_pool2d(with_edge[:, None].to(raw.dtype), 3, stride=1, padding=1) * is_free[:, None]
    codes = torch.where(is_copied & is_free, theirs.bitwise_xor(_COPY_BIT).clamp_(1, UNFINISHED - 1), codes)
    # Where the source is hidden the object may continue, so its cut there is no outline.
    codes = codes.masked_fill(with_edge & is_free & (theirs == HIDDEN), HIDDEN)
    return torch.lerp(raw, raw[sources], opacity), codes


def rim_edges(codes: Tensor, offsets: Sequence[Shape], width: int) -> Tensor:
    """(batch, offsets + 1, *space): the edges, then the voxels, of the unpainted rim of finished objects.

    The rim is `width` pixels wide within a plane. Its edges lead, in that plane, to unpainted voxels or background.
    """
    rim = (dilate(_is_finished(codes), width) & (codes == UNPAINTED))[:, None]
    there = neighbours(codes.clamp(max=1).to(torch.int8), offsets)
    edges = rim & ((there == UNPAINTED) | (there == BACKGROUND))
    for channel, offset in enumerate(offsets):
        if any(offset[:-2]):
            edges[:, channel] = False
    return torch.cat([edges, rim], dim=1)


def dilate(mask: Tensor, radius: int) -> Tensor:
    """`mask`, (..., y, x), grown by a square within each plane."""
    for axis in (-2, -1):
        grown = mask.clone()
        for shift in range(1, min(radius, mask.shape[axis] - 1) + 1):
            length = mask.shape[axis] - shift
            grown.narrow(axis, shift, length).logical_or_(mask.narrow(axis, 0, length))
            grown.narrow(axis, 0, length).logical_or_(mask.narrow(axis, shift, length))
        mask = grown
    return mask


def _is_finished(codes: Tensor) -> Tensor:
    return (codes > 0) & (codes != UNFINISHED)
