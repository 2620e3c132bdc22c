"""A model on pictures that differ from its training data: they are put right, or the user is told."""

import json
import pickle

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage
from training.builders import pair_of, training_set_of

import affseg
from affseg.annotation.pair import Pair, check_alike
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.inference.own_model import NetworkPredictor, OwnModel
from affseg.inference.predictor import InputCache
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.opening import as_image, as_labels

from helpers import TINY, photo, scattered, write_zarr

TRUTH = scattered(256, 30)
FORMAT_1 = [
    "format_version",
    "settings_version",
    "settings",
    "channels",
    "picked_channels",
    "voxel_size",
    "unit",
    "step",
    "classes",
    "pretraining",
    "started_from",
]


def stained(truth=TRUTH, seed=0):
    """(2, y, x): the objects, and smaller things that are none."""
    return np.stack([photo(truth, seed), photo(scattered(len(truth), 150, radius=3, seed=4), seed)])


def ome_tiff(path, channels, names):
    tifffile.imwrite(path, channels, photometric="minisblack", metadata={"axes": "CYX", "Channel": {"Name": names}})
    return path


def imagej_tiff(path, channels, names):
    tifffile.imwrite(
        path := path.with_name("fiji.tif"), channels, imagej=True, metadata={"axes": "CYX", "Labels": names}
    )
    return path


def ome_zarr(path, channels, names):
    omero = {"channels": [{"label": name} for name in names]}
    return write_zarr(path.with_name("a.zarr"), channels, axis_names=["c^", "y", "x"], omero=omero)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stained")
    raw = ome_tiff(folder / "a.ome.tif", stained(), ["DAPI", "GFP"])
    return affseg.train(folder / "project", raw, TRUTH, steps=120, device="cpu", settings=TINY | {"network.width": 8})


def score(model, raw, truth=TRUTH, **options):
    return affseg.evaluate(affseg.segment(model, raw, **options), truth).ap50


def enlarged(raw, factor=3):
    return ndimage.zoom(raw, (1, factor, factor), order=1, grid_mode=True, mode="nearest")


def as_format_1(model):
    kept = {name: value for name, value in model.info.model_dump().items() if name in FORMAT_1}
    return Model(ModelInfo(**kept | {"format_version": 1}), model.network.state_dict(), torch.device("cpu"))


def test_a_model_knows_its_training_data_and_one_of_format_1_is_written_as_it_was(model):
    assert (model.info.format_version, model.info.channel_names) == (2, ("DAPI", "GFP"))
    assert model.info.diameter == pytest.approx(2 * np.sqrt(np.median(np.bincount(TRUTH.ravel())[1:]) / np.pi))
    assert list(json.loads(as_format_1(model).info.model_dump_json())) == FORMAT_1


def test_the_diameter_in_a_volume_is_that_of_the_widest_plane():
    z, y, x = np.indices((32, 64, 64))
    is_ball = (z - 16) ** 2 + (y % 32 - 16) ** 2 + (x % 32 - 16) ** 2 <= 100
    training_set, settings = training_set_of(pair_of(is_ball * 1.0, is_ball * (1 + y // 32 * 2 + x // 32)))
    info = training_set.with_data_statistics(ModelInfo(settings=settings, channels=1, voxel_size=(1, 1, 1)))
    assert info.diameter == pytest.approx(20, abs=0.5)


def test_an_ordinary_picture_gets_no_notice_at_any_exposure(model, caplog):
    truth = scattered(256, 12, seed=3)
    assert score(model, stained(truth, 5) * 8.0 + 100, truth) > 0.8
    assert not caplog.text


def test_an_empty_field_has_no_objects_and_is_named(model, caplog):
    assert not affseg.segment(model, np.random.default_rng(0).poisson(100, (2, 300, 300))).read().any()
    assert "taken for an empty field" in caplog.text


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda raw: 1000 - raw, "looks inverted"),
        (lambda raw: raw[::-1], "choose the channels 1,0"),
        (enlarged, "coarser"),
    ],
)
def test_an_unlike_picture_gets_a_notice_also_in_a_batch(model, caplog, tmp_path, change, told):
    for name, raw in (("usual", stained()), ("odd", change(stained()))):
        tifffile.imwrite(tmp_path / f"{name}.tif", raw, imagej=True, metadata={"axes": "CYX"})
    affseg.segment(model, str(tmp_path / "*.tif"), box=np.s_[:32, :32])
    (notice,) = (text for text in caplog.messages if "training data" in text)
    assert told in notice
    assert "odd.tif" in notice


