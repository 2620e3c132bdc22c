"""Size limits and other guards, which refuse a damaged or untrusted file before memory is spent on it."""

import math
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from affseg.errors import InputError
from affseg.geometry import format_shape

MAX_AXIS_LENGTH = 2**31 - 1
MAX_VOXELS = 2**54
MAX_CHANNELS = 4096
MAX_SAMPLES = 10**6
#: A chunk, or a picture that has none, is decoded whole.
MAX_CHUNK_BYTES = 2**32
MAX_METADATA_BYTES = 2**26
#: A safetensors file is read whole.
MAX_TENSOR_BYTES = 2**33
MAX_SNAPSHOT_BYTES = 2**30
#: The nesting of groups, and the number of groups and arrays, in one container.
MAX_DEPTH = 16
MAX_ENTRIES = 20_000
MAX_LEVELS = 32


def past_limit(name: str, what: str, limit: int, advice: str = "Its metadata may be damaged.") -> InputError:
    return InputError(f"{name} has more than {limit:,} {what}, which is the limit. {advice}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    advice = f"Its metadata gives a shape of {format_shape(min(n, 10**99) for n in shape)}, and may be damaged."
    if max(shape, default=0) > MAX_AXIS_LENGTH:
        raise past_limit(name, "voxels along one axis", MAX_AXIS_LENGTH, advice)
    if math.prod(shape) > MAX_VOXELS:
        raise past_limit(name, "voxels", MAX_VOXELS, advice)


def check_chunks(name: str, chunks: Sequence[int], itemsize: int) -> None:
    if min(chunks, default=1) < 1:
        raise InputError(f"The metadata of {name} gives chunks of {format_shape(chunks)}, so it is damaged.")
    if math.prod(chunks) * itemsize > MAX_CHUNK_BYTES:
        raise past_limit(name, "bytes in one piece", MAX_CHUNK_BYTES, "Save it again in smaller chunks or tiles.")


def check_tensor_file(path: Path, remedy: str, origin: Path | None = None) -> None:
    """Refuse a safetensors file that cannot be read whole. The reading of a pipe or a device may never end."""
    if path.stat().st_size > MAX_TENSOR_BYTES:
        raise past_limit(str(origin or path), "bytes", MAX_TENSOR_BYTES, remedy)
    if path.is_file():
        with path.open("rb") as file:
            if int.from_bytes(file.read(8), "little") <= MAX_METADATA_BYTES:
                return
    raise InputError(f"{origin or path} is damaged, or is not a safetensors file. {remedy}")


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
    """Whether `path` is a folder. Anything but a folder, a regular file or nothing is refused."""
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
