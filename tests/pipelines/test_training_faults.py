"""Damaged checkpoints, data that vanishes, NaN, and too little memory: each is told, and nothing saved is lost."""

import math
import re
import shutil

import numpy as np
import pytest
import torch
from training.builders import RecordedTraining, at_step, discs, same_tensors

import affseg
from affseg.annotation.pair import Pair
from affseg.errors import InputError, TrainingError
from affseg.geometry import Box
from affseg.inference.own_model import OwnModel
from affseg.network.model import load_model
from affseg.pipelines.datatypes import View
from affseg.progress import Monitor, Notice
from affseg.session.model import ModelSource
from affseg.session.preview import PreviewWorker
from affseg.store.curves import read_curves
from affseg.training import loop
from affseg.training.checkpoints import part_of, write_checkpoint
from affseg.training.events import Finished, Started
from affseg.training.validation import Validator

from helpers import write_zarr

#: A checkpoint every second step.
SMALL = {"validation.share": 0, "validation.interval": 2, "training.patch": (32, 32), "network.depth": 2}
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _report_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    return RecordedTraining(tmp_path_factory.mktemp("four steps"), choices=SMALL, steps=4).run()


@pytest.fixture
def folder(four_steps, tmp_path):
    """A project with the checkpoints of steps 2 and 4."""
    return shutil.copytree(four_steps.project.folder, tmp_path / "project")


def flip_a_bit(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


DAMAGES = {
    "cut short": lambda content: content[:-100],
    "empty": lambda content: b"",
    "garbage": lambda content: np.random.default_rng(0).bytes(len(content)),
    "zeros at the end": lambda content: content[:-400] + bytes(400),
    "a bit of the weights": lambda content: flip_a_bit(content, len(content) - 1000),
    "a bit of a name": lambda content: flip_a_bit(content, content.index(b"network.stem") + 9),
    "a bit of the settings": lambda content: flip_a_bit(content, re.search(rb"seed\W+0", content).end() - 1),
}


def damage(path, how):
    if how == "missing":
        path.unlink()
    else:
        path.write_bytes(DAMAGES[how](path.read_bytes()))


def notices(training):
    return " ".join(notice.text for notice in training.events_of(Notice))


@pytest.mark.parametrize("how", [*DAMAGES, "missing"])
def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(folder, four_steps, how):
    damage(folder / "checkpoints" / "step-00000004.safetensors", how)
    again = RecordedTraining(folder, choices=SMALL, steps=2).run()
    assert ("had reached step 4" if how == "missing" else "step-00000004.safetensors is damaged") in notices(again)
    assert "resumes from step-00000002.safetensors" in notices(again)
    assert same_tensors(again.checkpoint.tensors, four_steps.checkpoint.tensors)
    assert [point.step for point in read_curves(again.project.curves_path)][-2:] == [3, 4]


@pytest.mark.parametrize("how", ["empty", "missing"])
def test_without_any_checkpoint_training_goes_on_from_the_model(folder, four_steps, how):
    for path in list((folder / "checkpoints").iterdir()):
        damage(path, how)
    again = RecordedTraining(folder, choices=SMALL | {"training.learning_rate": 1e-30}, steps=1).run()
    assert "resumes from the saved model, of step 4" in notices(again)
    assert again.model.info.step == 5
    torch.testing.assert_close(again.model.network.state_dict(), four_steps.model.network.state_dict())


@pytest.mark.parametrize("how", ["empty", "missing"])
def test_with_neither_checkpoint_nor_model_nothing_is_overwritten(folder, how):
    for path in list((folder / "checkpoints").iterdir()):
        damage(path, how)
    damage(folder / "best.safetensors", "cut short")
    before = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}
    with pytest.raises(InputError, match=r"damaged.* Restore the project from a backup"):
        RecordedTraining(folder, choices=SMALL, steps=1).run()
    assert {path: path.read_bytes() for path in folder.rglob("*.safetensors")} == before


@pytest.mark.parametrize("how", ["cut short", "a bit of the weights", "missing"])
def test_a_damaged_model_is_made_again_from_the_checkpoint_before_any_step(folder, four_steps, how):
    damage(folder / "best.safetensors", how)
    again, found = RecordedTraining(folder, choices=SMALL, steps=1), []
    again.run(lambda event: isinstance(event, Started) and found.append(load_model(folder, CPU)))
    assert "made again from the checkpoint of step 4" in notices(again)
    assert same_tensors(found[0].network.state_dict(), four_steps.model.network.state_dict())


def test_a_checkpoint_whose_optimiser_does_not_fit_its_network_is_refused(folder, four_steps):
    checkpoint = four_steps.checkpoint
    checkpoint.tensors["muon.0.momentum"] = torch.zeros(7, 7)
    write_checkpoint(folder / "checkpoints", checkpoint)
    with pytest.raises(InputError, match="checkpoint of step 4 does not fit"):
        RecordedTraining(folder, choices=SMALL, steps=1).run()


