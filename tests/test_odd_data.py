"""Data that is odd but real goes all the way from training to the table, or is refused with a sentence."""

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import affseg

from helpers import TINY, cells, flat_nuclei, nuclei, write_zarr

LARGEST_ID = 2**64 - 4
WIDER = TINY | {"network.width": 16}


def learn(folder, raw, labels, steps=3, settings=TINY, **options):
    """The objects that a new model finds in `raw`, once their table is seen to agree with them."""
    model = affseg.train(folder, raw, labels, steps=steps, settings=settings, device="cpu", **options)
    assert np.isfinite(affseg.predict(model, raw, device="cpu", **options).read()).all()
    objects = affseg.segment(model, raw, device="cpu", **options)
    ids, sizes = np.unique(found := objects.read(), return_counts=True)
    assert affseg.measure(objects, raw=raw, **options)["voxels"].tolist() == sizes[ids > 0].tolist()
    return found


def discs(shape, radius, *centres):
    y, x = np.indices(shape)
    labels = sum(n * (np.hypot(y - row, x - column) < radius) for n, (row, column) in enumerate(centres, 1))
    return 100.0 * (labels > 0) + np.random.default_rng(0).normal(20, 5, shape), labels


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_a_constant_image_has_no_objects_and_teaches_nothing(value, trained, tmp_path):
    blank = np.full((96, 96), value, np.float32)
    assert not affseg.segment(trained, blank, device="cpu").read().any()
    with pytest.raises(affseg.InputError, match=r"is (blank|NaN) wherever an object is labelled"):
        affseg.train(tmp_path, blank, cells(0, (96, 96)).labels, steps=1, settings=TINY)


def test_one_object_is_learned(tmp_path):
    raw, labels = discs((80, 80), 12, (30, 45))
    assert affseg.evaluate(learn(tmp_path, raw, labels, steps=60, settings=WIDER), labels).ap50 == 1


def test_one_object_that_fills_the_image(tmp_path):
    raw = cells(0, (96, 96)).raw
    assert np.array_equal(learn(tmp_path, raw, np.ones(raw.shape, int), steps=30), np.ones(raw.shape))


def test_a_volume_of_one_plane_is_a_picture(trained, tmp_path):
    raw, labels = cells().raw, cells().labels
    expected = affseg.segment(trained, raw, device="cpu").read()
    assert np.array_equal(affseg.segment(trained, raw[None], axes="zyx", device="cpu").read(), expected)
    assert learn(tmp_path, raw[None], labels[None], axes="zyx").shape == raw.shape


def test_a_3d_model_takes_two_planes_and_says_why_it_cannot_take_one(tmp_path):
    raw, labels = nuclei().raw, nuclei().labels
    model = affseg.train(tmp_path, raw, labels, steps=1, settings=TINY, device="cpu")
    assert affseg.segment(model, raw[:2], axes="zyx", device="cpu").shape == raw[:2].shape
    with pytest.raises(affseg.InputError, match="3D"):
        affseg.segment(model, raw[:1], axes="zyx")


@pytest.mark.parametrize("shape", [(5, 5), (1, 5), (5, 1), (5, 5, 5)], ids=str)
def test_an_image_of_five_pixels(shape, tmp_path):
    labels = (np.indices(shape).sum(0) // 3 + 1).astype(np.uint8)
    assert learn(tmp_path, 40.0 * labels, labels, axes="zyx"[-len(shape) :]).shape == shape


def test_100_000_objects_are_trained_on_found_saved_and_measured(tmp_path):
    labels = np.kron(np.arange(1, 100_001).reshape(250, 400), np.pad(np.ones((3, 3), int), (0, 1)))
    model = affseg.train(tmp_path / "project", labels > 0, labels, steps=1, settings=TINY, device="cpu")
    assert affseg.predict(model, labels > 0, box=np.s_[:64, :64], device="cpu").shape == (64, 64)
    perfect = np.float32([(labels > 0) & (labels == np.roll(labels, 1, axis)) for axis in (0, 1)])
    out, every = tmp_path / "objects.tif", {"segment.min_size": 1, "data.objects_fill": False}
    objects = affseg.segment(None, perfect, out, offsets=[(-1, 0), (0, -1)], polarity="inside", settings=every)
    assert tifffile.imread(out).max() == affseg.evaluate(objects, labels).found == 100_000
    assert affseg.measure(objects)["voxels"].tolist() == [9] * 100_000


def test_ids_near_2_to_the_64_give_what_small_ones_do(tmp_path):
    """Neighbouring ids are one and the same as floats, and negative as int64."""
    raw, small = cells(0, (96, 96)).raw, cells(0, (96, 96)).labels.astype(np.uint64)
    large = np.where(small > 0, small + np.uint64(LARGEST_ID - int(small.max())), np.uint64(0))
    stored = write_zarr(tmp_path / "labels.zarr", large)
    outputs = [
        affseg.predict(affseg.train(tmp_path / name, raw, labels, steps=3, settings=TINY, device="cpu"), raw).read()
        for name, labels in (("small", small), ("large", stored))
    ]
    np.testing.assert_array_equal(*outputs)
    assert affseg.measure(stored, tmp_path / "table.csv")["id"].tolist() == np.unique(large[large > 0]).tolist()
    assert f",{LARGEST_ID}," in (tmp_path / "table.csv").read_text(encoding="utf-8")
    assert affseg.evaluate(stored, small).mean_ap == affseg.evaluate(small, stored).mean_ap == 1


def test_hot_pixels_change_no_object(trained):
    raw = cells(1).raw.astype(np.uint16)
    hot = np.where(np.random.default_rng(0).random(raw.shape) < 0.005, np.uint16(65535), raw)
    assert affseg.evaluate(*(affseg.segment(trained, x, device="cpu") for x in (hot, raw))).ap50 > 0.95


def test_objects_that_show_in_one_of_40_channels_are_learned(tmp_path):
    specimen = flat_nuclei()
    raw = ndimage.gaussian_filter(np.random.default_rng(0).random((40, 128, 128)), (0, 1, 1))
    raw[5], raw[33] = 0, specimen.raw
    objects = learn(tmp_path, raw, specimen.labels, steps=150, settings=WIDER, axes="cyx")
    assert affseg.evaluate(objects, specimen.labels).ap50 > 0.5


def test_objects_larger_than_the_patch_come_out_whole(tmp_path):
    raw, labels = discs((280, 560), 120, (140, 140), (140, 420))
    objects = learn(tmp_path, raw, labels, steps=80, settings=TINY | {"training.patch": (64, 64), "network.depth": 2})
    assert affseg.evaluate(objects, labels).ap50 == 1
