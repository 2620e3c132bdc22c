"""From an experiment's folder to its tables and its report."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage
from skimage.measure import regionprops

import affseg
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.measuring.experiment_tables import PictureTable, join_tables
from affseg.analysis.measuring.tables import tabulate
from affseg.blockwise.runner import SerialRunner
from affseg.cli.main import main
from affseg.inference.region import Region
from affseg.inference.whole_image import segment_image
from affseg.pipelines.models import open_model
from affseg.pipelines.sample_experiment import write_sample_experiment
from affseg.progress import NO_MONITOR
from affseg.simulation import translocation
from affseg.store.experiment import find_experiment

THRESHOLD = ("--channels=0", "--diameter=24")
#: Ends the process without any tidying up, as it is about to put its third picture in place.
KILLED = """
import os, sys
from affseg.cli.main import main
from affseg.pipelines import segment
from affseg.blockwise.runner import SerialRunner

moved, move = [], segment._move
segment._move = lambda *paths: os._exit(9) if len(moved) == 2 else moved.append(move(*paths))
segment.local_runner = lambda _: SerialRunner()
main(sys.argv[1:])
"""


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_sample_experiment(tmp_path / "experiment", translocation.experiment(2, (128, 160)))


def segment(out="out/*.tif", *options):
    return main(["segment", "threshold", "experiment/**/*.tif", out, *THRESHOLD, *options])


def tables(folder="out", stem="measurements"):
    return [pd.read_csv(f"{folder}/{stem}{ending}.csv") for ending in ("", "-counts")]


def test_subfolders_are_kept_and_every_channel_is_measured(truth):
    assert segment() == 0
    objects, summary = tables()
    assert summary[["file", "condition"]].to_numpy().tolist() == [[f"{s}.tif", s.split("/")[0]] for s in truth]
    assert summary["objects"].tolist() == [len(field.ratios) for field in truth.values()]
    np.testing.assert_allclose(summary["objects_per_area"], summary["objects"] / (128 * 160 * 0.25))
    for number, (stem, field) in enumerate(truth.items()):
        regions = regionprops(tifffile.imread(f"out/{stem}.tif"), np.moveaxis(field.raw, 0, -1))
        own = objects[objects["file"] == f"{stem}.tif"]
        for channel in (0, 1):
            expected = [region.intensity_mean[channel] for region in regions]
            np.testing.assert_allclose(own[f"mean_intensity_{channel}"], expected)
        assert summary["area_mean"][number] == pytest.approx(np.mean([region.area / 4 for region in regions]))


def test_the_window_and_the_command_line_give_the_same_tables(truth, tmp_path):
    affseg.segment("threshold", "experiment/**/*.tif", "out", diameter=24)
    model, pictures = open_model("threshold", diameter=24), []
    for picture in find_experiment(tmp_path / "experiment").pictures:
        image = picture.open()
        corrected = Corrections(segment_image(Region(model, image), None, SerialRunner(), NO_MONITOR)).current
        pictures.append(PictureTable.of(picture.name, picture.condition, tabulate(corrected, {"": image}, NO_MONITOR)))
    joined = join_tables(pictures)
    np.testing.assert_allclose(affseg.measure("out", raw="experiment/**/*.tif")["area"], joined.objects["area"])
    for written, own in zip(tables(), (joined.objects, joined.summary), strict=True):
        assert list(written) == list(own)
        numbers = list(written.select_dtypes("number"))
        np.testing.assert_allclose(written[numbers], own[numbers].astype(float), atol=1e-9)


def test_channels_in_files_of_their_own_give_the_same_objects(truth, tmp_path, capsys):
    for stem, field in truth.items():
        well = {"DMSO": "B02", "drug": "B03"}[stem.split("/")[0]]
        (tmp_path / "plate").mkdir(exist_ok=True)
        for channel, plane in enumerate(field.raw, 1):
            tifffile.imwrite(f"plate/p_{well}_s{stem[-1]}_w{channel}.tif", plane)
    (tmp_path / "plate/p_B03_s2_w1.tif").unlink()
    assert main(["segment", "threshold", "plate/**/*.tif", "wells", *THRESHOLD]) == 2
    assert "Files that differ in w1, w2 are the channels" in capsys.readouterr().err
    assert segment() == 0
    (objects, summary), expected = tables("wells"), tables()[0].query("file != 'drug/field2.tif'")
    assert summary["condition"].tolist() == ["B02", "B02", "B03", "B03"]
    assert "no file for the channel 1" in summary["status"][3]
    np.testing.assert_allclose(objects["mean_intensity_1"], expected["mean_intensity_1"])


def test_a_bad_file_is_told_at_the_end_and_only_it_is_done_again(truth, tmp_path, capsys):
    (tmp_path / "experiment/DMSO/broken.tif").write_bytes(b"II*\0")
    assert segment() == 2
    assert "1 of 5 images could not be done. DMSO/broken: " in capsys.readouterr().err
    summary = tables()[1]
    assert summary["status"].str[:6].tolist() == ["failed", *["done"] * 4]
    assert np.isnan(summary["objects"][0])
    assert "DMSO/broken.tif" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    made = (tmp_path / "out/drug/field1.tif").stat().st_mtime_ns
    shutil.copy("experiment/drug/field1.tif", "experiment/DMSO/broken.tif")
    assert segment() == segment() == 0
    assert (tmp_path / "out/drug/field1.tif").stat().st_mtime_ns == made
    assert set(tables()[1]["status"]) == {"done"}
    pd.testing.assert_frame_equal(tables("out/earlier-tables")[1], summary)
    assert not (tmp_path / "out/earlier-tables-2").exists()


def test_other_settings_replace_nothing_unless_that_is_allowed(truth, tmp_path):
    assert segment() == 0
    before = tables()[0]
    assert segment("out/*.tif", "--box=:80,:") == 2
    pd.testing.assert_frame_equal(tables()[0], before)
    tifffile.imwrite("mask.tif", (np.indices((128, 160))[1] < 50).astype(np.uint8))
    assert segment("out/*.tif", "--box=20:100,:", "--mask=mask.tif", "--overwrite") == 0
    assert set(tables()[1]["picture_area"]) == {80 * 50 * 0.25}


def test_a_killed_run_says_that_its_table_is_unfinished_and_resumes(truth, tmp_path, caplog):
    command = ["segment", "threshold", "experiment/**/*.tif", "out/*.tif", *THRESHOLD]
    assert subprocess.run([sys.executable, "-c", KILLED, *command], check=False, capture_output=True).returncode == 9
    assert not (tmp_path / "out/measurements.csv").exists()
    objects, summary = tables(stem="measurements-unfinished")
    assert summary["status"].iloc[[0, 2, 3]].tolist() == ["done", "not done yet", "not done yet"]
    assert len(objects) == summary["objects"].sum()
    affseg.measure("out/*/*.tif")
    assert "is unfinished" in caplog.text

    made = (tmp_path / "out/DMSO/field2.tif").stat().st_mtime_ns
    assert segment() == segment("whole/*.tif") == 0
    assert (tmp_path / "out/DMSO/field2.tif").stat().st_mtime_ns == made
    assert not list(tmp_path.glob("out/**/*unfinished*"))
    for resumed, whole in zip(tables(), tables("whole"), strict=True):
        pd.testing.assert_frame_equal(resumed, whole)


@pytest.mark.parametrize("out", ["experiment/results/*.tif", "experiment/*_out.tif"])
def test_outputs_inside_the_experiment_are_not_taken_for_pictures(truth, out):
    assert segment(out) == segment(out) == 0
    assert len(tables(out.rpartition("/")[0])[1]) == 4


def test_a_pattern_without_two_stars_names_its_outputs_as_before(truth, tmp_path):
    assert main(["segment", "threshold", "experiment/*/*.tif", "out/*.tif", *THRESHOLD]) == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [f"{s.replace('/', '_')}.tif" for s in truth]


@pytest.mark.parametrize("condition", translocation.RATIOS)
def test_the_general_model_finds_the_simulated_ratio(condition):
    field = translocation.translocation(translocation.RATIOS[condition], (256, 256))
    nuclei, cells = (affseg.segment("general", plane).read() for plane in field.raw)
    assert affseg.evaluate(nuclei, field.nuclei).ap50 == 1
    assert affseg.evaluate(cells, field.cells).ap50 > 0.9
    ids = np.unique(cells[nuclei > 0])
    inside, outside = (ndimage.mean(field.raw[1], cells * part, ids[ids > 0]) for part in (nuclei > 0, nuclei == 0))
    assert np.mean(inside / outside) == pytest.approx(field.ratios.mean(), rel=0.04)
    assert field.ratios.mean() == pytest.approx(translocation.RATIOS[condition], rel=0.1)


@pytest.mark.parametrize("condition", ["+drug 0.5", "'s drug;-serum"])
def test_measuring_one_folder_of_results_inside_another_keeps_the_conditions(truth, tmp_path, condition):
    (tmp_path / "experiment" / "drug").rename(tmp_path / "experiment" / condition)
    assert segment("nuclei") == 0
    shutil.copytree("nuclei", "cells")
    assert main(["measure", "cells", "table.csv", "--raw", "experiment/**/*.tif", "--inside", "nuclei=nuclei"]) == 0
    for measured, segmented in zip(tables(".", "table"), tables("nuclei"), strict=True):
        assert sorted(measured["condition"]) == sorted(segmented["condition"])
        assert list(measured).index("condition") == list(segmented).index("condition")
    assert set(tables(".", "table")[0]["nuclei_count"]) == {1}
