import numpy as np
import pandas as pd
import pytest
import tifffile
from fake_results import ball, fake_result
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.segmentation import expand_labels

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.measuring.tables import tabulate
from affseg.annotation.placement import PlacedLabels
from affseg.blockwise import plan
from affseg.pipelines.relate import relate
from affseg.progress import NO_MONITOR
from affseg.store.image import StoredArray, cropped
from affseg.store.opening import as_image, as_labels

CELLS = np.kron([[1, 2, 0], [3, 4, 0]], np.ones((10, 10), np.uint16))


def related(parents, children, raw, ring, voxel):
    stated = {"axes": "zyx"[-raw.ndim :], "voxel_size": voxel, "is_volume": True}
    labels, inner = (as_labels(StoredArray(ids, "ids", **stated)) for ids in (parents, children))
    table = tabulate(labels, {"": as_image(StoredArray(raw, "raw", **stated))}, NO_MONITOR)
    return relate(table, {"dot": PlacedLabels(inner, labels)}, ring, NO_MONITOR).rows


def mean(values):
    return values.mean() if values.size else np.nan


@settings(max_examples=25)
@given(st.data(), array_shapes(min_dims=2, max_dims=3, max_side=7), st.sampled_from([1, 2, 2.5]))
def test_children_and_rings_equal_a_naive_count_whatever_the_blocks(data, shape, width):
    parents, children = (data.draw(arrays(np.uint8, shape, elements=st.integers(0, 3), fill=st.just(0))) for _ in "12")
    raw, voxel = np.random.default_rng(0).random(shape), (1.0, 0.5, 0.5)[-len(shape) :]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "BLOCK", {2: (3, 4), 3: (3, 4, 4)})
        table = related(parents, children, raw, width, voxel)
    shares = [np.bincount(parents[children == child], minlength=4) for child in (1, 2, 3)]
    homes = [share[1:].argmax() + 1 for share in shares if share.any() and 2 * share[0] <= share.sum()]
    rings = expand_labels(parents, width * 0.5, spacing=voxel) * (parents == 0)
    size = "area" if len(shape) == 2 else "volume"
    for row in table.to_dict("records"):
        own, ring = parents == row["id"], rings == row["id"]
        expected = {
            "dot_count": homes.count(row["id"]),
            f"dot_{size}": (own & (children > 0)).sum() * np.prod(voxel),
            "dot_mean_intensity_0": mean(raw[own & (children > 0)]),
            "outside_dot_mean_intensity_0": mean(raw[own & (children == 0)]),
            f"ring_{size}": ring.sum() * np.prod(voxel),
            "ring_mean_intensity_0": mean(raw[ring]),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, nan_ok=True)


def test_a_ring_has_its_known_area_and_keeps_off_a_bright_neighbour():
    ids = ball((80, 140), (40, 30), 15) + 2 * ball((80, 140), (40, 85), 12) + 3 * ball((80, 140), (40, 112), 12)
    table = affseg.measure(ids, raw=np.where(ids, 1000, 10), ring=6, voxel_size=(0.5, 0.5))
    assert table["ring_area"][0] == pytest.approx(np.pi * (21**2 - 15**2) / 4, rel=0.06)
    assert table["ring_mean_intensity_0"].tolist() == [10, 10, 10]


def test_dots_are_counted_alike_from_a_table_an_array_and_a_file(tmp_path):
    dots = pd.DataFrame({"X": [1, 9.4, 9.6, 25, 12], "Y": [1, 2, 3, 4, 19.2], "note": "a"})
    dots.to_csv(tmp_path / "dots.csv", sep=";", decimal=",")
    kinds = {"a": dots, "b": dots[["Y", "X"]].to_numpy(), "c": tmp_path / "dots.csv", "d": dots[:0], "e": []}
    counts = affseg.measure(CELLS, inside=kinds).filter(like="_count")
    assert counts.T.to_numpy().tolist() == [[2, 1, 0, 1]] * 3 + [[0] * 4] * 2


