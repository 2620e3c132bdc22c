import math

import pytest
import torch

from affseg.network.losses import Targets, total_loss
from affseg.network.outputs import BOUNDARY_HEAD, declare_outputs
from affseg.network.unet import OutputTensors
from affseg.settings.choices import apply
from affseg.settings.schema import Settings

WEIGHTS = {"short": 1, "long": 2, "foreground": 4, "descriptor": 8}


def heads(boundaries, descriptors=None):
    tensors = OutputTensors(declare_outputs(Settings()), {BOUNDARY_HEAD: boundaries})
    if descriptors is not None:
        tensors["descriptors"] = descriptors
    return tensors


def loss_and_gradients(kind, known):
    """Of a network that says 0.5 everywhere, where all should be 1."""
    choices = {f"targets.{head}_weight": weight for head, weight in WEIGHTS.items()}
    settings = apply(Settings(), choices | {"targets.loss": kind})
    logits, shapes = (torch.zeros(2, n, 4, 4, requires_grad=True) for n in (len(settings.offsets) + 1, 6))
    targets = Targets(heads(logits, shapes).map(torch.ones_like), heads(known.expand_as(logits), known))
    loss = total_loss(heads(logits, shapes), targets, settings)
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


def test_the_cross_entropy_and_its_slope_are_torchs_own():
    generator, settings = torch.Generator().manual_seed(0), apply(Settings(), {"targets.foreground_weight": 1})
    shape = (2, len(settings.offsets) + 1, 5, 5)
    logits = (3 * torch.randn(shape, generator=generator)).requires_grad_()
    truth, weights = (torch.randint(n, shape, generator=generator).float() for n in (2, 4))
    errors = torch.nn.functional.binary_cross_entropy_with_logits(logits, truth, weights, reduction="none")
    expected = sum(errors[:, head].sum() / weights[:, head].sum() for head in (slice(2), slice(2, -1), -1))
    loss = total_loss(heads(logits), Targets(heads(truth), heads(weights)), settings)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits)[0] for value in (loss, expected)))


def test_unlabelled_voxels_lean_to_background_unless_the_network_is_sure_of_an_object():
    settings = Settings()
    logits = torch.tensor([0.0, 9.0, 0.0]).expand(1, len(settings.offsets) + 1, 1, 3).clone().requires_grad_()
    nothing, unlabelled = torch.zeros_like(logits), torch.tensor([[[1.0, 1.0, 0.0]]])
    loss = total_loss(heads(logits), Targets(heads(nothing), heads(nothing), unlabelled=unlabelled), settings)
    doubtful, sure, hidden = torch.autograd.grad(loss, logits)[0][0, -1, 0]
    assert doubtful > 1000 * sure > hidden == 0
