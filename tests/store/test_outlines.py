import gzip
import json
import pickle
import zipfile

import numpy as np
import pytest
import roifile
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi
from skimage.measure import points_in_poly

import affseg
from affseg.pipelines.project import open_pair
from affseg.store.browsing import list_images
from affseg.store.formats import outlines
from affseg.store.image import ImageSpec, StoredArray, cropped
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.store.saving import check_output, save

from helpers import TINY, cells

SUFFIXES = (".zip", ".geojson")
RAW = np.zeros((40, 50), np.uint8)
CENTRES = np.moveaxis(np.indices(RAW.shape)[::-1], 0, -1) + 0.5


def everything(labels):
    return np.asarray(labels.stored.array)


def rectangle(left=2, top=3, right=12, bottom=8, **others):
    return ImagejRoi(**{"roitype": ROI_TYPE.RECT} | others, left=left, top=top, right=right, bottom=bottom)


def opened(folder, rois, raw=RAW, axes=None):
    roifile.roiwrite(folder / "RoiSet.zip", rois, name=[f"r{n}" for n in range(len(rois))], mode="w")
    return as_labels(folder / "RoiSet.zip", like=as_image(raw, ImageSpec(axes=axes)))


def square(x, y, side):
    return {"type": "Polygon", "coordinates": [[[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]]}


def feature(geometry, kind="annotation", **properties):
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": kind, **properties}}


def from_json(folder, document, raw=RAW):
    (folder / "a.geojson").write_text(json.dumps(document))
    return as_labels(folder / "a.geojson", like=as_image(raw))


def without_grid(path):
    """As Fiji and QuPath save the file again."""
    if path.suffix == ".zip":
        roifile.roiwrite(path, roifile.roiread(path), mode="w")
    else:
        path.write_text(json.dumps(json.loads(path.read_text())["features"]))


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=30)
@given(
    arrays(np.uint8, array_shapes(min_dims=4, max_dims=4, max_side=3), elements=st.integers(0, 2), fill=st.nothing()),
    st.integers(0, 99),
)
def test_any_labels_come_back_pixel_for_pixel(tmp_path_factory, suffix, coarse, seed):
    ids = coarse.repeat(3, -1).repeat(3, -2)
    ids ^= np.random.default_rng(seed).random(ids.shape) < seed / 200
    labels, path = as_labels(ids, ImageSpec(axes="szyx")), tmp_path_factory.mktemp("trip") / f"a{suffix}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outlines, "_TRACED_AT_ONCE", {2: (4, 5), 3: (2, 4, 5)})
        save(labels, path)
    assert np.array_equal(everything(as_labels(path)).reshape(ids.shape), ids)
    if suffix == ".geojson":
        assert all(shapely.geometry.shape(f["geometry"]).is_valid for f in json.loads(path.read_text())["features"])
    if ids.any():
        without_grid(path)
        again = as_labels(path, like=as_image(ids, ImageSpec(axes="szyx")))
        assert np.array_equal(everything(again).reshape(ids.shape), ids)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_large_ids_far_pixels_and_the_calibration_survive(tmp_path, suffix):
    ids = np.zeros((3, 70_000), np.uint64)
    ids[1, 5:9], ids[:2, 69_000:], ids[2, 0] = 2**63 + 1, 2**63 + 2, 2**64 - 1
    labels = as_labels(StoredArray(ids, "ids", "yx", (0.5, 0.25), (3, 4), "micrometer"))
    save(labels, tmp_path / f"a{suffix}")
    back = affseg.open_labels(tmp_path / f"a{suffix}")
    ids[2, 0] = 0
    assert (np.array_equal(back.read(), ids), back.frame) == (True, labels.frame)
    assert np.array_equal(back.read([slice(1, 3), slice(68_990, 69_010)]), ids[1:, 68_990:69_010])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_objects_of_a_box_are_written_where_they_lie_in_the_image(tmp_path, suffix):
    ids, path = RAW.copy(), tmp_path / f"a{suffix}"
    ids[12:15, 22:30], ids[16:18, 21:23] = 4, 9
    save(as_labels(cropped(as_image(ids), as_image(ids).box_of([slice(10, 20), slice(20, 35)]))), path)
    assert affseg.measure(path, raw=ids)["mean_intensity_0"].tolist() == [4, 9]
    without_grid(path)
    assert np.array_equal(as_labels(path, like=as_image(RAW)).read(), ids)


