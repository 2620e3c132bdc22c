import json
import shutil

import numpy as np
import pytest
import xarray
import zarr
from zarr.storage import ZipStore

from affseg import InputError, open_image, open_labels
from affseg.geometry import Frame
from affseg.store.browsing import levels_of, list_images

from helpers import write_zarr


def write_ome(path, levels, axes, version="0.4", scale=None, names=None, **multiscale):
    """Each level is half as large as the one before, in y and x. `axes` maps names to units."""
    zarr_format, names = (3 if version == "0.5" else 2), names or [str(n) for n in range(len(levels))]
    types = {"t": "time", "c": "channel"}
    described = [{"name": a, "type": types.get(a, "space")} | ({"unit": u} if u else {}) for a, u in axes.items()]
    datasets = []
    for number, (name, level) in enumerate(zip(names, levels, strict=True)):
        write_zarr(path / name, level, zarr_format=zarr_format)
        size = [s * (2**number if a in "yx" else 1) for a, s in zip(axes, scale or [1] * len(axes), strict=True)]
        datasets.append({"path": name, "coordinateTransformations": [{"type": "scale", "scale": size}]})
    attributes = {"multiscales": [{"axes": described, "datasets": datasets, **multiscale}]}
    attributes = {"ome": attributes | {"version": version}} if zarr_format == 3 else attributes
    zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    return path


MICRONS = dict.fromkeys("zyx", "micrometer")


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"zarr_format": 3},
        {"zarr_format": 3, "shards": (4, 16, 16)},
    ],
)
def test_any_layout_opens_by_its_path_or_as_the_only_array_of_a_folder(tmp_path, volume, options):
    root = tmp_path / "données [1] µ.ZARR"
    zarr.create_array(root / "deep" / "raw", data=volume, chunks=(2, 8, 8), **options)
    (root / ".DS_Store").touch()
    for path in (root, root / "deep" / "raw", f"{root}/deep/raw/"):
        assert np.array_equal(open_image(path).read()[0], volume)


@pytest.mark.parametrize("by_file_manager", [False, True])
def test_a_zipped_container_opens_as_the_folder_does(tmp_path, volume, by_file_manager):
    if by_file_manager:
        write_zarr(tmp_path / "a.zarr" / "raw", volume)
        shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.zarr")
    else:
        with ZipStore(tmp_path / "a.zip", mode="w") as store:
            zarr.create_array(store, name="raw", data=volume)
    for path in (tmp_path / "a.zip", tmp_path / "a.zip" / "raw"):
        assert np.array_equal(open_image(path).read()[0], volume)


def test_stale_consolidated_metadata_is_not_believed(tmp_path, volume):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("raw", data=volume[:5])
    zarr.consolidate_metadata(tmp_path / "a.zarr")
    group.create_array("raw", data=volume, overwrite=True)
    assert open_image(tmp_path / "a.zarr").shape == volume.shape


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_transforms_compose_and_units_become_one(tmp_path, volume, version):
    own = [{"type": "translation", "translation": [0, 1, 2, 3]}, {"type": "scale", "scale": [1, 2, 2, 2]}]
    axes = {"t": "second", "z": "micrometer", "y": "nanometer", "x": "nanometer"}
    series = np.stack([volume, volume + 1])
    path = write_ome(tmp_path / "a.zarr", [series], axes, version, [60, 0.5, 4, 3], coordinateTransformations=own)
    image = open_image(path)
    assert (image.samples, image.frame) == (2, Frame((1000, 8, 6), (2000, 4, 6), "nanometer"))
    assert np.array_equal(image.read(sample=1)[0], volume + 1)


