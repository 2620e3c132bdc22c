"""Which model a new network starts from. Nothing here loads torch."""

from dataclasses import dataclass
from pathlib import Path

from affseg.store.project import Project


@dataclass(frozen=True)
class StartingPoint:
    path: Path
    name: str


def starting_point(project: Project, wanted: Path | None = None) -> StartingPoint | None:
    """The model at `wanted`, or else the one that was loaded into the project, or else the project's pretraining."""
    if wanted:
        return StartingPoint(wanted, model_name(wanted))
    if (loaded := project.manifest.loaded) and loaded.is_start:
        return StartingPoint(project.loaded_path, loaded.name)
    path = project.pretrained_model()
    return StartingPoint(path, "this project's pretraining") if path else None


def model_name(path: Path) -> str:
    """Every project's model has the same file name, so its folder is what tells it from the others."""
    return f"{path.parent.name}/{path.name}" if path.stem == "best" else path.name
