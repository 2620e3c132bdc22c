"""Training a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from affseg.api.arguments import LOGGING, PathLike, SettingsLike, choices_of, listed, path_of, path_or_none
from affseg.pipelines.open_pairs import gather_data, reading_options
from affseg.settings.choices import parse_choices
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget

if TYPE_CHECKING:
    from affseg.network.model import Model


def train(
    project: PathLike,
    raw: Any = None,
    labels: Any = None,
    *,
    mask: Any = None,
    sparse: bool = False,
    val_raw: Any = None,
    val_labels: Any = None,
    val_mask: Any = None,
    seconds: float | None = None,
    steps: int | None = None,
    start: PathLike | None = None,
    settings: SettingsLike = None,
    seed: int | None = None,
    device: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Model:
    """Train in the folder `project`, going on from its last checkpoint if it has one, and return the best model.

    Give lists for several images. Without `seconds` or `steps`, training ends when it stops improving.
    A new network begins with the weights of `start`, a project or a model file; or else with the project's pretraining.
    """
    from affseg.pipelines.train import TrainingRequest, train_project

    budget, folder = Budget(seconds, steps), Project(path_of(project, "project"))
    choices = parse_choices(folder.manifest.choices) | choices_of(settings)
    choices |= {} if seed is None else parse_choices({"training.seed": seed})
    data = gather_data(
        folder,
        (listed(raw), listed(labels), listed(mask)),
        (listed(val_raw), listed(val_labels), listed(val_mask)),
        sparse=sparse,
        options=reading_options(axes, voxel_size, channels),
        monitor=LOGGING,
    )
    request = TrainingRequest(data, choices, budget, device, check_labels=True, start=path_or_none(start, "start"))
    return train_project(folder, request, TrainingControl(), LOGGING.report)
