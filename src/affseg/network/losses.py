"""The masked loss over all heads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from affseg.settings.schema import Settings


@dataclass(frozen=True)
class Targets:
    """What each head should give, in the shape of its output, with weights that are 0 where nothing is known."""

    boundaries: Tensor  #: the affinities, then the foreground
    boundary_weights: Tensor
    descriptors: Tensor | None
    descriptor_weights: Tensor | None
    descriptor_step: int = 1  #: the descriptors are those of every such pixel of the head's output


def total_loss(logits: Tensor, descriptor_logits: Tensor, targets: Targets, settings: Settings) -> Tensor:
    """The weighted sum of each head's mean error over the known voxels."""
    options, ndim, weights = settings.targets, settings.ndim, targets.boundary_weights
    logits = logits.float()
    if options.loss == "bce":
        errors = functional.binary_cross_entropy_with_logits(logits, targets.boundaries, weights, reduction="none")
    else:
        errors = (logits.sigmoid() - targets.boundaries).square() * weights
    error, known = errors.flatten(2).sum((0, 2)), weights.flatten(2).sum((0, 2))
    heads = (
        (slice(ndim), options.short_weight),
        (slice(ndim, -1), options.long_weight),
        (slice(-1, None), options.foreground_weight),
    )
    terms = [weight * error[head].sum() / known[head].sum().clamp(min=1) for head, weight in heads]
    if targets.descriptors is not None and targets.descriptor_weights is not None:
        compared = descriptor_logits[..., :: targets.descriptor_step, :: targets.descriptor_step]
        squares = (compared.float().sigmoid() - targets.descriptors).square() * targets.descriptor_weights
        count = targets.descriptor_weights.sum().clamp(min=1) * squares.shape[1]
        terms.append(options.descriptor_weight * squares.sum() / count)
    return torch.stack(terms).sum()
