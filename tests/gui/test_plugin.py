"""The reader, the writers and the samples, through napari's own calls. None of this needs a window."""

import tomllib
from pathlib import Path
from unittest import mock

import h5py
import npe2
import numpy as np
import pytest
import tifffile
import zarr
from napari.components import ViewerModel

import affseg
from affseg.annotation.paint_cache import PaintCache
from affseg.gui.launch import open_window
from affseg.gui.panel import MIN_NAPARI, Panel
from affseg.gui.reader import get_reader
from affseg.gui.viewer.arrays import rearranged
from affseg.gui.viewer.layers import image_of, labels_of
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.gui.writer import write_image

from helpers import cells, nuclei, photo, scattered, write_zarr

PLUGIN = "napari-affseg"


@pytest.fixture
def viewer():
    npe2.PluginManager.instance().discover()
    return ViewerModel()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_container_opens_as_layers_in_their_place(viewer, tmp_path, zarr_format):
    path, shared = tmp_path / "data.zarr", {"zarr_format": zarr_format, "resolution": [40, 4, 4]}
    zarr.open_group(path, zarr_format=zarr_format)
    write_zarr(path / "labels", nuclei().labels[2:, 10:], offset=[80, 40, 0], **shared)
    write_zarr(path / "raw", nuclei().raw, offset=[0, 0, 0], **shared)
    raw, labels = viewer.open(path, plugin=PLUGIN)
    assert (raw.name, labels.name) == ("raw", "labels")
    assert raw.world_to_data(labels.data_to_world((0, 0, 0))).tolist() == [2, 10, 0]
    np.testing.assert_array_equal(raw.data, nuclei().raw)
    np.testing.assert_array_equal(labels_of(labels).read(), nuclei().labels[2:, 10:])
    assert labels_of(labels).source.path == str(path / "labels")
    with pytest.raises(affseg.InputError, match="work on a copy"):
        labels.paint((3, 20, 20), 99)


def test_an_hdf5_file_opens_as_its_image_and_its_labels(viewer, tmp_path):
    with h5py.File(tmp_path / "sample.h5", "w") as file:
        file["volumes/labels"], file["volumes/raw"] = nuclei().labels, nuclei().raw
    raw, labels = viewer.open(tmp_path / "sample.h5", plugin=PLUGIN)
    assert (raw.name, labels.name) == ("volumes/raw", "volumes/labels")
    np.testing.assert_array_equal(labels_of(labels).read(), nuclei().labels)


def test_channels_open_as_layers_of_which_any_stands_for_the_image(viewer, tmp_path):
    data = np.stack([cells().raw, cells(seed=1).raw])
    layers = viewer.open(write_zarr(tmp_path / "two.zarr", data, axis_names=["c^", "y", "x"]), plugin=PLUGIN)
    np.testing.assert_array_equal([layer.data for layer in layers], data)
    np.testing.assert_array_equal(image_of(layers[1]).read(), data)


@pytest.mark.parametrize("names", [["DIC", "GFP"], None])
def test_channels_carry_their_names_and_transmitted_light_is_grey(viewer, tmp_path, names):
    glow = photo(scattered(128, 9))
    data = np.stack([np.random.default_rng(0).normal(2000, 100, glow.shape).astype(np.uint16), glow])
    path = write_zarr(tmp_path / "a.zarr", data, axis_names=["c^", "y", "x"], channel_names=names)
    layers = viewer.open(path, plugin=PLUGIN)
    assert [layer.name for layer in layers] == [f"a [{name}]" for name in names or range(2)]
    assert [layer.colormap.name for layer in layers] == ["gray", "green"]


def test_a_prediction_opens_as_one_colour_picture_with_the_other_channels_at_hand(viewer, trained, tmp_path):
    prediction = affseg.predict(trained, cells().raw, tmp_path / "affinities.zarr", device="cpu")
    *others, colours = viewer.open(tmp_path / "affinities.zarr", plugin=PLUGIN)
    assert (colours.rgb, len(colours.metadata["offsets"]), len(others)) == (True, 2, prediction.channels - 2)
    assert not any(layer.visible for layer in others)


def test_the_reader_leaves_other_files_alone(tmp_path):
    assert get_reader(str(tmp_path)) is None
    tifffile.imwrite(tmp_path / "picture.tif", cells().raw)
    assert get_reader(str(tmp_path / "picture.tif")) is None


