import json
import shutil
import sys

import h5py
import numpy as np
import pytest
import tensorstore
import tifffile

import affseg
from affseg import InputError, open_image, open_labels
from affseg.geometry import Frame
from affseg.store.browsing import levels_of, list_images

from helpers import TINY, cells, write_zarr


def write_hdf5(path, name, data, compression="gzip", **attributes):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, compression=compression).attrs.update(attributes)
    return path / name


def write_n5(path, data, **attributes):
    metadata = {"blockSize": [8, 8, 4], "compression": {"type": "gzip"}, **attributes}
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=data.dtype, shape=data.T.shape).result().write(data.T).result()
    return path


def test_cremi_labels_keep_their_offset_and_their_largest_ids(tmp_path, volume):
    ids = volume.astype(">u8") + np.uint64(2**63)
    write_hdf5(tmp_path / "A.HDF", "volumes/raw", volume, resolution=(40.0, 4.0, 4.0))
    write_hdf5(tmp_path / "A.HDF", "annotations/ids", np.arange(4))
    path = write_hdf5(tmp_path / "A.HDF", "volumes/labels/neuron_ids", ids, resolution=(40, 4, 4), offset=(80, 8, 4))
    assert open_labels(path).frame == Frame((40, 4, 4), (80, 8, 4))
    assert np.array_equal(open_labels(path).read(), ids)
    assert [(e.names[-1], e.kind) for e in list_images(tmp_path / "A.HDF")] == [
        ("neuron_ids", "labels"),
        ("raw", "image"),
    ]


@pytest.mark.parametrize(("resolution", "size"), [(0, (1, 1, 1)), (0.5, (0.5, 0.5, 0.5))])
def test_ilastik_axis_tags_give_the_order(tmp_path, volume, resolution, size):
    tags = json.dumps({"axes": [{"key": key, "resolution": resolution} for key in "txyzc"]})
    write_hdf5(tmp_path / "a [1].h5", "exported_data", volume.T[None, ..., None], axistags=np.bytes_(tags))
    image = open_image(tmp_path / "a [1].h5")
    assert np.array_equal(image.read()[0], volume)
    assert (image.voxel_size, image.axes_are_guessed) == (size, False)


@pytest.mark.parametrize(
    ("part", "size"), [(np.s_[:3], (0.3, 0.1, 0.2)), (np.s_[0], (0.1, 0.2)), (np.s_[None], (0.3, 0.1, 0.2))]
)
def test_plantseg_sizes_are_micrometres(tmp_path, volume, part, size):
    image = open_image(write_hdf5(tmp_path / "a.h5", "raw", volume[part], element_size_um=np.float32([0.3, 0.1, 0.2])))
    assert (image.voxel_size, image.unit) == (size, "micrometer")


def test_the_labels_of_hdf5_dimensions_name_the_axes(tmp_path, volume):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for dimension, label in zip(file.create_dataset("raw", data=volume).dims, "tyx", strict=True):
            dimension.label = label
    assert open_image(tmp_path / "a.h5").samples == 6


def test_a_project_finds_its_data_inside_an_hdf5_file_that_moved_with_it(tmp_path):
    (lab := tmp_path / "lab").mkdir()
    raw, labels = write_hdf5(lab / "a.h5", "raw", cells().raw), write_hdf5(lab / "a.h5", "label", cells().labels)
    before = (lab / "a.h5").read_bytes()
    affseg.train(lab / "project", raw, labels, steps=1, settings=TINY, device="cpu")
    moved = shutil.copytree(lab, tmp_path / "moved")
    shutil.rmtree(lab, ignore_errors=True)
    assert affseg.train(moved / "project", steps=1, device="cpu").info.step > 0
    assert (moved / "a.h5").read_bytes() == before


def test_a_truncated_or_circular_hdf5_file_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["loop"] = file["/"]
    with pytest.raises(InputError, match="groups within groups"):
        open_image(tmp_path / "a.h5")
    (tmp_path / "b.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:400])
    with pytest.raises(InputError, match="damaged or incomplete"):
        open_image(tmp_path / "b.h5")


def test_a_missing_compression_plugin_is_named_with_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (8, 8), "u1", compression=32015, allow_unknown_filter=True)
    with pytest.raises(InputError, match="pip install hdf5plugin"):
        open_image(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("attributes", "offset"),
    [
        ({"pixelResolution": {"dimensions": [4, 8, 40], "unit": "nm"}}, (0, 0, 0)),
        ({"resolution": [4, 8, 40], "offset": [12, 16, 40], "units": ["nm"] * 3}, (40, 16, 12)),
        (
            {"transform": {"axes": [*"zyx"], "scale": [40, 8, 4], "translate": [1, 2, 3], "units": ["nm"] * 3}},
            (1, 2, 3),
        ),
    ],
)
def test_n5_lists_x_first(tmp_path, volume, attributes, offset):
    image = open_image(write_n5(tmp_path / "a.n5" / "raw", volume, **attributes))
    assert image.frame == Frame((40, 8, 4), offset, "nanometer")
    assert np.array_equal(image.read(np.s_[1:5, 3:, :9])[0], volume[1:5, 3:, :9])


def test_the_levels_of_an_n5_pyramid_take_the_resolution_of_their_group(tmp_path, volume):
    write_n5(tmp_path / "a.n5/raw/s0", volume)
    write_n5(tmp_path / "a.n5/raw/s1", volume[:, ::2, ::4], downsamplingFactors=[4, 2, 1])
    (tmp_path / "a.n5/raw/attributes.json").write_text(json.dumps({"resolution": [4, 8, 40]}))
    assert [level.voxel_size for level in levels_of(open_image(tmp_path / "a.n5"))] == [(40, 8, 4), (40, 16, 16)]


def test_a_truncated_n5_block_is_an_error(tmp_path, volume):
    block = write_n5(tmp_path / "a.n5", volume) / "0/0/0"
    block.write_bytes(block.read_bytes()[:40])
    with pytest.raises(InputError, match="damaged"):
        open_image(tmp_path / "a.n5").read()


@pytest.mark.parametrize("name", ["a.n5", "a.zarr", "a.tif"])
def test_an_image_that_has_vanished_is_named_and_never_read_as_zeros(tmp_path, volume, name):
    (folder := tmp_path / "drive").mkdir()
    {"a.n5": write_n5, "a.zarr": write_zarr, "a.tif": tifffile.imwrite}[name](folder / name, volume)
    image = open_image(folder / name)
    folder.rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=f"{name} is gone"):
        image.read()
