"""Writing a model to share: as our own single file, or as a bioimage.io package. Loads torch."""

from pathlib import Path

from affseg.errors import InputError
from affseg.network.devices import CPU
from affseg.network.exchange.package import Package, is_package
from affseg.network.exchange.writing import write_package
from affseg.network.model import Model, load_model
from affseg.pipelines.models import project_watershed
from affseg.progress import Monitor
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
    is_projects_own = is_project(out.parent) and target == Project(out.parent).model_path.resolve()
    if origin.resolve().is_relative_to(target) or is_projects_own:
        raise InputError(f"Writing to {out} would replace a model that is in use. Choose another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists already. Choose another name, or allow it to be replaced (--overwrite).")
    if out.is_dir() and any(out.iterdir()) and not (is_package(out) and Package(out).is_ours):
        raise InputError(f"{out} is a folder that holds other things, so it is not replaced. Name a file in it.")
    return asked or by_suffix or "affseg"


def export_model(model: Model, out: Path, kind: str, monitor: Monitor) -> None:
    """Write `model` with its watershed settings, in the format `kind` from `settle_format`."""
    if kind == "bioimageio":
        write_package(model.adjusted({}, CPU), out, monitor)
    else:
        model.save(out)
