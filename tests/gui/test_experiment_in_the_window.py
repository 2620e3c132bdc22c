"""From an experiment's folder to one table and its plot, with several kinds of object."""

import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tifffile
from experiment_tutorial import Biologist, follow_tutorial
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog
from skimage.measure import regionprops

import affseg
from affseg.pipelines.models import ModelWord
from affseg.pipelines.sample_experiment import write_sample_experiment
from affseg.simulation import translocation

RATIO = "nuclei_over_outside_intensity_GFP"


def test_the_tutorial_gives_the_true_ratios_in_under_40_gestures(open_robot, tmp_path):
    truth = write_sample_experiment(tmp_path / "experiment", translocation.experiment(2, (224, 224)))
    user = Biologist(robot := open_robot(choices={}, first_guess=ModelWord.GENERAL))
    robot.window.resize(1366, 768)
    follow_tutorial(user, tmp_path / "experiment", tmp_path / "cells.csv")
    assert (robot.window.height(), robot.ui.pages.currentWidget().verticalScrollBar().maximum()) == (768, 0)
    assert user.gestures < 40

    rows, summary = (pd.read_csv(tmp_path / name) for name in ("cells.csv", "cells-counts.csv"))
    plotted = {each.condition: each.mean for each in robot.ui.results.measure.experiment.plot.conditions}
    for condition in translocation.RATIOS:
        fields = [field.ratios for stem, field in truth.items() if stem.startswith(condition)]
        assert rows[RATIO][rows["condition"] == condition].mean() == pytest.approx(np.hstack(fields).mean(), rel=0.05)
        assert plotted[condition] == pytest.approx(np.mean([ratios.mean() for ratios in fields]), rel=0.05)
    assert summary["objects"].tolist() == [picture.count for picture in robot.ui.session.data.pictures]
    assert "nuclei over outside intensity, GFP" in (tmp_path / "cells-report.html").read_text(encoding="utf-8")
    assert [layer.name for layer in robot.viewer.layers] == [
        "DMSO/field1.tif [DAPI]",
        "DMSO/field1.tif [GFP]",
        "outlines",
    ]

    robot.click(robot.ui.results.measure.measure)
    robot.wait_until(lambda: robot.ui.session.measurements.is_current)
    first = rows[rows["file"] == "DMSO/field1.tif"]
    np.testing.assert_allclose(robot.ui.session.measurements.table.rows["nuclei_area"], first["nuclei_area"])


def test_a_plate_is_regrouped_checked_corrected_and_saved_past_a_bad_file(open_robot, tmp_path):
    (plate := tmp_path / "plate").mkdir()
    fields = {f"p_{well}": translocation.translocation(1, (128, 160), seed) for seed, well in enumerate(("B02", "B04"))}
    for stem, field in fields.items():
        for number in (1, 2):
            tifffile.imwrite(plate / f"{stem}_w{number}.tif", field.raw[0])
    for number in (1, 2):
        (plate / f"p_B03_w{number}.tif").write_bytes(b"II*\0")
    user = Biologist(robot := open_robot(choices={}, first_guess=ModelWord.THRESHOLD))
    ui, data = robot.ui, robot.ui.session.data
    grouping = user.open_experiment(plate)
    robot.pick(grouping.roles["channel"], "are separate pictures")
    assert grouping.add.text() == "Add 6 pictures"
    robot.pick(grouping.roles["channel"], "are channels of one picture")
    user.click(grouping.add)
    user.segment_all()
    assert ui.results.failures.toPlainText().startswith("p_B03: ")
    counts = [len(field.ratios) for field in fields.values()]
    assert [picture.count for picture in data.pictures] == [counts[0], None, counts[1]]

    robot.click(ui.pictures.next)
    assert (data.current.name, robot.panel.message.text()[:21]) == ("p_B04", "p_B03 is passed over.")
    robot.type(ui.images.condition, "=drug")
    dock = user.measure_all()
    assert "1 picture failed, such as p_B03" in dock.warnings.text()
    row = [doubt.picture.name for doubt in ui.session.experiment.measured.doubts].index("p_B02")
    robot.wait_until(lambda: ui.session.experiment.tile("p_B02"))
    tile = dock.sheet.visualRect(dock.sheet.model().index(row))
    QTest.mouseClick(dock.sheet.viewport(), Qt.MouseButton.LeftButton, pos=tile.center())
    robot.wait_until(lambda: data.current.name == "p_B02" and ui.session.objects.result_here)
    robot.use("Not an object", regionprops(robot.outlines())[0].centroid)
    robot.wait_until(lambda: dock.status.text() == f"{sum(counts) - 1} objects")

    user.save(dock.save, tmp_path / "table.csv")
    summary = pd.read_csv(tmp_path / "table-counts.csv")
    assert summary["condition"].tolist() == ["B02", "B03", "'=drug"]
    assert summary["objects"].fillna(-1).tolist() == [counts[0] - 1, -1, counts[1]]

    shown = robot.outlines().copy()
    user.save(dock.save_objects, tmp_path / "rois.zip")
    robot.wait_until(lambda: not ui.session.objects.is_busy)
    user.save(ui.results.save, tmp_path / "one.geojson")
    for path in (shutil.copy(tmp_path / "rois/p_B02.zip", tmp_path / "fiji.zip"), tmp_path / "one.geojson"):
        with mock.patch.object(QFileDialog, "getOpenFileNames", return_value=([str(path)], "")):
            user.choose(ui.pictures.opener, "Labels")
        assert affseg.evaluate(np.asarray(robot.viewer.layers[path.stem].data), shown).ap50 == 1
        np.testing.assert_array_equal(np.asarray(robot.viewer.layers[path.stem].data) > 0, shown > 0)
