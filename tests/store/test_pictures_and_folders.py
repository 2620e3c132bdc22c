import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import affseg
from affseg import InputError, open_image, open_labels
from affseg.annotation.pair import Pair
from affseg.store.browsing import pair_folders
from affseg.store.paths import expand_glob, pair_by_name


def write_planes(folder, names, planes):
    folder.mkdir(exist_ok=True)
    for name, plane in zip(names, planes, strict=False):
        Image.fromarray(plane).save(folder / name)
    return folder


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("stored", "colours"), [(1, 1), (2, 1), (3, 3), (4, 3)])
def test_a_png_keeps_all_its_bits_and_loses_only_its_transparency(tmp_path, volume, dtype, stored, colours):
    channels = volume[:stored].astype(dtype)
    is_seen = channels[-1] > 0 if stored > colours else True
    (tmp_path / "a.PNG").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(np.dstack(channels).squeeze())))
    assert np.array_equal(open_image(tmp_path / "a.PNG").read(), channels[:colours] * is_seen)


def test_labels_in_a_palette_or_in_one_bit_are_their_indices(tmp_path, volume):
    ids = (volume[0] % 7).astype(np.uint8)
    picture = Image.fromarray(ids)
    picture.putpalette(np.random.default_rng(0).integers(0, 256, 21).tolist())
    picture.save(tmp_path / "ids.png")
    Image.fromarray(ids > 3).save(tmp_path / "mask.png")
    assert np.array_equal(open_labels(tmp_path / "ids.png").read(), ids)
    assert np.array_equal(open_labels(tmp_path / "mask.png").read(), ids > 3)


def test_a_jpeg_is_an_image_and_never_labels(tmp_path):
    Image.new("RGB", (24, 20), (200, 100, 0)).save(tmp_path / "a.jpeg")
    Image.new("L", (24, 20), 3).save(tmp_path / "b.jpg")
    np.testing.assert_allclose(open_image(tmp_path / "a.jpeg").read().mean((1, 2)), (200, 100, 0), atol=2)
    with pytest.raises(InputError, match="JPEG"):
        open_labels(tmp_path / "b.jpg")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_truncated_picture_is_an_error(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="damaged or incomplete"):
        open_image(path).read()


def test_another_format_is_sent_to_napari(tmp_path):
    (tmp_path / "a.oir").write_bytes(b"OLYMPUSRAWFORMAT")
    with pytest.raises(InputError, match="napari"):
        open_image(tmp_path / "a.oir")


@pytest.mark.parametrize("pattern", ["{}.tif", "Plane ({}).PNG", "2024-05-01_s3_z{:03}.tiff"])
@pytest.mark.parametrize("count", [3, 6])
def test_a_folder_is_a_volume_in_natural_order_without_its_stray_files(tmp_path, volume, pattern, count):
    write_planes(tmp_path, [pattern.format(n) for n in range(8, 8 + count)], volume)
    for stray in (".DS_Store", "Thumbs.db", "notes.txt", "._" + pattern.format(8)):
        (tmp_path / stray).write_text("stray")
    image = open_image(tmp_path)
    assert np.array_equal(image.read()[0], volume[:count])
    assert not image.stored.notes
    assert open_image(tmp_path, axes="syx").samples == count


def test_a_folder_of_volumes_is_a_time_series(tmp_path, volume):
    for number in (1, 2):
        metadata = {"axes": "ZYX", "spacing": 3, "unit": "um"}
        tifffile.imwrite(tmp_path / f"{number}.tif", volume + number, imagej=True, metadata=metadata)
    image = open_image(tmp_path)
    assert (image.samples, image.voxel_size) == (2, (3, 1, 1))
    assert np.array_equal(image.read(sample=1)[0], volume + 2)


def test_files_of_one_plane_each_are_a_volume_and_still_open_with_recorded_axes(tmp_path, volume):
    for z, plane in enumerate(volume):
        tifffile.imwrite(tmp_path / f"{z}.tif", plane[None], metadata={"axes": "ZYX"})
    assert np.array_equal(open_image(tmp_path).read()[0], volume)
    assert open_image(tmp_path, axes="szyx").samples == len(volume)


