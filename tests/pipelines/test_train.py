import math
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training.builders import RecordedTraining, at_step, dense, discs, pair_of, same_tensors

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.network.model import load_model
from affseg.progress import Cancelled, Notice
from affseg.settings.choices import FIELDS
from affseg.store.curves import read_curves
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.snapshots import list_snapshots, read_snapshot
from affseg.training import loop, recorder
from affseg.training.events import Finished, LabelsRead, Paused, SnapshotTaken, Started, Stepped, Validated
from affseg.training.validation import Validator

from helpers import cells, nuclei

UNSCORED = {"validation.share": 0}
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _report_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Makes sessions that are scored after every step, and reach the given qualities in turn."""
    validate, outcomes = Validator.validate, []

    def training(qualities, choices=None, **options):
        remaining = iter(qualities)

        def score(validator, model, **options):
            outcomes[:] = outcomes or [validate(validator, model, **options)]
            return replace(outcomes[0], metric=next(remaining, qualities[-1]))

        monkeypatch.setattr(Validator, "validate", score)
        choices = {"validation.interval": 1, "validation.patience": 3, "validation.min_change": 0.01} | (choices or {})
        return RecordedTraining(tmp_path, choices=choices, validation=[dense(cells(1, (128, 128)))], **options)

    return training


@pytest.mark.parametrize("optimiser", get_args(FIELDS["training.optimiser"].annotation))
def test_stopping_and_going_on_gives_the_weights_and_optimiser_of_an_unbroken_run(tmp_path, optimiser):
    choices = UNSCORED | {"training.optimiser": optimiser, "training.schedule": "constant"}
    unbroken = RecordedTraining(tmp_path / "unbroken", choices=choices, steps=7).run()
    first = RecordedTraining(tmp_path / "broken", choices=choices)
    first.run(at_step(4, first.control.stop))
    second = RecordedTraining(tmp_path / "broken", choices=choices, steps=3).run()
    assert (first.events_of(Finished)[0].reason, second.events_of(Started)[0].step) == ("Stopped.", 4)
    assert any(name.startswith(f"{optimiser}.") for name in second.checkpoint.tensors)
    assert same_tensors(second.checkpoint.tensors, unbroken.checkpoint.tensors)
    assert [point.step for point in read_curves(second.project.curves_path)] == [1, 2, 3, 4, 5, 6, 7]


def test_pauses_scores_snapshots_and_global_seeds_do_not_change_the_weights(tmp_path):
    plain = RecordedTraining(tmp_path / "plain", steps=6).run()
    busy = RecordedTraining(tmp_path / "busy", choices={"validation.interval": 4}, steps=6)

    def interrupt(event):
        if isinstance(event, Stepped):
            busy.control.snapshot()
            busy.control.pause()
            torch.manual_seed(event.point.step)
        if isinstance(event, Paused):
            assert busy.checkpoint.info.step == event.step
            busy.control.resume()

    with torch.random.fork_rng():
        busy.run(interrupt)
    assert len(busy.events_of(Paused)) == len(busy.events_of(SnapshotTaken)) == 5
    assert same_tensors(busy.checkpoint.tensors, plain.checkpoint.tensors)


def test_cancelling_saves_a_checkpoint_and_a_model(tmp_path):
    training = RecordedTraining(tmp_path)
    with pytest.raises(Cancelled):
        training.run(at_step(3, training.token.cancel))
    assert training.checkpoint.info.step == load_model(tmp_path, CPU).info.step == 3


def test_an_unexpected_failure_keeps_what_was_learned(tmp_path):
    training = RecordedTraining(tmp_path)
    with pytest.raises(ZeroDivisionError):
        training.run(at_step(3, lambda: 1 / 0))
    assert training.checkpoint.info.step == 3


def test_a_budget_in_seconds_ends_training(tmp_path, monkeypatch):
    # Each step takes an eighth of a second, and nothing else takes any time.
    clock, step = mock.Mock(wraps=time), loop.Trainer.step
    clock.perf_counter.return_value = 1.0

    def slow_step(*arguments, **options):
        clock.perf_counter.return_value += 0.125
        return step(*arguments, **options)

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop.Trainer, "step", slow_step)
    steps = RecordedTraining(tmp_path, choices=UNSCORED, seconds=0.3).run().events_of(Stepped)
    assert [each.point.seconds for each in steps] == [0.125, 0.25, 0.375]
    assert steps[-1].seconds_left == 0


def test_it_stops_when_patience_runs_out_and_keeps_the_best_model_beside_the_last_checkpoints(scripted):
    training = scripted([0.1, 0.5, 0.3, 0.3, 0.2], {"training.keep_checkpoints": 2}).run()
    (end,) = training.events_of(Finished)
    assert (end.step, end.model_step, training.model.info.step) == (5, 2, 2)
    assert "no longer improving" in end.reason
    assert sorted(path.stem for path in training.project.checkpoints.iterdir()) == ["step-00000004", "step-00000005"]


def test_without_scores_it_stops_when_the_loss_levels_off(tmp_path):
    choices = {"validation.interval": 2, "validation.patience": 2, "validation.min_change": 10}
    training = RecordedTraining(tmp_path, choices=UNSCORED | choices).run()
    assert training.model.info.step == 6
    assert "nothing is held back" in training.events_of(Validated)[-1].advice


def test_going_on_after_an_early_stop_has_new_patience_and_remembers_the_best(scripted):
    scripted([0.5, 0.1]).run()
    (end,) = scripted([0.1]).run().events_of(Finished)
    assert (end.step, end.model_step) == (7, 1)


@pytest.mark.parametrize("change", ["labels", "measure", "watershed", "damaged model"])
def test_the_best_score_is_forgotten_when_it_no_longer_holds(scripted, change):
    first = scripted([0.5, 0.1]).run()
    if change == "damaged model":
        first.project.model_path.write_bytes(b"")
    choices = {"measure": {"data.objects_fill": False}, "watershed": {"segment.threshold": 0.123}}.get(change)
    pair = pair_of(cells().raw, cells().labels + (change == "labels"))
    assert scripted([0.1], choices, pair=pair, steps=1).run().model.info.step == 5


def test_nan_in_the_raw_is_masked(tmp_path):
    raw = cells().raw.astype(np.float32)
    raw[::3, 40:150], raw[5, 5] = np.nan, np.inf
    training = RecordedTraining(tmp_path, pair_of(raw, cells().labels), steps=5).run()
    assert all(tensor.isfinite().all() for tensor in training.checkpoint.tensors.values())


def test_labels_that_lie_only_on_nan_are_refused(tmp_path):
    raw, labels = discs()
    raw[:128], labels[128:] = np.nan, 0
    with pytest.raises(InputError, match="NaN"):
        RecordedTraining(tmp_path, pair_of(raw, labels, sparse=True), steps=1).run()


@pytest.mark.parametrize("by_plane", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
def test_blank_planes_do_not_break_training(tmp_path, by_plane, sparse):
    raw, labels = nuclei().raw.copy(), nuclei().labels.copy()
    raw[[0, 5, 6]] = 0
    labels[[plane for plane in range(12) if plane not in (3, 8)]] = 0
    pair = pair_of(raw, labels, np.broadcast_to(labels.any((1, 2), keepdims=True), labels.shape), sparse=sparse)
    training = RecordedTraining(tmp_path, pair, {} if by_plane else {"data.by_plane": False}, steps=3)
    training.run(at_step(1, training.control.snapshot))
    assert training.model.settings.ndim == (2 if by_plane else 3)
    assert all(0 < step.point.loss < math.inf for step in training.events_of(Stepped))
    assert read_snapshot(training.events_of(SnapshotTaken)[0].path).outputs["affinities"].weights.any()


def test_huge_ids_train_the_same_network_as_small_ones(tmp_path):
    labels = cells().labels.astype(np.uint64)
    small = RecordedTraining(tmp_path / "small", steps=2).run()
    huge = RecordedTraining(tmp_path / "huge", pair_of(cells().raw, np.uint64(2**64 - 3) - labels), steps=2).run()
    assert same_tensors(huge.checkpoint.tensors, small.checkpoint.tensors)


def test_labels_smaller_than_a_patch_are_learned_and_too_few_to_score(tmp_path):
    training = RecordedTraining(tmp_path, pair_of(*discs((16, 24), spacing=12, radius=4)), steps=2).run()
    assert training.events_of(Stepped)[0].point.loss > 0
    assert training.events_of(LabelsRead)[0].held_back == ()
    assert training.events_of(Validated)[0].advice.startswith("No score yet")


@pytest.mark.parametrize(
    ("labels", "choices", "cause"),
    [
        (cells().labels * 0, {}, "are empty"),
        (cells().labels / 3, {}, "whole numbers"),
        (cells().labels, {"training.patch": (50, 51)}, "patch size of 50 x 51 is impossible"),
        (cells().labels, {"training.patch": (2048, 2048), "training.batch": 64}, "would hold 268,435,456 voxels"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, labels, choices, cause):
    with pytest.raises(InputError, match=cause):
        RecordedTraining(tmp_path / "project", pair_of(cells().raw, labels), choices).run()
    assert not (tmp_path / "project").exists()


def test_a_trained_project_refuses_other_dimensions_and_another_network(tmp_path):
    RecordedTraining(tmp_path, choices=UNSCORED, steps=1).run()
    with pytest.raises(InputError, match="trained on 2D images"):
        RecordedTraining(tmp_path, dense(nuclei())).run()
    with pytest.raises(InputError, match=r"network\.width = 4, which cannot change"):
        RecordedTraining(tmp_path, choices={"network.width": 6}).run()


def test_labels_that_an_earlier_run_learned_are_not_scored_on(tmp_path):
    RecordedTraining(tmp_path, choices=UNSCORED, steps=1).run()
    assert RecordedTraining(tmp_path, steps=1).run().events_of(Validated)[0].scores is None


def test_flaws_in_the_labels_are_told_before_training_on_request(tmp_path):
    raw, labels = discs()
    labels[64, 96] = 99
    (notice,) = (
        RecordedTraining(tmp_path, pair_of(raw, labels), UNSCORED, steps=1, check_labels=True).run().events_of(Notice)
    )
    assert "1 speck." in notice.text
    assert "(64, 96)" in notice.text


def test_curves_go_to_a_csv_and_to_tensorboard(tmp_path):
    training = RecordedTraining(tmp_path, steps=3).run()
    losses = pytest.approx([step.point.loss for step in training.events_of(Stepped)], rel=1e-4)
    voi = pytest.approx(training.events_of(Validated)[0].scores.voi, rel=1e-4)
    *rows, scored = read_curves(training.project.curves_path)
    assert ([row.loss for row in rows], scored.voi) == (losses, voi)
    board = EventAccumulator(str(training.project.tensorboard)).Reload()
    assert ([point.value for point in board.Scalars("loss")], board.Scalars("voi")[0].value) == (losses, voi)


def test_training_goes_on_while_a_spreadsheet_locks_the_curves(tmp_path, monkeypatch):
    append = recorder.append_point

    def locked(*_):
        raise PermissionError

    monkeypatch.setattr(recorder, "append_point", locked)
    training = RecordedTraining(tmp_path, choices=UNSCORED, steps=3)
    training.run(at_step(3, lambda: monkeypatch.setattr(recorder, "append_point", append)))
    assert [point.step for point in read_curves(training.project.curves_path)] == [1, 2, 3]


@pytest.mark.parametrize("specimen", [cells, nuclei])
def test_snapshots_lie_on_the_labels_and_are_bounded_in_number(tmp_path, monkeypatch, specimen):
    monkeypatch.setattr(loop, "_FIRST_SNAPSHOT_SECONDS", 0)
    choices = UNSCORED | {"snapshots.interval": 1e-9, "snapshots.keep": 2, "targets.descriptor_weight": 1}
    training = RecordedTraining(tmp_path, dense(specimen()), choices, steps=4).run()
    first, last = map(read_snapshot, list_snapshots(training.project.snapshots))
    assert (first.step, last.step) == (1, 4)
    assert list(last.outputs) == ["affinities", "foreground", "descriptors"]
    np.testing.assert_array_equal(last.labels[0, 0], specimen().labels[last.place.box.slices])
    for maps in (last.outputs["affinities"], last.outputs["foreground"]):
        np.testing.assert_array_equal(
            np.sign(maps.gradient), np.sign(maps.prediction - maps.target) * (maps.weights > 0)
        )


def calibrated(size, unit, gain=1):
    raw, labels = discs((128, 128))
    return Pair(as_image(raw * gain, ImageSpec(voxel_size=(size, size), unit=unit)), as_labels(labels))


def test_scores_on_other_raw_data_do_not_keep_the_old_model(tmp_path):
    def notices(gain):
        pair = calibrated(1, None, gain)
        training = RecordedTraining(tmp_path, pair, steps=1, validation=[pair]).run()
        return " ".join(notice.text for notice in training.events_of(Notice))

    assert ["raw data has changed" in notices(gain) for gain in (1, 1, -1)] == [False, False, True]
    assert load_model(tmp_path, torch.device("cpu")).info.step == 3


def test_the_descriptors_sigma_survives_a_change_of_unit_and_a_corrected_calibration(tmp_path):
    choices, sigmas = {"targets.descriptor_sigma": 2000}, []
    for size, unit in ((500, "nanometer"), (0.25, "micrometer"), (2500, "micrometer"), (1, None)):
        training = RecordedTraining(tmp_path, calibrated(size, unit), choices, steps=1).run()
        choices = training.project.manifest.choices
        sigmas.append(training.checkpoint.info.settings.targets.descriptor_sigma)
    assert sigmas == [2000, 2, 20_000, 8]


@pytest.mark.parametrize(
    ("size", "choices", "named"),
    [
        (1, {"targets.descriptor_sigma": 1e9}, "descriptor_sigma"),
        (1, {"targets.descriptor_sigma": 1e-30}, "descriptor_sigma"),
        (1e-4, {"targets.descriptor_sigma": 8}, "voxel size of 0.0001"),
        (1, {"training.patch": (1024, 1024), "training.batch": 64}, "training.batch"),
    ],
)
def test_what_would_take_all_memory_is_refused_by_name(tmp_path, monkeypatch, size, choices, named):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**33))
    with pytest.raises(InputError, match=named):
        RecordedTraining(tmp_path / "p", calibrated(size, None), choices, steps=1).run()
    assert not (tmp_path / "p").exists()
