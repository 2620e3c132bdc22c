"""Pretraining a project on raw data alone, from start to end."""

from collections.abc import Sequence

import numpy as np
import torch

from affseg.errors import InputError
from affseg.network.device_lock import exclusive, released
from affseg.network.devices import describe_device
from affseg.network.model import Model, ModelInfo
from affseg.network.unet import count_parameters
from affseg.pipelines.initial_weights import times_for
from affseg.pipelines.locks import training_lock
from affseg.progress import EventCallback, Monitor
from affseg.settings.choices import Choices, apply
from affseg.settings.defaults import DataFacts, choose_settings, resume_settings
from affseg.settings.schema import Settings
from affseg.store.image import Image
from affseg.store.project import Project
from affseg.training.checkpoints import Checkpoint, checkpoint_to_resume
from affseg.training.control import TrainingControl
from affseg.training.device_choice import choose_device
from affseg.training.events import Budget, Finished, Started
from affseg.training.pretraining import PretrainingRun, raw_sampler
from affseg.training.trainer import Trainer

#: Simulated objects, and the points of an image, are never few.
_MANY_OBJECTS = 10**6


def pretrain_project(
    project: Project,
    raws: Sequence[Image],
    choices: Choices,
    budget: Budget,
    device_name: str | None,
    control: TrainingControl,
    report: EventCallback,
) -> Model:
    """Go on with the project's pretraining, or begin it. Bad input is refused before anything is written."""
    monitor = Monitor(report, control.token)
    device = choose_device(device_name, monitor)
    choices = choices | {"training.freeze_encoder": False}
    with training_lock(project), exclusive(device):
        if project.model_path.exists() or any(project.checkpoints.glob("step-*")):
            raise InputError(
                f"{project.folder} has been trained on labels already, and pretraining comes before that. "
                "Start training over, or use a new project."
            )
        inner = project.pretraining()
        earlier = checkpoint_to_resume(inner, monitor)
        checkpoint = earlier if earlier and _goes_on(earlier, raws[0], choices) else None
        # Another thread may be timing the device, and is waited for.
        with released():
            info = _model_info(raws, choices, checkpoint, device, budget)
        trainer = Trainer(info, raw_sampler(raws, info.settings, monitor), device, monitor)
        project.update()
        inner.update(choices=choices)
        if checkpoint:
            trainer.restore(checkpoint.tensors, checkpoint.info.step)
        elif earlier:
            inner.archive_training()
            monitor.notice("The earlier pretraining was of another kind or on other images, and has been set aside.")
        with (run := PretrainingRun(inner, trainer, checkpoint, budget, monitor)).kept_safe():
            parameters = count_parameters(info.settings, info.channels)
            report(Started(info.settings, describe_device(device), parameters, trainer.steps))
            while not (reason := "Stopped." if control.stopping and trainer.steps else run.end_reason):
                with released():
                    monitor.check()
                run.advance()
            model = run.finish()
    report(Finished(reason, trainer.steps, trainer.steps, model.settings))
    return model


def _goes_on(checkpoint: Checkpoint, raw: Image, choices: Choices) -> bool:
    info = checkpoint.info
    return info.reads(raw) and apply(info.settings, choices).pretrain == info.settings.pretrain


def _model_info(
    raws: Sequence[Image], choices: Choices, checkpoint: Checkpoint | None, device: torch.device, budget: Budget
) -> ModelInfo:
    facts = _assumed_facts(raws, apply(checkpoint.info.settings if checkpoint else Settings(), choices))
    if checkpoint:
        settings = resume_settings(checkpoint.info.settings, facts, choices)
    else:
        # However short the pretraining, its network should suit the training that follows.
        settings = choose_settings(facts, choices, times=times_for(facts, choices, device, budget))
    info = ModelInfo.of(settings, raws[0]).model_copy(update={"pretraining": settings.pretrain.objective})
    if odd := next((raw for raw in raws if not info.reads(raw)), None):
        raise InputError(
            f"{odd.name} is {odd.describe()}, but {raws[0].name} is {raws[0].describe()}. "
            "Pretrain on images with the same dimensions and number of channels."
        )
    return info


def _assumed_facts(raws: Sequence[Image], settings: Settings) -> DataFacts:
    """Without labels, objects are taken to be round and of the size that the user states."""
    first, options = raws[0], settings.pretrain
    size = options.diameter * first.voxel_size[-1] / np.array(first.voxel_size)
    return DataFacts(
        shape=max((raw.shape for raw in raws if len(raw.shape) == len(first.shape)), key=np.prod),
        voxel_size=first.voxel_size,
        calibrated=first.frame.calibrated,
        object_size=tuple(size.tolist()),
        small_object=int(np.prod(size / 3)),
        objects=_MANY_OBJECTS,
        objects_fill=options.objects == "filling",
        single_planes=False,
        median_object=float(np.prod(size) * np.pi / (2 * len(size))),
    )
