import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from skimage import measure

import affseg
from affseg.analysis.measuring import hulls, medians, second_pass
from affseg.analysis.measuring.columns import meaning_of, title_of
from affseg.analysis.measuring.measurements import Measurements
from affseg.blockwise import plan
from affseg.geometry import Box
from affseg.progress import NO_MONITOR
from affseg.store.image import StoredArray
from affseg.store.opening import as_image, as_labels

from helpers import cells, nuclei


def labels_of(ids, **stated):
    return as_labels(StoredArray(ids, "ids", "zyx"[-ids.ndim :], is_volume=True, **stated))


def image_of(values, **stated):
    return as_image(StoredArray(values, "raw", "zyx"[-values.ndim :], is_volume=True, **stated))


def measure_labels(labels, images=None):
    return Measurements(labels, images or {}).completed(NO_MONITOR).table()


def small_blocks(patch):
    patch.setattr(plan, "BLOCK", {2: (3, 4), 3: (2, 3, 4)})
    patch.setattr(second_pass, "_MAX_ENTRIES", 100)


def ellipsoid(radii, voxel):
    """Its centre lies off the grid, so that no plane of voxels just grazes it."""
    axes = [np.arange(-r - 2.37 * v, r + 2 * v, v) / r for r, v in zip(radii, voxel, strict=True)]
    return (sum(axis**2 for axis in np.ix_(*axes)) <= 1).astype(np.uint8)


@pytest.mark.parametrize(("specimen", "voxel"), [(cells, (0.5, 0.2)), (nuclei, (2.0, 0.3, 0.4))])
def test_measurements_agree_with_scikit_image(specimen, voxel):
    ids, raw = specimen().labels, specimen().raw
    channels, axes = np.stack([raw, raw[..., ::-1]]), "zyx"[-ids.ndim :]
    table = affseg.measure(ids, raw=channels, axes="c" + axes, voxel_size=voxel)
    regions = measure.regionprops(ids, np.moveaxis(channels, 0, -1).astype(float), spacing=voxel)
    expected = {
        "id": [r.label for r in regions],
        "voxels": [r.num_pixels for r in regions],
        "area" if ids.ndim == 2 else "volume": [r.area for r in regions],
        "axis_major": [r.axis_major_length for r in regions],
        "mean_intensity_0": [r.intensity_mean[0] for r in regions],
        "max_intensity_1": [r.intensity_max[1] for r in regions],
        "median_intensity_1": [np.median(r.image_intensity[r.image][:, 1]) for r in regions],
        "std_intensity_0": [r.intensity_std[0] for r in regions],
        "total_intensity_1": [channels[1][ids == r.label].sum(dtype=float) for r in regions],
    }
    for n, axis in enumerate(axes):
        expected[f"centroid_{axis}"] = [r.centroid[n] for r in regions]
        expected[f"box_start_{axis}"] = [r.bbox[n] * voxel[n] for r in regions]
        expected[f"box_stop_{axis}"] = [r.bbox[n + ids.ndim] * voxel[n] for r in regions]
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, rtol=1e-9, err_msg=name)
    # scikit-image fails on the shortest axis of a flat object.
    solid = [r for r in regions if min(r.image.shape) > 2]
    minor = table.set_index("id")["axis_minor"][[r.label for r in solid]]
    np.testing.assert_allclose(minor, [r.axis_minor_length for r in solid], rtol=1e-6)
    np.testing.assert_allclose(table.set_index("id")["solidity"][minor.index], [r.solidity for r in solid], rtol=1e-12)


def test_perimeters_are_those_of_scikit_images_crofton_estimate():
    ids = cells().labels
    np.testing.assert_allclose(
        affseg.measure(ids)["perimeter"], [r.perimeter_crofton for r in measure.regionprops(ids)]
    )


