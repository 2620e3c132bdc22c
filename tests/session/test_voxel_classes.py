import csv

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from training.builders import QUICK, RecordedTraining, pair_of, same_tensors
from training.projects import marked_project, painted_project, two_kinds

import affseg
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.network.losses import class_loss
from affseg.ops.metrics import Confusion
from affseg.settings.schema import Settings
from affseg.store.project import Project
from affseg.training import loop
from affseg.training.checkpoints import last_checkpoint
from affseg.training.class_training_set import ClassTrainingSet
from affseg.training.events import ClassesScored, Stepped
from affseg.training.sampler import held_boxes

from helpers import nuclei

SMALL = {"training.patch": (32, 32), "network.depth": 2}
NAMES = ("ground", "plain", "striped")


def training_set_of(classes, painting):
    return ClassTrainingSet(classes, [classes.marks_on(painting.pair)], Settings(), None)


@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 2)), min_size=1))
def test_the_confusion_matrix_and_iou_match_those_counted_one_by_one(voxels):
    confusion, known = Confusion.count(NAMES, *np.transpose(voxels)), [pair for pair in voxels if pair[0] >= 0]
    assert confusion.counts.tolist() == [[known.count((a, b)) for b in range(3)] for a in range(3)]
    for n, iou in enumerate(confusion.iou):
        marked, predicted = ({i for i, pair in enumerate(known) if pair[side] == n} for side in (0, 1))
        assert iou == len(marked & predicted) / len(marked | predicted) if marked else np.isnan(iou)


def test_each_marked_class_counts_the_same_in_the_loss():
    logits, places = np.random.default_rng(0).normal(size=(1, 3, 1, 10)), np.array([[[0] * 7 + [2, -1, -1]]])
    errors = -log_softmax(logits[0, :, 0], axis=0)
    loss = class_loss(torch.from_numpy(logits), torch.from_numpy(places))
    assert loss.item() == pytest.approx((errors[0, :7].mean() + errors[2, 7]) / 2)
    assert class_loss(torch.from_numpy(logits), torch.full((1, 1, 10), -1)) == 0


def test_saved_marks_are_learned_predicted_and_scored_where_they_were_held_back(tmp_path):
    painting, classes = marked_project(project := tmp_path / "project")
    raw, _, kinds = two_kinds()
    settings = QUICK | SMALL | {"network.width": 16, "training.batch": 4, "validation.interval": 1000}
    assert affseg.train(project, steps=100, settings=settings, device="cpu").info.classes == NAMES
    outputs = affseg.predict(project, raw, tmp_path / "out.zarr", device="cpu")
    assert outputs.stored.attributes["channel_names"][-3:] == [f"class: {name}" for name in NAMES]
    predicted = outputs.read()[-3:].argmax(0)
    centres = np.s_[16::32, 16::32]
    assert np.mean(predicted[centres] == kinds[centres]) > 0.9

    marked, expected = classes.marks_on(painting.pair).read_codes(outputs.box, 0), np.zeros((3, 3), int)
    for _, _, cell in held_boxes(last_checkpoint(project / "checkpoints", None).class_cells):
        for number, guess in zip(marked[cell.slices].flat, predicted[cell.slices].flat, strict=True):
            expected[number - 1, guess] += number > 0
    header, *rows = csv.reader((project / "class-scores.csv").read_text("utf-8-sig").splitlines())
    assert header == ["voxels", "predicted ground", "predicted plain", "predicted striped", "IoU"]
    assert [list(map(int, row[1:4])) for row in rows] == expected.tolist()
    assert expected.sum(1).all()


@pytest.mark.parametrize(("axes", "choices"), [("syx", SMALL), ("zyx", SMALL | {"data.by_plane": True}), ("zyx", {})])
def test_marks_on_separate_pictures_and_in_volumes_are_learned_and_scored(tmp_path, axes, choices):
    painting, classes = painted_project(tmp_path, pair_of(nuclei().raw, nuclei().labels, axes=axes))
    marks, stroked, clicked = classes.marks_on(painting.pair), classes.add("stroked"), classes.add("clicked")
    marks.strokes[:, 70, 66:76] = stroked
    marks.set_clicks((clicked, n, (9, 9)) if axes == "syx" else (clicked, 0, (n, 9, 9)) for n in range(12))
    (scored,) = (
        RecordedTraining(tmp_path, painting.pair, choices, steps=1, classes=classes).run().events_of(ClassesScored)
    )
    # Of twelve planes, two are held back for each class.
    assert scored.confusion.counts.sum(1).tolist() == [2 * 10, 2 * 25]


