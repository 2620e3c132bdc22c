import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import block_reduce

from affseg import InputError, open_image, open_labels
from affseg.geometry import Frame
from affseg.progress import Cancelled, CancelToken, Monitor
from affseg.store.browsing import levels_of, list_images
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.saving import check_output, save
from affseg.store.zarr_write import create_image, write_small_image


@given(
    name=st.sampled_from(["a.zarr", "a.tif", "a.ome.tif"]),
    shape=st.tuples(*(st.integers(1, 4),) * 3, st.integers(2, 7), st.integers(2, 7)),
    dtype=st.sampled_from(["u1", "i2", ">u2", "u4", "i8", "f2", "f4", "f8"]),
    size=st.tuples(*(st.sampled_from([1, 0.108333, 40, 0.3]),) * 3),
    offset=st.tuples(*(st.sampled_from([0, -7.25, 1e5]),) * 3),
    unit=st.sampled_from([None, "angstrom", "nanometer", "micrometer", "millimeter"]),
)
def test_what_is_saved_reads_back_the_same(name, shape, dtype, size, offset, unit):
    data = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
    image = as_image(data, ImageSpec(axes="sczyx", voxel_size=size, offset=offset, unit=unit))
    with tempfile.TemporaryDirectory() as folder:
        save(image, Path(folder, name))
        again = open_image(Path(folder, name))
        assert np.array_equal(again.read(sample=shape[0] - 1), image.read(sample=shape[0] - 1))
    assert (again.samples, again.unit, again.axes_are_guessed) == (shape[0], unit, False)
    np.testing.assert_allclose([again.voxel_size, again.offset], [image.voxel_size, image.offset], rtol=1e-7)


@pytest.mark.parametrize("axes", ["yx", "cyx", "szyx", "sczyx"])
def test_an_independent_validator_accepts_our_ome_zarr(tmp_path, axes):
    data, ndim = np.ones([300 if axis in "yx" else 2 for axis in axes], np.uint32), 2 + ("z" in axes)
    source = ImageSpec(axes=axes, voxel_size=(0.5,) * ndim, offset=(3,) * ndim, unit="micrometer")
    save((as_image if "c" in axes else as_labels)(data, source), tmp_path / "a.zarr")
    assert len(yaozarrs.validate_zarr_store(tmp_path / "a.zarr").ome_metadata().multiscales[0].datasets) == 2


def test_a_pyramid_averages_intensities_and_never_ids(tmp_path):
    data = np.random.default_rng(0).integers(1, 9, (4, 1030, 70)) * 1000
    for name, opened in (("image.zarr", open_image), ("ids.zarr", open_labels)):
        save(opened(data.astype(float if opened is open_image else int), voxel_size=(4, 1, 1)), tmp_path / name)
    levels = levels_of(open_image(tmp_path / "image.zarr"))
    assert [level.voxel_size for level in levels] == [(4, 1, 1), (4, 2, 2), (4, 4, 4), (8, 8, 8)]
    assert levels[2].offset == (0, 1.5, 1.5)
    np.testing.assert_allclose(levels[1].read()[0], block_reduce(data, (1, 2, 2), np.mean))
    assert np.array_equal(open_labels(tmp_path / "ids.zarr" / "3").read(), data[::2, ::8, ::8])


@pytest.mark.parametrize(
    ("size", "offset", "unit", "expected"),
    [
        ((8, 4), (-80, 12), "nanometer", ([8, 4], [-80, 12], ["nm", "nm"])),
        ((0.25, 0.2), (-5, 2), "micrometer", ([250, 200], [-5000, 2000], ["nm", "nm"])),
        ((1 / 3, 1 / 3), (1, 0), "micrometer", ([333333, 333333], [999999, 0], ["pm", "pm"])),
    ],
)
def test_funlib_and_gunpowder_get_whole_numbers(tmp_path, volume, size, offset, unit, expected):
    save(as_labels(volume[0], ImageSpec(voxel_size=size, offset=offset, unit=unit)), tmp_path / "a.zarr")
    stated = zarr.open_array(tmp_path / "a.zarr" / "0").attrs
    assert (stated["voxel_size"], stated["offset"], stated["units"]) == expected
    assert stated["resolution"] == stated["voxel_size"]


@pytest.mark.parametrize(
    ("largest", "is_imagej", "warnings"), [(65_535, True, 0), (65_536, False, 0), (2**32 - 1, False, 1)]
)
def test_tiff_keeps_every_id_in_the_format_that_suits_fiji(tmp_path, volume, largest, is_imagej, warnings):
    ids, events = np.append(volume.ravel()[1:], largest).astype(np.uint64).reshape(volume.shape), []
    save(open_labels(ids), tmp_path / "a.tif", Monitor(events.append))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert (file.is_imagej, file.is_ome) == (is_imagej, not is_imagej)
        assert np.array_equal(file.asarray(), ids)
    assert sum("Fiji" in str(event) for event in events) == warnings
    assert [entry.kind for entry in list_images(tmp_path / "a.tif")] == ["labels"]


def test_ids_past_32_bits_go_into_zarr_only(tmp_path):
    labels = open_labels(np.full((4, 4), 2**64 - 4, np.uint64))
    with pytest.raises(InputError, match=r"\.zarr instead"):
        save(labels, tmp_path / "a.tif")
    save(labels, tmp_path / "a.zarr")
    assert np.array_equal(open_labels(tmp_path / "a.zarr").read(), labels.read())


@pytest.mark.parametrize("name", ["a.zarr", "a.tif"])
def test_a_cancelled_save_leaves_the_earlier_file(tmp_path, volume, name):
    save(open_labels(volume), tmp_path / name)
    (token := CancelToken()).cancel()
    with pytest.raises(Cancelled):
        save(open_labels(volume + 1), tmp_path / name, Monitor(token=token))
    assert np.array_equal(open_labels(tmp_path / name).read(), volume)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a.h5", "a.h5/objects", "a.png", "notes.txt/a.zarr"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="cannot be written"):
        check_output(tmp_path / name, [], overwrite=True)


@pytest.mark.parametrize(("axes", "shape"), [("yx", (40, 50)), ("szcyx", (2, 3, 2, 40, 50))])
def test_planes_too_large_to_hold_are_written_as_tiles(tmp_path, monkeypatch, axes, shape):
    monkeypatch.setattr("affseg.store.formats.tiff_write._MAX_PLANE_BYTES", 100)
    monkeypatch.setattr("affseg.store.formats.tiff_write._TILE", (16, 32))
    data = np.random.default_rng(0).integers(0, 999, shape, np.uint16)
    save(open_image(data, axes=axes), tmp_path / "out.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert file.pages[0].is_tiled
        np.testing.assert_array_equal(file.asarray(), data)


@pytest.mark.parametrize("dtype", ["f2", "i4", "bool"])
def test_a_small_image_is_stored_as_zarr_itself_would_store_it(tmp_path, dtype):
    data = np.random.default_rng(0).integers(0, 3, (2, 3, 7, 5)).astype(dtype).transpose(0, 1, 3, 2)
    frame = Frame((0.5, 0.25), (4.0, 2.0), "micrometer")
    write_small_image(tmp_path / "ours", "scyx", data, frame)
    create_image(tmp_path / "theirs", "scyx", data.shape, dtype, frame, data.shape)[...] = data
    ours, theirs = (zarr.open_group(tmp_path / name, mode="r") for name in ("ours", "theirs"))
    assert (ours.metadata, ours["0"].metadata) == (theirs.metadata, theirs["0"].metadata)
    np.testing.assert_array_equal(ours["0"][...], data)
