"""The Device list, beside NVIDIA cards that are mocked."""

import functools

import pytest
import torch

from affseg.network import device_search
from affseg.pipelines.datatypes import Devices
from affseg.session.model import ModelFile
from affseg.settings.defaults import StepTimes
from affseg.training import device_trial
from affseg.training.events import Started, Stepped

from helpers import cells


@pytest.fixture
def cards(monkeypatch):
    """The trial's error for each card, or None."""
    faults = []

    def trial(device):
        if fault := faults[device.index]:
            raise RuntimeError(fault)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
    monkeypatch.setattr(torch.backends.mps, "is_available", functools.cache(lambda: False))
    monkeypatch.setattr(device_search, "release_gpu_memory", lambda device: None)
    monkeypatch.setattr(device_trial, "train_and_predict", trial)
    monkeypatch.setattr(device_trial, "measure_step_times", lambda device, ndim: StepTimes(ndim, 0.006, 0.007, 0.008))
    return faults


def ready(robot):
    robot.viewer.add_image(cells().raw, name="raw")
    robot.viewer.add_labels(cells().labels.copy(), name="labels")
    robot.wait_until(lambda: robot.heard(Devices))
    choice = robot.ui.train.device
    return choice, [choice.itemText(index) for index in range(choice.count())]


@pytest.mark.parametrize("asked", [None, "cuda"])
def test_a_card_that_fails_is_not_offered_and_training_runs_on_the_cpu(open_robot, cards, asked):
    cards.append("The NVIDIA driver on your system is too old")
    robot = open_robot(device=asked)
    choice, titles = ready(robot)
    assert [title.partition(" (")[0] for title in titles] == ["automatic: CPU", "CPU"]
    assert "too old. Update the NVIDIA driver" in choice.faults.text()
    robot.train_until(lambda: robot.heard(Stepped))
    assert robot.heard(Started)[0].device.startswith("CPU")


def test_the_effort_and_a_loaded_model_follow_the_chosen_device(open_robot, cards, project, monkeypatch):
    def on_device(network, device, ndim):
        asked_for.append(str(device))
        return network

    asked_for = []
    cards.extend(["no kernel image", None])
    robot = open_robot(device="CUDA:1")
    choice, titles = ready(robot)
    assert titles[:2] == ["automatic: A card (cuda:1)", "A card (cuda:1)"]
    assert choice.value == "cuda:1"
    robot.wait_until(lambda: robot.ui.train.effort.value == "thorough")

    session = robot.ui.session
    monkeypatch.setattr("affseg.network.model.on_device", on_device)
    monkeypatch.setattr(session, "look_at", lambda view: None)
    session.model.load(ModelFile(project / "best.safetensors"))
    robot.wait_until(lambda: session.model.is_ready)
    assert str(session.model.source.get().own_model.device) == asked_for[-1] == "cuda:1"
    robot.pick(choice, titles[-1])
    assert str(session.model.source.get().own_model.device) == "cpu"
    robot.wait_until(lambda: robot.ui.train.effort.value == "standard")
