import numpy as np
import pytest
import tifffile

from affseg import InputError, open_image, open_labels
from affseg.geometry import Frame
from affseg.store.browsing import levels_of, list_images
from affseg.store.opening import as_labels


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Bild [1] é.TIF"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"compression": "lzw", "metadata": None},
        {"compression": "zlib", "tile": (16, 16), "bigtiff": True},
        {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
        {"ome": True, "metadata": {"axes": "ZYX"}},
    ],
)
def test_any_layout_gives_the_same_planes(path, volume, options):
    tifffile.imwrite(path, volume, **options)
    image = open_image(path)
    assert np.array_equal(image.read()[0], volume)
    assert np.array_equal(image.read(np.s_[2:4, 5:, :17])[0], volume[2:4, 5:, :17])
    assert not image.frame.calibrated


def test_a_stack_written_in_a_loop_is_one_volume(path, volume):
    for plane in volume:
        tifffile.imwrite(path, plane, append=True)
    assert np.array_equal(open_image(path).read()[0], volume)


def test_an_imagej_hyperstack_has_samples_channels_and_a_place(path):
    data = np.arange(2 * 5 * 3 * 8 * 9, dtype=np.uint16).reshape(2, 5, 3, 8, 9)
    metadata = {"axes": "TZCYX", "unit": "nm", "zunit": "\\u00B5m", "spacing": 0.5, "xorigin": -3}
    tifffile.imwrite(path, data, imagej=True, resolution=((1, 20), (1, 30)), metadata=metadata)
    image = open_image(path)
    assert image.frame == Frame((500, 30, 20), (0, 0, 60), "nanometer")
    assert np.array_equal(image.read(sample=1), data[1].swapaxes(0, 1))


def test_ome_sizes_default_to_micrometres(path, volume):
    sizes = {"PhysicalSizeZ": 500, "PhysicalSizeZUnit": "nm", "PhysicalSizeY": 0.2, "PhysicalSizeX": 0.1}
    tifffile.imwrite(path, volume, ome=True, metadata={"axes": "ZYX", **sizes})
    assert open_image(path).frame == Frame((0.5, 0.2, 0.1), (0, 0, 0), "micrometer")


@pytest.mark.parametrize(
    ("count", "unit", "size"), [(300, "INCH", 1), (28, "CENTIMETER", 1), (4e4, "CENTIMETER", 0.25)]
)
def test_the_resolution_of_a_printer_is_no_calibration(path, volume, count, unit, size):
    tifffile.imwrite(path, volume[0], resolution=(count, count), resolutionunit=unit)
    assert open_image(path).voxel_size == (size, size)


def test_three_planes_that_tifffile_took_for_colours_are_a_guess_and_may_be_labels(path, volume):
    tifffile.imwrite(path, volume[:3], photometric="rgb", planarconfig="separate")
    assert open_image(path).axes_are_guessed
    assert np.array_equal(open_labels(path).read(), volume[:3])


@pytest.mark.parametrize("axes", ["CYX", "TYX"])
def test_labels_whose_planes_are_misnamed_follow_their_raw(path, volume, axes):
    tifffile.imwrite(path, volume, imagej=True, metadata={"axes": axes})
    assert np.array_equal(as_labels(path, like=open_image(volume)).read(), volume)


def test_a_stack_of_colour_pictures_keeps_its_colours_as_channels(path, volume):
    colours = np.stack([volume, volume + 1, volume + 2], axis=-1)
    tifffile.imwrite(path, colours, photometric="rgb")
    assert np.array_equal(open_image(path).read(), np.moveaxis(colours, -1, 0))


def test_of_several_images_one_must_be_named_and_each_has_its_levels(path, volume):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(volume[0], metadata={"Name": "overview"})
        file.write(volume, subifds=1, metadata={"axes": "ZYX", "PhysicalSizeX": 2, "PhysicalSizeY": 3})
        file.write(volume[:, ::2, ::2], subfiletype=1)
    with pytest.raises(InputError, match=r"several images: 0 \(overview\), 1"):
        open_image(path)
    assert [entry.open().shape for entry in list_images(path)] == [(20, 24), (6, 20, 24)]
    assert [level.voxel_size for level in levels_of(open_image(path / "1"))] == [(1, 3, 2), (1, 6, 4)]
    assert np.array_equal(open_image(path / "1" / "1").read()[0], volume[:, ::2, ::2])


@pytest.mark.parametrize("share", [0.001, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    "options", [{}, {"metadata": None}, {"imagej": True}, {"ome": True}, {"compression": "lzw", "metadata": None}]
)
def test_a_file_that_was_cut_short_never_opens_with_fewer_planes(path, volume, options, share):
    tifffile.imwrite(path, volume, **options)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(InputError, match="damaged or incomplete"):
        open_image(path)


def test_a_file_that_changes_while_open_is_not_misread(path, volume):
    tifffile.imwrite(path, volume)
    image = open_image(path)
    tifffile.imwrite(path, volume.astype(np.float32))
    with pytest.raises(InputError, match="has changed"):
        image.read()
