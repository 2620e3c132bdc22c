import pytest
import torch
from training.builders import dense, same_tensors, training_set_of

from affseg.network import unet
from affseg.network.outputs import BOUNDARY_HEAD, descriptor_names
from affseg.settings import layout

from helpers import cells, nuclei

SHAPES = [
    (cells, {}),
    (cells, {"network.depth": 1, "network.stem": (1, 1)}),
    (cells, {"network.stem": (3, 1), "network.pooling": [(2, 3)], "network.kernels": [(5, 3), (3, 1)]}),
    (nuclei, {"network.depth": 2}),
]


@pytest.mark.parametrize(("specimen", "choices"), SHAPES)
def test_outputs_have_their_shapes_and_depend_on_nothing_beyond_the_halo(specimen, choices):
    settings = training_set_of(dense(specimen()), choices)[1]
    halo, stride = layout.halo(settings.network), layout.stride(settings.network)
    middle = [(reach // step + 2) * step for reach, step in zip(halo, stride, strict=True)]
    network = unet.initialised(settings, channels=2).eval()
    raw = torch.rand(1, 2, *(2 * m for m in middle), generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = network(raw, network.outputs.names)
    logits, descriptors = outputs.heads[BOUNDARY_HEAD], outputs["descriptors"]
    assert logits.shape == (1, len(settings.offsets) + 1, *raw.shape[2:])
    assert descriptors.shape[1] == len(descriptor_names(settings.ndim))
    for voxel in (torch.tensor(middle), torch.tensor(middle) - 1):
        (gradient,) = torch.autograd.grad(logits[0, :, *voxel].sum(), raw, retain_graph=True)
        assert ((gradient[0, 0].nonzero() - voxel).abs().amax(0) <= torch.tensor(halo)).all()
    assert unet.count_parameters(settings, 2) == sum(weight.numel() for weight in network.parameters())


def test_first_weights_follow_the_seed_and_leave_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (
        unet.initialised(training_set_of(dense(), {"training.seed": seed})[1], 1).state_dict() for seed in (1, 1, 2)
    )
    assert same_tensors(first, again)
    assert not same_tensors(first, other)
    assert torch.equal(state, torch.get_rng_state())
