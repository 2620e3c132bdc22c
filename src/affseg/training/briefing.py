"""How the other processes of a team come by the writer's trainer, and then keep in step with it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from affseg.annotation.classes import ClassLabels
from affseg.annotation.pair import Pair
from affseg.network.model import Model, ModelInfo
from affseg.progress import UNWATCHED
from affseg.store.project import HeldBackRecord, Project
from affseg.training.material import Material, Surveys
from affseg.training.team import Team
from affseg.training.trainer import Trainer


@dataclass(frozen=True)
class _Briefing:
    info: ModelInfo
    steps: int
    state: dict[str, Tensor]
    held_back: HeldBackRecord
    class_cells: HeldBackRecord | None


def brief_team(team: Team, trainer: Trainer, material: Material) -> None:
    """For the writer, before its first step."""
    state = {name: tensor.cpu() for name, tensor in trainer.state().items()}
    team.share(_Briefing(trainer.info, trainer.steps, state, material.held_back, material.class_cells))


def follow_writer(team: Team, project: Project, pairs: Sequence[Pair], device: torch.device) -> Model:
    """For each of the others, which neither score nor write. Returns the last model."""
    briefing: _Briefing = team.share()
    material = Material(Surveys(pairs, (), UNWATCHED), briefing.info.settings, briefing.held_back, (), UNWATCHED)
    material.add_classes(ClassLabels(project), briefing.class_cells)
    with contextlib.closing(Trainer(briefing.info, material.sampler, device, UNWATCHED, team)) as trainer:
        trainer.restore(briefing.state, briefing.steps)
        trainer.teach_classes(material.classes)
        trainer.follow()
        return trainer.freeze()