def test_classes_are_drawn_equally_often_and_never_where_they_are_held_back(tmp_path):
    painting, classes = marked_project(tmp_path)
    training_set, rng = training_set_of(classes, painting), np.random.default_rng(0)
    codes = training_set.sampler.cache.read(0, 0, painting.pair.raw.box)[1]
    assert all(codes[cell.slices].max() < 0 for _, _, cell in held_boxes(training_set.held_back))
    # Half the spots of a click lie in odd rows of spots, through which no stroke of the ground passes.
    drawn = [training_set.sampler.spots.draw(rng)[2:] for _ in range(3000)]
    kinds = [codes[y : y + 16, x : x + 16].max() for y, x in drawn if y % 32]
    assert np.bincount(kinds)[2:] / 3000 == pytest.approx([1 / 6, 1 / 6], abs=0.03)


def test_a_held_back_cell_stays_so_unless_a_class_is_marked_only_there(tmp_path):
    painting, classes = marked_project(tmp_path)
    training_set, marks = training_set_of(classes, painting), classes.marks_on(painting.pair)
    before = training_set.held_back
    marks.strokes[3::32, :] = 1
    assert (training_set.apply_edits(), training_set.held_back, training_set.apply_edits()) == (True, before, False)
    _, _, cell = next(held_boxes(before))
    marks.strokes[cell.centre] = rare = classes.add("rare")
    training_set.apply_edits()
    assert (training_set.held_back.held, training_set.active[rare]) == (before.held[1:], "rare")
    assert training_set.sampler.cache.read(0, 0, cell)[1].max() == rare


def test_a_running_trainer_picks_up_new_and_removed_classes_and_keeps_what_it_has_learned(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)
    monkeypatch.setattr("affseg.training.supervised_loop._EDIT_SECONDS", 0)
    painting, classes = marked_project(tmp_path)
    classes.remove(2)
    classes.remove(3)
    training, seen = RecordedTraining(tmp_path, painting.pair, SMALL, steps=4, classes=classes), []

    def edit(event):
        if isinstance(event, Stepped):
            seen.append(training.control.live.info.classes)
            if changes:
                changes.pop(0)()

    changes = [lambda: classes.add("striped"), lambda: classes.add("plain"), lambda: classes.remove(1)]
    training.run(edit)
    assert seen == [(), ("ground", "striped"), NAMES, ("plain", "striped")]
    before = {name: t for name, t in training.checkpoint.tensors.items() if name.startswith("network.")}
    classes.add("ground")
    again = RecordedTraining(tmp_path, painting.pair, SMALL | {"training.learning_rate": 1e-30}, steps=1).run()
    after = {name: again.checkpoint.tensors[name] for name in before}
    for part in ("weight", "bias"):
        after[f"network.side_heads.classes.{part}"] = after[f"network.side_heads.classes.{part}"][4:]
    assert (again.model.info.classes, same_tensors(before, after)) == (NAMES, True)


def test_names_and_marks_are_saved_and_clicks_outside_the_image_left_out(tmp_path):
    painting, classes = marked_project(tmp_path)
    classes.marks_on(painting.pair).set_clicks([(2, 0, (10, 255)), (2, 0, (10, 256)), (9, 0, (5, 5)), (3, 1, (5, 5))])
    classes.rename(2, "  =faint\n<b> ")
    reopened, expected = ClassLabels(Project(tmp_path)), np.full((256, 256), -1)
    expected[1::32], expected[8:13, 253:] = 1, 2
    assert reopened.names == {1: "ground", 2: "=faint <b>", 3: "striped"}
    np.testing.assert_array_equal(reopened.marks_on(painting.pair).read_codes(painting.pair.raw.box, 0), expected)


def test_unusable_names_and_files_are_refused(tmp_path):
    classes = ClassLabels(project := Project(tmp_path))
    project.update()
    classes.add("glia")
    for name, cause in (("glia", "already"), (" ", "Type a name"), ("x" * 99, "Type a name")):
        with pytest.raises(InputError, match=cause):
            classes.add(name)
    for text, cause in (
        ('{"format_version": 2}', "newer"),
        ('{"format_version": 1, "names": {"999": "a"}}', "damaged"),
    ):
        (project.annotations / "classes.json").write_text(text)
        with pytest.raises(InputError, match=cause):
            ClassLabels(project)
