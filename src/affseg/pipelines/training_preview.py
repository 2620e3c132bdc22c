"""What training would make of the data, without training: the label check, its plan and its speed. Loads torch.

`trained` are the settings of the project's network, if it has one that training would resume.
"""

import contextlib
import functools
import time

import numpy as np
import torch

from affseg.annotation import checks
from affseg.errors import NoObjectsError
from affseg.geometry import Box, with_z
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU, release_gpu_memory, short_name, synchronize
from affseg.network.model import ModelInfo
from affseg.network.unet import count_parameters
from affseg.pipelines.datatypes import LabelCheck, LabelledPlane, StepTime, TrainingData, TrainingPlan, TrainingRequest
from affseg.pipelines.devices import choose_device
from affseg.pipelines.models import ModelWord, model_word
from affseg.progress import Monitor
from affseg.settings import layout
from affseg.settings.choices import apply
from affseg.settings.defaults import DataFacts, StepTimes, choose_settings, resume_settings
from affseg.settings.fine_tuning import general_choices, suits_general
from affseg.settings.schema import Settings
from affseg.store.image import Image
from affseg.store.project import Project
from affseg.training.device_trial import step_times_for
from affseg.training.objectives import Batches
from affseg.training.pretraining.loop import assumed_facts, raw_sampler
from affseg.training.sampler import Sampler
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

_AUGMENTED_COPIES = 8
_MAX_SHOWN_PATCH = (32, 192, 192)
_MAX_SURROUNDINGS = 1024
#: Steps are timed until there are this many, or they have taken this long.
_TIMED_STEPS, _TIMED_SECONDS = 16, 1.0
#: A step that needs more of the computer's own memory is not tried, since a slip in a form could use it all up.
_MAX_TIMED_BYTES = 2**29


def check_labels(project: Project, request: TrainingRequest, trained: Settings | None, monitor: Monitor) -> LabelCheck:
    """Raises an `InputError` for labels that cannot be trained on at all."""
    data = request.data
    surveys = Surveys(data.training, data.validation, monitor.quiet(), project.general_path)
    settings, times = _settings(surveys.facts, request, trained)
    findings = tuple(checks.check_labels(surveys.training, surveys.facts, settings, monitor))
    parameters = count_parameters(settings, data.training[0].raw.channels)
    return LabelCheck(surveys.facts, settings, parameters, findings, times)


class Planner:
    """Tries settings on the training data, which it reads once. While no object is labelled, it takes `image`."""

    def __init__(self, project: Project, data: TrainingData, image: Image, monitor: Monitor) -> None:
        self._surveys: Surveys | None = None
        with contextlib.suppress(NoObjectsError):
            if data.training:
                self._surveys = Surveys(data.training, (), monitor.quiet(), project.general_path)
        self._image = data.training[0].raw if self._surveys else image
        self._facts = self._surveys.facts if self._surveys else assumed_facts([image], Settings())
        self._sampler = functools.lru_cache(maxsize=1)(self._make_sampler)

    def plan(self, request: TrainingRequest, trained: Settings | None, seed: int) -> TrainingPlan:
        """The settings that training would use, with the patch that `seed` draws."""
        settings, _ = _settings(self._facts, request, trained)
        sampler = self._sampler(settings.data.percentiles)
        shown = tuple(map(min, settings.training.patch, _MAX_SHOWN_PATCH[-settings.ndim :]))
        number, sample, patch = sampler.choose(np.random.default_rng(seed), shown, shown)
        side = round(1.15 * max(*layout.field_of_view(settings.network)[-2:], *settings.training.patch[-2:]))
        whole = sampler.cache.pairs[number].raw.box
        shape = with_z((min(side, _MAX_SURROUNDINGS),) * 2, len(whole.shape), 1)
        surroundings = Box.around(patch.centre, shape).moved_into(whole) & whole

        augmenter = Batches(sampler, apply(settings, {"training.patch": shown}), CPU).augmenter
        margin = [(crop - size) // 2 for crop, size in zip(augmenter.crop, shown, strict=True)]
        crops = [(number, sample, patch.grow(with_z(margin, len(whole.shape), 0)))] * _AUGMENTED_COPIES
        raw, codes = map(torch.from_numpy, sampler.cache.read_all(crops))
        raw, codes = raw.view(len(raw), -1, *augmenter.crop), codes.view(-1, *augmenter.crop)
        raw, codes = augmenter(raw, codes, np.random.default_rng(seed))
        return TrainingPlan(
            settings=settings,
            channels=self._image.channels,
            parameters=count_parameters(settings, self._image.channels),
            has_labels=self._surveys is not None,
            surroundings=_middle_plane(*sampler.cache.read(number, sample, surroundings)),
            patch=_middle_plane(*sampler.cache.read(number, sample, patch)),
            augmented=tuple(map(_middle_plane, raw.numpy(), codes.numpy())),
        )

    def time_step(self, settings: Settings, device_name: str | None, monitor: Monitor) -> StepTime:
        """Train a throwaway network for a moment."""
        device = choose_device(device_name)
        if device.type != "cuda" and layout.least_step_bytes(settings) > _MAX_TIMED_BYTES:
            return StepTime(None, short_name(device))
        info, sampler = ModelInfo.of(settings, self._image), self._sampler(settings.data.percentiles)
        with exclusive(device), contextlib.closing(Trainer(info, sampler, device, monitor.quiet())) as trainer:
            # The first step chooses kernels.
            trainer.step()
            synchronize(device)
            start, seconds = time.perf_counter(), 0.0
            while trainer.steps <= _TIMED_STEPS and seconds < _TIMED_SECONDS:
                monitor.check()
                trainer.step()
                synchronize(device)
                seconds = time.perf_counter() - start
        release_gpu_memory(device)
        return StepTime(seconds / (trainer.steps - 1), short_name(device))

    def _make_sampler(self, percentiles: tuple[float, float]) -> Sampler:
        settings = apply(Settings(), {"data.percentiles": percentiles, "validation.share": 0})
        if self._surveys:
            return TrainingSet(self._surveys, settings, None, (), Monitor()).sampler
        return raw_sampler([self._image], settings, Monitor())


def _middle_plane(raw: np.ndarray, codes: np.ndarray) -> LabelledPlane:
    if codes.ndim == 2:
        return LabelledPlane(raw, codes)
    return LabelledPlane(raw[:, len(codes) // 2], codes[len(codes) // 2])


def _settings(
    facts: DataFacts, request: TrainingRequest, trained: Settings | None
) -> tuple[Settings, StepTimes | None]:
    if trained:
        return resume_settings(trained, facts, request.choices), None
    choices = request.choices
    if model_word(request.start) is ModelWord.GENERAL or (not request.start and suits_general(facts, choices)):
        choices = general_choices(facts, choices)
    times = step_times_for(facts, choices, choose_device(request.device), request.budget)
    return choose_settings(facts, choices, times=times, seconds=request.budget.seconds), times
