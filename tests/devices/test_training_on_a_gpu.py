"""What training does for a GPU's sake, with the CPU in its place."""

import math
import threading
import time

import pytest
import torch
from torch.overrides import TorchFunctionMode
from training.builders import RecordedTraining, dense, image_of, same_tensors, trainer_of
from training.projects import pretrained

from affseg.inference.own_model import OwnModel, predictor_for
from affseg.network import device_lock
from affseg.network.device_lock import exclusive, released
from affseg.network.devices import CPU, release_gpu_memory
from affseg.network.model import Model, load_model
from affseg.pipelines.datatypes import View
from affseg.progress import NO_MONITOR, Cancelled, CancelToken, Monitor
from affseg.session.model import ModelSource
from affseg.session.preview import Previewed, PreviewWorker
from affseg.training.events import Paused, Stepped

from helpers import cells

MPS = torch.device("mps")


@pytest.fixture
def like_apples_gpu(monkeypatch):
    monkeypatch.setattr(device_lock, "_SINGLE_THREADED", ("cpu",))


class Convolutions(TorchFunctionMode):
    """For each of this thread's, whether it had the device to itself."""

    def __init__(self):
        super().__init__()
        self.were_alone = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.conv2d:
            self.were_alone.append(device_lock._LOCK.is_mine)
        return function(*args, **(kwargs or {}))


def half_trainer(monkeypatch, dtype, notices):
    monkeypatch.setattr("affseg.training.trainer.fast_dtype", lambda device: dtype)
    choices = {"training.mixed_precision": True, "training.patch": (48, 48)}
    return trainer_of(dense(), choices, monitor=Monitor(notices.append))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_in_backward", [False, True])
def test_nan_in_half_precision_goes_on_in_float32_and_says_so(monkeypatch, dtype, is_in_backward):
    def spoil(layer, inputs, output):
        if output.dtype != dtype:
            return output
        output.register_hook(lambda gradient: gradient * math.nan)
        return output if is_in_backward else output * math.nan

    notices = []
    trainer, plain = half_trainer(monkeypatch, dtype, notices), trainer_of(dense(), {"training.patch": (48, 48)})
    trainer.network.boundary_head.register_forward_hook(spoil)
    assert [trainer.step(), trainer.step()] == [plain.step(), plain.step()]
    assert same_tensors(trainer.state(), plain.state())
    assert not trainer.freeze().settings.training.mixed_precision
    assert ["continues in float32" in notice.text for notice in notices] == [True]


def test_an_overflow_of_the_scaled_loss_keeps_float16_and_loses_no_step(monkeypatch):
    notices = []
    trainer = half_trainer(monkeypatch, torch.float16, notices)
    trainer._scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28)
    before = trainer.network.stem.weight.clone()
    trainer.step()
    assert 1 < trainer._scaler.get_scale() < 2**28
    assert not torch.equal(trainer.network.stem.weight, before)
    assert not trainer.has_exploded()
    assert not notices


def test_precision_is_not_blamed_for_nan_that_float32_gives_too(monkeypatch):
    notices = []
    trainer = half_trainer(monkeypatch, torch.bfloat16, notices)
    trainer.network.stem.weight.data.fill_(math.nan)
    assert trainer.step().isnan()
    assert trainer.settings.training.mixed_precision
    assert not notices


def test_a_thread_that_waits_for_the_apple_gpu_gets_it_between_two_steps():
    order = []

    def preview():
        with exclusive(MPS), exclusive(MPS):
            order.append("preview")

    with exclusive(MPS):
        (thread := threading.Thread(target=preview)).start()
        while not (device_lock._LOCK._next_in_line.locked() or order):
            time.sleep(0.001)
        order.append("step")
        with released():
            pass
        order.append("next step")
    thread.join()
    assert order == ["step", "preview", "next step"]


def test_training_pretraining_and_predicting_each_have_the_apple_gpu_to_themselves(like_apples_gpu, tmp_path):
    image = image_of(cells().raw)
    with Convolutions() as convolutions:
        training = RecordedTraining(tmp_path / "trained", choices={"validation.interval": 2}, steps=4)
        training.control.snapshot()
        model = training.run().model
        pretrained(tmp_path / "pretrained", [image])
        predictor_for(model, image, NO_MONITOR).predict(image.box, 0)
    assert set(convolutions.were_alone) == {True}


@pytest.mark.parametrize("is_paused", [False, True])
def test_other_threads_get_the_apple_gpu_while_training_runs_or_is_paused(like_apples_gpu, tmp_path, is_paused):
    training, frozen = RecordedTraining(tmp_path, steps=10**6), []
    training.control.paused = is_paused

    def freeze_and_stop():
        frozen.append(training.control.live.freeze())
        training.control.stop()

    thread = threading.Thread(target=freeze_and_stop)
    cue = Paused if is_paused else Stepped
    training.run(lambda event: isinstance(event, cue) and thread.ident is None and thread.start())
    thread.join()
    assert frozen[0].info.step <= training.model.info.step < 10**6


def test_memory_is_handed_back_at_a_pause_and_after_the_data_at_the_end(monkeypatch, tmp_path):
    training, trainers, objectives_left = RecordedTraining(tmp_path, steps=2), [], []
    monkeypatch.setattr(
        "affseg.training.loop.release_gpu_memory",
        lambda device: objectives_left.append(len(next(filter(None, trainers)).objectives)),
    )
    training.control.pause()

    def react(event):
        trainers.append(training.control.live)
        if isinstance(event, Paused):
            training.control.resume()

    training.run(react)
    assert objectives_left == [1, 0]


def test_each_kind_of_gpu_is_told_to_empty_its_cache(monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: threading.Lock())
    for kind in ("cuda", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "empty_cache", lambda kind=kind: emptied.append(kind))
    for name in ("cpu", "cuda:1", "mps"):
        release_gpu_memory(torch.device(name))
    assert emptied == ["cuda", "mps"]


@pytest.mark.parametrize(("device", "training_goes_on"), [("cpu", False), ("meta", True)])
def test_only_a_preview_on_the_cpu_makes_training_wait(trained, monkeypatch, device, training_goes_on):
    model, image, seen = load_model(trained, CPU), image_of(cells().raw), []
    elsewhere = OwnModel(Model(model.info, model.network.state_dict(), torch.device(device)))
    preview, token = PreviewWorker(), CancelToken()
    preview.source = ModelSource(elsewhere)

    def get_predictor(*_):
        seen.append(preview.may_step.is_set())
        return predictor_for(model, image, NO_MONITOR)

    monkeypatch.setattr(ModelSource, "get", lambda _: elsewhere)
    monkeypatch.setattr(elsewhere, "get_predictor", get_predictor)
    preview.may_step = threading.Event()
    preview.may_step.set()
    preview.look_at(View(image, 0, image.box))
    with pytest.raises(Cancelled):
        preview.run(Monitor(lambda event: isinstance(event, Previewed) and token.cancel(), token))
    assert seen == [training_goes_on]
