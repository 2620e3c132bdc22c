"""Which network a training begins with and which weights it starts from, and what the user is told about that."""

from collections.abc import Iterable
from pathlib import Path

import torch

from affseg.errors import InputError
from affseg.network.model import ModelInfo, load_any_model
from affseg.network.transfer import Start, Transfer, layer_of, transfer
from affseg.pipelines.initial_model import starting_point
from affseg.settings.choices import Choices, apply
from affseg.settings.defaults import DataFacts, StepTimes, choose_settings, network_ndim, resume_settings
from affseg.settings.fine_tuning import fine_tuning_choices, with_shape_of
from affseg.store.image import Image
from affseg.store.paths import listing
from affseg.store.project import Project
from affseg.training.device_trial import step_times
from affseg.training.events import Budget


def find_start(project: Project, wanted: Path | None, trained: ModelInfo | None) -> Start | None:
    """The model at `wanted`, or else the project's own starting point. None for a network that is `trained` already."""
    if wanted is None:
        point = None if trained else starting_point(project)
        return _open_start(point.path, point.name) if point else None
    start = _open_start(wanted.expanduser(), str(wanted))
    # The command that began a training, given again, goes on with it.
    is_own = wanted.expanduser().resolve() == project.folder
    if trained and trained.started_from != start.fingerprint and not is_own:
        raise InputError(
            f"{project.folder} has been trained already, and did not start from {wanted}. "
            "Leave that model out to go on; or start training over, or use a new project, to start from it."
        )
    return None if trained else start


def _open_start(path: Path, name: str) -> Start:
    model = load_any_model(path, torch.device("cpu"))
    return Start(name, model.network.state_dict(), model.info)


def times_for(facts: DataFacts, choices: Choices, device: torch.device, budget: Budget) -> StepTimes | None:
    """What the defaults follow. A number of steps gives the CPU's defaults anywhere, so that no clock has a say."""
    return None if budget.steps else step_times(device, network_ndim(facts, choices))


def new_network(
    start: Start | None, raw: Image, facts: DataFacts, choices: Choices, device: torch.device, budget: Budget
) -> ModelInfo:
    """One that suits the data, the device and any time limit, and that the weights of a `start` fit."""
    choices = with_shape_of(start.info.settings, facts, choices) if start and start.info else choices
    times = times_for(facts, choices, device, budget)
    info = ModelInfo.of(choose_settings(facts, choices, times=times, seconds=budget.seconds), raw)
    if start:
        settings, is_whole = info.settings, not _fitted(start, info).fresh
        if is_whole and start.info and not start.info.pretraining and start.info.channels == info.channels:
            inherited = fine_tuning_choices(start.info.settings, settings, facts)
            settings = apply(settings, {key: value for key, value in inherited.items() if key not in choices})
        return info.model_copy(update={"settings": settings, "started_from": start.fingerprint})
    if info.settings.training.freeze_encoder:
        raise InputError(
            "The encoder is to be frozen (training.freeze_encoder), but it has learned nothing yet. "
            "Start from an earlier model or from pretraining, or turn that setting off."
        )
    return info


def continued_network(trained: ModelInfo, raw: Image, facts: DataFacts, choices: Choices) -> ModelInfo:
    """The one that has been `trained`, with the settings that may still change."""
    if not trained.reads(raw):
        raise InputError(
            f"This project's network was trained on {len(trained.voxel_size)}D images with {trained.channels} "
            f"channel(s), but {raw.name} is {raw.describe()}. Start training over, or use a new project."
        )
    info = ModelInfo.of(resume_settings(trained.settings, facts, choices), raw)
    return info.model_copy(update=trained.model_dump(include={"classes", "started_from"}))


def _fitted(start: Start, info: ModelInfo) -> Transfer:
    if not (taken := transfer(start, info)).copied + taken.adapted:
        raise InputError(
            f"None of the weights of {start.name} fits this network. "
            "Leave the network's settings on automatic, so that it takes that model's shape, or start from another."
        )
    return taken


def describe_transfer(start: Start, taken: Transfer) -> str:
    def layers(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(layer_of, names)))

    changed = layers((*taken.adapted, *taken.fresh))
    same = [layer for layer in layers(taken.copied) if layer not in changed]
    lists = {
        "Adapted": layers(taken.adapted),
        "Starting from random weights": layers(taken.fresh),
        "Not used": [layer for layer in layers(taken.unused) if layer not in changed],
    }
    details = "".join(f" {what}: {listing(names, 40)}." for what, names in lists.items() if names)
    return f"Starting from {start.name}: {len(same)} of {len(same) + len(changed)} layers fit as they are.{details}"
