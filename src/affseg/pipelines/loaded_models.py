"""The copies that a project keeps of the models that were loaded into it."""

import hashlib
from pathlib import Path

from affseg.store.atomic import copy_finished, replacing
from affseg.store.project import Project, is_project

_SPARE = "earlier/loaded-{}"


def keep_spare_of_loaded(project: Project) -> None:
    """Training deletes the loaded model, so it is also kept in `earlier/`, as a project that holds nothing else."""
    record = project.manifest.loaded
    if not (record and (record.foreign_path or project.loaded_path.is_file())):
        return
    content = record.foreign_path.encode(errors="replace") if record.foreign_path else project.loaded_path.read_bytes()
    with replacing(project.folder / _SPARE.format(hashlib.sha256(content).hexdigest()[:12])) as scratch:
        _copy_loaded(project, Project(scratch))


def spares_of_loaded(project: Project) -> list[Path]:
    """The folder of each model that has been loaded into the project, the latest first."""
    folders = filter(is_project, project.folder.glob(_SPARE.format("?" * 12)))
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def restore_loaded(project: Project) -> None:
    """Make the model that was last loaded the project's loaded one again, if training has taken its place."""
    if not project.manifest.loaded and (spares := spares_of_loaded(project)):
        _copy_loaded(Project(spares[0]), project)


def _copy_loaded(source: Project, target: Project) -> None:
    if (record := source.manifest.loaded) and not record.foreign_path:
        # First, so that no record is ever without its model.
        with replacing(target.loaded_path) as scratch:
            copy_finished(source.loaded_path, scratch)
    target.update(loaded=record)
