"""The masked losses of the heads."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from affseg.settings.schema import Settings

#: Of the pull of unlabelled voxels towards background.
_PRIOR_WEIGHT = 0.5


@dataclass(frozen=True)
class Targets:
    """What each head should give, in the shape of its output, with weights that are 0 where nothing is known."""

    boundaries: Tensor  #: the affinities, then the foreground
    boundary_weights: Tensor
    descriptors: Tensor | None
    descriptor_weights: Tensor | None
    descriptor_step: int = 1  #: the descriptors are those of every such pixel of the head's output
    #: (batch, *space): 1 where nothing is known, if most of that is likely to be background.
    unlabelled: Tensor | None = None

    def of(self, patches: slice) -> "Targets":
        tensors = {name: value[patches] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


class _CrossEntropy(torch.autograd.Function):
    """Each channel's weighted sum of binary cross-entropies, for targets of 0 and 1, (batch, channels, *space).

    One sigmoid gives both the value and the slope, in about half the time of torch's own.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        miss = logits.to(torch.float32, copy=True).sigmoid_().sub_(targets)
        # The floor keeps the value finite where the sigmoid has rounded to the wrong end. The slope is exact there too.
        logarithms = miss.abs().neg_().add_(1).clamp_(min=1e-8).log_().mul_(weights)
        context.save_for_backward(miss.mul_(weights))
        return -_per_channel(logarithms)

    @staticmethod
    def backward(context: Any, *of_sums: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = context.saved_tensors
        return slopes * of_sums[0].view(-1, *(1,) * (slopes.ndim - 2)), None, None


def _per_channel(values: Tensor) -> Tensor:
    return values.flatten(2).sum(2).sum(0)


def total_loss(logits: Tensor, descriptor_logits: Tensor, targets: Targets, settings: Settings) -> Tensor:
    """The weighted sum of each head's mean error over the known voxels."""
    options, ndim, weights = settings.targets, settings.ndim, targets.boundary_weights
    if options.loss == "bce":
        error = _CrossEntropy.apply(logits, targets.boundaries, weights)
    else:
        error = _per_channel((logits.float().sigmoid() - targets.boundaries).square() * weights)
    known = _per_channel(weights)
    heads = (
        (slice(ndim), options.short_weight),
        (slice(ndim, -1), options.long_weight),
        (slice(-1, None), options.foreground_weight),
    )
    terms = [weight * error[head].sum() / known[head].sum().clamp(min=1) for head, weight in heads]
    if targets.unlabelled is not None:
        terms.append(_PRIOR_WEIGHT * background_prior(logits, targets.unlabelled, ndim))
    if targets.descriptors is not None and targets.descriptor_weights is not None:
        compared = descriptor_logits[..., :: targets.descriptor_step, :: targets.descriptor_step]
        squares = (compared.float().sigmoid() - targets.descriptors).square() * targets.descriptor_weights
        count = targets.descriptor_weights.sum().clamp(min=1) * squares.shape[1]
        terms.append(options.descriptor_weight * squares.sum() / count)
    return torch.stack(terms).sum()


def background_prior(logits: Tensor, unlabelled: Tensor, ndim: int) -> Tensor:
    """The mean of the nearest affinities and the foreground over the `unlabelled` voxels, (batch, *space).

    This is the sigmoid loss of positive-unlabelled learning (Kiryo et al. 2017). Its slope vanishes where the network
    is sure of an object, so it clears what is doubtful and leaves unpainted objects standing.
    """
    chances = logits[:, :ndim].float().sigmoid().sum(1) + logits[:, -1].float().sigmoid()
    return (chances * unlabelled).sum() / ((ndim + 1) * unlabelled.sum().clamp(min=1))


def class_loss(logits: Tensor, places: Tensor) -> Tensor:
    """Cross-entropy in which every class that is marked counts the same, however few its voxels.

    `logits` is (batch, classes, *space), and `places` (batch, *space) holds the right class, or -1 where none is known.
    """
    errors = functional.cross_entropy(logits.float(), places, ignore_index=-1, reduction="none").flatten()
    bins, zeros = places.flatten() + 1, errors.new_zeros(logits.shape[1] + 1)
    sums, counts = (zeros.index_add(0, bins, values)[1:] for values in (errors, torch.ones_like(errors)))
    return (sums / counts.clamp(min=1)).sum() / counts.count_nonzero().clamp(min=1)


def contrastive_loss(first: Tensor, second: Tensor, temperature: float = 0.15) -> Tensor:
    """InfoNCE: each of the points in `first`, (points, size), must pick out its own row of `second`, and vice versa."""
    likeness = (functional.normalize(first) @ functional.normalize(second).T).float() / temperature
    own = torch.arange(len(first), device=first.device)
    return (functional.cross_entropy(likeness, own) + functional.cross_entropy(likeness.T, own)) / 2
