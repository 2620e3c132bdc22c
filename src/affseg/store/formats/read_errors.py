"""Turning the failures of the libraries that read files into InputErrors."""

import contextlib
import contextvars
import importlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from affseg.errors import InputError

#: What installs the readers of the vendors' formats, quoted for a shell.
FORMATS_EXTRA = '"napari-affseg[formats]"'

_is_reading = contextvars.ContextVar("is_reading", default=False)
# These log the flaws of a file, most of them harmless. We check for the others ourselves, and raise an error.
for _library in ("tifffile", "liffile", "nibabel.global"):
    logging.getLogger(_library).addFilter(lambda _: not _is_reading.get())


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import a library when it is first needed, which also keeps starting up quick."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        raise InputError(f"Reading {purpose} needs {name}. Install it with: pip install {package or name}") from error


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Blame any failure on the file: each library and codec has errors of its own for a damaged one."""
    was_reading = _is_reading.set(True)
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
    finally:
        _is_reading.reset(was_reading)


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