@pytest.mark.parametrize("voxel", [(1, 1), (0.25, 1), (1, 1, 1), (2, 0.5, 0.5), (3, 0.3, 0.5)])
def test_discs_and_spheres_have_their_known_size_whatever_the_voxels(voxel):
    radius, ndim = 20, len(voxel)
    (row,) = measure_labels(labels_of(ellipsoid((radius,) * ndim, voxel), voxel_size=voxel)).to_dict("records")
    known = {"area": math.pi * radius**2, "perimeter": 2 * math.pi * radius, "circularity": 1}
    if ndim == 3:
        known = {"volume": 4 / 3 * math.pi * radius**3, "surface": 4 * math.pi * radius**2, "sphericity": 1}
    known |= {"axis_major": 2 * radius, "axis_minor": 2 * radius}
    assert {name: row[name] for name in known} == pytest.approx(known, rel=0.01)


def test_a_spheroid_has_its_axes_and_its_surface():
    voxel, long, short = (1.5, 0.5, 0.5), 24, 12
    row = measure_labels(labels_of(ellipsoid((short, long, short), voxel), voxel_size=voxel)).iloc[0]
    assert [row["axis_major"], row["axis_middle"], row["axis_minor"]] == pytest.approx([48, 24, 24], rel=0.01)
    eccentricity = math.sqrt(1 - (short / long) ** 2)
    surface = 2 * math.pi * short * (short + long * math.asin(eccentricity) / eccentricity)
    assert row["surface"] == pytest.approx(surface, rel=0.03)
    assert row["sphericity"] == pytest.approx(4 * math.pi * (long * short**2) ** (2 / 3) / surface, rel=0.03)


scribbles = arrays(
    np.uint8, array_shapes(min_dims=2, max_dims=3, max_side=7), elements=st.integers(0, 4), fill=st.nothing()
)


@given(scribbles)
def test_blockwise_equals_whole_and_neighbours_equal_a_naive_count(ids):
    voxel = (2.0, 0.7, 0.3)[-ids.ndim :]
    labels, images = labels_of(ids, voxel_size=voxel), {"": image_of(np.random.default_rng(0).normal(size=ids.shape))}
    whole = measure_labels(labels, images)
    with pytest.MonkeyPatch.context() as patch:
        small_blocks(patch)
        pd.testing.assert_frame_equal(measure_labels(labels, images), whole, rtol=1e-12, atol=1e-12)
    touching, on_border = set(), set()
    for voxel in np.ndindex(ids.shape):
        for other in voxel + np.concatenate([np.eye(ids.ndim, dtype=int), -np.eye(ids.ndim, dtype=int)]):
            if (other < 0).any() or (other >= ids.shape).any():
                on_border.add(ids[voxel])
            elif ids[tuple(other)] not in (0, ids[voxel]):
                touching.add((ids[voxel], ids[tuple(other)]))
    assert whole["id"].tolist() == sorted(set(ids.ravel()) - {0})
    assert whole["neighbours"].tolist() == [sum(a == i for a, _ in touching) for i in whole["id"]]
    assert whole["touches_border"].tolist() == [i in on_border for i in whole["id"]]


@given(scribbles, st.lists(st.integers(0, 3), min_size=4, max_size=4))
def test_the_sums_of_fragments_give_the_table_of_their_objects(fragments, objects):
    table, images = np.array([0, *objects]), {"": image_of(np.arange(fragments.size).reshape(fragments.shape))}
    sums = Measurements(labels_of(fragments), images).completed(NO_MONITOR)
    pd.testing.assert_frame_equal(sums.table(table), measure_labels(labels_of(table[fragments]), images), atol=1e-6)


def test_after_a_change_only_the_blocks_around_it_are_read(monkeypatch):
    small_blocks(monkeypatch)
    before = np.random.default_rng(0).integers(0, 5, (30, 40))
    before[6:9, 8:12] = 0
    after, box = before.copy(), Box((6, 8), (9, 12))
    after[box.slices] = 9
    sums, changed, read = Measurements(labels_of(before), {}).completed(NO_MONITOR), labels_of(after), []
    sums.table()
    monkeypatch.setattr(changed, "read", lambda part, sample: read.append(part) or after[part.slices])
    table = sums.changed_to(changed, [(0, box)]).completed(NO_MONITOR).table()
    pd.testing.assert_frame_equal(table, measure_labels(labels_of(after)))
    assert len(read) <= 9 + 1


