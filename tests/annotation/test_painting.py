import numpy as np
import pytest
from faults.disk import intercepted
from training.builders import discs, image_of, pair_of

from affseg.annotation import painting as painting_module
from affseg.annotation.painting import Painting, create_painting
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.ops.codes import BACKGROUND, UNFINISHED, UNPAINTED
from affseg.progress import NO_MONITOR

from helpers import write_zarr


@pytest.fixture
def painting(tmp_path):
    return create_painting(tmp_path / "painted.zarr", image_of(np.zeros((40, 600))), None, NO_MONITOR)


def first_row(painting):
    return painting.pair.read_codes(Box((0, 0), (1, 4)), 0)[0].tolist()


def test_the_object_in_hand_is_unfinished_until_the_next_is_begun(painting):
    painting.known[0, 2] = 1
    painting.ids[0, 0] = 1
    assert first_row(painting) == [UNFINISHED, UNPAINTED, BACKGROUND, UNPAINTED]
    painting.take_edits()
    painting.ids[0, 1] = 2
    assert first_row(painting) == [1, UNFINISHED, BACKGROUND, UNPAINTED]
    assert painting.take_edits() == {(0, Box((0, 0), (1, 1))), (0, Box((0, 1), (1, 2)))}
    assert not painting.take_edits()


def test_an_object_that_is_left_alone_becomes_finished(painting, monkeypatch):
    painting.ids[0, 0] = 1
    painting.take_edits()
    monkeypatch.setattr(painting_module, "_IDLE_SECONDS", -1)
    assert painting.take_edits()
    assert first_row(painting)[0] == 1


def test_an_accepted_object_is_finished_at_once(painting):
    painting.set_accepted(frozenset({1}))
    painting.ids[0, 0] = 1
    assert first_row(painting)[0] == 1


def test_reopening_brings_back_labels_background_and_accepted_ids_and_reuses_no_id(painting):
    painting.set_accepted(frozenset({3}))
    painting.ids[0, 0], painting.ids[0, 1], painting.known[0, 2] = 3, 7, 1
    painting.ids[0, 1] = 0
    painting.flush()
    again = Painting(painting.folder, painting.pair.raw)
    assert first_row(again) == [3, UNPAINTED, BACKGROUND, UNPAINTED]
    assert (again.pair.accepted, again.unused_id()) == ({3}, 8)


def test_labels_are_not_opened_on_an_image_of_another_shape(painting):
    with pytest.raises(InputError, match="painted on an image of shape 40 x 600"):
        Painting(painting.folder, image_of(np.zeros((40, 60))))


def test_an_edit_in_a_stack_names_its_picture(tmp_path):
    stack = create_painting(tmp_path / "stack.zarr", image_of(np.zeros((3, 20, 20)), "syx"), None, NO_MONITOR)
    stack.ids[2, 5:7, 1] = 1
    assert stack.take_edits() == {(2, Box((5, 1), (7, 2)))}


@pytest.mark.parametrize("sparse", [False, True])
def test_existing_labels_are_the_start_and_their_file_is_never_changed(tmp_path, sparse):
    raw, labels = discs((64, 64))
    path = write_zarr(tmp_path / "given.zarr", labels, accepted=[2])
    files = {file: file.read_bytes() for file in path.iterdir()}
    start = pair_of(raw, path, sparse=sparse)
    painting = create_painting(tmp_path / "painted.zarr", start.raw, start, NO_MONITOR)
    np.testing.assert_array_equal(painting.pair.read_codes(start.region, 0), start.read_codes(start.region, 0))
    assert (painting.unused_id(), painting.pair.accepted) == (5, {2})
    painting.ids[...] = 0
    painting.flush()
    assert {file: file.read_bytes() for file in path.iterdir()} == files


def test_a_start_with_huge_and_reserved_ids_keeps_its_objects_apart(tmp_path):
    labels = np.array([[2**40, 2**40 + 1, 2**64 - 1, 0]] * 2, np.uint64)
    start = pair_of(np.zeros((2, 4)), labels)
    painting = create_painting(tmp_path / "painted.zarr", start.raw, start, NO_MONITOR)
    first, second, *rest = first_row(painting)
    assert 0 < first != second > 0
    assert rest == [UNPAINTED, BACKGROUND]
    assert painting.unused_id() not in painting.ids[...]


def test_strokes_during_saving_leave_no_background_without_its_object_and_no_id_unnoted(painting):
    def paint_meanwhile(kind, paths, act):
        if kind == "move":
            label = painting.unused_id()
            painting.ids[0, label], painting.known[0, label] = label, 1
        return act()

    painting.ids[0, 1], painting.known[0, 1] = 1, 1
    for _ in range(2):
        with intercepted(painting.folder, paint_meanwhile):
            painting.flush()
        saved = Painting(painting.folder, painting.pair.raw)
        assert np.array_equal(saved.known[...] > 0, saved.ids[...] > 0)
        assert 0 < saved.ids[...].max() < saved.unused_id()


@pytest.mark.parametrize("file", ["0/0", ".zarray"])
def test_a_damaged_file_is_named(painting, file):
    painting.ids[0, 0] = 1
    painting.flush()
    (painting.folder / "labels" / "0" / file).write_bytes(b"torn")
    with pytest.raises(InputError, match=r"painted\.zarr.*damaged"):
        Painting(painting.folder, painting.pair.raw).ids[0, 0]
