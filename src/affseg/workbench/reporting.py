"""Gathering what a report tells of. Importing this loads torch, so it is imported in the job's thread."""

from dataclasses import replace
from pathlib import Path

import torch

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.judging import Judgement
from affseg.analysis.measuring.tables import Table
from affseg.analysis.report.facts import Facts, Training
from affseg.analysis.report.page import write_report
from affseg.inference.kept import MODEL
from affseg.inference.predict import Predictor
from affseg.network.model import ModelInfo, load_model
from affseg.settings.schema import Settings
from affseg.store.curves import read_curves
from affseg.store.project import Project
from affseg.workbench.data import open_pair


def report_on(
    table: Table, judgement: Judgement | None, project: Project, trained: Settings | None, path: Path
) -> None:
    """`trained` are the settings of the project's own network."""
    facts = Facts(project.folder.name, table, judgement=judgement)
    result = table.objects.segmentation if isinstance(table.objects, Corrected) else None
    # The copy that is kept with the result, since the project's model may have learned more since.
    if result and result.folder and result.source and (kept := result.folder / MODEL).is_file():
        model = load_model(kept, torch.device("cpu")).info
        facts = replace(facts, model=model, is_resampled=not isinstance(result.source(), Predictor))
        if _is_of_this_training(model, kept, project, trained):
            facts = replace(facts, training=_training_of(project))
    write_report(facts, path)


def _training_of(project: Project) -> Training:
    """By the project's record, since the panel may have been turned to other data since."""
    manifest = project.manifest
    pairs, validation = ([open_pair(project, r) for r in part] for part in (manifest.training, manifest.validation))
    return Training(pairs, validation, read_curves(project.curves_path))


def _is_of_this_training(model: ModelInfo, kept: Path, project: Project, trained: Settings | None) -> bool:
    """Not if the model was loaded from elsewhere, or if training has been started over since."""
    is_older = any(kept.stat().st_mtime < aside.stat().st_mtime for aside in project.folder.glob("earlier/training*"))
    parts = ("network", "targets", "augment", "training")
    return bool(trained) and not is_older and all(getattr(trained, p) == getattr(model.settings, p) for p in parts)
