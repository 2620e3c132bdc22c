"""Comparing a project's runs of training, the current one and those in `earlier/`, on the same objects. Loads torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from affseg.errors import InputError
from affseg.inference.own_model import normalised_for
from affseg.network.devices import CPU
from affseg.network.model import Model, load_model
from affseg.pipelines.datatypes import Run
from affseg.pipelines.devices import choose_device
from affseg.pipelines.project import open_pair
from affseg.progress import Monitor
from affseg.settings.choices import FIELDS
from affseg.store.curves import read_curves
from affseg.store.project import Project, read_split
from affseg.training.training_set import Surveys, TrainingSet
from affseg.training.validation import Validator, metric_of


def compare_runs(project: Project, device: str | None, monitor: Monitor) -> Iterator[tuple[Run, ...]]:
    """Yield the runs, the oldest first: at once, and again as each one gets its scores.

    All are scored on what the project last held back, with its labels as they are now, and each with its own watershed.
    """
    models: dict[Path, Model] = {}
    for folder in (*project.archived_trainings(), project.folder):
        # A run whose model is damaged can be neither scored nor used.
        with contextlib.suppress(InputError):
            models[folder] = load_model(folder / project.model_path.name, CPU)
    runs = sorted((_read_run(project, *item) for item in models.items()), key=lambda run: run.saved_at)
    yield tuple(runs)
    manifest = project.manifest
    if not (runs and manifest.training and (manifest.validation or (manifest.held_back and manifest.held_back.held))):
        return
    training, validation = ([open_pair(project, r) for r in part] for part in (manifest.training, manifest.validation))
    surveys = Surveys(training, validation, monitor, project.general_path)
    settings = max(runs, key=lambda run: bool(run.settings.validation.share)).settings
    pieces = TrainingSet(surveys, settings, manifest.held_back, (), monitor).validator.pieces
    for number, run in reversed(list(enumerate(runs))) if pieces else ():
        monitor.progress("Scoring the runs", len(runs) - 1 - number, len(runs))
        model = models[run.folder].adjusted({}, choose_device(device))
        if model.info.reads(training[0].raw):
            raws = {piece.pair: normalised_for(model, piece.pair.raw) for piece in pieces}
            # With every setting counted as chosen, none is tuned.
            validator = Validator([replace(p, raw=raws[p.pair]) for p in pieces], surveys.facts, FIELDS, monitor)
            scores = validator.validate(model).scores
            metric = metric_of(scores, objects_fill=surveys.facts.objects_fill)
            runs[number] = replace(run, scores=scores, metric=metric, noise=validator.noise)
            yield tuple(runs)


def _read_run(project: Project, folder: Path, model: Model) -> Run:
    is_current, info = folder == project.folder, model.info
    start = "the general model" if info.started_from_general else "another model" if info.started_from else "nothing"
    split = project.split if is_current else read_split(folder)
    return Run(
        folder=folder,
        is_current=is_current,
        saved_at=(folder / project.model_path.name).stat().st_mtime,
        settings=info.settings,
        step=info.step,
        start=start,
        points=tuple(read_curves(folder / project.curves_path.name)),
        is_fair=bool(project.manifest.validation) or (split is not None and split.leaves_unseen(project.split)),
    )
