import numpy as np
import pytest
from training.builders import discs, image_of

from affseg.annotation.accept_predictions import accepted_ids
from affseg.annotation.painting import create_painting
from affseg.geometry import Box
from affseg.progress import NO_MONITOR

RAW, OBJECTS = discs((96, 96))
WHOLE = Box.of_shape(RAW.shape)


@pytest.fixture
def painting(tmp_path):
    return create_painting(tmp_path / "painted.zarr", image_of(RAW), None, NO_MONITOR)


def accepted(painting, chosen, shown=WHOLE):
    """The predicted objects that get an id."""
    objects = OBJECTS[shown.slices]
    ids = accepted_ids(painting, objects, shown, 0, chosen)
    assert len(np.unique(ids)) == len(np.unique(objects * (ids > 0)))
    assert (ids[ids > 0] >= painting.unused_id()).all()
    return set(objects[ids > 0].tolist())


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (Box.at((48, 41), (1, 1)), {5}),
        (Box.at((0, 0), (1, 1)), set()),
        (Box((0, 0), (44, 52)), {1, 2}),
        (Box((-20, -20), (200, 200)), set(range(1, 10))),
    ],
)
def test_a_click_accepts_one_object_and_a_box_those_mostly_in_it(painting, chosen, expected):
    assert accepted(painting, chosen) == expected


def test_objects_that_the_preview_cuts_off_are_left_out(painting):
    assert accepted(painting, WHOLE, shown=Box((0, 16), (32, 96))) == {2, 3}


def test_what_is_painted_is_never_overwritten(painting):
    painting.ids[:32, :32], painting.ids[16, 48] = 20, 21
    assert accepted(painting, Box((0, 0), (32, 96))) == {2, 3}
    assert not accepted_ids(painting, OBJECTS, WHOLE, 0, WHOLE)[painting.ids[...] > 0].any()


def test_an_object_keeps_the_id_that_it_has_on_the_next_plane(tmp_path):
    painting = create_painting(tmp_path / "painted.zarr", image_of(np.stack([RAW] * 3)), None, NO_MONITOR)
    painting.ids[0] = 40 * (OBJECTS == 5)
    plane = Box((1, 0, 0), (2, 96, 96))
    ids = accepted_ids(painting, OBJECTS[None].astype(np.uint64), plane, 0, plane)[0]
    np.testing.assert_array_equal(ids == 40, OBJECTS == 5)
    assert len(np.unique(ids)) == 10
