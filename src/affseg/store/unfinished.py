"""The mark on work that is not finished, and what is said to whoever opens it."""

import os
from pathlib import Path

from affseg.errors import InputError
from affseg.store.atomic import remove, replaced_at, write_bytes
from affseg.store.records import NewerFormat, Record, read_record

_MARK = "UNFINISHED.json"
_SUFFIX = ".unfinished"
#: How far inside marked work an array can lie.
_DEEPEST = 8
_ADVICE = "It is still being made, or its run was stopped: start the same job again, and it goes on where it stopped."


class _Mark(Record):
    format_version: int = 1
    job: str
    note: str = _ADVICE


def folder_for(out: Path) -> Path:
    """Where an output is made. No program finds anything under its own name before it is whole."""
    return out.with_name(out.name + _SUFFIX)


def mark(folder: Path, job: str) -> None:
    write_bytes(folder / _MARK, _Mark(job=job).model_dump_json().encode())


def unmark(folder: Path) -> None:
    remove(folder / _MARK)


def marked_job(folder: Path) -> str | None:
    """The key of the job whose unfinished work is in `folder`; empty if the mark cannot be read, None without one."""
    if not is_marked(folder):
        return None
    try:
        return read_record(folder / _MARK, _Mark).job
    except NewerFormat:
        raise
    except InputError:
        return ""


def is_marked(folder: Path) -> bool:
    try:
        return (folder / _MARK).is_file()
    except OSError:
        return False


def notes_on_opening(path: Path, existing: Path) -> list[str]:
    """Refuse a path that is, or will be, unfinished work. `existing` is as much of it as is on the disk."""
    awaited = existing / path.relative_to(existing).parts[0] if existing != path else path
    is_awaited = awaited.name not in ("", "..") and is_marked(folder_for(awaited))
    if existing != path and awaited.name not in ("", "..") and os.path.exists(old := replaced_at(awaited)):  # noqa: PTH110
        raise InputError(
            f"Saving {awaited} was cut short. Save it again, or give {old.name}, which is as it was before, that name."
        )
    if any(map(is_marked, (existing, *existing.parents[:_DEEPEST]))) or (is_awaited and existing != path):
        raise InputError(f"{path} is unfinished. {_ADVICE}")
    return [f"{path} is the earlier result: the one that is to replace it is unfinished."] * is_awaited
