"""The lock on the folder of a job's unfinished work, which only one run at a time may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from affseg.blockwise.ledger import has_entries
from affseg.errors import InputError
from affseg.store import unfinished
from affseg.store.atomic import remove
from affseg.store.locking import locked

LOCK = ".lock"


@contextlib.contextmanager
def locked_job(folder: Path, job: str, name: str, *, overwrite: bool = False) -> Iterator[bool]:
    """Lock `folder` for the job with that key, and mark it as unfinished. Yields whether the job can be resumed.

    The mark stays unless the caller takes it off. `name` is what the user calls the result.
    """
    with locked(folder / LOCK, lambda holder: f"{name} is being made by {holder}. Wait for it, or stop it."):
        earlier = unfinished.marked_job(folder)
        was_empty = {part.name for part in folder.iterdir()} == {LOCK}
        if earlier not in (None, job) and not overwrite:
            raise InputError(
                f"{name} was begun with another model, input or settings, and is unfinished. Give the same ones to "
                f"finish it, or start afresh (--overwrite, or delete {folder})."
            )
        if earlier != job:
            unfinished.mark(folder, job)
        try:
            yield earlier == job
        except BaseException:
            if was_empty and not has_entries(folder):
                discard(folder)
            raise


def discard(folder: Path) -> None:
    """Empty a locked folder. If the lock created the folder, releasing it removes the folder too."""
    unfinished.unmark(folder)
    for part in list(folder.iterdir()):
        if part.name != LOCK:
            remove(part)