def test_every_level_of_a_pyramid_opens_with_its_own_voxel_size(tmp_path, volume):
    levels = [volume, volume[:, ::2, ::2], volume[:, ::4, ::4]]
    names = [f"scale{n}/image" for n in range(3)]
    path = write_ome(tmp_path / "a.zarr", levels, MICRONS, scale=[2, 0.5, 0.5], names=names)
    assert [level.voxel_size for level in levels_of(open_image(path))] == [(2, 0.5, 0.5), (2, 1, 1), (2, 2, 2)]
    assert np.array_equal(open_image(path / names[1]).read()[0], levels[1])
    shutil.rmtree(path / "scale2")
    assert len(levels_of(open_image(path))) == 2


def test_a_level_of_an_old_ome_zarr_is_as_coarse_as_its_shape_says(tmp_path, volume):
    zarr.create_group(
        tmp_path, zarr_format=2, attributes={"multiscales": [{"datasets": [{"path": "0"}, {"path": "1"}]}]}
    )
    write_zarr(tmp_path / "0", volume[None, None])
    write_zarr(tmp_path / "1", volume[None, None, :, ::2, ::2])
    assert [level.voxel_size for level in levels_of(open_image(tmp_path))] == [(1, 1, 1), (1, 2, 2)]


def test_a_plate_lists_its_fields_and_their_labels_and_opens_if_it_has_one(tmp_path, volume):
    plate = tmp_path / "masks of May" / "plate.ome.zarr"
    write_ome(plate / "B/2/0", [volume], MICRONS)
    write_ome(plate / "B/2/0/labels/nuclei", [volume], MICRONS)
    assert open_image(plate).name == str(plate / "B/2/0")
    write_ome(plate / "B/10/0", [volume], MICRONS)
    write_zarr(plate / "B/10/table", np.arange(5))
    (write_zarr(plate / "broken", volume) / ".zarray").write_text("{")
    assert [("/".join(entry.names), entry.kind) for entry in list_images(plate)] == [
        ("B/2/0", "image"),
        ("B/2/0/labels/nuclei", "labels"),
        ("B/10/0", "image"),
        ("broken", "unreadable"),
    ]
    with pytest.raises(InputError, match="several arrays: B/2/0, B/10/0"):
        open_image(plate)


@pytest.mark.parametrize(
    ("shape", "attributes", "axes", "size"),
    [
        ((3, 9, 9), {"resolution": [2, 3]}, "cyx", (2, 3)),
        ((3, 9, 9), {"resolution": [5, 2, 3]}, "zyx", (5, 2, 3)),
        ((9, 9, 3), {"resolution": [2, 3]}, "yxc", (2, 3)),
        ((6, 9, 9, 2), {"resolution": [5, 2, 3, 1]}, "zyxc", (5, 2, 3)),
        ((9, 9, 9), {"axis_names": ["c0^", "d0", "d1"], "voxel_size": [2, 3]}, "cyx", (2, 3)),
        ((2, 9, 9), {"axis_names": ["d0", "d1", "d2"], "voxel_size": [5, 2, 3]}, "zyx", (5, 2, 3)),
        ((2, 9, 9), {"axis_names": ["sample^", "y", "x"], "voxel_size": [2, 3]}, "syx", (2, 3)),
        ((9, 9, 6), {"axis_names": ["x", "y", "z"], "voxel_size": [3, 2, 5]}, "xyz", (5, 2, 3)),
        ((9, 9, 6), {"_ARRAY_DIMENSIONS": ["x", "y", "dim_2"]}, "xyz", (1, 1, 1)),
        ((9, 9), {"voxel_size": [2, 3], "units": ["um", "nm"]}, "yx", (2000, 3)),
        ((9, 9), {"offset": 100, "units": "counts", "resolution": "high"}, "yx", (1, 1)),
    ],
)
def test_the_attributes_of_gunpowder_and_funlib_settle_the_axes(tmp_path, shape, attributes, axes, size):
    image = open_image(write_zarr(tmp_path / "a.zarr", np.ones(shape), **attributes))
    assert (image.axes, image.voxel_size) == (axes, size)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_coordinates_place_the_image(tmp_path, volume, zarr_format):
    along = {"z": (10, 2), "y": (-1, 0.5), "x": (0, 0.25)}
    coordinates = {
        name: (name, start + step * np.arange(n), {"units": "µm"})
        for (name, (start, step)), n in zip(along.items(), volume.shape, strict=True)
    }
    data = xarray.Dataset({"raw": (("x", "y", "z"), volume.T)}, coordinates)
    data.to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format)
    image = open_image(tmp_path / "a.zarr")
    assert image.frame == Frame((2, 0.5, 0.25), (10, -1, 0), "micrometer")
    assert np.array_equal(image.read()[0], volume)


