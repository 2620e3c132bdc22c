"""Writing a table as a CSV file that is safe to open in a spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.errors import InputError
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.atomic import replacing
from affseg.store.image import Raster

if TYPE_CHECKING:
    import pandas as pd

#: Where a spreadsheet may see a formula begin. One that is set to split at semicolons starts a cell after each.
_CELL_START, _FORMULA_AHEAD = r"(^|[;\t\r\n])", r"(?=[\s\"]*[=+\-@])"
_ROWS_AT_ONCE = 5000


def check_csv_path(path: Path, inputs: Iterable[Raster], *, overwrite: bool) -> None:
    """Refuse, before any work is done, a path whose writing would destroy something."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise InputError(f"{path} cannot be written. Name a file that ends in .csv")
    for source in (Path(image.source.path) for image in inputs if image.source.path and not image.stored.files):
        if path.resolve().is_relative_to(source):
            raise InputError(f"Writing to {path} would change the input {source}. Choose another place.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or allow it to be replaced (--overwrite).")


def write_csv(table: pd.DataFrame, path: Path, monitor: Monitor = NO_MONITOR) -> None:
    """Text that would be run as a formula gets an apostrophe in front. Numbers, negative ones too, stay numbers."""
    safe = table.copy(deep=False)
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            safe[name] = column.map({text: _escape_formula(str(text)) for text in column.dropna().unique()})
    safe.columns = [_escape_formula(name) for name in table.columns]
    # Without the byte order mark, Excel garbles every name that is not ASCII.
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        for first in range(0, max(len(safe), 1), _ROWS_AT_ONCE):
            monitor.progress("Writing", first, len(safe))
            part = safe.iloc[first : first + _ROWS_AT_ONCE]
            part.to_csv(file, index=False, header=not first, float_format="%.15g", lineterminator="\r\n")


def _escape_formula(text: str) -> str:
    return re.sub(_CELL_START + _FORMULA_AHEAD, r"\1'", text)


def unescape_formula(text: str) -> str:
    """The text of a cell that `write_csv` wrote, without the apostrophes that it added."""
    return re.sub(f"{_CELL_START}'{_FORMULA_AHEAD}", r"\1", text)