def test_dots_of_a_series_of_volumes_go_by_sample():
    ids = np.zeros((2, 3, 20, 30), np.uint16)
    ids[:, 1] = CELLS
    dots = pd.DataFrame({"sample": [1, 1, 0], "z": [1, 0, 1], "y": 12, "x": [3, 3, 13]})
    assert affseg.measure(ids, inside={"spots": dots}, axes="szyx")["spots_count"].tolist() == [0, 0, 0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("raw", [None, CELLS])
def test_dots_and_children_of_the_whole_image_fit_objects_of_a_box(raw):
    whole = as_image(CELLS)
    part = cropped(whole, whole.box_of([slice(10, 20), slice(5, 25)]))
    table = affseg.measure(as_labels(part), raw=raw, inside={"spots": [(12, 12), (2, 12)], "same": CELLS})
    assert table[["id", "spots_count", "same_area"]].to_numpy().tolist() == [[3, 0, 50], [4, 1, 100]]


def test_corrected_objects_are_related_as_they_are_shown():
    cells, nuclei = (
        Corrections(fake_result(ids)) for ids in (CELLS, CELLS * (np.indices(CELLS.shape) % 10 < 2).all(0))
    )
    cells.apply(edits.merge(cells.current, [1, 2]))
    nuclei.apply(edits.delete(nuclei.current, [4]))
    table = relate(tabulate(cells.current, {}, NO_MONITOR), {"nucleus": nuclei.current}, None, NO_MONITOR)
    assert table.rows[["nucleus_count", "nucleus_area"]].to_numpy().tolist() == [[2, 8], [1, 4], [0, 0]]


def test_the_files_of_a_glob_each_get_their_own_children_and_dots(tmp_path):
    for count, name in enumerate("ab", 1):
        tifffile.imwrite(tmp_path / f"{name}_cells.tif", CELLS)
        tifffile.imwrite(tmp_path / f"{name}_nuclei.tif", np.where(np.isin(CELLS, [count, 4]), CELLS, 0))
        (tmp_path / f"{name}_dots.csv").write_text("y,x\n" + "1,1\n" * count)
    (tmp_path / "all.csv").write_text("file,y,x\nb_cells.tif,1,11\n")
    kinds = {"nucleus": tmp_path / "*_nuclei.tif", "own": tmp_path / "*_dots.csv", "all": tmp_path / "all.csv"}
    table = affseg.measure(tmp_path / "*_cells.tif", inside=kinds)
    assert table["nucleus_count"].tolist() == [1, 0, 0, 1, 0, 1, 0, 1]
    assert table["own_count"].tolist() == [1, 0, 0, 0, 2, 0, 0, 0]
    assert table["all_count"].tolist() == [0, 0, 0, 0, 0, 1, 0, 0]
    for data in (tmp_path / "a_nuclei.tif", tmp_path / "a_dots.csv"):
        with pytest.raises(affseg.InputError, match="must be a pattern too"):
            affseg.measure(tmp_path / "*_cells.tif", inside={"one": data})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring": 0}, "from 1 to"),
        ({"ring": float("nan")}, "from 1 to"),
        ({"ring": "3"}, "from 1 to"),
        ({"inside": CELLS}, "needs a name"),
        ({"inside": {"": CELLS}}, "no name"),
        ({"inside": {"ring": CELLS}, "ring": 2}, "two columns ring_area"),
        ({"inside": {"nucleus": CELLS[:7]}}, "shapes do not match"),
        ({"inside": {"spots": [(1, 50)]}}, "runs from 0 to 29"),
        ({"inside": {"spots": [(1, 2, 3)]}}, "each of y, x"),
        ({"inside": {"spots": pd.DataFrame({"row": [1]})}}, "no column y"),
    ],
)
def test_what_cannot_be_related_is_refused(options, message):
    with pytest.raises(affseg.InputError, match=message):
        affseg.measure(CELLS, **options)
