import numpy as np
import pandas as pd
import pytest
from training.builders import discs, image_of, pair_of

import affseg
from affseg import simulation
from affseg.annotation.dot_import import complete_boxes, import_dots
from affseg.annotation.dot_survey import object_diameters
from affseg.annotation.dots import DotLabels, DottedPicture
from affseg.annotation.painting import create_painting
from affseg.annotation.placement import PlacedLabels
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.opening import as_labels
from affseg.store.project import Project

FLAT, VOLUME = simulation.spots((96, 128)), simulation.spots((16, 64, 80))


@pytest.fixture
def project(tmp_path):
    (project := Project(tmp_path / "project")).update()
    return project


@pytest.fixture
def pair(project):
    return create_painting(project.annotations / "image.zarr", image_of(VOLUME.raw), None, NO_MONITOR).pair


def test_an_edit_is_undone_and_redone_exactly(project, pair):
    dotted, box = DotLabels(project).on(pair), Box((2, -5, 10), (5, 40, 500))
    dotted.edit(0, add_dots=[(1, 2, 3), (4, 5, 6)])
    before = dotted.pictures
    edit = dotted.edit(0, add_dots=np.float32([(3, 20.123, 30), (4, 5, 6)]), remove_dots=[(1, 2, 3)], add_boxes=[box])
    after = {0: DottedPicture({(3, 20.12, 30), (4, 5, 6)}, {Box((2, 0, 10), (5, 40, 80))})}
    assert dotted.pictures == after
    edit.undo()
    assert dotted.pictures == before == {0: DottedPicture({(1, 2, 3), (4, 5, 6)})}
    edit.redo()
    assert dotted.pictures == after


def test_an_edit_that_changes_nothing_says_so(project, pair):
    dotted = DotLabels(project).on(pair)
    dotted.edit(0, add_dots=[(1, 2, 3)])
    before = dotted.pictures
    for sample, position in ((0, (1, 2, 3)), (0, (1, 64, 3)), (0, (2, 3)), (1, (1, 2, 4)), (0, (1, np.nan, 3))):
        assert dotted.edit(sample, add_dots=[position]) is None
    assert dotted.edit(0, add_boxes=[Box((20, 0, 0), (22, 9, 9))], remove_dots=[(5, 5, 5)]) is None
    assert dotted.pictures is before


def test_a_dot_stands_for_its_nearest_peak_and_a_complete_box_for_all_in_it(project, pair):
    dotted = DotLabels(project).on(pair)
    dotted.edit(0, add_dots=[(5, 10, 11), (5, 50, 50)], add_boxes=[Box((8, 0, 0), (9, 30, 30))])
    peaks = np.array([(4, 10, 10), (5, 10, 13), (8, 20, 20), (9, 20, 25), (5, 50, 54), (8, 29, 5), (8, 0, 5)])
    assert dotted.unsettled(0, peaks, (1.0, 1.0, 1.0)).tolist() == peaks[[1, 3, 4, 5]].tolist()


def test_dots_are_saved_by_a_flush_or_into_a_copy(project, pair, tmp_path):
    labels = DotLabels(project)
    labels.on(pair).edit(0, add_dots=[(1, 2.5, 3)], add_boxes=[Box((0, 0, 0), (3, 9, 9))])
    assert not labels.is_saved
    labels.write_unsaved(tmp_path / "copy")
    assert not DotLabels(project).on(pair).pictures
    labels.flush()
    assert labels.is_saved
    assert DotLabels(project).on(pair).pictures == labels.on(pair).pictures
    assert (tmp_path / "copy" / "dots" / "image.json").read_bytes() == labels.on(pair).path.read_bytes()
    assert labels.on(pair_of(*discs())) is None


@pytest.mark.parametrize("picture", ['"dots": [[1, 2]]', '"dots": [[1, 2, 900]]', '"boxes": [[[0, 0, 0], [1, 1]]]'])
def test_a_damaged_file_is_named(project, pair, picture):
    (path := project.annotations / "dots" / "image.json").parent.mkdir()
    path.write_text(f'{{"format_version": 1, "pictures": {{"0": {{{picture}}}}}}}')
    with pytest.raises(affseg.InputError, match=r"image\.json is damaged"):
        DotLabels(project).on(pair)


def imported(source, raw, mask=None):
    """The dots as rows of (sample, *position), and the notices."""
    notices = []
    mask = None if mask is None else PlacedLabels(as_labels(mask, like=raw), raw)
    found = import_dots(source, raw, mask, Monitor(lambda event: notices.append(event.text)))
    return np.array([(n, *point) for _, n, points in found.dotted for point in points]), " ".join(notices)


