"""Trying a device by training and predicting on it, and timing its steps. Both use simulated data."""

import contextlib
import functools
import math
import threading
import time

import numpy as np
import torch

from affseg import simulation
from affseg.annotation.pair import Pair
from affseg.inference.own_model import predictor_for
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU, release_gpu_memory, synchronize
from affseg.network.model import ModelInfo
from affseg.progress import NO_MONITOR
from affseg.settings.choices import FIELDS, Choices
from affseg.settings.defaults import LARGE_BATCH_FACTOR, DataFacts, StepTimes, choose_settings, network_ndim
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.training.events import Budget
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

#: The largest difference from the CPU, for outputs in 0-1. A card convolves float32 with fewer digits than a CPU does.
_TOLERANCE = 0.05
_EVERY_AUGMENTATION = {key: True for key in FIELDS if f"{key}_strength" in FIELDS}
#: Batches are made up to this many at a time, so this many steps always pay for their own.
_TIMED_STEPS = 8
_TIMED_ROUNDS = 3
#: A device that has taken this long over one network is slow enough to be judged by fewer rounds.
_ENOUGH_SECONDS = 1.0
_TIMING = threading.Lock()


# The caller may only be predicting, with gradients off.
@torch.inference_mode(False)
@torch.enable_grad()
def train_and_predict(device: torch.device) -> None:
    """Take a step and predict, in 2D and in 3D. Raises if either fails, or gives what the CPU would not."""
    for ndim in (2, 3):
        with _trainer(device, ndim, _EVERY_AUGMENTATION) as trainer:
            if not math.isfinite(trainer.step()) or trainer.has_exploded():
                raise ArithmeticError("a training step on it gave NaN")
            model = trainer.freeze()
        raw = _pair(ndim).raw
        predictors = [predictor_for(each, raw, NO_MONITOR) for each in (model, model.adjusted({}, CPU))]
        found, expected = (each.predict(raw.box, 0, each.outputs.names).values for each in predictors)
        if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE):
            raise ArithmeticError("its prediction differs from the CPU's")


def step_times_for(facts: DataFacts, choices: Choices, device: torch.device, budget: Budget) -> StepTimes | None:
    """The step times that a GPU's default settings follow, measured once for each.

    None on the CPU, and for a budget in steps, so that no clock has a say in their weights.
    """
    if device.type == "cpu" or budget.steps:
        return None
    with _TIMING:
        return measure_step_times(device, network_ndim(facts, choices))


@functools.cache
def measure_step_times(device: torch.device, ndim: int) -> StepTimes:
    thorough: Choices = {"network.effort": "thorough"}
    batch = choose_settings(_surveys(ndim).facts, thorough).training.batch
    with exclusive(device):
        times = StepTimes(
            ndim,
            standard=_step_seconds(device, ndim, {"network.effort": "standard"}),
            thorough=_step_seconds(device, ndim, thorough),
            large_batch=_step_seconds(device, ndim, thorough | {"training.batch": LARGE_BATCH_FACTOR * batch}),
        )
        release_gpu_memory(device)
    return times


def _step_seconds(device: torch.device, ndim: int, choices: Choices) -> float:
    """The seconds per step of the fastest round, since the first chooses kernels and any may be disturbed."""
    rounds: list[float] = []
    with _trainer(device, ndim, choices) as trainer:
        while len(rounds) < _TIMED_ROUNDS and sum(rounds[1:]) < _ENOUGH_SECONDS:
            start = time.perf_counter()
            for _ in range(_TIMED_STEPS):
                trainer.step()
            synchronize(device)
            rounds.append(time.perf_counter() - start)
    return min(rounds) / _TIMED_STEPS


def _trainer(device: torch.device, ndim: int, choices: Choices) -> contextlib.AbstractContextManager[Trainer]:
    surveys = _surveys(ndim)
    settings = choose_settings(surveys.facts, choices | {"validation.share": 0})
    sampler = TrainingSet(surveys, settings, None, (), NO_MONITOR).sampler
    return contextlib.closing(Trainer(ModelInfo.of(settings, _pair(ndim).raw), sampler, device, NO_MONITOR))


@functools.cache
def _surveys(ndim: int) -> Surveys:
    return Surveys([_pair(ndim)], (), NO_MONITOR)


@functools.cache
def _pair(ndim: int) -> Pair:
    specimen = simulation.epithelium((192, 192)) if ndim == 2 else simulation.nuclei((16, 96, 96))
    raw = as_image(specimen.raw, ImageSpec(axes="zyx"[-ndim:], voxel_size=specimen.frame.voxel_size))
    return Pair(raw, as_labels(specimen.labels, like=raw))
