"""What microscopes write: their calibrations, stage positions, file names and own formats."""

import gzip
import json
import struct
import sys

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
from store.instrument_files import (
    write_czi,
    write_imaris,
    write_lif,
    write_lsm,
    write_micromanager,
    write_nd2,
    write_stk,
)

from affseg import InputError, open_image, open_labels
from affseg.store.browsing import levels_of
from affseg.store.formats.dispatch import separate_images

PLANE = np.arange(8 * 9, dtype=np.uint16).reshape(8, 9)


def numbered(*shape):
    """Every voxel is different, so that any wrong order shows."""
    return np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)


def everything(image):
    return np.stack([image.read(sample=sample) for sample in range(image.samples)])


def size_of(image):
    return pytest.approx(image.voxel_size), image.unit


def metaseries(state, size, unit):
    values = {"state": ("bool", state), "x": ("float", size), "y": ("float", size), "units": ("string", unit)}
    props = "".join(f'<prop id="spatial-calibration-{k}" type="{t}" value="{v}"/>' for k, (t, v) in values.items())
    return {"software": "MetaSeries", "description": f"<MetaData><PlaneInfo>{props}</PlaneInfo></MetaData>"}


def per(count, unit, description):
    return {"resolution": (count, count), "resolutionunit": unit, "description": description}


def text_tag(code, text):
    return {"extratags": [(code, 2, 0, text, True)]}


@pytest.mark.parametrize(
    ("options", "size", "unit", "is_noted"),
    [
        (per(2e4, "CENTIMETER", "ImageJ=1.53\nunit=um\n"), 0.5, "micrometer", True),
        (per(50_800, "INCH", "ImageJ=1.53\nunit=micron\n"), 0.5, "micrometer", True),
        (per(2, "CENTIMETER", "ImageJ=1.53\nunit=um\n"), 0.5, "micrometer", False),
        (per(2, "INCH", "ImageJ=1.53\nunit=nm\n"), 0.5, "nanometer", False),
        (per(2e4, "CENTIMETER", "ImageJ=1.53\nunit=cm\n"), 5e-5, "centimeter", False),
        (per(2e4, "CENTIMETER", "ImageJ=1.53\n"), 0.5, "micrometer", False),
        (per(2e4, "NONE", "ImageJ=1.53\nunit=um\n"), 5e-5, "micrometer", True),
        (per(1 / 352.8, "NONE", "ImageJ=1.53\nunit=um\n"), 352.8, "micrometer", True),
        (
            per(72, "INCH", "Aperio Image Library v12\n9x8|AppMag = 40|MPP = 0.2527|Left = 1"),
            0.2527,
            "micrometer",
            False,
        ),
        (per(1e4, "CENTIMETER", "Aperio Image Library v12\n9x8|MPP = 0,25"), 0.25, "micrometer", True),
        (metaseries("on", 650, "nm"), 650, "nanometer", False),
        (metaseries("off", 0.65, "um"), 1, None, False),
        (metaseries("on", 1, "pixel"), 1, None, False),
        (text_tag(34682, "[Scan]\nPixelWidth=4e-009\nPixelHeight=4e-009\n"), 4, "nanometer", False),
        (text_tag(34118, "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 2.5 nm\r\n"), 2.5, "nanometer", False),
    ],
)
def test_a_tiff_is_calibrated_as_its_writer_means_and_doubts_are_noted(tmp_path, options, size, unit, is_noted):
    tifffile.imwrite(tmp_path / "a.tif", PLANE, metadata=None, **options)
    image = open_image(tmp_path / "a.tif")
    assert (size_of(image), bool(image.notes)) == (((size, size), unit), is_noted)


