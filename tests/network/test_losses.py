import math

import pytest
import torch

from affseg.network.losses import Targets, total_loss
from affseg.settings.choices import apply
from affseg.settings.schema import Settings

WEIGHTS = {"short": 1, "long": 2, "foreground": 4, "descriptor": 8}


def loss_and_gradients(kind, known):
    """Of a network that says 0.5 everywhere, where all should be 1."""
    choices = {f"targets.{head}_weight": weight for head, weight in WEIGHTS.items()}
    settings = apply(Settings(), choices | {"targets.loss": kind})
    logits, shapes = (torch.zeros(2, n, 4, 4, requires_grad=True) for n in (len(settings.offsets) + 1, 6))
    targets = Targets(torch.ones_like(logits), known.expand_as(logits), torch.ones_like(shapes), known)
    loss = total_loss(logits, shapes, targets, settings)
    return loss.item(), torch.cat(torch.autograd.grad(loss, (logits, shapes)), dim=1)


@pytest.mark.parametrize(("kind", "error"), [("bce", math.log(2)), ("mse", 0.25)])
def test_the_loss_sums_each_heads_mean_over_known_voxels_and_no_other_has_a_gradient(kind, error):
    known = torch.eye(4).expand(2, 1, 4, 4)
    loss, gradients = loss_and_gradients(kind, known)
    assert loss == pytest.approx(7 * error + 8 * 0.25)
    assert torch.equal(gradients != 0, known.expand_as(gradients) > 0)


def test_a_batch_in_which_nothing_is_known_teaches_nothing():
    loss, gradients = loss_and_gradients("bce", torch.zeros(2, 1, 4, 4))
    assert loss == 0
    assert not gradients.any()
