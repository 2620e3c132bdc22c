"""Gestures write labels, and the objects on screen are the prediction with those laid over it."""

from dataclasses import replace

import numpy as np
import pytest
from fake_results import ball, confirm, fake_result, read_all, same_objects
from hypothesis import given, settings
from hypothesis import strategies as st

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.gestures import Labeller, Stroke
from affseg.analysis.correcting.overlay import LabelOverlay
from affseg.annotation.label_edit import LabelEdit
from affseg.annotation.painting import Known, Painting, create_painting
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.ops.codes import BACKGROUND, UNPAINTED
from affseg.progress import NO_MONITOR
from affseg.session.object_editor import ObjectEditor, Scene
from affseg.settings.schema import TypicalObject
from affseg.store.opening import as_labels

SHAPE = (40, 80)
CENTRES = [(10, 10), (10, 30), (10, 50), (28, 20), (28, 31), (28, 60)]
DISCS = np.max([label * ball(SHAPE, centre, 6) for label, centre in enumerate(CENTRES, 1)], axis=0)


class Screen:
    """A painting, and a prediction that can be replaced."""

    def __init__(self, folder, result, start=None):
        self.image = result.image
        pair = None if start is None else Pair(self.image, as_labels(start, like=self.image), sparse=True)
        self.painting = create_painting(folder / "painting.zarr", self.image, pair, NO_MONITOR)
        self.overlay, self.edits = LabelOverlay(self.painting), []
        self.predict(result)

    def predict(self, result, box=None):
        """With a `box`, the result is a preview of that part of the image."""
        result = replace(result, image=self.image, **({"box": box, "sample": 0} if box else {}))
        self.base = Corrected(result, result.lut, ())

    @property
    def objects(self):
        return read_all(self.overlay.apply(self.base))

    @property
    def codes(self):
        self.painting.finish_object()
        return self.painting.pair.read_codes(self.image.box, 0)

    def do(self, gesture, *arguments, **options):
        self.edits.append(edit := LabelEdit(self.painting))
        return getattr(Labeller(edit, lambda: self.overlay.apply(self.base)), gesture)(*arguments, **options)


def line(start, stop, radius=1):
    steps = int(np.abs(np.subtract(stop, start)).max()) + 1
    path = np.linspace(start, stop, steps).round().astype(int).tolist()
    return Stroke(0, tuple(map(tuple, path)), (0, radius, radius)[-len(start) :])


def loop(centre, radius):
    angles = np.linspace(0, 6, 200)
    path = (np.column_stack([np.sin(angles), np.cos(angles)]) * radius + centre).round().astype(int).tolist()
    return Stroke(0, tuple(map(tuple, path)), (3, 3))


@pytest.fixture
def screen(tmp_path):
    return Screen(tmp_path, fake_result(DISCS))


def test_gestures_show_at_once_teach_and_stay_whatever_is_predicted_next(screen):
    screen.do("confirm", 0, Box.of_voxel(CENTRES[0]))
    screen.do("reject", 0, CENTRES[1])
    screen.do("merge", 0, CENTRES[3:5])
    screen.do("split", 0, [(28, 57), (28, 63)])
    shown = screen.objects
    assert same_objects(shown[:, :52], np.array([0, 1, 0, 3, 4, 4, 6])[DISCS][:, :52])
    assert 0 < shown[28, 57] != shown[28, 63] > 0
    decided = np.isin(DISCS, [1, 4, 5, 6])
    assert same_objects(np.maximum(screen.codes, 0), shown * decided)
    assert np.array_equal(screen.codes == BACKGROUND, DISCS == 2)
    assert screen.painting.pair.accepted == set(np.unique(screen.codes[decided]).tolist())

    for prediction in (np.roll(DISCS, 1, axis=1), np.ones(SHAPE, int), ball(SHAPE, (39, 79), 1)):
        screen.predict(fake_result(prediction))
        assert same_objects(screen.objects * np.isin(screen.objects, screen.objects[decided]), shown * decided)
        assert not screen.objects[DISCS == 2].any()


def test_the_rim_of_another_outline_is_no_object_and_a_merged_neighbour_stays_one(screen):
    screen.do("confirm", 0, Box.of_voxel(CENTRES[3]))
    wider = ball(SHAPE, CENTRES[3], 7) & (DISCS != 5)
    screen.predict(fake_result(wider + 2 * (DISCS == 5), [0, 1, 1]))
    assert same_objects(screen.objects, DISCS * np.isin(DISCS, [4, 5]))