def assert_same_dots(rows, expected):
    assert len(rows) == len(expected)
    assert np.abs(rows[:, None, 1:] - expected).max(2).min(0).max() < 0.02


@pytest.mark.parametrize("program", ["ours", "napari", "Fiji", "Fiji in micrometres"])
def test_tables_of_other_programs_give_the_same_dots(program, tmp_path):
    truth = np.column_stack([VOLUME.dots[:, 0].round(), VOLUME.dots[:, 1:]])
    z, y, x = truth.T
    pixel = 0.1 if "micrometres" in program else 1
    columns = {
        "ours": {"x": x, "y": y, "z": z},
        "napari": {"index": range(len(z)), "axis-0": z, "axis-1": y, "axis-2": x},
        "Fiji": {" ": range(len(z)), "Area": 0, "X": x * pixel, "Y": y * pixel, "Slice": z + 1},
    }[program.split()[0]]
    pd.DataFrame(columns).to_csv(tmp_path / "dots.csv", index=False)
    raw = affseg.open_image(VOLUME.raw, axes="zyx", voxel_size=VOLUME.frame.voxel_size)
    rows, notices = imported(tmp_path / "dots.csv", raw)
    assert_same_dots(rows, truth)
    assert ("so they are read so" in notices) == (pixel != 1)


@pytest.mark.parametrize("first", [{"sample": 2}, {"Slice": 3}, {"Frame": 3, "Slice": 1}, {"axis-0": 2}], ids=str)
def test_pictures_of_a_stack_without_a_dot_are_left_out(first):
    names = ("axis-1", "axis-2") if "axis-0" in first else ("Y", "X")
    table = pd.DataFrame(first | dict(zip(names, FLAT.dots.T, strict=True)))
    rows, notices = imported(table, image_of(np.stack([FLAT.raw] * 4), "syx"))
    assert set(rows[:, 0]) == {2}
    assert "3 of the 4 pictures" in notices


def test_dots_outside_the_mask_are_left_out():
    mask = np.zeros(FLAT.raw.shape, np.uint8)
    mask[:, :50] = 1
    rows, notices = imported(FLAT.dots, image_of(FLAT.raw), mask)
    assert_same_dots(rows, FLAT.dots[FLAT.dots[:, 1] < 49.5])
    assert f"{len(FLAT.dots) - len(rows)} dots" in notices


@pytest.mark.parametrize(
    ("dots", "message"),
    [
        (FLAT.dots[:, ::-1], "y and x are swapped"),
        (np.empty((0, 2)), "holds no dot"),
        (VOLUME.dots, r"a row of \(y, x\)"),
        (np.array([4.0, 5.0]), r"a row of \(y, x\)"),
        ([[4, 500]], "x = 500"),
        ([[4, np.nan]], "no number for x"),
    ],
)
def test_dots_that_cannot_be_right_are_refused(dots, message):
    with pytest.raises(affseg.InputError, match=message):
        imported(dots, image_of(FLAT.raw))


def test_the_dots_of_another_image_are_doubted():
    assert "seem not to lie on anything" in imported(FLAT.dots, image_of(simulation.spots((96, 128), seed=1).raw))[1]


def test_without_a_mask_only_what_the_dots_cover_is_complete():
    whole, rng = Box.of_shape((30, 200, 200)), np.random.default_rng(0)
    points = rng.random((60, 3)) * (29, 199, 199)
    assert complete_boxes(points, whole) == complete_boxes(points[:3] / 5, whole) == [whole]
    (left,) = complete_boxes(points * (1, 1, 0.4), whole)
    assert (left.shape[0], left.start[2]) == (30, 0)
    assert 78 < left.stop[2] < 95
    points[:, 0] = rng.choice([5, 6, 20], len(points))
    assert complete_boxes(points, whole) == [Box((5, 0, 0), (7, 200, 200)), Box((20, 0, 0), (21, 200, 200))]


@pytest.mark.parametrize(("radius", "sign"), [(4, 1), (12, -1)])
def test_the_size_of_objects_is_read_from_the_image_around_their_dots(radius, sign):
    raw, _ = discs(radius=radius)
    centres = np.argwhere(np.ones((8, 8))) * 32.0 + 16
    assert object_diameters([(image_of(sign * raw), 0, centres)]) == pytest.approx((2 * radius,) * 2, rel=0.15)


def test_the_size_of_simulated_spots_is_that_of_their_point_spread_function():
    assert object_diameters([(image_of(VOLUME.raw), 0, VOLUME.dots)]) == pytest.approx((3.1, 3.3, 3.3), rel=0.25)
