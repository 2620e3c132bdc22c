"""Waiting until files are on the disk, where a power cut cannot take them."""

import contextlib
import os
from pathlib import Path


def flush(path: Path) -> None:
    """Of a file, or of every file below a folder. It costs little for those that were written a while ago."""
    below = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    for file in [path] if path.is_file() else below:
        # Windows flushes only a file that is open for writing.
        with contextlib.suppress(FileNotFoundError, PermissionError), file.open("r+b") as opened:
            os.fsync(opened.fileno())
