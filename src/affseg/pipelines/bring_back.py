"""Adopting the network that was trained in a packed copy of a project, without touching the labels. Loads torch."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from affseg.annotation.dots import DotLabels
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.pack import copy_parts, known_boxes
from affseg.pipelines.project import open_pair, record_data, training_lock
from affseg.progress import Monitor
from affseg.settings.choices import Choices, parse_choices, watershed_choices
from affseg.store.atomic import scratch_beside
from affseg.store.locking import holder_of
from affseg.store.project import HoldoutRecord, Project, is_project
from affseg.training.checkpoints import last_checkpoint


def bring_back(project: Project, data: TrainingData, choices: Choices, folder: Path, monitor: Monitor) -> int:
    """Adopt the network of the copy in `folder`, and return its step. The project's own is archived, not deleted."""
    copy = _trained_copy(project, folder)
    numbers = _match(copy, data.training, monitor)
    if not numbers:
        raise InputError(
            f"{folder} was trained on other images than this project's. Choose the folder that was packed from this "
            "project, or use 'Load a model...' to segment with that model."
        )
    # A snapshot knows its image by number.
    is_renumbered = any(there != here for there, here in numbers.items())
    parts = [part for part in copy.training_parts if not (is_renumbered and part == copy.snapshots)]
    theirs = parse_choices(copy.manifest.choices)
    for_training = {key: value for key, value in theirs.items() if key not in watershed_choices(theirs)}
    with training_lock(project), scratch_beside(project.model_path) as scratch:
        arrived = Project(scratch)
        copy_parts(copy, arrived, *parts)
        # A transfer that was cut short must be found before anything is replaced.
        step = load_model(arrived.model_path, CPU).info.step
        last_checkpoint(arrived.checkpoints, monitor)
        record_data(project, data, monitor)
        monitor.check()
        project.archive_training()
        held_back = _renumbered(copy.manifest.held_back, numbers)
        project.update(choices=for_training | watershed_choices(choices), held_back=held_back)
        project.adopt_training(arrived)
        project.forget_loaded()
    return step


def _trained_copy(project: Project, folder: Path) -> Project:
    if not is_project(folder) or folder.resolve() == project.folder:
        raise InputError(f"{folder} is not a copy of this project. Choose the packed folder, after it was trained.")
    copy = Project(folder)
    copy.check_parts()
    if trainer := holder_of(copy.training_lock):
        raise InputError(f"{folder} is still being trained, by {trainer}. Wait for that to end, or stop it.")
    own = project.model_path
    if not copy.model_path.is_file() or (own.is_file() and own.read_bytes() == copy.model_path.read_bytes()):
        raise InputError(
            f"{folder} has no model that this project lacks. Train it with 'affseg train', "
            "and copy the whole folder back from the server."
        )
    load_model(copy.model_path, CPU)
    return copy


def _match(copy: Project, ours: Sequence[Pair], monitor: Monitor) -> dict[int, int]:
    """For the number of each pair of `copy`, that of ours with the same image. Names and order may have changed."""
    numbers: dict[int, int] = {}
    for there, record in enumerate(copy.manifest.training):
        pair = open_pair(copy, record)
        dotted = DotLabels(copy).on(pair)
        places = itertools.chain(known_boxes(pair, monitor.quiet()), dotted.marked_boxes() if dotted else ())
        sample, box = next(places, (0, None))
        if box is None:
            continue
        raw = pair.raw
        voxels = raw.read(box, sample)
        for here in (n for n in range(len(ours)) if n not in numbers.values()):
            own = ours[here].raw
            is_alike = (own.samples, own.channels, own.shape) == (raw.samples, raw.channels, raw.shape)
            if is_alike and np.array_equal(own.read(box, sample), voxels, equal_nan=True):
                numbers[there] = here
                break
    return numbers


def _renumbered(record: HoldoutRecord | None, numbers: dict[int, int]) -> HoldoutRecord | None:
    if record is None:
        return None
    held, trained = (
        tuple((numbers[pair], *place) for pair, *place in cells if pair in numbers)
        for cells in (record.held, record.trained)
    )
    return HoldoutRecord(cell=record.cell, held=held, trained=trained)