def test_the_largest_ids_stay_apart_and_reserved_ones_are_no_objects():
    ids = [5, 2**32 + 5, 2**53 + 1, 2**63, 2**64 - 5, 2**64 - 4]
    table = affseg.measure(np.array([[*ids, 2**64 - 1]] * 2, np.uint64), raw=np.array([range(7)] * 2))
    assert table["id"].tolist() == ids
    assert table["mean_intensity_0"].tolist() == [0, 1, 2, 3, 4, 5]
    assert table["neighbours"].tolist() == [1, 2, 2, 2, 2, 1]
    assert affseg.measure(np.array([[-1, 3.0], [np.nan, 3]]))["voxels"].tolist() == [2]


def test_values_that_are_not_numbers_are_left_out_of_the_intensities():
    raw = np.array([[-1, np.nan, -3, np.nan]] * 2, np.float32)
    table = affseg.measure(np.array([[1, 1, 1, 2]] * 2), raw=raw).filter(like="intensity")
    np.testing.assert_array_equal(table, [[-2, -8, -1, -2, 1], [np.nan] * 5])


def test_coarse_labels_of_a_part_take_intensities_from_every_voxel_of_the_image(monkeypatch):
    small_blocks(monkeypatch)
    rng = np.random.default_rng(0)
    ids, raw = rng.integers(0, 4, (7, 9)), rng.random((30, 30))
    labels = labels_of(ids, voxel_size=(1000, 1000), offset=(2000, 3000), unit="nanometer")
    table = measure_labels(labels, {"GFP": image_of(raw, voxel_size=(0.5, 0.5), unit="micrometer")})
    fine = np.zeros(raw.shape, int)
    fine[4:18, 6:24] = np.kron(ids, np.ones((2, 2), int))
    regions = measure.regionprops(fine, raw, spacing=0.5)
    assert set(table["unit"]) == {"micrometer"}
    np.testing.assert_allclose(table["mean_intensity_GFP"], [r.intensity_mean for r in regions])
    np.testing.assert_allclose(table["median_intensity_GFP"], [np.median(raw[fine == r.label]) for r in regions])
    np.testing.assert_allclose(table[["area", "centroid_y", "centroid_x"]], [(r.area, *r.centroid) for r in regions])


def test_equal_ids_in_separate_pictures_are_separate_objects():
    ids = np.zeros((3, 4, 4), np.uint8)
    ids[0, :2], ids[2, :1] = 7, 7
    table = affseg.measure(ids, axes="syx")
    assert table[["sample", "id", "area"]].to_numpy().tolist() == [[0, 7, 8], [2, 7, 4]]


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(0, 5)))
def test_solidity_and_circularity_of_any_shape_are_scikit_images(ids):
    table, regions = measure_labels(labels_of(ids)), measure.regionprops(ids)
    np.testing.assert_allclose(table["solidity"], [r.solidity for r in regions])
    circularity = [min(4 * math.pi * r.area / r.perimeter_crofton**2, 1) for r in regions]
    np.testing.assert_allclose(table["circularity"], circularity)


def test_a_hollow_box_a_flat_object_and_one_voxel_have_their_known_solidity(monkeypatch):
    ids = np.zeros((22, 20, 20), np.uint8)
    ids[:20], ids[5:15, 5:15, 5:15], ids[20, :4, :5], ids[21, 9, 9] = 1, 0, 2, 3
    assert measure_labels(labels_of(ids))["solidity"].tolist() == [7 / 8, 1, 1]
    monkeypatch.setattr(hulls, "_MAX_ROWS", 100)
    assert measure_labels(labels_of(ids))["solidity"].tolist() == pytest.approx([7 / 8, 1, 1], rel=0.005)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint16", "uint32", "float16", "float32", "float64"])
