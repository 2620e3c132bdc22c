"""Atomic writes and deletions: a reader, or a crash, finds the old content or the new, and never a part."""

import contextlib
import functools
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

_SCRATCH = ".affseg-{}.partial"
_REPLACED = ".affseg-replaced"
#: Scratch in which nothing has changed for this long was left by a process that was killed.
_ABANDONED_SECONDS = 3600.0
_TRIES, _PAUSE_SECONDS = 20, 0.05

_T = TypeVar("_T")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path at which to build a file or folder; it becomes `path` only if the block succeeds."""
    with scratch_beside(path) as scratch:
        yield scratch
        # Or a power cut could leave empty files under the name of the old ones.
        flush(scratch)
        put_in_place(scratch, path)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield an unused path on the same disk as `path`, and afterwards delete whatever was made there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep_once(path.parent)
    scratch = _unused_beside(path)
    try:
        yield scratch
    except OSError as error:
        # A full disk names no file, and the scratch's name would mean nothing to the user.
        if error.errno and str(error.filename or scratch).startswith(str(scratch)):
            error.filename = str(path)
        raise
    finally:
        _discard(scratch)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_part(path: Path, content: bytes) -> None:
    """Write one of very many files atomically, but without fsync."""
    scratch = _unused_beside(path)
    try:
        try:
            scratch.write_bytes(content)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_bytes(content)
        replace_file(scratch, path)
    except OSError as error:
        _discard(scratch)
        error.filename = str(path)
        raise


def flush(path: Path) -> None:
    """fsync a file, or every file below a folder, so that a power cut cannot lose it."""
    below = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    for file in [path] if path.is_file() else below:
        # Windows flushes only a file that is open for writing.
        with contextlib.suppress(FileNotFoundError, PermissionError), file.open("r+b") as opened:
            os.fsync(opened.fileno())


def put_in_place(new: Path, path: Path) -> None:
    """Move a finished file or folder to `path`, on the same disk, in the place of whatever is there."""
    old = replaced_at(path)
    if path.is_dir() or (new.is_dir() and path.exists()):
        # Folders cannot be swapped in one step. A crash between the two leaves the old one where it can be found.
        remove(old)
        replace_file(path, old)
        try:
            replace_file(new, path)
        except BaseException:
            replace_file(old, path)
            raise
    else:
        replace_file(new, path)
    with contextlib.suppress(OSError):
        remove(old)


def replaced_at(path: Path) -> Path:
    """The backup path of a folder while `put_in_place` swaps it."""
    return path.with_name(path.name + _REPLACED)


def replace_file(new: Path, path: Path) -> None:
    with_retries(lambda: new.replace(path))


def remove(path: Path) -> None:
    """Delete a file or folder, if it exists. A folder that is in use, or may not be changed, stays whole."""
    if not _is_folder(path):
        with_retries(lambda: path.unlink(missing_ok=True))
        return
    # Under its own name, a zarr array that has lost some chunks would pass for a whole one.
    with contextlib.suppress(OSError):
        _discard(with_retries(lambda: path.replace(_unused_beside(path))))


def with_retries(action: Callable[[], _T]) -> _T:
    """Retry `action`, since Windows refuses to move an open file, and to open one that is being replaced."""
    for _ in range(_TRIES):
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(_PAUSE_SECONDS)
    return action()


def copy_finished(source: Path, target: Path) -> None:
    """Copy a file or folder that may be in use, without scratch, locks and links.

    Times are copied, since they order results. Permissions are not, so the copy of a read-only project is writable.
    """
    status = source.stat()
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for part in [part for part in source.iterdir() if _is_copied(part)]:
            try:
                copy_finished(part, target / part.name)
            except FileNotFoundError:
                # Old checkpoints and emptied chunks are deleted at any time.
                if part.exists():
                    raise
                _discard(target / part.name)
    else:
        shutil.copyfile(source, target)
    with contextlib.suppress(OSError):
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _unused_beside(path: Path) -> Path:
    return path.with_name(_SCRATCH.format(uuid.uuid4().hex[:8]))


def _is_copied(path: Path) -> bool:
    is_scratch_or_lock = path.name.startswith(".") and path.name.endswith((".partial", ".lock"))
    return not (is_scratch_or_lock or path.is_symlink())


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _discard(scratch: Path) -> None:
    with contextlib.suppress(OSError):
        if _is_folder(scratch):
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            scratch.unlink()


@functools.lru_cache(maxsize=1024)
def _sweep_once(folder: Path) -> None:
    """Delete abandoned scratch. To look at every write would take long in a folder of many files."""
    with contextlib.suppress(OSError):
        for scratch in list(folder.glob(_SCRATCH.format("*"))):
            below = scratch.rglob("*") if _is_folder(scratch) else ()
            parts = (part.lstat() for part in (scratch, *below))
            # A copy has the time of change of its original, but not that of creation.
            if all(time.time() - max(part.st_mtime, part.st_ctime) > _ABANDONED_SECONDS for part in parts):
                _discard(scratch)
