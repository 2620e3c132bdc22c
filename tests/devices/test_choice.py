"""Which device is used, with GPUs that are mocked, and the defaults that follow from its speed."""

import functools
import math

import numpy as np
import pytest
import torch
from training.builders import dense, image_of, training_set_of

import affseg
from affseg.errors import InputError
from affseg.inference.own_model import NetworkPredictor
from affseg.network import device_search, unet
from affseg.network.device_search import cpu_build_advice, find_device, worker_device
from affseg.network.devices import CPU
from affseg.pipelines import train
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.defaults import StepTimes, default_effort
from affseg.training import device_trial, distributed
from affseg.training.events import Budget

from helpers import TINY, cells

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver."
OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be late."
CARD = torch.device("cuda:0")


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device_search, "release_gpu_memory", lambda device: None)


@pytest.fixture
def broken_card(monkeypatch):
    """torch counts it, and fails on first touching it."""

    def initialise():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", initialise)
    monkeypatch.setattr(torch.backends.mps, "is_available", functools.cache(lambda: False))


def failing(faults, tried=None):
    def trial(device):
        if tried is not None:
            tried.append(str(device))
        if str(device) in faults:
            raise RuntimeError(faults[str(device)])

    return trial


def test_the_first_card_is_the_default_and_one_that_is_not_there_is_an_error(two_cards):
    tried = []
    trial = failing({}, tried)
    chosen = [str(find_device(name, trial, NO_MONITOR)) for name in (None, "cuda", "CUDA:1", "cpu")]
    assert (chosen, tried) == (["cuda:0", "cuda:0", "cuda:1", "cpu"], ["cuda:0", "cuda:1"])
    with pytest.raises(InputError, match="no device 'cuda:2' here\\. Choose from: cuda:0, cuda:1"):
        find_device("cuda:2", trial, NO_MONITOR)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (OLD_DRIVER, "too old (found version 12020). Update the NVIDIA driver"),
        (OLD_CARD, "execution on the device. This torch was not built for it"),
        ("CUDA out of memory. Tried to allocate 2 MiB", "out of memory. Close other programs"),
    ],
)
def test_a_card_that_fails_is_passed_over_with_the_reason_and_the_fix(two_cards, fault, told):
    notices, trial = [], failing({"cuda:0": fault})
    assert str(find_device(None, trial, Monitor(notices.append))) == "cuda:1"
    assert [told in notice.text for notice in notices] == [True]
    with pytest.raises(InputError, match=r"\(cuda:0\) cannot be used.*--device cpu"):
        find_device("cuda:0", trial, NO_MONITOR)


