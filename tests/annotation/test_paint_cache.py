import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from napari.layers import Labels

from affseg.annotation import paint_cache
from affseg.annotation.paint_cache import PaintCache
from affseg.geometry import Box

SHAPE = (3, 10, 13)
indices = st.one_of(
    arrays.basic_indices(SHAPE),
    arrays.integer_array_indices(SHAPE),
    arrays.arrays(bool, SHAPE),
    st.sampled_from([(1, [0, 9], [12, 2]), ([2, 0], slice(2, 9, 3)), (0, ..., [4, -1]), [1, 2], (1, [], [])]),
)


def cache_in(store, shape=SHAPE, chunks=(1, 4, 5)):
    stored, edits = zarr.create_array(store, shape=shape, chunks=chunks, dtype="u4", zarr_format=2), []
    return PaintCache(stored, lambda box, values: edits.append((box, set(values.tolist())))), stored, edits


@settings(max_examples=80)
@given(st.lists(st.tuples(indices, indices, st.integers(0, 3)), max_size=5))
def test_it_reads_writes_reports_and_saves_as_numpy_would(steps):
    (cache, stored, edits), expected = cache_in({}), np.zeros(SHAPE, "u4")
    for written, read, value in steps:
        before = expected.copy()
        cache[written] = expected[written] = expected[written] // 2 + value
        np.testing.assert_array_equal(cache[read], expected[read], strict=True)
        changed = np.argwhere(before != expected)
        around = [Box(tuple(changed.min(0)), tuple(changed.max(0) + 1))] if len(changed) else []
        assert [box for box, _ in edits] == around
        edits.clear()
    cache.flush()
    np.testing.assert_array_equal(stored[...], expected)


@pytest.mark.parametrize("index", [3, (0, -11), (0, 0, 0, 0), ([0], [10], [0])])
def test_an_index_out_of_bounds_is_an_index_error(index):
    with pytest.raises(IndexError):
        cache_in({})[0][index] = 1


def test_naparis_tools_undo_and_redo_act_as_on_numpy():
    cache, stored, _ = cache_in({}, (3, 40, 50), (1, 16, 16))
    layers = Labels(cache), Labels(np.zeros(cache.shape, "u4"))
    gestures = [
        lambda layer: layer.paint((1, 15, 15), 4),
        lambda layer: layer.paint_polygon([(1, 2, 20), (1, 35, 30), (1, 10, 48)], 5),
        lambda layer: layer.fill((1, 39, 0), 6),
        lambda layer: layer.data_setitem((np.array([0, 2]), np.array([1, 39]), np.array([1, 49])), 7),
        *[Labels.undo] * 4,
        *[Labels.redo] * 3,
    ]
    for gesture in gestures:
        before = np.array(cache)
        for layer in layers:
            gesture(layer)
        cache.flush()
        assert (layers[1].data != before).any()
        np.testing.assert_array_equal(stored[...], layers[1].data)


def test_writing_back_a_whole_plane_touches_only_the_chunks_that_changed():
    cache, _, edits = cache_in({})
    plane = cache[1]
    plane[5, 6] = 9
    cache[1] = plane
    assert edits == [(Box((1, 5, 6), (2, 6, 7)), {9})]
    assert cache.stored_boxes() == [Box((1, 4, 5), (2, 8, 10))]


def test_the_first_plane_which_napari_reads_at_every_touch_is_kept_current_and_not_copied():
    cache, _, _ = cache_in({})
    first = cache[0]
    cache[:, 2, 3], cache[[0, 1], [9, 9], [12, 0]] = 5, 6
    assert np.shares_memory(first, cache[0])
    np.testing.assert_array_equal(first, cache[0, :, :])
    assert not first.flags.writeable


def test_nothing_is_lost_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(paint_cache, "_MEMORY_BUDGET", 200)
    (cache, stored, _), expected = cache_in({}), np.arange(np.prod(SHAPE)).reshape(SHAPE)
    for plane in range(3):
        cache[plane] = expected[plane]
        np.testing.assert_array_equal(cache[: plane + 1], expected[: plane + 1])
        cache.flush()
    np.testing.assert_array_equal(stored[...], expected)


def test_a_stroke_during_a_flush_and_a_flush_that_fails_are_saved_by_the_next(monkeypatch):
    cache, stored, _ = cache_in({})
    write = zarr.Array.__setitem__

    def fail(*_):
        raise OSError("No space left on device")

    def paint_meanwhile(*arguments):
        cache[0, 0, 1] = 2
        write(*arguments)

    cache[0, 0, 0] = 1
    monkeypatch.setattr(zarr.Array, "__setitem__", fail)
    with pytest.raises(OSError, match="No space"):
        cache.flush()
    for writer in (paint_meanwhile, write):
        monkeypatch.setattr(zarr.Array, "__setitem__", writer)
        cache.flush()
    assert stored[0, 0, :3].tolist() == [1, 2, 0]
