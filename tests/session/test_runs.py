import numpy as np
import pytest
from headless import HeadlessUser
from training.builders import QUICK, RecordedTraining, dense, discs, pair_of, same_tensors

import affseg
from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.pipelines.datatypes import StepTime, TrainingPlan
from affseg.pipelines.runs import compare_runs
from affseg.progress import NO_MONITOR
from affseg.session.runs import RunsCompared
from affseg.settings.choices import FIELDS, parse_choices, read_settings_file, settings_file_text, value_of
from affseg.settings.schema import Settings
from affseg.store.project import HoldoutRecord, Project, SplitRecord
from affseg.training.events import Budget


def weights(path):
    return load_model(path, CPU).network.state_dict()


def compared(user):
    user.session.runs.compare()
    assert user.finish(user.session.runs.compare_job) is None
    return user.log.of(RunsCompared)[-1].runs


def test_a_new_network_keeps_the_earlier_run_which_is_scored_alike_and_can_be_gone_back_to(trained, tmp_path):
    Project(trained).copy_to(tmp_path / "project")
    with HeadlessUser(tmp_path / "project") as user:
        session, project = user.session, user.session.project
        user.wait(lambda: session.model.trained)
        held_back, reported = project.manifest.held_back, session.runs.points[-1]
        session.settings.choose(session.settings.choices | {"network.width": 4, "segment.min_size": 3})
        session.settings.set_budget(Budget(steps=2))
        session.training.start()
        assert user.finish(session.training.job) is None
        assert (project.manifest.held_back, session.runs.points[-1].step) == (held_back, 2)

        good, poor = compared(user)
        assert [(run.settings.network.width, run.is_current, run.is_fair) for run in (good, poor)] == [
            (12, False, True),
            (4, True, True),
        ]
        assert (good.scores.objects, good.metric > poor.metric) == (poor.scores.objects, True)
        assert poor.scores.ap50 < good.scores.ap50 == pytest.approx(reported.ap50, abs=1e-4)

        session.runs.go_back(good)
        user.wait(lambda: session.model.source.settings.network.width == 12)
        assert same_tensors(weights(project.model_path), weights(trained))
        assert ("network.width" in session.settings.choices, session.settings.choices["segment.min_size"]) == (False, 3)
        assert session.runs.points[-1].step == 200
        with pytest.raises(affseg.InputError, match="no longer"):
            session.runs.go_back(good)
        session.training.start()
        assert (user.finish(session.training.job), session.runs.points[-1].step) == (None, 202)
        poor, _ = compared(user)
        session.runs.delete(poor)
        assert [run.is_current for run in compared(user)] == [True]


def test_going_on_with_other_settings_keeps_a_copy_and_with_the_same_does_not(tmp_path):
    for choices in ({}, {}, {"snapshots.keep": 3}):
        project = RecordedTraining(tmp_path, choices=choices, steps=1).run().project
    before = weights(project.model_path)
    assert project.archived_trainings() == []
    RecordedTraining(tmp_path, choices={"augment.mirror": False}, steps=1).run()
    (kept,) = project.archived_trainings()
    assert same_tensors(weights(kept / "best.safetensors"), before)


def test_a_run_that_learned_from_the_held_back_objects_is_not_taken_for_fair(tmp_path):
    pair = pair_of(*discs())
    RecordedTraining(tmp_path, pair, {"validation.share": 0}, steps=1).run().project.archive_training()
    project = RecordedTraining(tmp_path, pair, steps=1).run().project
    *_, runs = compare_runs(project, "cpu", NO_MONITOR)
    assert [(run.is_fair, run.scores.objects > 0) for run in runs] == [(False, True), (True, True)]


def test_cells_of_other_images_or_another_grid_are_not_known_to_be_unseen():
    def split(image, side):
        return SplitRecord(images=(image,), held_back=HoldoutRecord(cell=(side, side), held=((0, 0, 1, 1),)))

    others = split("a", 32), split("b", 32), split("a", 64)
    assert [split("a", 32).leaves_unseen(other) for other in others] == [True, False, False]


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_plan_follows_the_choices_with_or_without_labels_and_is_timed(tmp_path, has_labels):
    with HeadlessUser(tmp_path) as user:
        session, checks, pair = user.session, user.session.checks, dense()
        if has_labels:
            user.show(pair.raw, pair.labels)

        def plan(choices):
            session.settings.choose(parse_choices(QUICK | choices))
            checks.plan(pair.raw, seed=1)
            assert user.finish(checks.plan_job) is None
            return user.log.of(TrainingPlan)[-1]

        usual = plan({})
        switches = {key: False for key in FIELDS if f"{key}_strength" in FIELDS}
        plain = plan(switches | {"network.width": 6})
        assert (plain.has_labels, plain.parameters > usual.parameters) == (has_labels, True)
        np.testing.assert_array_equal(plain.patch.raw, usual.patch.raw)
        assert not any(np.allclose(each.raw, usual.patch.raw, atol=1e-3) for each in usual.augmented)
        assert all(np.allclose(each.raw, plain.patch.raw, atol=1e-3) for each in plain.augmented)
        checks.time_step(plain)
        assert (user.finish(checks.timing_job), user.log.of(StepTime)[-1].seconds > 0) == (None, True)
        checks.time_step(plan({"training.patch": (2048, 2048), "training.batch": 16}))
        assert (user.finish(checks.timing_job), user.log.of(StepTime)[-1].seconds) == (None, None)


@pytest.mark.parametrize("chosen", [list(FIELDS), ["training.learning_rate", "targets.long_offsets"], []])
def test_a_saved_settings_file_gives_back_exactly_the_choices(tmp_path, chosen):
    values = {key: value_of(Settings(), key) for key in FIELDS} | {"training.learning_rate": 1e-5}
    choices = {key: values[key] for key in chosen}
    (tmp_path / "settings.toml").write_text(settings_file_text(choices, Settings()))
    assert read_settings_file(tmp_path / "settings.toml") == choices
