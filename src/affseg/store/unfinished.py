"""The marker file in unfinished outputs, and the errors and notes for whoever opens one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from affseg.errors import InputError
from affseg.store.atomic import remove, replaced_at, write_bytes
from affseg.store.paths import is_url, split_existing
from affseg.store.records import NewerFormat, Record, read_record

_MARK = "UNFINISHED.json"
_SUFFIX = ".unfinished"
#: Starts the name of a batch's ledger, which lies beside its outputs.
BATCH_PREFIX = ".batch-"
#: How far inside marked work an array can lie.
_MAX_DEPTH = 8
#: How far above its outputs the ledger of an experiment is looked for.
_MAX_SUBFOLDERS = 2
_ADVICE = "It is still being made, or its run was stopped: start the same job again, and it resumes where it stopped."


class _Mark(Record):
    format_version: int = 1
    job: str
    note: str = _ADVICE


def folder_for(out: Path) -> Path:
    """The working folder of the output `out`, which gets its own name only when it is complete."""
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
    return os.path.isfile(folder / _MARK)  # noqa: PTH113 - unlike pathlib's, it raises no PermissionError.


def batch_notes(paths: Iterable[Any]) -> list[str]:
    """A warning for each folder of these files into which a batch has not written all its results."""
    folders = {split_existing(Path(path))[0].parent for path in paths if not is_url(path)}
    folders |= {parent for folder in folders for parent in folder.parents[:_MAX_SUBFOLDERS]}
    return [
        f"A batch that writes to {folder} is unfinished: it is still running, was stopped, or failed on some images. "
        "Results may be missing, or be left from an earlier run. Start the same job again to finish it."
        for folder in sorted(folders)
        if any(map(is_marked, folder.glob(f"{BATCH_PREFIX}*")))
    ]


def notes_on_opening(path: Path, existing: Path) -> list[str]:
    """Refuse a path that is, or will be, unfinished work. `existing` is as much of it as is on the disk."""
    if any(map(is_marked, (existing, *existing.parents[:_MAX_DEPTH]))):
        raise InputError(f"{path} is unfinished. {_ADVICE}")
    out = path if existing == path else existing / path.relative_to(existing).parts[0]
    if out.name in ("", ".."):
        return []
    if existing != path and os.path.exists(replaced_at(out)):  # noqa: PTH110
        advice = f"Save it again, or give {replaced_at(out).name}, which is as it was before, that name."
        raise InputError(f"Saving {out} was cut short. {advice}")
    if not is_marked(folder_for(out)):
        return []
    if existing != path:
        raise InputError(f"{path} is unfinished. {_ADVICE}")
    return [f"{path} is the earlier result: the one that is to replace it is unfinished."]