@pytest.mark.parametrize("scale", [[4, 8, 40], {"factor": [4, 8, 40], "unit": "nanometer"}])
def test_a_webknossos_layer_is_cut_to_its_bounding_box(tmp_path, volume, scale):
    padded = np.zeros((1, 64, 64, 32), np.uint16)
    padded[0, 32:56, 8:28, :6] = volume.T
    write_zarr(tmp_path / "cells" / "1", padded, zarr_format=3)
    write_zarr(tmp_path / "cells" / "2-2-1", padded[:, ::2, ::2], zarr_format=3)
    bounds = {"topLeft": [32, 8, 0], "width": 24, "height": 20, "depth": 6}
    mags = [{"mag": mag, "axisOrder": {"c": 0, "x": 1, "y": 2, "z": 3}} for mag in ([2, 2, 1], [1, 1, 1])]
    layer = {"name": "cells", "category": "segmentation", "boundingBox": bounds, "dataFormat": "zarr3", "mags": mags}
    (tmp_path / "datasource-properties.json").write_text(json.dumps({"scale": scale, "dataLayers": [layer]}))
    fine, coarse = levels_of(open_labels(tmp_path))
    assert np.array_equal(fine.read(), volume)
    assert fine.frame == Frame((40, 8, 4), (0, 64, 128), "nanometer")
    assert coarse.frame == Frame((40, 16, 8), (0, 64, 128), "nanometer")
    assert [entry.kind for entry in list_images(tmp_path)] == ["labels"]


def test_a_wrong_name_gets_the_right_one(tmp_path, volume, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_zarr("a.zarr/volumes/raw", volume)
    with pytest.raises(InputError, match=r"a\.zarr contains: volumes/raw\. Did you mean 'volumes/raw'"):
        open_image("a.zarr/volume/raw")
    with pytest.raises(InputError, match=r"Did you mean 'a\.zarr'"):
        open_image("a.zar/volumes/raw")


@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (6, 20, 24)}])
def test_a_chunk_that_was_cut_short_is_an_error_and_not_zeros(tmp_path, volume, compressors, share, layout):
    zarr.create_array(tmp_path, data=volume, chunks=(3, 20, 24), compressors=compressors, **layout)
    chunk = next(file for file in tmp_path.rglob("*0") if file.is_file())
    chunk.write_bytes(chunk.read_bytes()[: int(chunk.stat().st_size * share)])
    with pytest.raises(InputError, match="damaged"):
        open_image(tmp_path).read()


@pytest.mark.parametrize(
    ("transform", "cause"),
    [({"type": "affine", "affine": []}, "affine"), ({"type": "scale", "scale": [2, 2]}, "2 numbers for 3 axes")],
)
def test_a_transform_that_cannot_be_followed_is_refused(tmp_path, volume, transform, cause):
    with pytest.raises(InputError, match=cause):
        open_image(write_ome(tmp_path / "a.zarr", [volume], MICRONS, coordinateTransformations=[transform]))


