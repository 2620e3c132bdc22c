"""Checkpoints: all that is needed to resume training, optimiser included."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from affseg.errors import InputError
from affseg.network.devices import CPU
from affseg.network.model import Model, ModelInfo, check_weights, load_model, parse_info
from affseg.network.tensor_files import read_tensors, write_tensors
from affseg.progress import Monitor
from affseg.store.curves import CurvePoint, read_curves
from affseg.store.paths import listing
from affseg.store.project import HoldoutRecord, Project
from affseg.store.records import NewerFormat, Record, parse_record

_WAYS_OUT = "Restore the project from a backup, start training over, or use a new project."


class EarlyStopping(Record):
    """The state of early stopping: how the validation metric has gone since the labels, of this `checksum`, changed."""

    checksum: int = 0
    #: Of the raw voxels that are scored on. None in a checkpoint from before that was recorded.
    raw_checksum: int | None = None
    best: float | None = None
    #: The metric at its last gain of at least `min_change`, and the number of validations since.
    benchmark: float | None = None
    stale: int = 0

    def is_as_good(self, metric: float, noise: float) -> bool:
        """Scores are noisy, and of two models that score alike the one that has learned longer is better."""
        return self.best is None or metric >= self.best - noise

    def after(self, metric: float, min_change: float) -> "EarlyStopping":
        is_gain = self.benchmark is None or metric > self.benchmark + min_change
        return EarlyStopping(
            checksum=self.checksum,
            raw_checksum=self.raw_checksum,
            best=metric if self.best is None else max(self.best, metric),
            benchmark=metric if is_gain else self.benchmark,
            stale=0 if is_gain else self.stale + 1,
        )


@dataclass(frozen=True)
class Checkpoint:
    info: ModelInfo
    seconds: float
    early_stopping: EarlyStopping
    tensors: dict[str, Tensor]
    #: The marks of classes that these weights have learned, and those that they have not.
    class_cells: HoldoutRecord | None = None
    #: Likewise, of the dots.
    dot_cells: HoldoutRecord | None = None


class _Metadata(Record):
    """What a checkpoint's file holds beside its `model` and its tensors."""

    seconds: float
    standing: EarlyStopping
    class_cells: HoldoutRecord | None = None
    dot_cells: HoldoutRecord | None = None


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    metadata = {
        "model": checkpoint.info.model_dump(mode="json"),
        "seconds": checkpoint.seconds,
        "standing": checkpoint.early_stopping.model_dump(),
        "class_cells": checkpoint.class_cells and checkpoint.class_cells.model_dump(),
    }
    if checkpoint.dot_cells:
        metadata["dot_cells"] = checkpoint.dot_cells.model_dump()
    write_tensors(folder / _file_name(checkpoint), checkpoint.tensors, metadata)
    for old in _newest_first(folder)[checkpoint.info.settings.training.keep_checkpoints :]:
        # Windows refuses while another program reads it, and then it goes with the next.
        with contextlib.suppress(OSError):
            old.unlink()


def last_checkpoint(folder: Path, monitor: Monitor) -> Checkpoint | None:
    """The newest checkpoint that can be read, if there are any. Damaged ones after it are set aside."""
    checkpoint, damaged = _newest_readable(folder)
    if checkpoint:
        _set_aside(damaged, _file_name(checkpoint), monitor)
    elif damaged:
        raise InputError(f"No checkpoint in {folder} can be used: they are damaged. {_WAYS_OUT}")
    return checkpoint


def checkpoint_to_resume(project: Project, monitor: Monitor) -> Checkpoint | None:
    """The last checkpoint, or failing that the project's model. None if it has never been trained."""
    checkpoint, damaged = _newest_readable(project.checkpoints)
    model = read_best_model(project)
    curve = read_curves(project.curves_path)
    if checkpoint:
        source = _file_name(checkpoint)
    elif model:
        checkpoint = _without_optimiser(model, curve)
        source = f"the saved model, of step {model.info.step}"
    elif damaged or project.model_path.exists():
        raise InputError(f"The model and the checkpoints of {project.folder} are all damaged or missing. {_WAYS_OUT}")
    else:
        return None
    if damaged:
        _set_aside(damaged, source, monitor)
    elif not _newest_first(project.checkpoints):
        monitor.notice(f"The checkpoints are missing, so training resumes from {source}.")
    elif curve and curve[-1].step > checkpoint.info.step:
        reached = curve[-1].step
        monitor.notice(
            f"Training had reached step {reached}, of which there is no checkpoint. It resumes from {source}."
        )
    return checkpoint


def read_best_model(project: Project) -> Model | None:
    """The project's saved model, on the CPU. None if it is missing or damaged."""
    try:
        return load_model(project.model_path, CPU, allow_pretrained=True)
    except NewerFormat:
        raise
    except InputError:
        return None


def join_parts(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors of a checkpoint: those of the `network`, of its EMA (`averaged`), any anchor and the optimiser."""
    return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def part_of(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.partition(".")[0] == part}


def _newest_readable(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that can be read, and the files of the damaged ones after it."""
    damaged: list[Path] = []
    for path in _newest_first(folder):
        try:
            return _read(path), damaged
        except NewerFormat:
            raise
        except InputError:
            damaged.append(path)
    return None, damaged


def _without_optimiser(model: Model, curve: Sequence[CurvePoint]) -> Checkpoint:
    weights = model.network.state_dict()
    seconds = max((point.seconds for point in curve if point.step <= model.info.step), default=0.0)
    return Checkpoint(model.info, seconds, EarlyStopping(), join_parts({"network": weights, "averaged": weights}))


def _file_name(checkpoint: Checkpoint) -> str:
    return f"step-{checkpoint.info.step:08d}.safetensors"


def _set_aside(damaged: Sequence[Path], instead: str, monitor: Monitor) -> None:
    if damaged:
        names = listing([path.name for path in damaged])
        subject = f"The checkpoints {names} are" if len(damaged) > 1 else f"The checkpoint {names} is"
        monitor.notice(f"{subject} damaged, so training resumes from {instead}.")
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))


def _read(path: Path) -> Checkpoint:
    tensors, facts = read_tensors(path, lambda facts: parse_info(facts.get("model"), path))
    info = parse_info(facts.pop("model"), path)
    metadata = parse_record(facts, path, _Metadata)
    for part in ("network", "averaged"):
        check_weights(part_of(tensors, part), info, path)
    if anchor := part_of(tensors, "anchor"):
        check_weights(part_of(anchor, "start"), info, path)
    return Checkpoint(info, metadata.seconds, metadata.standing, tensors, metadata.class_cells, metadata.dot_cells)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-{'[0-9]' * 8}.safetensors"), reverse=True)