def test_the_apple_gpu_is_used_only_when_it_is_asked_for_and_works(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", functools.cache(lambda: True))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: None)
    assert [str(find_device(name, failing({}), NO_MONITOR)) for name in (None, "mps")] == ["cpu", "mps"]
    with pytest.raises(InputError, match=r"Border padding mode\. It needs torch 2\.11"):
        find_device("mps", failing({"mps": "MPS: Unsupported Border padding mode"}), NO_MONITOR)


def test_beside_a_broken_card_the_main_job_runs_on_the_cpu(broken_card, tmp_path):
    model = affseg.train(tmp_path / "project", cells().raw, cells().labels, steps=2, settings=TINY)
    assert model.device == worker_device(None) == CPU
    assert affseg.segment(tmp_path / "project", cells().raw).shape == cells().raw.shape
    with pytest.raises(InputError, match=r"The NVIDIA card \(cuda:0\) cannot be used"):
        affseg.segment(model, cells().raw, device="cuda")


@pytest.mark.parametrize("has_card", [False, True])
def test_an_nvidia_card_beside_a_cpu_only_torch_gets_the_fix(monkeypatch, has_card):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("shutil.which", lambda name: name if has_card else None)
    assert ("pytorch.org" in cpu_build_advice()) == has_card


@pytest.mark.parametrize("callers_mode", [torch.no_grad, torch.inference_mode])
def test_the_trial_is_passed_by_a_device_that_works(callers_mode):
    with callers_mode():
        device_trial.train_and_predict(CPU)


@pytest.mark.parametrize(
    ("owner", "operation"),
    [
        (torch.nn.functional, "grid_sample"),
        (torch, "hardshrink"),
        (torch.nn.functional, "conv_transpose3d"),
        (NetworkPredictor, "predict"),
    ],
)
def test_the_trial_finds_an_operation_that_a_device_lacks(monkeypatch, owner, operation):
    def lacking(*args, **options):
        raise NotImplementedError(operation)

    monkeypatch.setattr(owner, operation, lacking)
    with pytest.raises(NotImplementedError, match=operation):
        device_trial.train_and_predict(CPU)


def test_the_trial_finds_nan(monkeypatch):
    monkeypatch.setattr(unet, "_RAW_GAIN", math.nan)
    with pytest.raises(ArithmeticError, match="gave NaN"):
        device_trial.train_and_predict(CPU)


def test_the_trial_finds_a_prediction_that_is_not_the_cpus(monkeypatch):
    outputs = iter((0.2, 0.4))
    monkeypatch.setattr(NetworkPredictor, "_run", lambda self, tile, data, spec, out: out.fill(next(outputs)))
    with pytest.raises(ArithmeticError, match="differs from the CPU's"):
        device_trial.train_and_predict(CPU)


def test_the_cpus_effort_follows_the_time_limit_alone():
    efforts = [default_effort(seconds) for seconds in (None, 24, 25, 299, 300)]
    assert efforts == ["standard", "quick", "standard", "standard", "thorough"]
    assert device_trial.step_times_for(training_set_of(dense())[0].facts, {}, CPU, Budget()) is None


@pytest.mark.parametrize(
    ("milliseconds", "seconds", "effort", "batch"),
    [
        pytest.param((6, 7, 8), 30, "thorough", 16, id="bound by the host"),
        pytest.param((6, 7, 8), 2, "quick", 12, id="hardly any time"),
        pytest.param((6, 12, 24), 30, "standard", 8, id="a small card"),
        pytest.param((6, 12, 24), None, "thorough", 8, id="a small card with time"),
        pytest.param((60, 180, 700), 30, "quick", 3, id="slower than a CPU"),
    ],
)
def test_effort_and_batch_follow_the_measured_step(monkeypatch, milliseconds, seconds, effort, batch):
    times = StepTimes(2, *np.divide(milliseconds, 1000))
    monkeypatch.setattr(device_trial, "measure_step_times", lambda device, ndim: times)
    facts, raw = training_set_of(dense())[0].facts, image_of(cells().raw)

    def settings_on(device, budget):
        return train.new_network(None, raw, facts, {}, device, budget).settings

    timed = settings_on(CARD, Budget(seconds))
    assert (timed.network.effort, timed.training.batch) == (effort, batch)
    assert settings_on(CARD, Budget(steps=100)) == settings_on(CPU, Budget(steps=100))


def test_steps_are_timed_for_both_efforts_and_a_large_batch(monkeypatch):
    stepped = []
    monkeypatch.setattr(device_trial.Trainer, "step", lambda trainer: stepped.append(trainer.settings))
    assert device_trial.measure_step_times.__wrapped__(CPU, 3).ndim == 3
    kinds = {(settings.ndim, settings.network.effort, settings.training.batch) for settings in stepped}
    assert kinds == {(3, "standard", 2), (3, "thorough", 2), (3, "thorough", 8)}


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_a_team_takes_a_card_each_and_does_without_nccl(two_cards, monkeypatch, has_nccl, backend):
    def meet(backend):
        raise ConnectionError(backend)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", meet)
    assert [distributed.own_device(name) for name in (None, "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(ConnectionError, match=f"^{backend}$"), distributed.join_process_group(CARD):
        pass