def test_other_libraries_read_the_outlines_at_the_corners_of_pixels(tmp_path):
    ids = RAW.copy()
    ids[3:8, 2:12], ids[10:20, 10:20], ids[13:15, 13:15] = 1, 2, 0
    for suffix in SUFFIXES:
        save(as_labels(ids), tmp_path / f"a{suffix}")
    plain, holed = roifile.roiread(tmp_path / "a.zip")
    assert shapely.Polygon(plain.coordinates()).equals(shapely.box(2, 3, 12, 8))
    assert [shapely.Polygon(ring).area for ring in holed.coordinates(multi=True)] == [100, 4]
    assert [shape.area for shape in shapely.from_geojson((tmp_path / "a.geojson").read_text()).geoms] == [50, 96]


def test_rectangles_ovals_and_polygons_hold_the_pixels_whose_centres_they_enclose(tmp_path):
    x, y = np.moveaxis(CENTRES, -1, 0)
    star = np.array([(20.2, 2.1), (30.3, 35.4), (3.1, 12.7), (44.4, 13.2), (8.6, 36.3)])
    fractions = {"options": ROI_OPTIONS.SUB_PIXEL_RESOLUTION, "xd": 2.7, "yd": 3.2, "widthd": 5.1, "heightd": 4}
    cases = [
        (rectangle(), (x > 2) & (x < 12) & (y > 3) & (y < 8)),
        (rectangle(-5, -5, 4, 60), x < 4),
        (rectangle(**fractions), (x > 2.7) & (x < 7.8) & (y > 3.2) & (y < 7.2)),
        (rectangle(4, 6, 34, 26, roitype=ROI_TYPE.OVAL), np.hypot((x - 19) / 15, (y - 16) / 10) < 1),
        (rectangle(0, 0, 30, 20, rounded_rect_arc_size=20), np.hypot(x - x.clip(10, 20), y - 10) < 10),
        (ImagejRoi.frompoints(star), points_in_poly(CENTRES.reshape(-1, 2), star).reshape(RAW.shape)),
    ]
    for roi, expected in cases:
        assert np.array_equal(opened(tmp_path, [roi]).read(), expected)


def test_curves_in_composites_and_fitted_splines_are_round(tmp_path):
    k = 15 * 0.5523
    arcs = [(35, 20 + k, 20 + k, 35, 20, 35), (20 - k, 35, 5, 20 + k, 5, 20)]
    arcs += [(5, 20 - k, 20 - k, 5, 20, 5), (20 + k, 5, 35, 20 - k, 35, 20)]
    path = np.float32(
        [0, 35, 20, *(v for arc in arcs for v in (3, *arc)), 4, 0, 18, 18, 1, 22, 18, 1, 22, 22, 1, 18, 22, 4]
    )
    distance = np.linalg.norm(CENTRES - 20, axis=-1)
    composite = opened(tmp_path, [rectangle(multi_coordinates=path, shape_roi_size=len(path))]).read()
    assert np.array_equal(composite, (distance < 15) & (abs(CENTRES - 20).max(-1) > 2))
    angles = np.arange(6) * np.pi / 3
    spline = ImagejRoi.frompoints(20 + 15 * np.column_stack([np.cos(angles), np.sin(angles)]))
    spline.options |= ROI_OPTIONS.SPLINE_FIT
    assert opened(tmp_path, [spline]).read().sum() == pytest.approx(np.pi * 15**2, rel=0.02)


def test_polygons_that_share_a_slanted_side_leave_no_gap_and_the_inner_of_two_survives(tmp_path):
    halves = [ImagejRoi.frompoints([(0, 0), (20, 20), corner], name="half") for corner in ((0, 20), (20, 0))]
    labels = opened(tmp_path, halves)
    assert (labels.read()[:20, :20].all(), np.count_nonzero(labels.read()), labels.notes) == (True, 400, [])
    nested = opened(tmp_path, [rectangle(5, 5, 7, 7), rectangle(0, 0, 20, 20)])
    assert np.bincount(nested.read().ravel())[1:].tolist() == [4, 396]
    assert "2 outlines overlap" in nested.notes[0]