def test_medians_and_deviations_are_numpys_for_any_type_and_on_any_offset(dtype, monkeypatch):
    small_blocks(monkeypatch)
    rng = np.random.default_rng(0)
    offset = {"int16": -20, "uint16": 65000, "uint32": 4e9, "float64": 1e12}.get(dtype, 0)
    ids, raw = rng.integers(0, 6, (9, 12)), (offset + rng.exponential(9, (9, 12)) * rng.integers(0, 2, (9, 12)))
    raw = raw.astype(dtype)
    table, values = affseg.measure(ids, raw=raw), [raw[ids == label].astype(float) for label in range(6)]
    assert table["median_intensity_0"].tolist() == list(map(np.median, values[1:]))
    np.testing.assert_allclose(table["std_intensity_0"], list(map(np.std, values[1:])), rtol=1e-4)
    above = [own.mean() - np.median(values[0]) for own in values[1:]]
    np.testing.assert_allclose(table["background_subtracted_mean_0"], above, atol=1e-3)


def test_the_median_of_a_huge_object_is_near_and_its_background_ignores_blocks_and_missed_objects(monkeypatch):
    monkeypatch.setattr(medians, "_MAX_EXACT_VOXELS", 1000)
    ids, raw = np.zeros((300, 400), np.uint8), np.random.default_rng(0).normal(100, 5, (300, 400))
    ids[50:150, 50:250] = 1
    raw[50:150, 50:250] += 40
    raw[200:220, :50] = 5000
    whole = affseg.measure(ids, raw=raw)
    assert whole["median_intensity_0"][0] == pytest.approx(np.median(raw[ids == 1]), abs=5 / 8000)
    assert whole["background_subtracted_mean_0"][0] == pytest.approx(40, abs=0.2)
    monkeypatch.setattr(plan, "BLOCK", {2: (77, 99)})
    pd.testing.assert_frame_equal(affseg.measure(ids, raw=raw), whole, rtol=1e-12)
    assert np.isnan(affseg.measure(np.ones((4, 4), int), raw=np.ones((4, 4)))["background_subtracted_mean_0"][0])


def test_the_memory_for_medians_does_not_grow_with_the_image(monkeypatch):
    monkeypatch.setattr(plan, "BLOCK", {2: (100, 100)})
    monkeypatch.setattr(second_pass, "_MAX_ENTRIES", 10_000)
    ids = np.kron(np.arange(1, 145, dtype=np.uint8).reshape(12, 12), np.ones((70, 70), np.uint8))
    raw = np.random.default_rng(0).random(ids.shape)
    sums = Measurements(labels_of(ids), {"": image_of(raw)}).completed(NO_MONITOR)
    tracemalloc.start()
    sums.table()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < raw.nbytes


@pytest.mark.parametrize(("names", "ends"), [(["DAPI", "GFP"], ["1", "GFP"]), (["1", "2"], ["1"])])
def test_channels_go_by_their_numbers_and_also_by_their_names(tmp_path, names, ends):
    raw = np.stack([np.full((6, 6), value, np.uint8) for value in (3, 7)])
    tifffile.imwrite(tmp_path / "a.ome.tif", raw, metadata={"axes": "CYX", "Channel": {"Name": names}})
    means = affseg.measure(np.ones((6, 6), int), raw=tmp_path / "a.ome.tif", channels=[1]).filter(like="mean_intensity")
    assert means.to_dict("list") == {f"mean_intensity_{end}": [7] for end in ends}


def test_time_counts_the_frames_at_each_stage_position(tmp_path):
    for name in ("pos1_t1", "pos1_t2", "pos1_t3", "pos2_t1", "pos2_t2", "pos2_t3"):
        tifffile.imwrite(tmp_path / f"{name}.tif", np.zeros((5, 5), np.uint8))
    ids = np.ones((6, 5, 5), np.uint8)
    assert affseg.measure(ids, raw=tmp_path)["time"].tolist() == [0, 1, 2, 0, 1, 2]
    assert affseg.measure(ids, axes="tyx")["time"].tolist() == [0, 1, 2, 3, 4, 5]
    assert affseg.measure(ids)["time"].tolist() == [0]


def test_every_column_has_a_meaning_and_a_title_with_its_unit():
    ids = np.ones((5, 5), np.uint8)
    columns = affseg.measure(ids, raw=ids, inside={"axis_like": ids}, ring=1).columns.drop("unit")
    assert all(map(meaning_of, columns))
    titles = {title_of(column, "micrometer") for column in columns}
    assert {"ring area (µm²)", "axis like count", "solidity", "background subtracted mean, 0"} < titles
