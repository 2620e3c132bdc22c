"""The user's data directory: where new projects start, and which ones were opened lately."""

import datetime
from pathlib import Path

import platformdirs

from affseg.store.atomic import write_bytes
from affseg.store.project import is_project, unused_path

_MOST_RECENT = 10


def data_directory() -> Path:
    return platformdirs.user_data_path("napari-affseg", appauthor=False)


def new_project_folder() -> Path:
    return unused_path(data_directory() / "projects", f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}")


def recent_projects() -> list[Path]:
    """The newest first, without those that are gone."""
    listing = data_directory() / "recent.txt"
    lines = listing.read_text(encoding="utf-8", errors="replace").splitlines() if listing.is_file() else []
    return [folder for folder in map(Path, lines) if is_project(folder)]


def remember(folder: Path) -> None:
    folders = [folder, *(other for other in recent_projects() if other != folder)][:_MOST_RECENT]
    write_bytes(data_directory() / "recent.txt", "".join(f"{f}\n" for f in folders).encode())