@pytest.mark.parametrize("write", [ome_tiff, imagej_tiff, ome_zarr])
def test_channels_are_matched_by_name(model, caplog, tmp_path, write):
    path = write(tmp_path / "b.ome.tif", stained()[[1, 1, 0]], ["Cy5", "gfp", "DAPI"])
    np.testing.assert_array_equal(affseg.segment(model, path).read(), affseg.segment(model, stained()).read())
    assert "DAPI, gfp are taken by their names" in caplog.text


def test_channels_that_the_user_chose_stay_but_get_a_notice(model, caplog, tmp_path):
    path = ome_tiff(tmp_path / "b.ome.tif", stained(), ["GFP", "DAPI"])
    assert score(model, path, channels=(0, 1)) > 0.8
    assert "learned on the channels DAPI, GFP, but is given GFP, DAPI" in caplog.text


def test_training_images_with_channels_in_different_orders_are_refused(tmp_path):
    paths = [ome_tiff(tmp_path / f"{names[0]}.ome.tif", stained(), names) for names in (["a", "b"], ["b", "a"])]
    with pytest.raises(InputError, match="channels in one order"):
        check_alike([Pair(as_image(path), as_labels(TRUTH)) for path in paths])


@pytest.mark.parametrize("convert", [lambda model: model, as_format_1], ids=["format 2", "format 1"])
def test_a_diameter_puts_another_magnification_right(model, caplog, convert):
    truth = TRUTH.repeat(3, 0).repeat(3, 1)
    assert score(convert(model), enlarged(stained()), truth, diameter=54) > 0.8
    assert "coarser" not in caplog.text


def test_the_command_takes_a_diameter_and_so_do_workers(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    raw = enlarged(stained())[:, :300, :300]
    path, out = ome_tiff(tmp_path / "b.ome.tif", raw, ["DAPI", "GFP"]), tmp_path / "out.tif"
    assert main(["segment", str(tmp_path / "model.safetensors"), str(path), str(out), "--diameter", "54"]) == 0
    np.testing.assert_array_equal(tifffile.imread(out), affseg.segment(model, raw, diameter=54).read())
    own = OwnModel(model.adjusted({"segment.min_size": 77}), "cpu", 54.0)
    sent = pickle.loads(pickle.dumps(own))
    assert sent.identity == own.identity != OwnModel(own.model).identity
    assert sent.get_predictor(as_image(raw), NO_MONITOR).settings.segment.min_size == 77


def test_a_cache_measures_an_image_once_for_all_weights_and_warns_once(model, monkeypatch):
    cache, events, compared = InputCache(), [], []
    monkeypatch.setattr(NetworkPredictor, "domain_shift", lambda self, samples: compared.append(samples) or ["unlike"])
    image, other = as_image(stained()), as_image(stained())
    first, again, elsewhere = (
        cache.get_predictor(OwnModel(model.adjusted({})), each, 0, Monitor(events.append))
        for each in (image, image, other)
    )
    assert first.raw is again.raw is not elsewhere.raw
    assert compared == [[0], [0]]
    assert [event.text for event in events] == ["unlike", "unlike"]


@pytest.mark.parametrize("diameter", [0, -3, float("nan"), "large", 1000])
def test_an_impossible_diameter_is_refused(model, diameter):
    with pytest.raises(InputError, match=r"diameter.* in pixels|diameter cannot"):
        affseg.segment(model, stained(), diameter=diameter)


def test_a_voxel_size_that_cannot_be_compared_is_not_ignored_in_silence(model, caplog):
    affseg.segment(model, stained(), voxel_size=(0.25, 0.25))
    assert "--diameter" in caplog.text


def test_a_smallest_size_that_the_user_gives_is_in_the_images_own_voxels(model):
    raw = enlarged(stained(), 2)
    sizes = np.bincount(affseg.segment(model, raw, diameter=36).read().ravel())[1:]
    least = int(np.median(sizes))
    found = affseg.segment(model, raw, diameter=36, settings={"segment.min_size": least}).read()
    assert found.max() == pytest.approx(np.count_nonzero(sizes >= least), abs=1)


@pytest.mark.parametrize("has_mask", [False, True])
def test_empty_fields_are_learned_from_zarr_as_from_any_array(tmp_path, has_mask):
    ids = np.stack([TRUTH, 0 * TRUTH, 0 * TRUTH])
    raw = as_image(write_zarr(tmp_path / "raw.zarr", ids + 1.0, axis_names=["sample^", "y", "x"]))
    stored = write_zarr(tmp_path / "ids.zarr", ids, chunks=(1, 64, 64))
    mask = as_labels(np.ones_like(ids), like=raw) if has_mask else None
    from_zarr, from_array = (
        Pair(raw, as_labels(each, like=raw), mask).labelled_cells((128, 128)) for each in (stored, ids)
    )
    assert from_zarr == from_array
    assert len(from_zarr) == 12