@pytest.mark.parametrize("suffix", [".zarr", ".tif"])
def test_layers_are_written_with_their_voxel_size(viewer, tmp_path, suffix):
    placement = {"scale": (2, 0.25, 0.25), "units": ["um"] * 3}
    viewer.add_image(nuclei().raw, **placement).save(str(tmp_path / f"raw{suffix}"), plugin=PLUGIN)
    viewer.add_labels(nuclei().labels.copy(), **placement).save(str(tmp_path / f"labels{suffix}"), plugin=PLUGIN)
    raw, labels = affseg.open_image(tmp_path / f"raw{suffix}"), affseg.open_labels(tmp_path / f"labels{suffix}")
    np.testing.assert_array_equal(raw.read()[0], nuclei().raw)
    np.testing.assert_array_equal(labels.read(), nuclei().labels)
    assert raw.voxel_size == labels.voxel_size == (2, 0.25, 0.25)
    assert raw.unit == labels.unit == "micrometer"


def test_a_layer_is_not_written_over_the_file_that_it_is_read_from(viewer, tmp_path):
    path = write_zarr(tmp_path / "raw.zarr", cells().raw)
    (layer,) = viewer.open(path, plugin=PLUGIN)
    with pytest.raises(affseg.InputError):
        write_image(str(path), *layer.as_layer_data_tuple()[:2])
    np.testing.assert_array_equal(zarr.open_array(path), cells().raw)


@pytest.mark.parametrize(("name", "ndim"), [("epithelium", 2), ("nuclei", 3)])
def test_a_sample_is_labelled_on_its_right_half(viewer, name, ndim):
    raw, labels = viewer.open_sample(PLUGIN, name)
    assert raw.ndim == labels.ndim == ndim
    assert raw.world_to_data(labels.data_to_world((0,) * ndim))[-1] == raw.data.shape[-1] // 2
    np.testing.assert_allclose(labels.extent.world[1], raw.extent.world[1])


@pytest.mark.parametrize(("name", "scale"), [("spots", (0.1, 0.1)), ("spots_3d", (0.3, 0.1, 0.1))])
def test_a_sample_of_spots_is_one_calibrated_image(viewer, name, scale):
    (raw,) = viewer.open_sample(PLUGIN, name)
    assert tuple(raw.scale) == scale


@pytest.mark.parametrize(
    ("axes", "shape", "step", "sample"),
    [("cyx", (2, 40, 50), (1,), 0), ("syx", (6, 40, 50), (4,), 4), ("scyx", (6, 2, 40, 50), (4, 1), 4)],
)
def test_results_show_on_every_channel_of_their_own_picture(viewer, axes, shape, step, sample):
    raw = viewer.add_image(np.zeros(shape, np.uint8), rgb=False, scale=(1,) * len(step) + (3, 3))
    reference, ranges = ReferenceLayer(raw, image_of(raw, axes)), viewer.dims.range
    result = viewer.add_labels(reference.arranged(np.full((5, 5), 7), "yx"), **reference.transforms((10, 20), sample))
    viewer.dims.current_step = (*step, 0, 0)
    assert result.get_value((*step, 3 * 12, 3 * 22), world=True) == 7
    assert reference.view(viewer).sample == sample
    assert viewer.dims.range == ranges


def test_the_first_plane_of_a_rearranged_painting_is_read_only_when_it_is_used(tmp_path):
    stored = zarr.open_array(write_zarr(tmp_path / "ids.zarr", nuclei().labels))
    shown = rearranged(PaintCache(stored, print), "zyx", "czyx")
    with mock.patch.object(PaintCache, "__getitem__", side_effect=AssertionError):
        assert shown[0].dtype == stored.dtype
    np.testing.assert_array_equal(shown[0], nuclei().labels)


def test_in_an_older_napari_a_sentence_takes_the_place_of_the_panel(qtbot, monkeypatch):
    monkeypatch.setattr("napari.__version__", "0.8.0")
    qtbot.addWidget(shown := Panel(napari_viewer=ViewerModel()))
    assert f"needs napari {MIN_NAPARI} or newer, and this is 0.8.0" in shown.text()
    with pytest.raises(affseg.InputError, match="needs napari"):
        open_window()


def test_the_extras_ask_for_the_napari_that_the_panel_needs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for binding in ("pyqt5", "pyqt6"):
        assert f">={MIN_NAPARI}" in project["optional-dependencies"][binding][0]