def stored_pair(folder):
    """Two of the cache's blocks, side by side."""
    for name, values in zip(("raw.zarr", "labels.zarr"), discs((64, 1024)), strict=True):
        write_zarr(folder / name, values, chunks=(64, 512))
    return Pair(affseg.open_image(folder / "raw.zarr"), affseg.open_labels(folder / "labels.zarr"))


VANISHINGS = {
    "deleted": shutil.rmtree,
    "renamed": lambda path: path.rename(path.with_name("elsewhere")),
    "half deleted": lambda path: (path / "0.1").unlink(),
}


@pytest.mark.parametrize("how", VANISHINGS)
@pytest.mark.parametrize("name", ["raw.zarr", "labels.zarr"])
def test_nothing_is_learned_from_data_that_vanishes_and_does_not_fit_in_memory(tmp_path, monkeypatch, name, how):
    monkeypatch.setattr("affseg.training.sampler.MEMORY_BUDGET", 1)
    monkeypatch.setattr("affseg.training.objectives._MAX_GROUP_SIZE", 1)
    pair, choices = stored_pair(tmp_path), SMALL | {"validation.interval": 1000}
    training = RecordedTraining(tmp_path / "project", pair, choices, steps=50)
    with pytest.raises(InputError, match=rf"{name}.* The checkpoint of step \d is kept"):
        training.run(at_step(2, lambda: VANISHINGS[how](tmp_path / name)))
    saved, pair = training.checkpoint, stored_pair(tmp_path / "again")
    undisturbed = RecordedTraining(tmp_path / "undisturbed", pair, choices, steps=saved.info.step).run()
    assert saved.info.step >= 2
    assert same_tensors(saved.tensors, undisturbed.checkpoint.tensors)


@pytest.mark.parametrize("reader", ["validation", "snapshot"])
def test_no_score_or_snapshot_is_made_of_raw_that_has_vanished(tmp_path, reader):
    choices = SMALL | ({"validation.share": 0.2} if reader == "validation" else {})
    training = RecordedTraining(tmp_path / "project", stored_pair(tmp_path), choices, steps=50)

    def vanish():
        shutil.rmtree(tmp_path / "raw.zarr")
        training.control.wants_snapshot = reader == "snapshot"

    with pytest.raises(InputError, match=r"raw\.zarr.* The checkpoint of step [34] is kept"):
        training.run(at_step(3, vanish))
    assert all(math.isnan(point.voi) for point in read_curves(training.project.curves_path) if point.step > 2)
    assert not training.project.snapshots.exists()


def test_the_preview_names_raw_that_has_vanished(tmp_path, four_steps):
    preview, raw = PreviewWorker(), stored_pair(tmp_path).raw
    preview.source = ModelSource(OwnModel(four_steps.model), device="cpu")
    preview.look_at(View(raw, 0, Box((0, 0), (64, 64))))

    def vanish_and_move(event):
        shutil.rmtree(tmp_path / "raw.zarr")
        preview.look_at(View(raw, 0, Box((0, 800), (64, 864))))

    with pytest.raises(InputError, match=r"raw\.zarr"):
        preview.run(Monitor(vanish_and_move))


def test_a_nan_loss_stops_training_and_keeps_the_last_good_checkpoint(tmp_path):
    training = RecordedTraining(tmp_path, choices=SMALL, steps=10)
    with pytest.raises(TrainingError, match=r"by step 4\. The checkpoint of step 2 is kept"):
        training.run(at_step(3, lambda: next(training.control.live.network.parameters()).data.fill_(math.nan)))
    assert training.checkpoint.info.step == load_model(tmp_path, CPU).info.step == 2
    assert all(tensor.isfinite().all() for tensor in training.checkpoint.tensors.values())


def test_weights_that_explode_replace_no_good_ones_and_a_lower_learning_rate_goes_on(folder, four_steps):
    reckless = {"training.learning_rate": 10, "training.optimiser": "sgd", "training.weight_decay": 1}
    training = RecordedTraining(folder, choices=SMALL | reckless | {"validation.interval": 3}, steps=200)
    with pytest.raises(TrainingError, match="Lower the learning rate"):
        training.run()
    assert training.checkpoint.info.step == 4
    assert same_tensors(
        load_model(folder, CPU).network.state_dict(), part_of(four_steps.checkpoint.tensors, "averaged")
    )
    assert RecordedTraining(folder, choices=SMALL, steps=2).run().events_of(Finished)[0].step == 6


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_running_out_of_memory_between_steps_is_told_and_keeps_what_was_learned(tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(Validator, "validate", fail)
    with pytest.raises(TrainingError, match=r"memory ran out\. The checkpoint of step 2 is kept"):
        RecordedTraining(tmp_path, choices=SMALL | {"validation.share": 0.2}, steps=10).run()
    assert load_model(tmp_path, CPU).info.step == 2
