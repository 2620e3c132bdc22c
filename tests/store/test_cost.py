"""The work of reading grows with what is read: pieces are decoded about once, and no file stays open."""

import zipfile

import h5py
import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image
from store.instrument_files import write_czi, write_imaris, write_lif, write_nd2

from affseg import open_image
from affseg.store import cache

from helpers import write_zarr

STACK = np.random.default_rng(0).integers(0, 2**16, (8, 64, 96), np.uint16)


def png_planes(folder):
    for z, plane in enumerate(STACK):
        (folder / f"z{z}.png").write_bytes(imagecodecs.png_encode(plane))
    return folder


def tiff_of(**options):
    def write(folder):
        tifffile.imwrite(folder / "a.tif", STACK, compression="zlib", **options)
        return folder / "a.tif"

    return write


def hdf5(folder, **options):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("raw", data=STACK, **options)
    return folder / "a.h5"


def czi(folder):
    return write_czi(folder / "a.czi", [({"Z": z}, plane) for z, plane in enumerate(STACK)], compression=6)


def zipped_zarr(folder):
    array = write_zarr(folder / "a.zarr", STACK)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for file in array.iterdir():
            archive.write(file, file.name)
    return folder / "a.zip"


@pytest.mark.parametrize(
    "write",
    [
        png_planes,
        tiff_of(rowsperstrip=64),
        tiff_of(rowsperstrip=5, predictor=True),
        lambda folder: hdf5(folder, chunks=(1, 64, 96), compression="gzip"),
        lambda folder: write_zarr(folder / "a.zarr", STACK, chunks=(1, 64, 96)),
        czi,
    ],
)
def test_blocks_that_cut_across_more_planes_than_fit_in_memory_decode_each_once(tmp_path, monkeypatch, write):
    small, decoded = cache._Cache(STACK[:3].nbytes), []
    add = small.add
    monkeypatch.setattr(small, "add", lambda key, entry: (decoded.append(entry.pixels.size), add(key, entry)))
    monkeypatch.setattr(cache, "_cache", small)
    monkeypatch.setattr(cache, "_MIN_PIECE_VOXELS", 1000)
    monkeypatch.setattr("affseg.store.formats.containers._MAX_UNCACHED_PIXELS", 1000)
    image = open_image(write(tmp_path))
    for block in image.box.tiles((8, 32, 24)):
        assert np.array_equal(image.read(block)[0], STACK[block.slices])
    assert sum(decoded) == STACK.size


@pytest.mark.parametrize(
    "options",
    [{"tile": (32, 48), "planarconfig": "separate"}, {"rowsperstrip": 7, "byteorder": ">"}, {"tile": (16, 16)}],
)
def test_any_box_of_a_compressed_colour_tiff_is_right(tmp_path, monkeypatch, options):
    monkeypatch.setattr(cache, "_MIN_PIECE_VOXELS", 1000)
    colours = STACK[:6, :50, :70].reshape(2, 3, 50, 70)
    stored = colours if "planarconfig" in options else np.moveaxis(colours, 1, -1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", compression="lzw", metadata=None, **options)
    image = open_image(tmp_path / "a.tif", axes="zcyx" if stored is colours else "zyxc")
    assert np.array_equal(image.read(np.s_[1:, 13:, 20:69]), colours[1:, :, 13:, 20:69].swapaxes(0, 1))


def test_a_jpeg_tiff_decodes_as_tifffile_does(tmp_path):
    Image.fromarray(np.moveaxis(STACK[:3], 0, -1).astype(np.uint8)).save(tmp_path / "a.tif", compression="jpeg")
    assert np.array_equal(
        np.moveaxis(open_image(tmp_path / "a.tif").read(), 0, -1), tifffile.imread(tmp_path / "a.tif")
    )


@pytest.mark.parametrize(
    ("write", "most"),
    [
        (hdf5, 0),
        (lambda folder: hdf5(folder, compression="gzip"), 0),
        (tiff_of(), 0),
        (czi, 0),
        (lambda folder: write_nd2(folder / "a.nd2", STACK[None, None, :, None], ["DAPI"]), 0),
        (lambda folder: write_lif(folder / "a.lif", {"stack": ("CZYX", STACK[None])}), 0),
        (lambda folder: write_imaris(folder / "a.ims", STACK[None, None], (1, 1, 1), "um", ["DAPI"]), 0),
        (zipped_zarr, 8),
    ],
)
def test_open_images_hold_few_files_or_none(tmp_path, write, most):
    original, images = write(tmp_path), []
    for number in range(most + 2):
        (copy := original.with_stem(f"copy{number}")).write_bytes(original.read_bytes())
        images.append(open_image(copy))
        assert np.array_equal(images[-1].read()[0], STACK)
    assert sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()) <= most
