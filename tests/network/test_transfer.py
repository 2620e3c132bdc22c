import pytest
import torch

from affseg.network import unet
from affseg.network.model import Model, ModelInfo
from affseg.network.transfer import InitialWeights, transfer
from affseg.settings.choices import apply
from affseg.settings.schema import Settings

FLAT = {"network.width": 4, "targets.long_offsets": [(-3, 0), (0, -3)]}
DEEP = FLAT | {
    "network.stem": (1, 2, 2),
    "network.pooling": [(1, 2, 2), (2, 2, 2)],
    "network.kernels": [(3, 3, 3), (1, 3, 3), (3, 3, 3)],
    "targets.long_offsets": [(0, -3, 0), (0, 0, -3)],
}
PICTURE = torch.rand(1, 1, 32, 32, generator=torch.Generator().manual_seed(0))
HEAD = ("boundary_head.weight", "boundary_head.bias")


def info_of(choices, channels=1, **more):
    settings = apply(Settings(), choices)
    return ModelInfo(settings=settings, channels=channels, voxel_size=(1,) * settings.ndim, **more)


def start_of(choices, channels=1, **more):
    info, generator = info_of(choices, channels, **more), torch.Generator().manual_seed(1)
    weights = unet.initialised(info.settings, channels, info.outputs).state_dict()
    return InitialWeights(
        "old", {n: t + 0.1 * torch.randn(t.shape, generator=generator) for n, t in weights.items()}, info
    )


def network_of(start, info=None):
    """A function from raw to the logits of each head: boundaries, descriptors and any classes."""
    weights = transfer(start, info).weights if info else start.weights
    network = Model(info or start.info, weights, torch.device("cpu")).network
    return lambda raw: list(network(raw, network.outputs.names).heads.values())


def test_the_same_network_is_copied_whole():
    start = start_of(FLAT)
    taken = transfer(start, start.info)
    assert (set(taken.copied), taken.adapted, taken.fresh, taken.unused) == (start.weights.keys(), (), (), ())
    assert all(torch.equal(taken.weights[name], start.weights[name]) for name in start.weights)


def test_a_partial_load_reports_the_right_names():
    shallow = FLAT | {"network.depth": 2, "network.pooling": [(2, 2)], "network.kernels": [(3, 3)] * 2}
    start = start_of(shallow | {"targets.long_offsets": []}, classes=("a", "b"))
    taken = transfer(start, info_of(FLAT, channels=2))
    deeper = ("encoder.2.first", "encoder.2.second", "down.1", "decoder.1.first", "decoder.1.second")
    fresh = {f"{layer}.{part}" for layer in deeper for part in ("weight", "gain", "bias")}
    assert set(taken.fresh) == fresh | {"up.1.weight", "up.1.bias"}
    assert set(taken.adapted) == {"stem.weight", "stem.gain", *HEAD}
    assert set(taken.unused) == {"side_heads.classes.weight", "side_heads.classes.bias"}
    assert sorted(taken.copied + taken.adapted + taken.fresh) == sorted(taken.weights)


def test_foreign_weights_are_taken_where_name_and_shape_agree():
    own = start_of(FLAT).weights
    weights = {name: own[name].double() for name in HEAD} | {"fc": torch.ones(3)}
    weights |= {"stem.weight": torch.ones(9, 1, 3, 3), "stem.bias": own["stem.bias"]}
    taken = transfer(InitialWeights("theirs", weights | {"up.0.bias": own["up.0.bias"] / 0}), info_of(FLAT))
    assert (taken.copied, taken.adapted) == (HEAD, ())
    assert taken.unused == ("fc", "stem.weight", "stem.bias", "up.0.bias")


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_other_channels_see_a_grey_picture_as_before(before, after):
    start = start_of(FLAT, before)
    adapted = network_of(start, info_of(FLAT, after))(PICTURE.repeat(1, after, 1, 1))
    torch.testing.assert_close(adapted, network_of(start)(PICTURE.repeat(1, before, 1, 1)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("to_volume", [True, False])
def test_between_2d_and_3d_a_stack_of_equal_planes_gives_the_same_as_one(to_volume):
    start = start_of(FLAT if to_volume else DEEP | {"network.pooling": [(1, 2, 2)] * 2})
    old, new = network_of(start), network_of(start, info_of(DEEP if to_volume else FLAT))
    flat, deep = (old, new) if to_volume else (new, old)
    # The first output is the affinity across planes, which a 2D network has not.
    middle = deep(PICTURE[:, :, None].repeat(1, 1, 16, 1, 1))[0][:, 1:, 8]
    torch.testing.assert_close(middle, flat(PICTURE)[0], atol=1e-4, rtol=0)


def test_outputs_follow_their_offsets_and_names():
    start = start_of(FLAT, classes=("a", "b"))
    info = info_of(FLAT | {"targets.long_offsets": [(0, -4), (2, 2), (-9, 0)]}, classes=("c", "b", "a"))
    old, new = network_of(start), network_of(start, info)
    torch.testing.assert_close(new(PICTURE)[0][:, [0, 1, 4, 2, 5]], old(PICTURE)[0])
    torch.testing.assert_close(new(PICTURE)[2][:, [2, 1]], old(PICTURE)[2])


def test_heads_that_pretraining_has_not_taught_are_not_taken():
    taken = transfer(start_of(FLAT, pretraining="denoising"), info_of(FLAT))
    assert taken.fresh == (*HEAD, "descriptor_head.weight", "descriptor_head.bias")
    assert "side_heads.noise.weight" in taken.unused
