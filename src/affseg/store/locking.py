"""File locks that a crash cannot leave behind.

The operating system's lock ends with its process. Some shared file systems have no such locks, or confine them to one
computer, so the holder also writes a heartbeat into the file, which counts as a lock for as long as it is recent.
"""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from affseg.errors import InputError

_BEAT_SECONDS = 5.0
#: This allows for clocks that disagree a little, and for a file system that shows changes late.
_STALE_SECONDS = 60.0
_HEARTBEAT_BYTES = 512
_TRIES, _PAUSE_SECONDS = 10, 0.05
_WAIT_SECONDS = 5.0
_UNKNOWN = "another process"

if sys.platform == "win32":
    import msvcrt

    def _lock(file: BinaryIO) -> None:
        # Windows keeps others from reading what is locked, so the locked byte lies beyond the heartbeat.
        file.seek(_HEARTBEAT_BYTES)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)


_LockState = Literal["granted", "busy", "unsupported"]


@dataclass(frozen=True)
class _Heartbeat:
    host: str
    process: int
    time: float
    has_system_lock: bool


@contextlib.contextmanager
def locked(path: Path, refusal: Callable[[str], str]) -> Iterator[None]:
    """Hold the lock at `path`, or raise an InputError whose text `refusal` makes from the name of who holds it.

    Folders that had to be made for it are deleted afterwards, if they are still empty.
    """
    made = [folder for folder in path.parents if not folder.exists()]
    file, state = _acquire(path, refusal)
    released = threading.Event()

    def write_heartbeat() -> None:
        heartbeat = _Heartbeat(socket.gethostname(), os.getpid(), time.time(), state == "granted")
        # A full disk is better reported by the work itself.
        with contextlib.suppress(OSError):
            file.seek(0)
            file.write(json.dumps(asdict(heartbeat)).encode().ljust(_HEARTBEAT_BYTES))
            os.fsync(file.fileno())

    def beat() -> None:
        while not released.wait(_BEAT_SECONDS):
            write_heartbeat()

    write_heartbeat()
    heart = threading.Thread(target=beat, name="affseg-lock", daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        _release(path, file)
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextlib.contextmanager
def briefly_locked(path: Path) -> Iterator[None]:
    """Hold the lock at `path` for a moment's work, waiting for any other holder.

    This never fails: if the system has no locks, or the holder hangs, the work proceeds without the lock.
    """
    with contextlib.ExitStack() as held:
        due = time.monotonic() + _WAIT_SECONDS
        with contextlib.suppress(OSError):
            while time.monotonic() < due:
                file = _open(path)
                if _try_lock(file) != "busy" and _is_still_at(path, file):
                    held.callback(_release, path, file)
                    break
                file.close()
                time.sleep(0.002)
        yield


def holder_of(path: Path) -> str | None:
    """Who holds the lock now, such as "process 123 on node7"; None if nobody does. Nothing is written."""
    try:
        with path.open("rb", buffering=0) as file:
            return _holder(file, _try_lock(file))
    except OSError:
        return None


def _acquire(path: Path, refusal: Callable[[str], str]) -> tuple[BinaryIO, _LockState]:
    holder = None
    # Whoever only asks for the holder has the lock for a moment too.
    for _ in range(_TRIES):
        try:
            file = _open(path)
        except PermissionError:
            if not (path.exists() and os.access(path.parent, os.W_OK)):
                raise
            # In a folder that several users share, the file is another's: in use, or left by a crash.
            holder = holder_of(path)
            if not holder:
                path.unlink(missing_ok=True)
        else:
            state = _try_lock(file)
            holder = _holder(file, state)
            if not holder and _is_still_at(path, file):
                return file, state
            file.close()
        time.sleep(_PAUSE_SECONDS)
    raise InputError(refusal(holder or _UNKNOWN))


def _open(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    # Windows refuses in the moment in which the last holder deletes the file.
    for _ in range(_TRIES if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.fdopen(os.open(path, flags, 0o666), "r+b", 0)
        time.sleep(0.002)
    try:
        return os.fdopen(os.open(path, flags, 0o666), "r+b", 0)
    except OSError as error:
        if not path.exists():
            error.filename = str(path.parent)
        raise


def _release(path: Path, file: BinaryIO) -> None:
    with contextlib.suppress(OSError), file:
        file.truncate(0)
        if sys.platform != "win32":
            # While it is still locked, so that it is not deleted under the next holder.
            path.unlink()
    if sys.platform == "win32":
        with contextlib.suppress(OSError):
            path.unlink()


def _try_lock(file: BinaryIO) -> _LockState:
    try:
        _lock(file)
    except OSError as error:
        return "busy" if error.errno in (errno.EAGAIN, errno.EACCES, errno.EDEADLK) else "unsupported"
    return "granted"


def _holder(file: BinaryIO, state: _LockState) -> str | None:
    try:
        file.seek(0)
        heartbeat = _Heartbeat(**json.loads(file.read(_HEARTBEAT_BYTES)))
        is_recent = abs(time.time() - heartbeat.time) < _STALE_SECONDS
    except (OSError, ValueError, TypeError, OverflowError):
        return _UNKNOWN if state == "busy" else None
    has_ended = state == "granted" and heartbeat.has_system_lock and heartbeat.host == socket.gethostname()
    return (
        f"process {heartbeat.process} on {heartbeat.host}" if state == "busy" or (is_recent and not has_ended) else None
    )


def _is_still_at(path: Path, file: BinaryIO) -> bool:
    """Whether `file` is still at `path`. The last holder may have deleted it before we locked it."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False
