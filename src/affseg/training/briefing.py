"""How the other processes of a team come by the writer's trainer, and then keep in step with it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import ClassLabels
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR
from affseg.store.project import HoldoutRecord, Project
from affseg.training.distributed import ProcessGroup
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet


@dataclass(frozen=True)
class _Briefing:
    info: ModelInfo
    steps: int
    state: dict[str, Tensor]
    held_back: HoldoutRecord
    class_cells: HoldoutRecord | None


def brief_team(process_group: ProcessGroup, trainer: Trainer, training_set: TrainingSet) -> None:
    """For the writer, before its first step."""
    state = {name: tensor.cpu() for name, tensor in trainer.state().items()}
    process_group.share(_Briefing(trainer.info, trainer.steps, state, training_set.held_back, training_set.class_cells))


def follow_writer(process_group: ProcessGroup, project: Project, pairs: Sequence[Pair], device: torch.device) -> Model:
    """For each of the others, which neither score nor write. Returns the last model."""
    briefing: _Briefing = process_group.share()
    training_set = TrainingSet(
        Surveys(pairs, (), NO_MONITOR), briefing.info.settings, briefing.held_back, (), NO_MONITOR
    )
    training_set.add_classes(ClassLabels(project), briefing.class_cells)
    with contextlib.closing(Trainer(briefing.info, training_set.sampler, device, NO_MONITOR, process_group)) as trainer:
        trainer.restore(briefing.state, briefing.steps)
        trainer.teach_classes(training_set.classes)
        trainer.follow()
        return trainer.freeze()
