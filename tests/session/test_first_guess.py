import numpy as np
import pytest
from exchange.foreign_packages import same_objects
from headless import HeadlessUser
from skimage import measure

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.precomputed import PrecomputedLabels
from affseg.pipelines.datatypes import View
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.models import ModelWord
from affseg.pipelines.segment_interactive import segment_into
from affseg.progress import NO_MONITOR
from affseg.session.first_guess import example_diameter
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels


@pytest.mark.parametrize("shape", [(40, 49), (24, 2300), (6, 20, 30)])
def test_labels_as_a_guess_give_each_connected_piece_of_each_id(tmp_path, shape):
    """Ids touch, are one voxel thin, and in the long picture cross the faces of blocks."""
    ids = np.random.default_rng(0).integers(0, 4, [n // 2 + 1 for n in shape[:-1]] + [shape[-1] // 7 + 1], np.uint16)
    ids = ids[np.ix_(*(np.arange(n) // step for n, step in zip(shape, [2] * (len(shape) - 1) + [7], strict=True)))]
    ids[..., 3, :] = 9
    image = as_image(np.zeros(shape, np.uint8), ImageSpec(axes="zyx"[-len(shape) :]))
    result = segment_into(PrecomputedLabels(as_labels(ids, like=image)), image, tmp_path, NO_MONITOR, RunOptions())
    assert same_objects(result.objects.read(), measure.label(ids, connectivity=1))


def test_an_example_gives_the_diameter_of_its_section():
    z, y, x = np.indices((9, 90, 90))
    ball = (np.sqrt(9 * (z - 4) ** 2 + (y - 30) ** 2 + (x - 40) ** 2) < 12).astype(np.uint8)
    image = as_image(ball, ImageSpec(axes="zyx"))
    pairs = [Pair(image, as_labels(ball, like=image))]
    assert example_diameter(View(image, 0, Box.of_voxel((4, 33, 35))), pairs, None) == pytest.approx(24, abs=0.5)
    with pytest.raises(InputError, match="Drag across"):
        example_diameter(View(image, 0, Box.of_voxel((4, 80, 80))), pairs, None)


def test_labels_are_never_the_guess_for_another_image():
    first, second = (as_image(np.zeros((20, 20), np.uint8)) for _ in range(2))
    with HeadlessUser(None) as user:
        guess, model = user.session.first_guess, user.session.model
        user.show(first)
        guess.set_method(as_labels(np.ones((20, 20), np.uint8), like=first))
        user.finish(guess.job)
        assert (model.can_segment, model.source_for_any_image.settings) == (True, None)
        user.show(second)
        assert guess.method is ModelWord.GENERAL
