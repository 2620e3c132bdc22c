"""The names of a project's images: those of their layers, or else of their files. Does not load torch."""

import contextlib
from pathlib import Path, PurePath

from affseg.errors import InputError
from affseg.store.image import Raster
from affseg.store.paths import container_index, stem_of
from affseg.store.project import Project, Reference


def file_name(path: str) -> str:
    """A file's stem. An array within a container has its own name, unless that is only the number of a level."""
    parts = PurePath(path).parts
    container = container_index(parts)
    inner = parts[container + 1 :]
    return "/".join((stem_of(parts[container]), *inner) if all(map(str.isdecimal, inner)) else inner)


def name_of(project: Project, raster: Raster) -> str | None:
    """The name of `raster` in the project. None for an array that never had one."""
    if raster.source.path:
        return name_at(project, project.refer_to(raster.source))
    return raster.layer_name


def with_image(image: str | None, folder: Path) -> str:
    """A project's title. Its folder alone may be named for no more than the time."""
    return f"{image} · {folder.name}" if image else folder.name


def title_of(folder: Path) -> str:
    """The title of a project that is not open, by its first training image, or else by one that it has segmented."""
    with contextlib.suppress(InputError, OSError):
        project = Project(folder)
        manifest = project.manifest
        if manifest.training:
            return with_image(name_at(project, manifest.training[0].raw), folder)
        return with_image(next(reversed(manifest.names.values()), None), folder)
    return folder.name


def name_at(project: Project, reference: Reference) -> str | None:
    # The file of a copy in the project is named for its content.
    path = reference.source.path
    return project.manifest.names.get(reference.key) or (file_name(path) if path else None)