def test_lines_points_and_text_are_named_and_left_out(tmp_path):
    point = ImagejRoi.frompoints([(1, 1), (5, 1), (5, 5)])
    point.roitype = ROI_TYPE.POINT
    others = [ImagejRoi(roitype=ROI_TYPE.LINE, x2=9), point, rectangle(subtype=ROI_SUBTYPE.TEXT, text="a")]
    labels = opened(tmp_path, [*others, rectangle()])
    assert (labels.read().sum(), "1 line, 1 point selection, 1 text" in labels.notes[0]) == (50, True)
    with pytest.raises(affseg.InputError, match="only 1 line, 1 point"):
        opened(tmp_path, others)


@pytest.mark.parametrize(
    ("axes", "shape", "position", "expected"),
    [
        ("zyx", (5,), {"position": 3}, [[2]]),
        ("tyx", (5,), {"position": 3}, [[2]]),
        ("tyx", (5,), {"z_position": 3}, [[2]]),
        ("zyx", (5,), {"c_position": 1, "z_position": 1, "t_position": 4}, [[3]]),
        ("tzcyx", (2, 3, 2), {"position": 10}, [[1, 1]]),
        ("tzcyx", (2, 3, 2), {"c_position": 2, "z_position": 3, "t_position": 1}, [[0, 2]]),
        ("zyx", (3,), {}, [[0], [1], [2]]),
        ("cyx", (3,), {"position": 2}, [[]]),
        ("yx", (), {"position": 7}, [[]]),
    ],
)
def test_an_roi_lies_on_the_plane_and_the_time_of_its_position(tmp_path, axes, shape, position, expected):
    labels = opened(tmp_path, [rectangle(**position)], np.zeros((*shape, *RAW.shape)), axes)
    assert np.argwhere(everything(labels).any((-2, -1))).tolist() == expected


def test_outlines_of_another_image_are_refused_and_a_stray_one_is_reported(tmp_path):
    stray = rectangle(100, 100, 110, 110)
    assert "outside" in opened(tmp_path, [rectangle(), stray]).notes[0]
    for rois in ([stray], [rectangle(position=n) for n in (1, 2)], [rectangle(z_position=n) for n in (1, 2)]):
        with pytest.raises(affseg.InputError, match=r"lie outside|several planes"):
            opened(tmp_path, rois)


@pytest.mark.parametrize(
    ("names", "ids"),
    [(["7", "3"], [7, 3]), (["1", "1"], [1, 2]), (["new", "object-5"], [6, 5]), (["object-5"] * 2, [5, 6])],
)
def test_names_give_ids_only_where_they_tell_objects_apart(tmp_path, names, ids):
    labels = from_json(tmp_path, [feature(square(9 * n, 0, 5), name=name) for n, name in enumerate(names)])
    assert labels.read()[0, [0, 9]].tolist() == ids


def test_qupaths_cells_open_without_their_region_and_their_nuclei_by_a_path_of_their_own(tmp_path):
    cell = feature(square(2, 2, 10), "cell", measurements={"Area": float("nan")}) | {"nucleusGeometry": square(4, 4, 3)}
    old = {"type": "Feature", "id": "PathDetectionObject", "geometry": square(20, 2, 5), "properties": None}
    others = [feature(square(0, 30, 5), "tile"), feature(square(9, 30, 5), classification={"name": "Ignore*"})]
    region = feature(square(0, 0, 28), childObjects=[cell])
    labels = from_json(tmp_path, [region, old, feature(None), feature(square(40, 30, 2)), *others])
    assert np.bincount(labels.read().ravel())[1:].tolist() == [100, 25, 4]
    assert "1 tile, 1 ignored region, 1 enclosing annotation" in labels.notes[0]
    path = tmp_path / "a.geojson"
    assert [(entry.names, entry.kind) for entry in list_images(path)] == [((), "labels"), (("nuclei",), "labels")]
    for raw in (RAW, None):
        assert affseg.measure(path, raw=raw, inside={"n": path / "nuclei"})["n_area"].tolist() == [9, 0, 0]


