import csv

import numpy as np
import pandas as pd
import pytest
import tifffile
from fake_results import fake_result, save_segmentation

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.measuring.spreadsheet import write_csv
from affseg.store.project import CORRECTIONS

from helpers import cells, write_zarr


def rows_of(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.fixture
def folders(tmp_path):
    """Pictures with 2, 0 and 3 objects. Each raw picture is as bright as it has objects."""
    for name, count in {"=1+1": 2, "empty": 0, "Zelle µ, 10": 3}.items():
        ids = np.zeros((8, 9), np.uint16)
        ids[2:4, :count] = np.arange(2, 2 + count)
        for folder, ending, data in (("labels", "_masks", ids), ("raw", "", np.full_like(ids, count))):
            (tmp_path / folder).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / folder / f"{name}{ending}.tif", data)
    return tmp_path / "labels", tmp_path / "raw"


def test_the_command_writes_the_table_of_the_function_in_the_images_unit(run, tmp_path):
    ids, out = cells().labels, tmp_path / "table.csv"
    raw = write_zarr(tmp_path / "raw.zarr", cells().raw, voxel_size=[4, 5], offset=[-400, 0], units=["nm", "nm"])
    labels = tmp_path / "ids.tif"
    tifffile.imwrite(labels, ids)
    assert run("measure", labels, out, "--raw", raw).out == f"Wrote {len(np.unique(ids[ids > 0]))} objects to {out}\n"
    written = pd.read_csv(out)
    assert (written["area"].sum(), set(written["unit"])) == (20 * (ids > 0).sum(), {"nanometer"})
    assert written["box_start_y"].min() == -400
    np.testing.assert_allclose(written.select_dtypes("number"), affseg.measure(labels, raw=raw).select_dtypes("number"))
    run("measure", labels, out, "--raw", raw, "--voxel-size=1,2", "--overwrite")
    assert pd.read_csv(out)["area"].sum() == 2 * (ids > 0).sum()


@pytest.mark.parametrize("as_glob", [True, False])
def test_many_files_give_one_table_with_their_names_and_their_counts(run, folders, tmp_path, as_glob):
    labels, raw = folders
    given = [labels / "*.tif"] if as_glob else [labels, "--axes=syx"]
    run("measure", *given, tmp_path / "all.csv", "--raw", raw)
    table = pd.read_csv(tmp_path / "all.csv")
    assert table["file"].tolist() == ["'=1+1_masks.tif"] * 2 + ["Zelle µ, 10_masks.tif"] * 3
    assert table["mean_intensity_0"].tolist() == [2, 2, 3, 3, 3]
    counts = [(name, count) for name, _, count in rows_of(tmp_path / "all-counts.csv")[1:]]
    assert counts == [("'=1+1_masks.tif", "2"), ("empty_masks.tif", "0"), ("Zelle µ, 10_masks.tif", "3")]


def test_the_folder_that_segment_makes_for_a_glob_is_measured_as_it_is(tmp_path):
    for name, count in (("a", 3), ("b", 0)):
        write_zarr(tmp_path / "objects" / f"{name}.zarr", np.arange(20, dtype=np.uint32).reshape(4, 5) % (count + 1))
    assert affseg.measure(tmp_path / "objects")["file"].value_counts().to_dict() == {"a.zarr": 3, "b.zarr": 0}


def test_a_projects_result_is_measured_with_its_corrections_and_its_confidence(tmp_path):
    ids = np.kron([[1, 2, 3]], np.ones((6, 6), int))
    result = save_segmentation(fake_result(ids, raw=write_zarr(tmp_path / "raw.zarr", 10 * ids)), tmp_path / "result")
    corrections = Corrections(result, result.folder / CORRECTIONS)
    corrections.apply(edits.merge(corrections.current, [1, 2]))
    table = affseg.measure(result.folder)
    assert table[["area", "mean_intensity_0"]].to_numpy().tolist() == [[72, 15], [36, 30]]
    assert table["confidence"].between(0.5, 1).all()


def test_a_folder_of_pictures_is_one_volume_and_says_so(run, folders, tmp_path):
    assert "read as one volume" in run("measure", folders[0], tmp_path / "all.csv").err
    assert "volume" in rows_of(tmp_path / "all.csv")[0]


