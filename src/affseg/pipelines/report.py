"""Gathering the contents of the HTML report, and writing it. Loads torch."""

import contextlib
from dataclasses import replace
from pathlib import Path

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.object_matches import ObjectMatches
from affseg.analysis.measuring.tables import MeasurementTable
from affseg.analysis.report.contents import CheckedCount, ReportContents, TrainingHistory
from affseg.analysis.report.page import write_report
from affseg.errors import InputError
from affseg.inference.result import MODEL
from affseg.network.devices import CPU
from affseg.network.model import Model, ModelInfo, load_model
from affseg.network.transfer import weights_fingerprint
from affseg.pipelines.project import loaded_model_backups, open_pair
from affseg.settings.schema import Settings
from affseg.store.curves import read_curves
from affseg.store.project import Project


def report_on(
    table: MeasurementTable,
    matches: ObjectMatches | None,
    project: Project,
    trained: Settings | None,
    path: Path,
    checked_count: CheckedCount | None = None,
) -> None:
    """Write the report on `table` to `path`. `trained` are the settings of the project's own network."""
    contents = ReportContents(project.folder.name, table, matches=matches, checked_count=checked_count)
    result = table.objects.segmentation if isinstance(table.objects, Corrected) else None
    # The copy that is saved with the result, since the project's model may have learned more since.
    file = result.folder / MODEL if result and result.folder else None
    if result and result.get_predictor and file and file.is_file():
        model = load_model(file, CPU)
        names = _names_of_loaded(project)
        contents = replace(
            contents,
            model=model.info,
            is_resampled=result.get_predictor().is_resampled,
            loaded_as=names.get(_fingerprint(model)),
            fine_tuned_from=names.get(model.info.started_from or ""),
        )
        is_from_elsewhere = contents.loaded_as or model.info.image_diameter
        if not is_from_elsewhere and _is_of_this_training(model.info, file, project, trained):
            contents = replace(contents, training=_training_of(project))
    write_report(contents, path)


def _names_of_loaded(project: Project) -> dict[str, str]:
    """The name of every model of ours that has been loaded into the project, by its fingerprint."""
    names: dict[str, str] = {}
    for folder in (project.folder, *loaded_model_backups(project)):
        # A damaged copy costs the report only that name.
        with contextlib.suppress(InputError):
            holder = Project(folder)
            record = holder.manifest.loaded
            if record and not record.foreign_path:
                names.setdefault(_fingerprint(load_model(holder.loaded_path, CPU, allow_pretrained=True)), record.name)
    return names


def _fingerprint(model: Model) -> str:
    return weights_fingerprint(model.network.state_dict())


def _training_of(project: Project) -> TrainingHistory:
    """The data and curves by the project's record, since the panel may have been turned to other data since."""
    manifest = project.manifest
    pairs, validation = ([open_pair(project, r) for r in part] for part in (manifest.training, manifest.validation))
    return TrainingHistory(pairs, validation, read_curves(project.curves_path))


def _is_of_this_training(model: ModelInfo, file: Path, project: Project, trained: Settings | None) -> bool:
    """False if the model was loaded from elsewhere, or if training has been started over since."""
    is_older = any(file.stat().st_mtime < aside.stat().st_mtime for aside in project.folder.glob("earlier/training*"))
    parts = ("network", "targets", "augment", "training")
    return bool(trained) and not is_older and all(getattr(trained, p) == getattr(model.settings, p) for p in parts)
