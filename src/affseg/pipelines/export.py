"""Writing a model to share: as our own single file, or as a bioimage.io package. Loads torch."""

import contextlib
from pathlib import Path

from affseg.errors import InputError
from affseg.network.devices import CPU
from affseg.network.exchange.package import Package, is_package
from affseg.network.exchange.writing import WRITTEN_FILES, write_package
from affseg.network.model import Model, load_model
from affseg.network.tensor_files import is_own_tensor_file
from affseg.pipelines.models import project_watershed
from affseg.progress import Monitor
from affseg.store.paths import is_hidden
from affseg.store.project import Project, is_project

_FORMATS = {".safetensors": "affseg", ".zip": "bioimageio"}


def export_file(origin: Path, out: Path, asked: str | None, monitor: Monitor, *, overwrite: bool) -> None:
    """Export the project or model file at `origin`, in the format that is `asked` for or that `out` is named like."""
    kind = settle_format(out, asked, origin, overwrite=overwrite)
    export_model(load_model(origin, CPU).adjusted(project_watershed(origin)), out, kind, monitor)


def settle_format(out: Path, asked: str | None, origin: Path, *, overwrite: bool) -> str:
    """The format of `out`. Refuses a suffix that contradicts it, and replacing anything in use, such as `origin`."""
    by_suffix = _FORMATS.get(out.suffix.lower())
    if asked and by_suffix not in (None, asked):
        raise InputError(f"{out} is named like the format {by_suffix}, but {asked} was asked for. Change one of them.")
    if out.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{out} would be only a description. Name a .zip, or a .safetensors file.")
    target = out.resolve()
    projects = [Project(folder) for folder in target.parents[:2] if is_project(folder)]
    is_projects_own = any(target in (p.model_path, p.loaded_path) or target.parent == p.checkpoints for p in projects)
    if origin.resolve().is_relative_to(target) or is_projects_own:
        raise InputError(f"Writing to {out} would replace a model that is in use. Choose another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists already. Choose another name, or allow it to be replaced (--overwrite).")
    if out.exists() and not _is_replaceable(out):
        raise InputError(f"{out} holds other things than an exported model, so it is not replaced. Choose another.")
    return asked or by_suffix or "affseg"


def _is_replaceable(out: Path) -> bool:
    """Whether `out` is an empty folder, a model file of ours, or a package of ours to which nothing was added."""
    with contextlib.suppress(InputError):
        if is_package(out):
            package = Package(out)
            return package.is_ours and all(name in WRITTEN_FILES or is_hidden(name) for name in package.file_names())
        if out.is_dir():
            return not any(out.iterdir())
        # What is named like a model, but is no safetensors file at all, is a damaged one.
        is_ours = is_own_tensor_file(out)
        return out.suffix.lower() == ".safetensors" if is_ours is None else is_ours
    return False


def export_model(model: Model, out: Path, kind: str, monitor: Monitor) -> None:
    """Write `model` with its watershed settings, in the format `kind` from `settle_format`."""
    if kind == "bioimageio":
        write_package(model.adjusted({}, CPU), out, monitor)
    else:
        model.save(out)