def test_names_that_count_planes_and_channels_are_laid_out_so(tmp_path, volume):
    write_planes(tmp_path, [f"a_z{z}_ch{c:02}.tif" for z in range(3) for c in range(2)], volume)
    assert np.array_equal(open_image(tmp_path).read(), volume.reshape(3, 2, 20, 24).swapaxes(0, 1))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["1.tif", "1_masks.tif", "2.tif", "2_masks.tif"], "more than one series"),
        (["1.tif", "1.png", "2.tif", "2.png"], "more than one series"),
        (["1_1.tif", "1_2.tif", "2_1.tif", "2_2.tif"], "one stack"),
        (["DAPI_1.tif", "DAPI_2.tif", "GFP_1.tif", "GFP_2.tif"], "the names must say which"),
        (["a1_c1.tif", "a2_c2.tif", "a3_c1.tif"], "one stack"),
        (["z1_c1.tif", "z1_c2.tif", "z2_c1.tif"], "none may be missing"),
    ],
)
def test_a_folder_that_is_not_one_stack_is_refused(tmp_path, volume, names, cause):
    with pytest.raises(InputError, match=cause):
        open_image(write_planes(tmp_path, names, volume))


def test_the_plane_of_another_size_is_named(tmp_path, volume):
    with pytest.raises(InputError, match=r"1\.tif has the shape 9 x 24"):
        open_image(write_planes(tmp_path, ["1.tif", "2.tif", "3.tif"], [volume[0, :9], *volume]))


def test_a_gap_and_a_mixture_of_types_are_noted_and_no_value_is_cut(tmp_path, volume):
    image = open_labels(write_planes(tmp_path, ["1.png", "2.png", "4.png"], [volume[0].astype(np.uint8), *volume[1:]]))
    assert np.array_equal(image.read()[1:], volume[1:3])
    assert "skip after 2.png" in " ".join(image.stored.notes)
    assert "uint16, uint8" in " ".join(image.stored.notes)


def test_two_folders_pair_by_name_and_what_is_unpaired_is_reported(tmp_path, volume):
    raw = write_planes(tmp_path / "raw", ["img1.tif", "img2.tif", "img3.tif"], volume)
    labels = write_planes(tmp_path / "labels", ["mask01.png", "mask03.png", "mask04.png"], volume)
    assert pair_folders(raw, labels).pairs[str(raw / "img3.tif")] == str(labels / "mask03.png")
    with pytest.raises(InputError, match=r"no labels for img2\.tif\. There is no image for mask04\.png"):
        Pair(open_image(raw), open_labels(labels))
    (labels / "mask04.png").rename(labels / "mask02.png")
    assert Pair(open_image(raw), open_labels(labels)).region.shape == (3, 20, 24)


def test_a_name_that_fits_two_partners_gets_neither():
    assert pair_by_name(["a.tif"], ["a_mask.tif", "a_labels.tif"]).lone_raw == ["a.tif"]


def test_a_path_that_exists_is_never_a_glob(tmp_path, volume):
    folder = write_planes(tmp_path / "day [1]", ["a[1].tif", "a1.tif", "a10.tif", "a2.tif"], volume)
    assert expand_glob(folder / "a[1].tif") is None
    assert list(expand_glob(folder / "a[0-9]*")) == ["a1", "a2", "a10"]
    with pytest.raises(InputError, match="matches no image"):
        expand_glob(folder / "*.png")
    with pytest.raises(InputError, match="Name one"):
        open_image(folder / "*.tif")


def test_a_folder_that_is_scored_as_a_volume_says_so(tmp_path, caplog):
    for number in range(3):
        Image.fromarray(np.full((8, 8), number, np.uint8)).save(tmp_path / f"{number}.png")
    affseg.evaluate(tmp_path, tmp_path)
    assert "one volume of 3 planes" in caplog.text
    assert "*.png" in caplog.text
