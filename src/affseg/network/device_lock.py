"""One thread at a time on Apple's GPU. Two that use it at once end the process, without an exception (pytorch#197805).

Whoever computes with tensors that may be on that device does so inside `exclusive`.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

_SINGLE_THREADED = ("mps",)


class _FairLock:
    """A first-come lock: a thread that asks again waits its turn, or training would starve the preview."""

    def __init__(self) -> None:
        self._in_use, self._next_in_line = threading.Lock(), threading.Lock()
        self._owner: int | None = None

    @property
    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    def acquire(self) -> None:
        with self._next_in_line:
            self._in_use.acquire()
        self._owner = threading.get_ident()

    def release(self) -> None:
        # Another thread may own it, if Ctrl+C came while this thread waited to get it back.
        if self.is_mine:
            self._owner = None
            self._in_use.release()


_LOCK = _FairLock()


@contextlib.contextmanager
def exclusive(*devices: torch.device) -> Iterator[None]:
    """Keep other threads off any of the `devices` that cannot be shared. It can be nested."""
    if _LOCK.is_mine or not any(device.type in _SINGLE_THREADED for device in devices):
        yield
        return
    _LOCK.acquire()
    try:
        yield
    finally:
        _LOCK.release()


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Inside `exclusive`, let the threads that are waiting have the device meanwhile."""
    if not _LOCK.is_mine:
        yield
        return
    _LOCK.release()
    try:
        yield
    finally:
        _LOCK.acquire()
