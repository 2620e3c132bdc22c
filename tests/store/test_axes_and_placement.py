import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import ndimage

from affseg import InputError, open_image, open_labels
from affseg.annotation.label_kinds import split_mask
from affseg.annotation.pair import Pair
from affseg.geometry import Box
from affseg.ops.codes import HIDDEN
from affseg.store.image import ImageSpec, StoredArray
from affseg.store.lazy import Cropped
from affseg.store.opening import as_image, as_labels

from helpers import write_zarr

SIZES = {"s": 2, "c": 3, "z": 4, "y": 5, "x": 6}
orders = st.sets(st.sampled_from("scz")).flatmap(lambda extra: st.permutations([*sorted(extra), "y", "x"]))


def placed(array, size=None, offset=None, unit=None, centre=False):
    return StoredArray(array, "it", "zyx"[-array.ndim :], size, offset, unit, offset_is_centre=centre)


def codes_of(raw, labels):
    pair = Pair(as_image(raw), as_labels(labels))
    return pair.read_codes(pair.raw.box, 0)


@given(orders, st.sampled_from(["u1", "i1", ">u2", "<i2", ">i4", "<u8", "<f2", ">f4", ">f8"]))
def test_any_axis_order_byte_order_and_type_reads_the_same(order, dtype):
    standard = [axis for axis in SIZES if axis in order]
    data = np.random.default_rng(0).integers(0, 100, [SIZES[axis] for axis in standard])
    stored = data.transpose([standard.index(axis) for axis in order]).astype(dtype)
    space = [axis for axis in order if axis in "zyx"]
    stated = {"axis_names": order, "voxel_size": [SIZES[a] for a in space], "offset": [-SIZES[a] for a in space]}
    with tempfile.TemporaryDirectory() as folder:
        image = open_image(write_zarr(Path(folder), stored, **stated))
        found = np.stack([image.read(sample=sample) for sample in range(image.samples)])
    assert found.dtype.isnative
    assert np.array_equal(found.reshape(data.shape), data)
    assert image.voxel_size == image.shape == tuple(-start for start in image.offset)


@pytest.mark.parametrize(
    ("shape", "image", "labels"),
    [
        ((3, 256, 256), "cyx", "zyx"),
        ((5, 256, 256), "zyx", "zyx"),
        ((256, 256, 1), "yxc", "yxc"),
        ((2, 9, 64, 64), "czyx", "szyx"),
        ((9, 2, 64, 64), "zcyx", "szyx"),
        ((9, 64, 64, 1), "zyxc", "zyxc"),
        ((7, 1, 9, 64, 64), "sczyx", "sczyx"),
    ],
)
def test_unnamed_axes_are_guessed_as_the_docs_say(shape, image, labels):
    array = np.broadcast_to(np.uint8(1), shape)
    assert (open_image(array).axes, open_labels(array).axes, open_image(array).axes_are_guessed) == (
        image,
        labels,
        True,
    )


@pytest.mark.parametrize(
    ("shape", "space", "channels"),
    [
        ((1, 1, 30, 40, 1), (30, 40), 1),
        ((1, 1, 30, 40, 3), (30, 40), 3),
        ((1, 9, 30, 40, 1), (9, 30, 40), 1),
        ((30, 40, 1, 1), (30, 40), 1),
        ((30, 40, 3, 1), (30, 40), 3),
        ((9, 30, 40, 1, 1), (9, 30, 40), 1),
        ((30, 1, 40), (30, 40), 1),
    ],
)
def test_axes_of_length_one_do_not_mislead(shape, space, channels):
    array = np.broadcast_to(np.uint8(1), shape)
    for image in (open_image(array), open_image(array, voxel_size=[2] * len(space))):
        assert (image.shape, image.channels, image.samples) == (space, channels, 1)


def test_positions_and_times_are_all_pictures(tmp_path, volume):
    image = open_image(write_zarr(tmp_path, volume.reshape(2, 3, 20, 24), axis_names=["position", "time", "y", "x"]))
    assert np.array_equal([image.read(sample=sample)[0] for sample in range(image.samples)], volume)


def test_labels_that_name_no_axes_are_read_in_the_order_that_fits_their_raw(volume):
    raw = open_image(volume.T, axes="xyz")
    for stored in (volume, volume.T):
        assert np.array_equal(as_labels(stored, like=raw).read(), volume)


@given(arrays.basic_indices((4, 5, 6)))
def test_a_lazy_array_is_indexed_as_numpy_is(index):
    data = np.arange(6 * 7 * 8).reshape(6, 7, 8)
    assert np.array_equal(Cropped(data, Box((1, 2, 1), (5, 7, 7)))[index], data[1:5, 2:, 1:7][index])


