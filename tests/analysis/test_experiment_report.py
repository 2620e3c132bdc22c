"""An experiment's joined tables, its plots by condition and its contact sheet."""

from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from skimage.segmentation import find_boundaries

from affseg.analysis.measuring.experiment_tables import PictureTable, join_tables
from affseg.analysis.measuring.tables import tabulate
from affseg.analysis.report.by_condition import by_condition, plot_by_condition
from affseg.analysis.report.contact_sheet import draw_tile, rank_pictures
from affseg.analysis.report.experiment import ExperimentContents, write_experiment_report
from affseg.errors import InputError
from affseg.progress import NO_MONITOR
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels

from helpers import photo, scattered

ORANGE = (255, 160, 30)


def opened(ids, **spec):
    return as_image(photo(ids), ImageSpec(**spec)), as_labels(ids, ImageSpec(**spec))


def picture(name, condition, ids, **spec):
    image, labels = opened(ids, **spec)
    return PictureTable.of(name, condition, tabulate(labels, {"": image}, NO_MONITOR))


def squares(*sides):
    ids = np.zeros((20, 100), np.uint16)
    for number, side in enumerate(sides):
        ids[2 : 2 + side, 20 * number : 20 * number + side] = number + 1
    return ids


@pytest.fixture
def pictures():
    return [
        picture("a", "wt", squares(2, 4)),
        picture("b", "007", np.array([squares(3), squares(), squares(5, 1)]), axes="syx"),
        PictureTable("c", "lost", status="failed: gone"),
        picture("d", "wt", squares(6)),
        picture("e", "wt", squares()),
    ]


def test_the_summary_has_every_picture_and_time(pictures):
    pictures[0].rows["class"] = ["round", "flat"]
    tables = join_tables(pictures)
    assert tables.objects[["file", "condition", "area"]].to_numpy().tolist() == [
        ["a", "wt", 4],
        ["a", "wt", 16],
        ["b", "007", 9],
        ["b", "007", 25],
        ["b", "007", 1],
        ["d", "wt", 36],
    ]
    assert tables.summary["file"].tolist() == list("abbbcde")
    counts = np.array([2, 1, 0, 2, np.nan, 1, 0])
    expected = {
        "objects": counts,
        "objects_per_area": counts / 2000,
        "area_mean": [10, 9, np.nan, 13, np.nan, 36, np.nan],
        "class flat": [1, 0, 0, 0, np.nan, 0, 0],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(tables.summary[name].to_numpy(float, na_value=np.nan), values)


def test_pictures_that_cannot_be_compared_are_named(pictures):
    assert not join_tables(pictures).warnings
    volume = picture("v", "wt", np.array([squares(2)] * 5), axes="zyx", voxel_size=(2, 1, 1), unit="micrometer")
    tables = join_tables([*pictures, volume])
    assert "micrometer in v, pixel in a" in tables.warnings[0]
    assert "Some columns are empty" in tables.warnings[1]
    assert tables.summary["objects_per_volume"].iloc[-1] == 1 / 20_000


def test_a_column_by_condition_counts_each_picture_once(pictures):
    tables = join_tables(pictures)
    wt, series, lost = conditions = by_condition(tables, "area")
    assert (wt.pictures, wt.picture_means.tolist(), wt.mean) == ([("a", 0), ("d", 0)], [10, 36], 23)
    assert (wt.values.tolist(), wt.picture_of.tolist(), wt.rows.tolist()) == ([4, 16, 36], [0, 0, 1], [0, 1, 5])
    assert (series.pictures, lost.pictures) == ([("b", 0), ("b", 2)], [])
    counts = by_condition(tables, "objects")[0]
    assert (counts.picture_means.tolist(), len(counts.values)) == ([2, 1, 0], 0)
    with pytest.raises(InputError, match="Did you mean 'area'"):
        by_condition(tables, "areas")

    plot = plot_by_condition(conditions, "area")
    ticks = {text.text: float(text.get("x")) for text in plot.iter("text")}
    discs = [float(circle.get("cx")) for circle in plot.iter("circle")]
    np.testing.assert_allclose(np.interp(discs, (ticks["0"], ticks["40"]), (0, 40)), [10, 36, 9, 13], atol=0.05)


def test_the_unlike_and_the_doubtful_come_first():
    counts = {"sure": 9, "doubtful": 8, "empty": 0, "sparse": 2, "inverted": 9, "fair": 10}
    pictures = [picture(name, "wt", scattered(160, count)) for name, count in counts.items()]
    for each in pictures:
        each.rows["confidence"] = {"doubtful": 0.6, "fair": 0.9, "inverted": 0.95}.get(each.name, 1.0)
    doubts = rank_pictures([*pictures, PictureTable("lost", "wt")], {"inverted": ["It looks inverted."]})
    assert [doubt.picture.name for doubt in doubts] == ["inverted", "empty", "sparse", "doubtful", "fair", "sure"]
    assert "far fewer objects" in doubts[2].concerns[0]
    assert doubts[3].describe() == "8 objects, 40% in doubt"


def test_a_tile_has_the_outlines_of_its_place():
    ids = scattered(128, 6)
    tile = draw_tile(*opened(ids), picture("a", "wt", ids), side=128)
    np.testing.assert_array_equal((tile.rgb == ORANGE).all(-1), find_boundaries(ids, mode="inner"))
    assert not tile.place

    large = np.zeros((2, 9, 300, 400), np.uint16)
    large[1, 6, 170:298, 270:398] = ids
    spec = {"axes": "szyx", "voxel_size": (3, 0.5, 0.5)}
    tile = draw_tile(*opened(large, **spec), picture("a", "wt", large, **spec), side=64)
    assert (tile.rgb.shape, tile.sample, tile.box.start[0]) == ((64, 64, 3), 1, 6)
    assert tile.place.startswith("picture 1, plane 6, ")
    assert large[1][tile.box.slices].any()


def test_names_stay_text_in_the_report(pictures, tmp_path):
    name = '<script>"&</svg>'
    pictures = [replace(each, name=name + each.name, condition=name) for each in pictures]

    def open_picture(wanted):
        if wanted != name + "a":
            raise InputError(f"{wanted} has gone.")
        return opened(squares(2, 4))

    contents = ExperimentContents(name, pictures, join_tables(pictures), open_picture, notes=[name], columns=["voxels"])
    write_experiment_report(contents, tmp_path / "report.html", NO_MONITOR)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert ("script" in tags, tags.count("img")) == (False, 1)
    assert {name, f"{name}a", f"{name}d has gone.", "failed: gone", "voxels"} <= set(texts)
