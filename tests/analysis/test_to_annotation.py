import numpy as np
import pytest
from fake_results import fake_result, same_objects

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Filters
from affseg.analysis.correcting.to_annotation import sync_annotation
from affseg.annotation.painting import Painting, create_painting
from affseg.annotation.survey import Survey
from affseg.ops.codes import BACKGROUND, UNPAINTED
from affseg.progress import NO_MONITOR

STRIPES = np.repeat(np.arange(6), 5)[None].repeat(10, 0)


@pytest.fixture
def corrections():
    return Corrections(fake_result(STRIPES))


@pytest.fixture
def painting(corrections, tmp_path):
    return create_painting(tmp_path / "painting", corrections.current.segmentation.image, None, NO_MONITOR)


def codes(painting):
    return painting.pair.read_codes(painting.pair.raw.box, 0)


def test_corrections_become_annotation_that_the_trainer_hears_of_and_undo_takes_back(corrections, painting):
    corrections.apply(edits.merge(corrections.current, [1, 2]))
    corrections.apply(edits.confirm(corrections.current, [3]))
    corrections.apply(edits.delete(corrections.current, [4]))
    corrections.apply(edits.set_filters(Filters(smallest=60)))
    assert sync_annotation(painting, corrections.current, "a") == 2
    assert same_objects(codes(painting).clip(0), np.array([0, 1, 1, 2, 0, 0])[STRIPES])
    assert codes(painting)[0, [0, 20, 25]].tolist() == [BACKGROUND, BACKGROUND, UNPAINTED]
    assert painting.pair.accepted == set(codes(painting)[0, [5, 15]])
    assert painting.take_edits()
    assert sync_annotation(painting, corrections.current, "a") == 2
    assert not painting.take_edits()

    while corrections.undo():
        pass
    reopened = Painting(painting.folder, painting.pair.raw)
    assert sync_annotation(reopened, corrections.current, "a") == 0
    assert (codes(reopened) == UNPAINTED).all()


def test_what_the_user_has_painted_is_never_changed(corrections, painting):
    painting.ids[:, 5:9] = 7
    painting.ids[0, 15] = 8
    painting.known[:, 21] = 1
    painting.finish_object()
    before, in_the_brush = codes(painting), painting.unused_id()
    corrections.apply(edits.confirm(corrections.current, [1, 3]))
    corrections.apply(edits.delete(corrections.current, [4]))
    assert sync_annotation(painting, corrections.current, "a") == 1
    assert codes(painting)[0, [5, 9, 15]].tolist() == [7, UNPAINTED, 8]
    assert codes(painting)[1, 15] > in_the_brush
    corrections.apply(edits.set_teaching(False))
    sync_annotation(painting, corrections.current, "a")
    np.testing.assert_array_equal(codes(painting), before)


def test_lessons_outlast_a_change_of_result(corrections, painting):
    corrections.apply(edits.confirm(corrections.current, [2]))
    sync_annotation(painting, corrections.current, "a")
    taught = codes(painting)
    carried = Corrections(fake_result(STRIPES.T.repeat(3, 1)[::3]))
    carried.transfer_from(corrections.current)
    assert sync_annotation(painting, carried.current, "b") == 1
    sync_annotation(painting, Corrections(fake_result(STRIPES)).current, "c")
    np.testing.assert_array_equal(codes(painting).clip(0), taught.clip(0))


def test_objects_on_a_background_teach_that_too_and_so_are_not_taken_to_fill_the_image(tmp_path):
    objects, expected = np.zeros((80, 600), int), np.full((80, 600), UNPAINTED)
    objects[30:50, 490:510], objects[30:50, 515:540], objects[5:20, 5:20] = 1, 2, 3
    corrections = Corrections(fake_result(objects))
    painting = create_painting(tmp_path, corrections.current.segmentation.image, None, NO_MONITOR)
    corrections.apply(edits.confirm(corrections.current, [int(corrections.current.objects.read()[40, 500])]))
    sync_annotation(painting, corrections.current, "a")
    expected[18:62, 478:522] = BACKGROUND
    expected[objects == 1], expected[objects == 2] = codes(painting).max(), UNPAINTED
    np.testing.assert_array_equal(codes(painting), expected)
    assert not Survey([painting.pair], NO_MONITOR).facts().objects_fill


def test_deleting_teaches_no_background_where_objects_fill_the_image(painting):
    corrections = Corrections(fake_result(STRIPES, fill=True))
    corrections.apply(edits.delete(corrections.current, [4]))
    sync_annotation(painting, corrections.current, "a")
    assert (codes(painting) == UNPAINTED).all()
