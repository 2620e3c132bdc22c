"""Outputs replace nothing of the user's, say when they are stale or partial, and are taken by our own commands."""

import numpy as np
import pytest
import tifffile
import zarr

import affseg
from affseg.inference import identity
from affseg.pipelines import inputs, segment

from helpers import photo, scattered, write_zarr

DISCS = scattered(128, 9)
#: A foreground map, which needs no network.
MAP = (DISCS > 0).astype(np.float32)
BOXES = [np.s_[:80, :96], np.s_[48:, 16:112], np.s_[:, :]]


def write_calibrated(path, data, size):
    if size:
        tifffile.imwrite(path, data, imagej=True, resolution=(1 / size, 1 / size), metadata={"unit": "um"})
    else:
        tifffile.imwrite(path, data)
    return path


@pytest.fixture
def day(tmp_path):
    (folder := tmp_path / "day").mkdir()
    for name in "abc":
        tifffile.imwrite(folder / f"{name}.tif", MAP[:64, :64])
    return folder


@pytest.mark.parametrize(
    ("box", "suffix", "stated", "corrected"),
    [
        (BOXES[0], "tif", None, None),
        (BOXES[0], "zarr", 2, None),
        (BOXES[0], "ome.tif", 2, 0.5),
        (BOXES[1], "zarr", None, 0.5),
        (BOXES[1], "tif", 1, 0.5),
        (BOXES[2], "tif", 2, 0.5),
    ],
)
def test_our_outputs_lie_where_they_were_made_and_a_correction_applies_once(tmp_path, box, suffix, stated, corrected):
    raw = write_calibrated(tmp_path / "raw.tif", photo(DISCS), stated)
    size, out = corrected and (corrected, corrected), tmp_path / f"out.{suffix}"
    objects = affseg.segment(None, write_calibrated(tmp_path / "map.tif", MAP, stated), out, box=box, voxel_size=size)
    ids = objects.read()
    for table in (affseg.measure(out, raw=raw, voxel_size=size), affseg.measure(out, raw=raw)):
        assert table["area"].sum() == (ids > 0).sum() * (corrected or stated or 1) ** 2
        assert table["mean_intensity_0"][0] == pytest.approx(photo(DISCS)[box][ids == 1].mean())
    truth = write_calibrated(tmp_path / "truth.tif", DISCS, stated)
    assert affseg.evaluate(out, truth).found == affseg.evaluate(truth, out).found == ids.max()


def test_a_voxel_size_on_which_no_surface_can_be_measured_is_refused():
    with pytest.raises(affseg.InputError, match="voxel size of 1e-07 x 1"):
        affseg.measure(DISCS, voxel_size=(1e-7, 1))


def add_labels(path):
    write_zarr(path / "labels" / "mine", DISCS)


@pytest.mark.parametrize(
    ("name", "is_ours", "change"),
    [
        ("out.zarr", True, add_labels),
        ("out.zarr", True, lambda path: (path / "notes.txt").write_text("mine")),
        ("out.zarr", False, lambda path: zarr.save_array(path, photo(DISCS))),
        ("out.zarr", False, lambda path: zarr.save_group(path, a=DISCS, b=DISCS)),
        ("out.tif", False, lambda path: tifffile.imwrite(path, photo(DISCS), imagej=True)),
        ("out.tif", False, lambda path: [tifffile.imwrite(path, DISCS[:n], append=True) for n in (64, 128)]),
        ("out.tif", False, lambda path: path.write_text("mine")),
    ],
)
def test_overwrite_replaces_no_raw_image_and_nothing_that_holds_more(tmp_path, name, is_ours, change):
    if is_ours:
        for _ in range(2):
            affseg.segment(None, MAP, tmp_path / name, overwrite=True)
    change(tmp_path / name)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises(affseg.InputError, match="is not replaced"):
        affseg.segment(None, MAP, tmp_path / name, overwrite=True)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(("name", "write"), [("out.tif", tifffile.imwrite), ("out.zarr", zarr.save_array)])
def test_overwrite_replaces_one_image_of_labels_whoever_wrote_it(tmp_path, name, write):
    write(tmp_path / name, DISCS[:50])
    affseg.segment(None, MAP, tmp_path / name, overwrite=True)
    assert affseg.open_labels(tmp_path / name).shape == MAP.shape


def test_an_input_whose_name_fits_the_outputs_is_neither_replaced_nor_left_out(refusal, day):
    (day / "b.tif").rename(day / "a_2.tif")
    for flags in ([], ["--overwrite"]):
        assert "a_2.tif, which is an input too" in refusal("segment", "none", day / "*.tif", day / "*_2.tif", *flags)
    assert sorted(file.name for file in day.iterdir()) == ["a.tif", "a_2.tif", "c.tif"]


def test_a_table_takes_its_counts_with_it_and_leaves_those_of_the_user(tmp_path):
    out, counts = tmp_path / "table.csv", tmp_path / "table-counts.csv"
    affseg.measure(np.stack([DISCS] * 2), out, axes="syx")
    affseg.measure(DISCS, out, overwrite=True)
    assert not counts.exists()
    counts.write_text("mine")
    affseg.measure(DISCS, out, overwrite=True)
    with pytest.raises(affseg.InputError, match="not a table of counts"):
        affseg.measure(np.stack([DISCS] * 2), out, axes="syx", overwrite=True)
    assert counts.read_text() == "mine"


def test_a_stopped_batch_says_so_and_names_a_picture_that_has_changed(day, tmp_path, caplog, monkeypatch):
    out, move = tmp_path / "out" / "*.tif", segment._move

    def stop_at_the_last(image, path):
        if path.stem == "c":
            raise KeyboardInterrupt
        move(image, path)

    with monkeypatch.context() as patch:
        patch.setattr(segment, "_move", stop_at_the_last)
        with pytest.raises(KeyboardInterrupt):
            affseg.segment(None, day / "*.tif", out)

    def warnings():
        caplog.clear()
        affseg.measure(out), affseg.measure(out.parent), affseg.evaluate(out, out)
        return caplog.text.count("is unfinished")

    assert warnings() == 3
    tifffile.imwrite(day / "a.tif", MAP[:64, :90])
    with pytest.raises(affseg.InputError, match=r"before .*a\.tif, the model or the settings changed"):
        affseg.segment(None, day / "*.tif", out)
    tifffile.imwrite(day / "a.tif", MAP[64:, 64:])
    first, *_ = affseg.segment(None, day / "*.tif", out, overwrite=True)
    assert np.array_equal(first.read(), affseg.segment(None, MAP[64:, 64:]).read())
    assert warnings() == 0


def test_a_batch_that_was_redone_with_other_settings_is_not_taken_for_the_first(day, tmp_path):
    (day / "d.tif").write_text("Its failure keeps the ledger.")
    counts = []
    for size in (1, 10**6, 1):
        with pytest.raises(affseg.InputError, match=r"d\.tif"):
            affseg.segment(None, day / "*.tif", tmp_path / "out", settings={"segment.min_size": size}, overwrite=True)
        counts.append(affseg.open_labels(tmp_path / "out" / "a.zarr").read().max())
    assert counts[0] == counts[2] > counts[1]


def test_a_series_is_opened_and_listed_once_for_all_its_frames(day, tmp_path, monkeypatch):
    calls = []
    for module, name in ((inputs, "open_raw"), (identity, "_files_of")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, n=name, f=original: calls.append(n) or f(*a))
    assert len(affseg.segment(None, day, tmp_path / "out" / "*.tif", axes="syx")) == 3
    assert calls == ["open_raw", "_files_of"]