def test_geojson_opens_in_any_wrapping(tmp_path):
    holed = {
        "type": "Polygon",
        "coordinates": [[[0, 0, 0], [6, 0, 0], [6, 6, 0], [0, 6, 0]], *square(2, 2, 2)["coordinates"]],
    }
    collection = {"type": "GeometryCollection", "geometries": [holed, {"type": "Point", "coordinates": [9, 9]}]}
    text = json.dumps({"type": "FeatureCollection", "features": [feature(holed)]})
    (tmp_path / "b.json").write_text(text, encoding="utf-8-sig")
    (tmp_path / "b.geojson.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("b.geojson", text)
        archive.writestr("__MACOSX/._b.geojson", "")
    found = [as_labels(path) for path in tmp_path.iterdir()]
    found += [from_json(tmp_path, document) for document in (holed, feature(holed), [feature(collection)])]
    assert [labels.read().sum() for labels in found] == [32] * 6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.geojson", '{"type": "FeatureColl', "damaged"),
        ("a.json", '{"images": []}', "not GeoJSON"),
        ("a.geojson", "[]", "holds nothing"),
        ("a.geojson", json.dumps(square(float("nan"), 0, 1)), "coordinates that no image has"),
        ("a.roi", "Iout", "damaged"),
    ],
)
def test_files_without_usable_outlines_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(affseg.InputError, match=message):
        as_labels(tmp_path / name)


def test_outlines_are_no_image_and_stay_fitted_when_they_are_sent_to_a_worker(tmp_path):
    labels = opened(tmp_path, [rectangle()])
    assert np.array_equal(pickle.loads(pickle.dumps(labels)).read(), labels.read())
    with pytest.raises(affseg.InputError, match="Give it as labels"):
        as_image(tmp_path / "RoiSet.zip")
    with pytest.raises(affseg.InputError, match="only objects have outlines"):
        save(as_image(RAW), tmp_path / "image.zip")


def test_only_a_file_of_nothing_but_outlines_is_replaced(tmp_path):
    labels = opened(tmp_path, [rectangle()])
    check_output(tmp_path / "RoiSet.zip", [], overwrite=True)
    for name, members in {"model": ["rdf.yaml"], "zarr": ["zarr.json"], "mixed": ["a.roi", "notes.txt"]}.items():
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for member in members:
                archive.writestr(member, rectangle().tobytes())
    (tmp_path / "mine.geojson").write_text("my notes")
    for name in ("model.zip", "zarr.zip", "mixed.zip", "mine.geojson", "new.zarr.zip", "model.zip/a.geojson", "a.roi"):
        with pytest.raises(affseg.InputError, match=r"not replaced|cannot be written"):
            check_output(tmp_path / name, [], overwrite=True)
    for inputs, overwrite in (([labels], True), ([], False)):
        with pytest.raises(affseg.InputError, match=r"change the input|exists already"):
            check_output(tmp_path / "RoiSet.zip", inputs, overwrite=overwrite)


def test_outlines_are_written_by_segment_and_serve_as_labels_everywhere(tmp_path):
    raw = np.pad(np.kron(np.eye(3, dtype=np.uint8)[::-1], np.pad(np.full((9, 9), 200, np.uint8), 3)), 4)
    for name in "ab":
        tifffile.imwrite(tmp_path / f"{name}.tif", raw)
    objects = affseg.segment("threshold", raw).read()
    affseg.segment("threshold", tmp_path / "*.tif", tmp_path / "*_RoiSet.zip")
    assert np.array_equal(affseg.segment("threshold", raw, tmp_path / "a.geojson").read(), objects)
    first, second = tmp_path / "a_RoiSet.zip", tmp_path / "a.geojson"
    for path in (first, second):
        without_grid(path)
    for pair in ((first, objects), (objects, second), (first, second)):
        assert affseg.evaluate(*pair).mean_ap == 1
    assert len(affseg.measure(tmp_path / "*.zip", raw=tmp_path / "*.tif")) == 6
    assert len(affseg.segment("threshold", tmp_path / "*")) == 2
    with pytest.raises(affseg.InputError, match="only objects have outlines"):
        affseg.predict("threshold", raw, tmp_path / "affinities.zip")


def test_a_project_learns_from_outlines_and_opens_them_again(tmp_path):
    save(as_labels(cells().labels), tmp_path / "a.zip")
    without_grid(tmp_path / "a.zip")
    options = {"steps": 1, "device": "cpu"}
    affseg.train(tmp_path / "project", cells().raw, tmp_path / "a.zip", settings=TINY, **options)
    affseg.train(tmp_path / "project", **options)
    project = Project(tmp_path / "project")
    pair = open_pair(project, *project.manifest.training)
    assert np.array_equal(pair.labels.read(), cells().labels)


@pytest.mark.parametrize(("right", "is_reported"), [(50, False), (52, False), (60, True)])
def test_an_outline_that_the_image_cuts_off_is_reported(tmp_path, right, is_reported):
    notes = opened(tmp_path, [rectangle(left=40, right=right)]).notes
    assert any("1 outline is cut off" in note for note in notes) == is_reported