def test_a_loop_is_filled_a_stroke_extends_and_the_eraser_takes_labels_before_predictions(screen):
    label = screen.do("brush", loop((30, 44), 5))
    drawn = screen.codes == label
    assert (drawn & ball(SHAPE, (30, 44), 5)).sum() > 0.8 * (drawn | ball(SHAPE, (30, 44), 5)).sum()
    assert label not in screen.painting.pair.accepted

    screen.do("brush", line(CENTRES[0], (10, 20)))
    assert screen.objects[10, 20] == 1
    assert (screen.codes[DISCS == 1] == screen.codes[10, 20]).all()
    screen.do("erase", line((8, 20), (12, 20), 2))
    assert (screen.codes[10, 20], screen.objects[10, 20]) == (UNPAINTED, 0)
    screen.do("erase", line((4, 55), (16, 55)))
    assert (screen.codes[10, 55], screen.objects[10, 55], screen.objects[10, 50]) == (BACKGROUND, 0, 3)


def test_background_trims_or_removes_a_prediction_and_spares_labels(screen):
    screen.do("confirm", 0, Box.of_voxel(CENTRES[0]))
    screen.do("mark_background", line((4, 0), (4, 40)))
    screen.do("mark_background", line((10, 44), (10, 56), 3))
    assert np.array_equal(screen.objects == 1, DISCS == 1)
    assert (screen.objects[4, 30], screen.objects[10, 30], screen.objects[DISCS == 3].any()) == (0, 2, False)


def test_a_complete_box_takes_whole_objects_and_leaves_those_that_the_view_cuts_unknown(screen):
    view = Box((0, 0), (40, 52))
    screen.predict(fake_result(DISCS[view.slices].clip(0, 5)), view)
    with pytest.raises(InputError, match="reaches beyond"):
        screen.do("confirm", 0, Box.of_voxel(CENTRES[2]))
    with pytest.raises(InputError, match="no outlines here"):
        screen.do("complete", 0, Box((0, 40), (20, 60)))
    screen.do("complete", 0, box := Box((0, 12), (20, 50)))
    assert same_objects(np.maximum(screen.codes, 0), DISCS * np.isin(DISCS, [1, 2]))
    background = np.zeros(SHAPE, bool)
    background[box.slices] = DISCS[box.slices] == 0
    assert np.array_equal(screen.codes == BACKGROUND, background)


def test_labels_from_a_file_overrule_nothing_until_a_gesture_meets_them(tmp_path):
    given = np.roll(DISCS, 2, axis=1) * 7
    screen = Screen(tmp_path, fake_result(DISCS), given)
    assert np.array_equal(screen.objects, DISCS)
    screen.do("merge", 0, CENTRES[:2])
    assert same_objects(np.maximum(screen.codes, 0), np.where(given == 14, 7, given))
    assert np.array_equal(screen.objects == screen.objects[CENTRES[0]], np.isin(given, [7, 14]))
    shown = screen.overlay.apply(screen.base)
    screen.do("carry_out", shown, confirm(shown, [6]))
    assert np.array_equal(screen.objects == 6, given == 42)
    screen.do("unpin_all")
    assert np.array_equal(screen.objects, DISCS)
    assert same_objects(np.maximum(screen.codes, 0), np.where(given == 14, 7, given))


def test_look_alikes_go_with_a_rejected_object_but_none_that_is_as_convincing_as_a_confirmed_one(tmp_path):
    result = fake_result(DISCS)
    graph = replace(result.graph, peaks=np.array([0, 0.99, 0.99, 0.99, 0.8, 0.7, 0.99]))
    settings = result.settings.model_copy(update={"typical": TypicalObject(size=100, area=100)})
    settings = settings.model_copy(update={"segment": settings.segment.model_copy(update={"certainty": 0.6})})
    screen = Screen(tmp_path, replace(result, graph=graph, settings=settings))
    screen.do("reject", 0, CENTRES[0])
    assert np.unique(screen.objects).tolist() == [0, 2, 3, 4, 5, 6]
    screen.do("reject", 0, CENTRES[3])
    assert (np.unique(screen.objects).tolist(), screen.overlay.look_alikes) == ([0, 2, 3, 6], 1)
    for is_checked, expected in ((False, [0, 2, 3, 6]), (True, [0, 2, 3, 5, 6])):
        scene = Scene(None, None, screen.base.segmentation, screen.painting, is_checked)
        assert np.unique(read_all(ObjectEditor().render(scene, NO_MONITOR).live)).tolist() == expected
    screen.do("add_outline", DISCS == 5, screen.image.box, 0)
    assert np.unique(screen.objects).tolist() == [0, 2, 3, 5, 6]