def test_an_absurd_voxel_size_is_logged_until_it_is_corrected(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", PLANE, ome=True, metadata={"PhysicalSizeX": 25400, "PhysicalSizeY": 25400})
    open_image(tmp_path / "a.tif", voxel_size=(0.5, 0.5))
    assert not caplog.text
    open_image(tmp_path / "a.tif")
    assert "25400 x 25400 µm, is unlikely" in caplog.text


def test_lsm_and_metamorph_stacks_keep_their_voxel_size(tmp_path, volume):
    lsm = write_lsm(tmp_path / "a.lsm", volume, (2, 0.5, 0.25))
    stk = write_stk(tmp_path / "a.stk", volume, 0.25, "um", z_step=3)
    for path, size in ((lsm, (2, 0.5, 0.25)), (stk, (3, 0.25, 0.25))):
        assert size_of(open_image(path)) == (size, "micrometer")
        assert np.array_equal(open_image(path).read()[0], volume)


@pytest.mark.parametrize("counts", [(2, 3, 1, 1), (6, 1, 1, 1), (3, 2, 4, 2), (1, 1, 3, 1)])
def test_the_positions_of_micromanager_are_pictures(tmp_path, counts):
    data = numbered(*counts, 8, 9)
    names = ["DAPI", "GFP"][: counts[3]]
    image = open_image(write_micromanager(tmp_path / "a_MMStack.ome.tif", data, z_step=-2, names=names))
    assert np.array_equal(everything(image).ravel(), data.swapaxes(2, 3).ravel())
    assert (image.samples, image.channel_names) == (counts[0] * counts[1], tuple(names))
    assert size_of(image) == ((2, 0.65, 0.65)[-len(image.shape) :], "micrometer")


def test_a_file_of_one_position_holds_only_that_and_its_folder_all(tmp_path):
    data = numbered(3, 2, 1, 1, 8, 9)
    for position in range(3):
        write_micromanager(tmp_path / f"a_MMStack_Pos{position}.ome.tif", data, pixel=0, positions=[position])
    assert np.array_equal(everything(open_image(tmp_path / "a_MMStack_Pos1.ome.tif")).ravel(), data[1].ravel())
    assert np.array_equal(everything(open_image(tmp_path)).ravel(), data.ravel())
    assert open_image(tmp_path).unit is None


def test_the_named_positions_of_an_ndtiff_are_in_the_order_of_their_names(tmp_path):
    data, names = numbered(3, 8, 9), ("Pos10", "Pos2", "Pos1")
    path = write_micromanager(tmp_path / "a_NDTiffStack.tif", data[:, None, None, None])
    with tifffile.TiffFile(path) as file:
        offsets = [page.dataoffsets[0] for page in file.pages]
    content = bytearray(path.read_bytes().replace(b"ImageJ=", b"NDTiff="))
    struct.pack_into("<5I2s", content, 8, 483729, 3, 0, 2355492, 2, b"{}")
    path.write_bytes(content)
    with (tmp_path / "NDTiff.index").open("wb") as index:
        for name, offset in zip(names, offsets, strict=True):
            for text in (json.dumps({"position": name}), path.name):
                index.write(struct.pack("<I", len(text)) + text.encode())
            index.write(struct.pack("<8I", offset, 9, 8, 1, 0, 0, 0, 0))
    assert np.array_equal(everything(open_image(tmp_path))[:, 0], data[::-1])


def test_the_log_lines_of_tifffile_stay_off_the_console(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", PLANE, metadata=None, description="<?xml version='1.0'?><OME><broken></OME>")
    assert np.array_equal(open_image(tmp_path / "a.tif").read()[0], PLANE)
    assert not caplog.records
    tifffile.imread(tmp_path / "a.tif")
    assert caplog.records, "Other users of tifffile still get them."


@pytest.mark.parametrize(
    ("pattern", "counts"),
    [
        ("plate_D08_T0001F{s:03}L01A{c:02}Z{z:02}C{c:02}.tif", (2, 2, 3)),
        ("9987_B02_s{s}_w{c}.TIF", (2, 2, 1)),
        ("9987_C{s:02}_s1_w{c}.TIF", (3, 2, 1)),
        ("mix_E07_s{s}_w{c}{z}78EB12{c}-BD0D-4D94-A6AD-3FF28BB1B10{s}.tif", (2, 2, 1)),
        ("run_w{c}{dye}_s{s}_t1.TIF", (2, 3, 1)),
        ("r01c{s:02}f01p{z:02}-ch{c}sk1fk1fl1.tiff", (2, 2, 3)),
        ("img_channel{c:03}_position{s:03}_time000000000_z{z:03}.tif", (2, 2, 2)),
        ("MFGTMP_A01f{s:02}d{c}.tif", (2, 3, 1)),
        ("cell_{dye}.tif", (1, 3, 1)),
        ("cell_z{z}_{dye}.png", (1, 2, 3)),
        ("cell_{laser}nm.tif", (1, 3, 1)),
        ("cell_w{c}-z{z}.tif", (1, 2, 3)),
        ("C{c}-cell.tif", (1, 2, 1)),
        ("well_Pos{s}.tif", (5, 1, 1)),
        ("{word}.tif", (3, 1, 1)),
        ("s{z:03}.tif", (1, 1, 5)),
    ],
)
def test_the_channels_and_positions_in_file_names_are_never_planes(tmp_path, pattern, counts):
    data = numbered(*counts, 8, 9)
    for s, c, z in np.ndindex(data.shape[:3]):
        words = {"dye": ("Cy5", "DAPI", "GFP")[c], "laser": (405, 488, 561)[c], "word": ("ant", "bee", "fly")[s % 3]}
        tifffile.imwrite(tmp_path / pattern.format(s=s + 1, c=c + 1, z=z + 1, **words), data[s, c, z])
    tifffile.imwrite(tmp_path / "a_w1_thumb187DE64B-038A-4671-BF6B-683721723769.tif", PLANE[:2])
    image = open_image(tmp_path)
    assert (image.samples, image.channels, (1, *image.shape)[-3]) == data.shape[:3]
    assert np.array_equal(everything(image).ravel(), data.ravel())


@pytest.mark.parametrize("suffix", ["lsm", "svs", "BTF", "qptiff", "scn", "ome.tf8", "stk"])
def test_patterns_and_folders_find_every_suffix_of_tiff(tmp_path, suffix):
    for name in ("a1", "a2"):
        tifffile.imwrite(tmp_path / "file.tif", PLANE)
        (tmp_path / "file.tif").rename(tmp_path / f"{name}.{suffix}")
    assert list(separate_images(tmp_path / f"*.{suffix}")) == ["a1", "a2"]
    assert open_image(tmp_path).shape == (2, 8, 9)


@pytest.mark.parametrize("compression", [0, 5, 6])
def test_the_scenes_of_a_czi_are_pictures(tmp_path, compression):
    data = numbered(2, 2, 3, 8, 9) * 100
    subblocks = [({"X": 500 * s, "Z": z, "C": c, "S": s}, data[s, c, z]) for s, c, z in np.ndindex(2, 2, 3)]
    path = write_czi(tmp_path / "a.czi", subblocks, names=("DAPI", "GFP"), compression=compression)
    image = open_image(path)
    assert np.array_equal(everything(image), data)
    assert (size_of(image), image.channel_names) == (((2, 0.5, 0.25), "micrometer"), ("DAPI", "GFP"))
    assert np.array_equal(open_image(path / "1").read(np.s_[1:, 2:5, 3:]), data[1, :, 1:, 2:5, 3:])


@pytest.mark.parametrize("compression", [0, 5])
def test_the_tiles_of_a_slide_are_put_together_without_its_pyramid(tmp_path, compression):
    slide = numbered(8, 14, 3).astype(np.uint8)
    tiles = [({"X": x - 40, "M": m, "S": 0}, slide[:, x : x + 8]) for m, x in enumerate((0, 6))]
    others = [({"X": -40, "M": 9, "S": 0}, slide[:4, :7] * 0, 2), ({"X": 0, "M": 0, "S": 1}, slide[:5])]
    path = write_czi(tmp_path / "a.czi", tiles + others, compression=compression)
    assert np.array_equal(open_image(path / "0").read(), np.moveaxis(slide, -1, 0))
    with pytest.raises(InputError, match="several images: 0, 1"):
        open_image(path)
    assert separate_images(tmp_path / "*.czi") == {"a_0": str(path / "0"), "a_1": str(path / "1")}


@pytest.mark.parametrize(("counts", "pixel"), [((2, 3, 4, 2), 0.25), ((1, 2, 1, 1), 0)])
def test_an_nd2_has_a_picture_for_each_position_and_time(tmp_path, counts, pixel):
    data = numbered(*counts, 8, 9)
    names = ("DAPI", "GFP")[: counts[3]]
    image = open_image(write_nd2(tmp_path / "a.nd2", data, names, pixel=pixel))
    assert np.array_equal(everything(image).ravel(), data.transpose(1, 0, 3, 2, 4, 5).ravel())
    assert (image.samples, image.channel_names) == (counts[0] * counts[1], names)
    assert size_of(image) == (((2, 0.25, 0.25), "micrometer") if pixel else ((1, 1), None))


def test_the_series_of_a_lif_are_images_of_their_own(tmp_path):
    stack, camera = numbered(2, 3, 2, 8, 9), numbered(8, 9, 3).astype(np.uint8)
    path = write_lif(tmp_path / "a.lif", {"stack": ("MZCYX", stack), "camera": ("YXS", camera[..., ::-1])})
    first, second = map(open_image, separate_images(path).values())
    assert np.array_equal(everything(first), stack.swapaxes(1, 2))
    assert (size_of(first), first.channel_names) == (((2, 0.5, 0.25), "micrometer"), ("DAPI", "GFP"))
    assert np.array_equal(second.read(), np.moveaxis(camera, -1, 0))
    with pytest.raises(InputError, match=r"0 \(stack\), 1 \(camera\)"):
        open_image(path)


def test_imaris_loses_its_padding_and_keeps_its_levels(tmp_path):
    data = numbered(2, 2, 3, 8, 10)
    path = write_imaris(tmp_path / "a.ims", data, (300, 60, 50), "nm", ("DAPI", "GFP"))
    image = open_image(path)
    assert np.array_equal(everything(image), data)
    assert (size_of(image), image.channel_names) == (((300, 60, 50), "nanometer"), ("DAPI", "GFP"))
    assert size_of(levels_of(image)[1]) == ((300, 120, 100), "nanometer")
    assert open_image(path / "DataSet/ResolutionLevel 0/TimePoint 0/Channel 1/Data").shape == (16, 16, 16)


@pytest.mark.parametrize("dtype", ["<u2", ">i2", "<f4"])
def test_an_mrc_is_a_volume_or_a_stack_of_pictures_as_its_header_says(tmp_path, volume, dtype):
    with mrcfile.new(tmp_path / "a.rec", volume.astype(dtype)) as file:
        file.voxel_size = 2, 3, 4
    with mrcfile.new(tmp_path / "b.mrc", volume.astype(dtype)) as file:
        file.set_image_stack()
        file.set_extended_header(np.zeros(100, "V1"))
    tomogram, stack = open_image(tmp_path / "a.rec"), open_image(tmp_path / "b.mrc")
    assert (size_of(tomogram), stack.samples, stack.unit) == (((4, 3, 2), "angstrom"), 6, None)
    assert np.array_equal(tomogram.read()[0], volume)
    assert np.array_equal(everything(stack)[:, 0], volume)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_nifti_lists_x_first_and_may_scale_its_values(tmp_path, volume, name):
    nifti = nibabel.Nifti1Image(np.stack([volume.T, volume.T + 1], -1), np.diag([0.2, 0.3, 2, 1]))
    nifti.header.set_xyzt_units("micron")
    nifti.header.set_slope_inter(0.5, 10)
    nibabel.save(nifti, tmp_path / name)
    image = open_image(tmp_path / name)
    assert size_of(image) == ((2, 0.3, 0.2), "micrometer")
    assert np.array_equal(image.read(np.s_[1:, :5, 3:], sample=1)[0], (volume[1:, :5, 3:] + 1) / 2 + 10)


def test_npy_is_read_in_either_order_and_never_unpickled(tmp_path, volume):
    np.save(tmp_path / "a.npy", np.asfortranarray(volume.astype(">i4")))
    np.save(tmp_path / "a_seg.npy", {"masks": volume})
    np.savez(tmp_path / "a.npz", volume)
    assert np.array_equal(open_labels(tmp_path / "a.npy").read(), volume)
    assert list(separate_images(tmp_path / "*.npy")) == ["a"]
    for name, what in (("a_seg.npy", "Cellpose"), ("a.npz", "archive of numpy arrays")):
        with pytest.raises(InputError, match=what):
            open_labels(tmp_path / name)


@pytest.mark.parametrize(("kind", "compress"), [("raw", bytes), ("gzip", gzip.compress)])
def test_an_old_n5_names_only_the_type_of_its_compression(tmp_path, kind, compress):
    (folder := tmp_path / "a.n5" / "raw" / "0").mkdir(parents=True)
    attributes = {"dimensions": [9, 8], "blockSize": [9, 8], "dataType": "uint16", "compressionType": kind}
    (folder.parent / "attributes.json").write_text(json.dumps(attributes))
    (folder / "0").write_bytes(struct.pack(">HHII", 0, 2, 9, 8) + compress(PLANE.astype(">u2").tobytes()))
    assert np.array_equal(open_image(tmp_path / "a.n5").read()[0], PLANE)


@pytest.fixture
def vendor_files(tmp_path, volume):
    mrcfile.write(tmp_path / "a.mrc", volume)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "a.nii")
    return {
        "czifile": write_czi(tmp_path / "a.czi", [({"Z": z}, plane) for z, plane in enumerate(volume)]),
        "nd2": write_nd2(tmp_path / "a.nd2", volume[None, None, :, None], ["DAPI"]),
        "liffile": write_lif(tmp_path / "a.lif", {"stack": ("CZYX", volume[None])}),
        "mrcfile": tmp_path / "a.mrc",
        "nibabel": tmp_path / "a.nii",
    }


def test_a_missing_reader_is_named_with_its_install_command(vendor_files, monkeypatch):
    for library, path in vendor_files.items():
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(InputError, match=rf'needs {library}.*pip install "napari-affseg\[formats\]"'):
            open_image(path)


def test_a_vendors_file_that_was_cut_short_is_refused(vendor_files):
    for path in vendor_files.values():
        assert open_image(path).box.size == 6 * 20 * 24
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        with pytest.raises(InputError, match="damaged or incomplete"):
            open_image(path)
