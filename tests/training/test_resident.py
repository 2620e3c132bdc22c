import numpy as np
import pytest
import torch
from training.builders import dense, pair_of, training_set_of

from affseg.geometry import Box
from affseg.training.objectives import Batches
from affseg.training.resident import ResidentBlocks
from affseg.training.sampler import BlockCache

CPU = torch.device("cpu")


def noise(shape, rng):
    return pair_of(rng.random((2, *shape), np.float32), rng.integers(0, 9, shape), axes="c" + "zyx"[-len(shape) :])


@pytest.mark.parametrize(
    ("shapes", "crop"),
    [([(700, 1100), (30, 9), (512, 520)], (90, 600)), ([(19, 270, 40), (3, 20, 300)], (11, 50, 64))],
)
def test_crops_cut_on_the_device_are_those_cut_on_the_host(shapes, crop):
    rng = np.random.default_rng(0)
    cache = BlockCache([noise(shape, rng) for shape in shapes], (0, 100))
    resident = ResidentBlocks(cache, CPU)
    for _ in range(10):
        places = [(n, 0, Box.around(rng.integers(shapes[n]), crop)) for n in rng.integers(len(shapes), size=3).tolist()]
        expected = map(np.stack, zip(*(cache.read(*place) for place in places), strict=True))
        for ours, theirs in zip(resident.read(places), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_edit_reaches_the_device():
    labels = np.ones((40, 40), np.uint8)
    cache = BlockCache([pair_of(np.eye(40), labels)], (0, 100))
    resident, places = ResidentBlocks(cache, CPU), [(0, 0, Box((0, 0), (8, 8)))]
    resident.read(places)
    labels[:4] = 7
    cache.forget_labels([(0, 0, Box.of_shape(cache.grid))])
    np.testing.assert_array_equal(resident.read(places)[1][0], labels[:8, :8])


def test_batches_are_the_same_from_resident_data_and_once_it_no_longer_fits():
    training_set, settings = training_set_of(dense())
    streamed, batches = (Batches(training_set.sampler, settings, CPU) for _ in range(2))
    batches.resident = ResidentBlocks(training_set.cache, CPU)
    expected = [streamed.get(number)[0] for number in (0, 99)]
    assert torch.equal(batches.get(0)[0], expected[0])
    training_set.cache.overflows = True
    assert torch.equal(batches.get(99)[0], expected[1])
    assert batches.resident is None
    batches.close()
