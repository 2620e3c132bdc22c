import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from affseg.geometry import Box, Frame


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


boxes, grids = st.builds(Box.at, pairs(-9, 9), pairs(1, 9)), pairs(1, 5)


def voxels(box):
    return set(itertools.product(*map(range, box.start, box.stop)))


@given(boxes, boxes)
def test_boxes_meet_and_join_as_their_voxels_do(first, second):
    assert voxels(first & second) == voxels(first) & voxels(second)
    assert (first & second).size == len(voxels(first) & voxels(second))
    both = np.array(list(voxels(first) | voxels(second)))
    assert first | second == Box(tuple(both.min(0)), tuple(both.max(0) + 1))


@given(boxes, grids)
def test_tiles_and_splits_hold_each_voxel_once(box, grid):
    for parts in (box.tiles(grid), box.split(grid)):
        assert sorted(voxel for part in parts for voxel in voxels(part)) == sorted(voxels(box))
        assert all(np.less_equal(part.shape, grid).all() for part in parts)


@given(boxes, grids)
def test_a_snapped_box_is_the_cells_that_hold_its_voxels(box, grid):
    corners = {tuple(np.floor_divide(voxel, grid) * grid) for voxel in voxels(box)}
    assert [cell.start for cell in box.cells(grid)] == sorted(corners)
    assert voxels(box.snap(grid)) == {voxel for cell in box.cells(grid) for voxel in voxels(cell)}


@given(boxes, boxes)
def test_a_moved_box_keeps_its_shape_and_overlaps_as_much_as_it_can(box, outer):
    moved = box.moved_into(outer)
    assert moved.shape == box.shape
    assert (moved & outer).shape == tuple(map(min, box.shape, outer.shape))


@given(boxes, grids)
def test_within_cuts_a_box_from_the_array_of_a_larger_one(box, margin):
    outer = box.grow(margin)
    positions = np.moveaxis(np.indices(outer.shape), 0, -1) + outer.start
    assert set(map(tuple, positions[box.within(outer)].reshape(-1, 2))) == voxels(box)


def test_a_frame_converts_between_known_units_only():
    frame = Frame((0.5, 0.25), (2.0, -1.0), "micrometer")
    assert frame.in_unit("nanometer") == Frame((500, 250), (2000, -1000), "nanometer")
    assert frame.in_unit(None) == Frame((0.5, 0.25), (2, -1))
    assert frame.starting_at((2, 4)).offset == pytest.approx((3, 0))