def test_a_binary_mask_is_measured_piece_by_piece_but_a_lone_object_keeps_its_id(caplog):
    assert affseg.measure(np.array([[255, 0, 255, 255]] * 2, np.uint8))["area"].tolist() == [2, 4]
    assert "binary mask" in caplog.text
    assert affseg.measure(np.array([[0, 255]] * 2, np.uint8))["id"].tolist() == [255]


def test_labels_without_objects_give_a_table_without_rows(tmp_path):
    affseg.measure(np.zeros((5, 5), np.uint8), tmp_path / "none.csv", raw=np.ones((5, 5)))
    (header,) = rows_of(tmp_path / "none.csv")
    assert {"id", "area", "mean_intensity_0"} < set(header)


def test_names_stay_text_and_numbers_stay_numbers_in_a_spreadsheet(tmp_path):
    names = ["=A1", "+1", "-dox", "@x", " =A1", "a;=A1", "a\n=A1", "well-3"]
    ids = np.full(len(names), 2**64 - 4, np.uint64)
    write_csv(pd.DataFrame({"=name": pd.Categorical(names), "x": -1.5, "id": ids}), tmp_path / "t.csv")
    header, *rows = rows_of(tmp_path / "t.csv")
    assert header[0] == "'=name"
    assert [row[0] for row in rows] == ["'=A1", "'+1", "'-dox", "'@x", "' =A1", "a;'=A1", "a\n'=A1", "well-3"]
    assert {tuple(row[1:]) for row in rows} == {("-1.5", str(2**64 - 4))}


def test_bad_input_is_refused_and_nothing_is_written(refusal, folders, files, tmp_path):
    out, pattern = tmp_path / "out.csv", folders[0] / "*.tif"
    fractions = write_zarr(tmp_path / "fractions.zarr", np.full((4, 4), 0.5))
    assert "whole numbers" in refusal("measure", fractions, out)
    assert "shapes do not match" in refusal("measure", files.labels, out, "--raw", fractions)
    assert "--raw" in refusal("measure", files.labels, out, "--channels=1")
    assert ".csv" in refusal("measure", files.labels, tmp_path / "out.xlsx")
    assert "change the input" in refusal("measure", files.labels, files.labels / "out.csv")
    (tmp_path / "out-counts.csv").write_text("mine")
    assert "--overwrite" in refusal("measure", pattern, out)
    assert (out.exists(), (tmp_path / "out-counts.csv").read_text()) == (False, "mine")
    with pytest.raises(affseg.InputError, match="raw="):
        affseg.measure(cells().labels, cells().raw)


def test_the_command_relates_nuclei_dots_and_rings_and_never_writes_over_the_dots(run, refusal, tmp_path):
    ids, inner = np.zeros((2, 12, 24), np.uint8)
    ids[2:10, 2:10], ids[2:10, 14:22], inner[4:6, 4:8] = 1, 2, 1
    labels, nuclei, raw = (write_zarr(tmp_path / f"{n}.zarr", a) for n, a in enumerate((ids, inner, ids + 4 * inner)))
    dots, out = tmp_path / "dots.csv", tmp_path / "out.csv"
    dots.write_text("x,y\n15,3\n16,4\n0,0\n")
    options = ("--raw", raw, "--inside", f"nucleus={nuclei}", "--inside", f"spots={dots}", "--ring=1")
    run("measure", labels, out, *options)
    first, second = pd.read_csv(out).loc[:, "nucleus_count":].to_dict("records")
    assert first == {
        "nucleus_count": 1,
        "nucleus_area": 8,
        "nucleus_mean_intensity_0": 5,
        "outside_nucleus_mean_intensity_0": 1,
        "spots_count": 0,
        "ring_area": 32,
        "ring_mean_intensity_0": 0,
    }
    assert (second["nucleus_count"], second["spots_count"]) == (0, 2)
    assert "table of dots" in refusal("measure", labels, dots, *options, "--overwrite")
    assert "NAME=PATH" in refusal("measure", labels, out, "--inside", nuclei)
    assert "same name" in refusal("measure", labels, out, *options, "--inside", f"spots={dots}")