def test_chunks_in_folders_are_found_where_the_metadata_does_not_mention_them(tmp_path, volume):
    zarr.create_array(tmp_path, data=volume, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"})
    metadata = json.loads((tmp_path / ".zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    assert np.array_equal(open_image(tmp_path).read()[0], volume)


def test_an_ome_image_given_as_labels_stands_for_its_labels(tmp_path, volume):
    write_ome(tmp_path, [volume], MICRONS)
    write_ome(tmp_path / "labels" / "cells", [volume // 100], MICRONS)
    assert np.array_equal(open_labels(tmp_path).read(), volume // 100)
    write_ome(tmp_path / "labels" / "nuclei", [volume // 200], MICRONS)
    with pytest.raises(InputError, match="cells, nuclei"):
        open_labels(tmp_path)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (2, 4, 4)}])
@pytest.mark.parametrize(("share", "fill"), [(0, 0), (0.005, 7), (0.2, 0)])
def test_absent_chunks_read_as_the_fill_value(tmp_path, volume, layout, share, fill):
    data = np.where(np.random.default_rng(0).random(volume.shape) < share, volume, fill).astype(volume.dtype)
    zarr.create_array(tmp_path, data=data, chunks=(2, 4, 4), fill_value=fill, **layout)
    assert np.array_equal(open_image(tmp_path).read(np.s_[1:, 3:, :-1])[0], data[1:, 3:, :-1])


@pytest.mark.parametrize("names", [["position", *"tczyx"], ["sample", "time", "c", *"zyx"], None])
def test_spare_axes_of_length_one_are_dropped(tmp_path, volume, names):
    zarr.create_array(tmp_path, data=volume[None, None, None], dimension_names=names)
    assert np.array_equal(open_image(tmp_path).read()[0], volume)


def test_two_axes_of_pictures_are_all_pictures_unless_the_user_says_otherwise(tmp_path, volume):
    zarr.create_array(tmp_path, data=np.stack([volume] * 2), dimension_names=["sample", "time", "y", "x"])
    assert open_image(tmp_path).samples == 12
    assert open_image(tmp_path, axes="szyx").shape == volume.shape


@pytest.mark.parametrize(
    ("attributes", "note"),
    [
        ({"voxel_size": 4}, "voxel_size is one number"),
        ({"voxel_size": [2, 4], "units": ["furlong", "nm"]}, "'furlong' is not known"),
    ],
)
def test_a_voxel_size_that_is_not_understood_is_told_of(tmp_path, attributes, note):
    image = open_image(write_zarr(tmp_path / "a.zarr", np.zeros((8, 8), np.uint8), **attributes))
    assert note in " ".join(image.stored.notes)


def write_ome_06(path, volume, output):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    atlas = {"name": "atlas", "axes": [axis | {"unit": "millimeter"} for axis in axes]}
    steps = [{"type": "scale", "scale": [2, 0.5, 0.5]}, {"type": "translation", "translation": [10, 1, 3]}]
    placement = {"type": "sequence", "transformations": steps, "input": {"path": "0"}, "output": output}
    to_atlas = {"type": "affine", "affine": np.eye(3, 4).tolist(), "input": output, "output": {"name": "atlas"}}
    multiscale = {
        "coordinateSystems": [atlas, {"name": "stage", "axes": axes}],
        "datasets": [{"path": "0", "coordinateTransformations": [placement]}],
        "coordinateTransformations": [to_atlas],
    }
    write_zarr(path / "0", volume, zarr_format=3)
    zarr.create_group(path, attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}})
    return path


@pytest.mark.parametrize("output", [{"name": "stage"}, "stage"])
def test_ome_zarr_06_is_placed_in_the_system_that_its_levels_lead_to(tmp_path, volume, output):
    image = open_image(write_ome_06(tmp_path / "a.zarr", volume, output))
    assert image.frame == Frame((2, 0.5, 0.5), (10, 1, 3), "micrometer")
    assert np.array_equal(image.read()[0], volume)


def test_ome_zarr_06_without_the_system_of_its_levels_is_refused(tmp_path, volume):
    with pytest.raises(InputError, match="lacks the coordinate system 'slide'"):
        open_image(write_ome_06(tmp_path / "a.zarr", volume, {"name": "slide"}))
