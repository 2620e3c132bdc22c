"""The errors that are shown to users: each names the cause and the next step."""

import difflib
from collections.abc import Iterable

_WINDOWS_DLL_INIT_FAILED = 1114


class UserError(Exception):
    """A failure whose message is fit to show as it is, without a traceback."""


class InputError(UserError, ValueError):
    """Data, a setting or an argument cannot be used."""


class NoObjectsError(InputError):
    """The labels hold no object yet, which is the normal state before the first stroke."""


class TrainingError(UserError):
    """Training failed, although the input was accepted."""


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest option; empty when none is close."""
    close = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. torch has no one type for that, and its words differ between devices."""
    phrases = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "cublas_status_alloc_failed",
        "cudnn_status_alloc_failed",
    )
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error).lower() for phrase in phrases)
    return isinstance(error, MemoryError)


def explain(error: BaseException) -> str:
    """The message to show the user for any exception."""
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        return "There is not enough memory. Close other programs, or work on a smaller part of the image."
    if getattr(error, "winerror", None) == _WINDOWS_DLL_INIT_FAILED:
        return (
            "A library cannot start (WinError 1114). On Windows, torch 2.9 to 2.14 cannot be loaded after PyQt5. "
            'Run napari with PyQt6, or run pip install "torch>=2.15", and then start napari again.'
        )
    if isinstance(error, OSError):
        place = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror or error}{place}. Check that the disk is there, has room and may be written to."
    return f"Something unexpected went wrong ({type(error).__name__}: {error}). Please report it."
