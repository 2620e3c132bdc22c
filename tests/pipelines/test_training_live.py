import numpy as np
import pytest
import zarr
from napari.layers import Labels
from training.builders import RecordedTraining, discs, drawn_codes, image_of, pair_of, training_set_of

from affseg.annotation.painting import create_painting
from affseg.geometry import Box
from affseg.ops.codes import UNFINISHED, UNPAINTED
from affseg.progress import NO_MONITOR, Notice
from affseg.store.project import Project
from affseg.training import loop, objectives, supervised_loop
from affseg.training.events import Finished, LabelsRead, Paused, Stepped, Validated

RAW, LABELS = discs((384, 640))
#: The middle of an object in the second block.
FAR = (336, 592)


@pytest.fixture
def painting(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(supervised_loop, "_EDIT_SECONDS", 0)
    (project := Project(tmp_path)).update()
    return create_painting(project.annotations / "image.zarr", image_of(RAW), None, NO_MONITOR)


@pytest.fixture
def drawn(monkeypatch):
    """The codes in each patch that the trainer is given."""
    crops, groups, make_targets, get = [], [], objectives.make_targets, objectives.Batches.get

    def keep_codes(codes, *arguments, **options):
        groups.append(codes)
        return make_targets(codes, *arguments, **options)

    def record(self, number):
        raw, targets = get(self, number)
        in_group = groups[-1].split(len(raw))
        crops.extend(set(codes.unique().tolist()) for codes in in_group[number % len(in_group)])
        return raw, targets

    monkeypatch.setattr(objectives, "make_targets", keep_codes)
    monkeypatch.setattr(objectives.Batches, "get", record)
    # Every patch then lies on labels, and holds no copies of others.
    monkeypatch.setattr(objectives, "_PASTED_SHARE", 0)
    monkeypatch.setattr("affseg.training.sampler._ROAMING_SHARE", 0)
    return crops


def training_on(painting, choices=None, **options):
    return RecordedTraining(painting.folder.parents[1], painting.pair, choices, paintings=[painting], **options)


def paint(painting, *ids):
    for label in ids:
        painting.ids[label == LABELS] = label
    painting.finish_object()


def script(**actions):
    """Calls `step3` after the third step, and so on."""
    return lambda event: isinstance(event, Stepped) and actions.get(f"step{event.point.step}", bool)()


def test_a_stroke_and_its_undo_reach_the_trainer_and_the_disk(painting, drawn):
    paint(painting, 1)
    layer, saved = Labels(painting.ids), zarr.open_array(painting.folder / "labels" / "0", mode="r")
    on_disk = []

    def after(gesture):
        gesture()
        painting.flush()
        on_disk.append(saved[FAR])

    actions = script(
        step2=lambda: after(lambda: layer.paint(FAR, 7)),
        step4=painting.finish_object,
        step6=lambda: after(layer.undo),
        step8=lambda: after(layer.redo),
    )
    training = training_on(painting, {"training.batch": 8}, steps=10).run(actions)
    seen = [set().union(*drawn[start : start + 16]) & {7, UNFINISHED} for start in range(0, 80, 16)]
    assert seen == [set(), {UNFINISHED}, {7}, set(), {UNFINISHED}]
    assert on_disk == [7, 0, 7]
    assert [event.objects for event in training.events_of(LabelsRead)] == [1, 2, 2, 1, 2]


def test_fresh_strokes_are_drawn_more_often_for_a_while():
    learned, _ = training_set_of(pair_of(RAW, LABELS, sparse=True), {"validation.share": 0})
    stroke = Box.around(FAR, (8, 8))

    def share_on_stroke():
        return np.mean([LABELS[FAR] in codes for codes in drawn_codes(learned.sampler, 300)])

    usual = share_on_stroke()
    learned.apply_edits([(0, 0, stroke)], step=100)
    learned.expire_recent_edits(101)
    assert share_on_stroke() > max(0.15, 5 * usual)
    learned.expire_recent_edits(10_000)
    assert share_on_stroke() == usual


def test_only_edits_near_held_back_cells_renew_what_is_scored():
    labels = np.stack([LABELS, LABELS * 0])
    learned, _ = training_set_of(pair_of(np.stack([RAW] * 2), labels, sparse=True, axes="syx"))
    validator, (_, _, held) = learned.validator, learned.held_boxes[0]
    learned.apply_edits([(0, 1, held)], step=1)
    assert learned.validator is validator
    erased = len(np.unique(labels[0][held.slices])) - 1
    labels[0][held.slices] = 0
    learned.apply_edits([(0, 0, held)], step=2)
    assert learned.validator.objects == validator.objects - erased


def test_with_the_last_object_undone_training_waits_for_the_next(painting, drawn):
    paint(painting, 1)
    training = training_on(painting, {"training.batch": 1}, steps=4)

    def react(event):
        script(step2=lambda: painting.ids.__setitem__(..., 0))(event)
        if isinstance(event, Notice):
            assert (training.control.live.steps, training.events_of(LabelsRead)[-1].objects) == (2, 0)
            paint(painting, 50)

    training.run(react)
    assert "as soon as you paint" in training.events_of(Notice)[0].text
    assert [max(codes) for codes in drawn] == [1, 1, 50, 50]
    assert not training.events_of(Paused)


def test_stopping_with_no_object_left_still_gives_a_model(painting):
    paint(painting, 1)
    training = training_on(painting)

    def react(event):
        script(step2=lambda: painting.ids.__setitem__(..., 0))(event)
        if isinstance(event, Notice):
            training.control.stop()

    assert training.run(react).model.info.step == 2


def test_painting_while_paused_is_learned_on_resuming(painting, drawn):
    paint(painting, 1)
    training = training_on(painting, {"training.batch": 8}, steps=3)

    def react(event):
        script(step1=training.control.pause)(event)
        if isinstance(event, Paused):
            paint(painting, 150)
        elif isinstance(event, LabelsRead):
            training.control.resume()

    training.run(react)
    assert set().union(*drawn[:8]) >= {1, UNPAINTED}
    assert 150 in set().union(*drawn[8:])


def test_it_never_stops_by_itself_while_annotating_and_an_edit_resets_the_standing(painting):
    paint(painting, 1, 2)
    choices = {"validation.interval": 1, "validation.patience": 1, "validation.min_change": 10}
    training = training_on(painting, choices)
    stale = []

    def react(event):
        script(step4=lambda: paint(painting, 3), step6=training.control.stop)(event)
        if isinstance(event, Stepped) and event.point.step > 1:
            stale.append(training.checkpoint.early_stopping.stale)

    training.run(react)
    assert (stale, training.events_of(Finished)[0].reason) == ([0, 1, 2, 3, 0], "Stopped.")


def test_a_score_appears_as_painting_goes_on_and_its_cells_outlast_the_run(painting):
    paint(painting, 1, 2, 3)
    training = training_on(painting, {"validation.interval": 1}, steps=3)
    training.run(script(step1=lambda: paint(painting, *range(5, 240, 4))))
    before, after = training.events_of(LabelsRead)
    assert (before.held_back, training.events_of(Validated)[0].scores) == ((), None)
    assert training.events_of(Validated)[-1].scores.objects > 0
    assert training_on(painting, steps=1).run().events_of(LabelsRead)[0].held_back == after.held_back


def test_marking_background_tells_the_model_that_objects_do_not_fill_the_image(painting, monkeypatch):
    # As where the objects look just like their background.
    monkeypatch.setattr("affseg.annotation.survey._MIN_RESEMBLANCE", 0)
    monkeypatch.setattr("affseg.annotation.survey._MIN_COVER", 0)
    paint(painting, 1, 2)
    training = training_on(painting, {"validation.interval": 1}, steps=3)
    training.run(script(step1=lambda: painting.known.__setitem__(np.s_[:32, :64], 1)))
    assert training.events_of(Validated)[0].settings.data.objects_fill
    assert not training.model.settings.data.objects_fill