@given(
    st.tuples(st.integers(-2, 9), st.integers(1, 9)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.sampled_from([0.1, 0.2, 1 / 3, 4]),
    st.sampled_from([("micrometer", 1), ("nanometer", 1000)]),
    st.booleans(),
)
def test_labels_land_on_their_voxels_at_any_offset_coarseness_and_unit(start, factors, size, unit, centre):
    ids, origin = np.arange(1, 13).reshape(3, 4), np.array([7.3, -2.0])
    corner = np.add(start, np.subtract(factors, 1) / 2 * centre)
    sizes, offset = (tuple(unit[1] * values) for values in (np.multiply(factors, size), origin + size * corner))
    if centre and not corner.all():
        return  # Equal offsets are taken for corners.
    raw = placed(np.ones((20, 24)), (size, size), tuple(origin), "micrometer", centre)
    expected = np.full((22, 26), HIDDEN)
    enlarged = np.kron(ids, np.ones(factors, int))
    expected[Box.at(np.add(start, 2), enlarged.shape).slices] = enlarged
    assert np.array_equal(codes_of(raw, placed(ids, sizes, offset, unit[0], centre)), expected[2:, 2:])


def test_full_size_labels_go_with_a_coarser_level_of_the_raw(volume):
    labels = np.kron(volume[0], np.ones((2, 2), int))
    assert np.array_equal(codes_of(placed(volume[0], (2, 2)), placed(labels, (1, 1))), volume[0])


def test_one_plane_of_labels_is_placed_in_a_volume(volume):
    codes = codes_of(placed(volume, (5, 1, 1)), placed(volume[3:4], (5, 1, 1), (15, 0, 0)))
    assert np.array_equal(codes[3], volume[3])
    assert (np.delete(codes, 3, axis=0) == HIDDEN).all()


@pytest.mark.parametrize(
    "stated",
    [(), ((1, 1, 1), (0, 0, 0)), ((1, 0.2, 0.2), None, "micrometer"), ((2000, 200, 200),), ((2, 0.2001, 0.2),)],
)
def test_labels_of_the_same_shape_that_say_less_than_their_raw_pair_voxel_for_voxel(volume, stated):
    raw = placed(volume, (2, 0.2, 0.2), (4, 1, 1), "micrometer")
    assert np.array_equal(codes_of(raw, placed(volume, *stated)), volume)


def test_correcting_the_voxel_size_of_the_raw_does_not_move_the_labels(volume):
    raw = as_image(placed(volume[0], (4, 4)), ImageSpec(voxel_size=(9, 9)))
    assert Pair(raw, as_labels(placed(volume[0, :5, :5], (4, 4), (8, 12)))).region == Box((2, 3), (7, 8))


@pytest.mark.parametrize(
    ("shape", "stated", "cause"),
    [
        ((20, 24), [(8, 8)], "same shape, but voxel sizes"),
        ((10, 12), [], "shapes do not match"),
        ((10, 12), [(4, 4)], "shapes do not match"),
        ((10, 12), [(4000, 4000), (0, 0)], "shapes do not match"),
        ((24, 20), [(4, 4), (0, 0)], "shapes do not match"),
        ((10, 12), [(4, 4), (80, 0)], "do not overlap"),
    ],
)
def test_labels_that_cannot_be_placed_are_refused(shape, stated, cause):
    with pytest.raises(InputError, match=cause):
        codes_of(placed(np.ones((20, 24)), (4, 4)), placed(np.ones(shape, int), *stated))


def test_only_the_stored_chunks_of_coarse_labels_are_looked_at(tmp_path):
    ids = np.zeros((64, 64), np.uint8)
    ids[40, 9] = 1
    labels = open_labels(write_zarr(tmp_path, ids, chunks=(8, 8), resolution=[2, 2]))
    pair = Pair(as_image(placed(np.ones((128, 128)), (1, 1))), labels, sparse=True)
    assert pair.labelled_cells((16, 16)) == [(0, Box((80, 16), (96, 32)))]


def test_a_binary_mask_splits_into_the_pieces_of_each_sample(volume):
    mask = np.random.default_rng(0).random((9, 2, 11)) < 0.4
    labels = open_labels(mask * np.uint8(255), axes="ysx")
    assert not split_mask(open_labels(volume))
    for sample in (0, 1):
        assert np.array_equal(
            split_mask(labels).objects.read(np.s_[2:, :], sample), ndimage.label(mask[:, sample])[0][2:]
        )
