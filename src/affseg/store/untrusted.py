"""Checks on the files of a project or a model, which may be damaged, or come from someone else."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from affseg.errors import InputError
from affseg.store import limits


def check_tensor_file(path: Path, remedy: str) -> None:
    """Refuse a safetensors file that cannot be read whole. The reading of a pipe or a device may never end."""
    if path.stat().st_size > limits.MAX_TENSOR_BYTES:
        raise limits.past_limit(str(path), "bytes", limits.MAX_TENSOR_BYTES, remedy)
    if not path.is_file() or _header_bytes(path) > limits.MAX_METADATA_BYTES:
        raise InputError(f"{path} is damaged, or is not a safetensors file. {remedy}")


def check_no_links(parts: Iterable[Path]) -> None:
    """Refuse any link, pipe or device at or below `parts`, through which writing or deleting would go elsewhere."""
    waiting = [part for part in parts if _is_folder(part)]
    while waiting:
        try:
            with os.scandir(waiting.pop()) as entries:
                others = [Path(entry) for entry in entries if not entry.is_file(follow_symlinks=False)]
        except FileNotFoundError:
            # Another process is at work in the project.
            continue
        except PermissionError as error:
            raise InputError(f"{error.filename} may not be read. Check its permissions.") from error
        waiting += filter(_is_folder, others)


def _is_folder(path: Path) -> bool:
    """False for a plain file, and for nothing at all. Anything else is refused."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return False
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise InputError(
            f"{path} is a link or a device, which a project may not hold, since saving could then change files "
            "elsewhere. Delete it, or put a copy of what it leads to in its place."
        )
    return stat.S_ISDIR(mode)


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")