def test_gestures_on_single_planes_hold_for_the_objects_of_the_volume(tmp_path):
    shape = (11, 20, 50)
    balls = sum(label * ball(shape, (5, 10, x), 5) for label, x in enumerate((8, 24, 40), 1))
    screen = Screen(tmp_path, volume := fake_result(balls))
    for z in (4, 5):
        screen.predict(fake_result(balls[z : z + 1]), Box((z, 0, 0), (z + 1, 20, 50)))
        screen.do("confirm", 0, Box.of_voxel((z, 10, 8)))
    screen.do("reject", 0, (5, 10, 24))
    assert np.unique(screen.codes[screen.codes > 0]).size == 1
    screen.predict(volume)
    assert np.array_equal(screen.objects, balls * (balls != 2))


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([(30, 40), (4, 20, 24)]))
def test_any_gestures_are_undone_and_redone_exactly(tmp_path_factory, seed, shape):
    rng = np.random.default_rng(seed)

    def prediction():
        coarse = rng.integers(0, 2, [-(-n // 5) for n in shape])
        numbered = coarse * coarse.cumsum().reshape(coarse.shape)
        fragments = np.kron(numbered, np.ones((5,) * len(shape), int))[tuple(map(slice, shape))]
        return fake_result(fragments, [0, *rng.integers(1, 8, fragments.max())])

    def point():
        return tuple(rng.integers(shape).tolist())

    def stroke():
        start = point()
        return line(start, (*start[:-2], *point()[-2:]), int(rng.integers(1, 4)))

    def box():
        corner = point()
        return Box.at(corner, (1, 9, 12)[-len(shape) :]) & Box.of_shape(shape)

    def state():
        painting = screen.painting
        return screen.codes, painting.known[...], sorted(painting.pair.accepted), painting.is_blank, screen.objects

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("affseg.annotation.painting.TILE", {2: (16, 16), 3: (2, 16, 16)})
        start = rng.integers(0, 2) * 5 * ball(shape, point(), 4)
        screen = Screen(tmp_path_factory.mktemp("undo"), prediction(), start if start.any() else None)
    gestures = {
        "confirm": lambda: (0, box() if rng.random() < 0.5 else Box.of_voxel(point())),
        "reject": lambda: (0, point()),
        "merge": lambda: (0, [point(), point()]),
        "split": lambda: (0, [first := point(), (*first[:-1], max(first[-1] - 2, 0))]),
        "complete": lambda: (0, box()),
        "add_outline": lambda: (ball(shape, point(), 4), screen.image.box, 0),
        "unpin_all": tuple,
        **dict.fromkeys(("brush", "erase", "mark_background"), lambda: (stroke(),)),
    }
    states = [state()]
    for name in rng.choice(list(gestures), 10):
        try:
            screen.do(name, *gestures[name]())
        except InputError:
            screen.edits.pop().undo()
            np.testing.assert_equal(state(), states[-1])
            continue
        states.append(state())
        ids, known = screen.painting.read(screen.image.box, 0)
        shown = screen.overlay.apply(screen.base)
        assert same_objects(states[-1][-1], read_all(LabelOverlay(screen.painting).apply(screen.base)))
        assert np.array_equal(shown.sizes[1:], np.bincount(states[-1][-1].ravel(), minlength=len(shown.sizes))[1:])
        assert np.array_equal(states[-1][-1][known >= Known.PINNED] > 0, ids[known >= Known.PINNED] > 0)
    for edit, before in zip(screen.edits[::-1], states[-2::-1], strict=True):
        edit.undo()
        np.testing.assert_equal(state(), before)
    for edit, after in zip(screen.edits, states[1:], strict=True):
        edit.redo()
        np.testing.assert_equal(state(), after)
    screen.painting.flush()
    reopened = Painting(screen.painting.folder, screen.image)
    assert same_objects(read_all(LabelOverlay(reopened).apply(screen.base)), screen.objects)
