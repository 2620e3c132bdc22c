"""The user's data directory: where new projects start, and which ones were opened lately."""

import contextlib
import datetime
import itertools
import os
from pathlib import Path

import platformdirs

from affseg.store.atomic import write_bytes
from affseg.store.project import is_project

_MAX_RECENT = 10
#: The folders of new projects, which may not exist yet.
_given_out: set[Path] = set()


def data_directory() -> Path:
    return platformdirs.user_data_path("napari-affseg", appauthor=False)


def new_project_folder() -> Path:
    """A path for a new project, named for the time. It is created on the first write."""
    moment = f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = itertools.chain([moment], (f"{moment}-{number}" for number in itertools.count(2)))
    folders = (data_directory() / "projects" / name for name in names)
    folder = next(folder for folder in folders if folder not in _given_out and not folder.exists())
    _given_out.add(folder)
    return folder


def recent_projects() -> list[Path]:
    """The recently opened projects that still exist, newest first."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (data_directory() / "recent.txt").read_bytes().splitlines():
            with contextlib.suppress(OSError, ValueError):
                folder = Path(os.fsdecode(line))
                if is_project(folder):
                    folders.append(folder)
    return folders


def remember(folder: Path) -> None:
    """Put `folder` first among the recent projects. A failure to write the list is ignored."""
    folders = [folder, *(other for other in recent_projects() if other != folder)][:_MAX_RECENT]
    with contextlib.suppress(OSError):
        write_bytes(data_directory() / "recent.txt", b"".join(os.fsencode(f) + b"\n" for f in folders))
