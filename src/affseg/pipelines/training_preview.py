"""What training would make of the labels, without training: the label check, and augmented patches. Loads torch.

`trained` are the settings of the project's network, if it has one that training would resume.
"""

import numpy as np
import torch

from affseg.annotation import checks
from affseg.network.devices import CPU
from affseg.network.unet import count_parameters
from affseg.pipelines.datatypes import AugmentedPatches, LabelCheck, TrainingRequest
from affseg.pipelines.devices import choose_device
from affseg.pipelines.models import ModelWord, model_word
from affseg.progress import Monitor
from affseg.settings.choices import apply
from affseg.settings.defaults import DataFacts, StepTimes, choose_settings, resume_settings
from affseg.settings.fine_tuning import general_choices, suits_general
from affseg.settings.schema import Settings
from affseg.training.device_trial import step_times_for
from affseg.training.objectives import Batches
from affseg.training.training_set import Surveys, TrainingSet

_AUGMENTED_COPIES = 5


def check_labels(request: TrainingRequest, trained: Settings | None, monitor: Monitor) -> LabelCheck:
    """Raises an `InputError` for labels that cannot be trained on at all."""
    data = request.data
    surveys = Surveys(data.training, data.validation, monitor.quiet())
    settings, times = _settings(surveys.facts, request, trained)
    findings = tuple(checks.check_labels(surveys.training, surveys.facts, settings, monitor))
    parameters = count_parameters(settings, data.training[0].raw.channels)
    return LabelCheck(surveys.facts, settings, parameters, findings, times)


def augment_patch(request: TrainingRequest, trained: Settings | None, seed: int, monitor: Monitor) -> AugmentedPatches:
    """The patch that `seed` draws. Of a 3D patch, the middle plane is returned."""
    surveys = Surveys(request.data.training, (), monitor.quiet())
    settings, _ = _settings(surveys.facts, request, trained)
    settings = apply(settings, {"training.batch": 1, "validation.share": 0})
    batches = Batches(TrainingSet(surveys, settings, None, (), monitor).sampler, settings, CPU)
    crop_raw, crop_codes, rng = batches.crops(seed)
    raw, codes = (torch.from_numpy(np.repeat(crop, _AUGMENTED_COPIES, axis=0)) for crop in (crop_raw, crop_codes))
    raw, codes = batches.augmenter(raw, codes, rng)
    sizes = zip(crop_codes.shape[1:], settings.training.patch, strict=True)
    middle = [slice((crop - patch) // 2, (crop + patch) // 2) for crop, patch in sizes]

    def planes(plain: np.ndarray, augmented: torch.Tensor) -> tuple[np.ndarray, ...]:
        patches = (plain[*middle], *augmented.numpy())
        return tuple(patch if patch.ndim == 2 else patch[len(patch) // 2] for patch in patches)

    return AugmentedPatches(planes(crop_raw[0, 0], raw[:, 0]), planes(crop_codes[0], codes))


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
