import pytest
import torch

from affseg.training.optimisers import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = 1e-5 * torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalised(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, torch.diag_embed(values), atol=1e-3, rtol=0)
    assert 0.6 < values.min() <= values.max() < 1.25


def test_the_momentum_of_a_unit_that_stops_firing_reaches_zero_without_becoming_subnormal():
    kernel = torch.nn.Parameter(torch.ones(2, 2, 3, 3))
    optimiser = Muon([kernel], [torch.nn.Parameter(torch.ones(1))], weight_decay=0, fused=False)
    kernel.grad = torch.full_like(kernel, 1e-6)
    for _ in range(300):
        optimiser.step()
        kernel.grad[0] = 0
        momentum = optimiser.state[kernel]["momentum"]
        assert momentum[momentum != 0].square().min() >= torch.finfo(torch.float32).tiny
    assert not momentum[0].any()
    torch.testing.assert_close(momentum[1], kernel.grad[1], atol=0, rtol=1e-4)
