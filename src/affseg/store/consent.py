"""The servers that the user has named on this computer.

Opening a project that names any other fetches nothing, so whoever made it cannot choose whom this computer contacts.
"""

import contextlib
import hashlib
from pathlib import Path

from affseg.errors import InputError
from affseg.store import recent
from affseg.store.atomic import write_bytes
from affseg.store.paths import is_url


def give(address: str) -> None:
    """Note that the user has named an address, which stands for its whole server."""
    # Reading goes on even if the user's data directory cannot be written to.
    with contextlib.suppress(OSError):
        if not _is_given(address):
            write_bytes(_note_of(address), _origin(address).encode(errors="replace"))


def check_recorded(path: Path | str | None) -> None:
    """Refuse the `path` of an image, as a project has recorded it, if it is on a server that the user never named."""
    if isinstance(path, str) and is_url(path) and not _is_given(path):
        raise InputError(
            f"The project reads an image from {path}, and you have not used that server on this computer. If you "
            "trust it, open that address once, in the panel or with 'affseg inspect', and then the project again."
        )


def _is_given(address: str) -> bool:
    return _note_of(address).is_file()


def _origin(address: str) -> str:
    return "/".join(address.split("/")[:3])


def _note_of(address: str) -> Path:
    # A file for each, so that processes that work at once need no lock.
    digest = hashlib.sha256(_origin(address).encode(errors="surrogatepass")).hexdigest()
    return recent.data_directory() / "servers" / f"{digest[:32]}.txt"
