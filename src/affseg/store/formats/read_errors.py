"""Turning the failures of the libraries that read files into InputErrors."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from affseg.errors import InputError


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import a library when it is first needed, which also keeps starting up quick."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = package or module.partition(".")[0]
        raise InputError(f"Reading {purpose} needs {name}. Install it with: pip install {name}") from error


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Blame any failure on the file: each library and codec has errors of its own for a damaged one."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise gone(error.filename or what) from error
    except PermissionError as error:
        raise InputError(f"{what} may not be read ({reason(error)}). Check its permissions.") from error
    except Exception as error:
        raise InputError(
            f"{what} cannot be read ({reason(error)}). It may be damaged or incomplete: copy it again."
        ) from error


def check_still_there(metadata: Path) -> None:
    """Check, after a read, that an array still exists. Absent chunks count as empty, so it would read as zeros."""
    if not metadata.exists():
        raise gone(metadata.parent)


def gone(path: object) -> InputError:
    return InputError(f"{path} is gone: it was deleted or moved, or its drive is no longer there. Put it back.")


def reason(error: BaseException) -> str:
    """The start of an error's message, on one line."""
    text = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return f"it lacks {text}" if isinstance(error, KeyError) and len(text) < 40 else text[:200]
