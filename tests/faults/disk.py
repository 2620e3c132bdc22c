"""A disk that misbehaves below one folder. It acts on Python's own calls, so the code under test has no say in it."""

import builtins
import contextlib
import errno
import functools
import io
import itertools
import math
import os
import shutil
import threading
import weakref
from pathlib import Path
from unittest import mock

_CHANGES = {"mkdir": "make", "rename": "move", "replace": "move", "unlink": "delete", "rmdir": "delete"}


@contextlib.contextmanager
def intercepted(root, hook):
    """`hook(kind, paths, act)` stands in for each call that touches `root`, one at a time, and may call `act`.

    The kinds are "read", "write", "make", "move" and "delete".
    """
    turn, inside = threading.RLock(), threading.local()

    def standing_in(original, kind_of):
        def call(*arguments, **options):
            act = functools.partial(original, *arguments, **options)
            kind = kind_of(*arguments, **options) if callable(kind_of) else kind_of
            named = [a for a in arguments[: 1 + (kind == "move")] if isinstance(a, str | os.PathLike)]
            paths = [Path(name) for name in named if str(name).startswith(str(root))]
            if not paths or getattr(inside, "hook", False) or (kind == "make" and paths[0].exists()):
                return act()
            with turn:
                inside.hook = True
                try:
                    return hook(kind, paths, act)
                finally:
                    inside.hook = False

        return call

    def by_mode(file, mode="r", *_, **__):
        return "write" if set(mode) & set("wax+") else "read"

    def by_flags(path, flags, *_, **__):
        return "write" if flags & (os.O_WRONLY | os.O_RDWR) else "read"

    calls = [(io, "open", by_mode), (builtins, "open", by_mode), (os, "open", by_flags)]
    with contextlib.ExitStack() as patches:
        for module, name, kind in (*calls, *((os, *change) for change in _CHANGES.items())):
            patches.enter_context(mock.patch.object(module, name, standing_in(getattr(module, name), kind)))
        # So that a folder is deleted by whole paths, as it is on Windows.
        if hasattr(shutil, "_rmtree_impl"):
            patches.enter_context(mock.patch.object(shutil, "_rmtree_impl", shutil._rmtree_unsafe))
        else:
            patches.enter_context(mock.patch.object(shutil, "_use_fd_functions", False))
        yield


@contextlib.contextmanager
def full(root, after=0):
    """The disk has room for so many more files and folders. Yields the list of those that were refused."""
    refused, count = [], itertools.count()

    def hook(kind, paths, act):
        if kind not in ("write", "make") or next(count) < after:
            return act()
        refused.append(paths[0])
        if kind == "write":
            # Opening succeeds, and empties the file. It is writing that fails, without a name.
            opened = act()
            os.close(opened) if isinstance(opened, int) else opened.close()
        raise OSError(errno.ENOSPC, "No space left on device")

    with intercepted(root, hook):
        yield refused


def read_only(root):
    def hook(kind, paths, act):
        if kind == "read":
            return act()
        raise OSError(errno.EROFS, "Read-only file system", str(paths[0]))

    return intercepted(root, hook)


@contextlib.contextmanager
def windows_rules(root):
    """A file that is open, and a folder that holds one, can be neither moved, replaced nor deleted.

    Yields the list of refusals. Locks are left out, since they have code of their own for Windows.
    """
    opened, refused = weakref.WeakKeyDictionary(), []

    def hook(kind, paths, act):
        if kind in ("move", "delete"):
            in_use = [path for file, path in list(opened.items()) if not file.closed]
            if busy := [path for path in paths if any(file.is_relative_to(path) for file in in_use)]:
                refused.append(busy[0])
                raise PermissionError(errno.EACCES, "The file is being used by another process", str(busy[0]))
        result = act()
        if isinstance(result, io.IOBase):
            opened[result] = paths[0]
        return result

    with intercepted(root, hook):
        yield refused


@contextlib.contextmanager
def crash_states(root, keep_in, *, share=1.0, note=lambda: None):
    """Copy `root` after each change outside scratch and locks: that is what a process killed just then would leave.

    Yields a list of the copies, each with what `note` gave at the time. Of the changes, an even `share` is taken.
    """
    states, count = [], itertools.count()

    def hook(kind, paths, act):
        result = act()
        if kind != "read" and not all(".partial" in str(path) or path.suffix == ".lock" for path in paths):
            number = next(count)
            if math.floor(number * share) > math.floor((number - 1) * share):
                copy = shutil.copytree(root, keep_in / str(number), ignore=shutil.ignore_patterns("*.lock"))
                states.append((copy, note()))
        return result

    with intercepted(root, hook):
        yield states


def contents(root):
    """Every file's bytes, and every folder, but for the locks of a project that is open."""
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*") if path.suffix != ".lock"}
