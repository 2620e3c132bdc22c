"""The masked losses of the heads."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from affseg.network.outputs import BOUNDARY_HEAD, WATERSHED_INPUTS
from affseg.network.unet import OutputTensors
from affseg.settings.schema import Settings

#: The weight of the pull of unlabelled voxels towards background.
PRIOR_WEIGHT = 0.5
#: Added to the true density in the divisor of its loss, so that a batch without a dot weighs little more than others.
_BACKGROUND_DENSITY = 0.01
_CONTRASTIVE_TEMPERATURE = 0.15


@dataclass(frozen=True)
class Targets:
    """The target of each output, by name and in the shape of its logits, with weights that are 0 where unknown."""

    values: OutputTensors
    weights: OutputTensors
    descriptor_step: int = 1  #: the descriptors are those of every such pixel of the head's output
    #: (batch, *space): 1 where nothing is known, if most of that is likely to be background.
    unlabelled: Tensor | None = None

    def of(self, patches: slice) -> "Targets":
        """The targets of some patches of the batch."""
        values, weights = (tensors.map(lambda tensor: tensor[patches]) for tensors in (self.values, self.weights))
        unlabelled = None if self.unlabelled is None else self.unlabelled[patches]
        return replace(self, values=values, weights=weights, unlabelled=unlabelled)


class _CrossEntropy(torch.autograd.Function):
    """Each channel's weighted sum of binary cross-entropies, for targets of 0 and 1, (batch, channels, *space).

    One sigmoid gives both the value and the gradient, in about half the time of torch's own.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        residuals = logits.to(torch.float32, copy=True).sigmoid_().sub_(targets)
        # The floor keeps the value finite where the sigmoid has rounded to the wrong end; the gradient stays exact.
        logarithms = residuals.abs().neg_().add_(1).clamp_(min=1e-8).log_().mul_(weights)
        context.save_for_backward(residuals.mul_(weights))
        return -_per_channel(logarithms)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        (gradients,) = context.saved_tensors
        return gradients * grad_outputs[0].view(-1, *(1,) * (gradients.ndim - 2)), None, None


def _per_channel(values: Tensor) -> Tensor:
    return values.flatten(2).sum(2).sum(0)


def total_loss(
    logits: OutputTensors, targets: Targets, settings: Settings, prior_weight: float = PRIOR_WEIGHT
) -> Tensor:
    """The weighted sum of each output's mean error over the known voxels."""
    terms = _boundary_losses(logits, targets, settings)
    if targets.unlabelled is not None:
        terms.append(prior_weight * background_prior(logits, targets.unlabelled, settings.ndim))
    if "descriptors" in targets.values.names:
        compared = logits["descriptors"][..., :: targets.descriptor_step, :: targets.descriptor_step]
        weights = targets.weights["descriptors"]
        squares = (compared.float().sigmoid() - targets.values["descriptors"]).square() * weights
        count = weights.sum().clamp(min=1) * squares.shape[1]
        terms.append(settings.targets.descriptor_weight * squares.sum() / count)
    return torch.stack(terms).sum()


def _boundary_losses(logits: OutputTensors, targets: Targets, settings: Settings) -> list[Tensor]:
    """The weighted losses of the short affinities, the long affinities and the foreground."""
    options = settings.targets
    predicted, truth, weights = (tensors.heads[BOUNDARY_HEAD] for tensors in (logits, targets.values, targets.weights))
    if options.loss == "bce":
        errors = _CrossEntropy.apply(predicted, truth, weights)
    else:
        errors = _per_channel((predicted.float().sigmoid() - truth).square() * weights)
    known = _per_channel(weights)
    affinities, foreground = map(logits.spec.of_head(BOUNDARY_HEAD).channels_of, WATERSHED_INPUTS)
    first_long = affinities.start + settings.ndim
    groups = (
        (slice(affinities.start, first_long), options.short_weight),
        (slice(first_long, affinities.stop), options.long_weight),
        (foreground, options.foreground_weight),
    )
    return [weight * errors[channels].sum() / known[channels].sum().clamp(min=1) for channels, weight in groups]


def background_prior(logits: OutputTensors, unlabelled: Tensor, ndim: int) -> Tensor:
    """The mean of the nearest affinities and the foreground over the `unlabelled` voxels, (batch, *space).

    This is the sigmoid loss of positive-unlabelled learning (Kiryo et al. 2017). Its gradient vanishes where the
    network is sure of an object, so it clears what is doubtful and leaves unpainted objects standing.
    """
    nearest = logits["affinities"][:, :ndim].float().sigmoid().sum(1)
    probabilities = nearest + logits["foreground"][:, 0].float().sigmoid()
    return (probabilities * unlabelled).sum() / ((ndim + 1) * unlabelled.sum().clamp(min=1))


def class_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy in which every class that is marked counts the same, however few its voxels.

    `logits` is (batch, classes, *space), and `truth` (batch, *space) holds the true class, or -1 where none is known.
    """
    errors = functional.cross_entropy(logits.float(), truth, ignore_index=-1, reduction="none").flatten()
    bins = truth.flatten() + 1
    zeros = errors.new_zeros(logits.shape[1] + 1)
    sums, counts = (zeros.index_add(0, bins, values)[1:] for values in (errors, torch.ones_like(errors)))
    return (sums / counts.clamp(min=1)).sum() / counts.count_nonzero().clamp(min=1)


def density_loss(outputs: OutputTensors, targets: Targets) -> Tensor:
    """The cross-entropy of the known voxels beyond the least that is possible, for each unit of true density.

    Taken per voxel, it would be the smaller the sparser the objects are.
    """
    logits, density, known = outputs["density"], targets.values["density"], targets.weights["density"]
    errors = functional.binary_cross_entropy_with_logits(logits.float(), density, reduction="none")
    errors = errors - torch.special.entr(density) - torch.special.entr(1 - density)
    return (errors * known).sum() / ((density + _BACKGROUND_DENSITY) * known).sum().clamp(min=1)


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """InfoNCE: each of the points in `first`, (points, size), must pick out its own row of `second`, and vice versa."""
    similarity = (functional.normalize(first) @ functional.normalize(second).T).float() / _CONTRASTIVE_TEMPERATURE
    own = torch.arange(len(first), device=first.device)
    return (functional.cross_entropy(similarity, own) + functional.cross_entropy(similarity.T, own)) / 2
