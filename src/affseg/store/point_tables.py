"""Tables of coordinates, such as clicks, boxes and dots, as people and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes

from affseg.errors import InputError
from affseg.store.image import Raster

_POSITION = ("sample", "z", "y", "x")
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_DELIMITERS = ",;\t| "
_MAX_TITLE_ROWS = 200
#: A column's name, and the unit that may follow it in brackets.
_HEADING = re.compile(r"#?\s*(.*?)\s*(?:[(\[](.*)[)\]])?", re.DOTALL)
_VOXEL_UNITS = {"", "px", "pix", "pixel", "pixels", "vx", "voxel", "voxels", "index"}
_EMPTY_CELLS = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
#: The labels of the rows that spreadsheets, and ImageJ's Summarize, put under a table.
_SUMMARIES = {"total", "sum", "average", "mean", "sd", "min", "max"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
#: Such as 1,234 or 1.234, which is a fraction in one country and over a thousand in the next.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
#: The minus of typesetting, and the spaces and apostrophes that group digits.
_TYPOGRAPHY = str.maketrans("\u2212", "-", "\u00a0\u202f\u2009'\u2019")


@dataclass(frozen=True)
class PointTable:
    """Columns of numbers by lower-case name, each float64 (rows,), with NaN for an empty cell.

    `lines` holds each row's line in the file, for messages. It is None for a table that was given as an array.
    """

    name: str
    columns: dict[str, np.ndarray]
    lines: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def place(self, row: int) -> str:
        """Such as "Line 7 of dots.csv", to start a message."""
        return f"Line {self.lines[row]} of {self.name}" if self.lines else f"Row {row} of {self.name}"

    def rows(self, selected: np.ndarray) -> "PointTable":
        """The rows that a mask, (rows,), selects."""
        lines = self.lines and tuple(np.compress(selected, self.lines).tolist())
        return PointTable(self.name, {name: values[selected] for name, values in self.columns.items()}, lines)

    def values(self, names: Sequence[str]) -> np.ndarray:
        """The columns `names`, (rows, names). Raises InputError if one is missing, or has an empty cell."""
        if missing := [name for name in names if name not in self.columns]:
            raise InputError(f"{self.name} has no column {missing[0]}. It needs the columns {', '.join(names)}.")
        values = np.column_stack([self.columns[name] for name in names])
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            raise InputError(f"{self.place(row)} has no number for {names[column]}. Fill it in, or delete the row.")
        return values

    def points(self, image: Raster) -> np.ndarray:
        """The columns (z,) y, x as float64 (rows, axes), in voxels. All lie in `image`; a voxel's centre is whole."""
        if "z" not in image.space:
            self.refuse_planes(image)
        points = self.values(tuple(image.space))
        for row, axis in np.argwhere((points < -0.5) | (points >= image.shape))[:1]:
            raise InputError(
                f"{self.place(row)} has {image.space[axis]} = {points[row, axis]:g}, but in {image.name} it runs from "
                f"0 to {image.shape[axis] - 1}. Give positions in pixels, with y downwards and x to the right."
            )
        return points

    def refuse_planes(self, image: Raster) -> None:
        """Raise InputError if any row names a plane other than the only one of a 2D `image`."""
        if any(np.nan_to_num(self.columns.get(name, 0)).any() for name in ("z", "z0")):
            raise InputError(
                f"{self.name} has a column z, but {image.name} is 2D. For separate pictures, name the column sample; "
                "otherwise delete it, or set the image's axes."
            )

    def voxels(self, image: Raster) -> np.ndarray:
        """The voxel of `image` that is nearest to each of the `points`, int64 (rows, axes)."""
        return np.minimum(np.floor(self.points(image) + 0.5), np.subtract(image.shape, 1)).astype(np.int64)

    def samples(self, image: Raster) -> np.ndarray:
        """The sample of each row, int64 (rows,). The column is needed only if `image` has several."""
        if "sample" not in self.columns:
            if image.samples > 1:
                raise InputError(
                    f"{image.name} holds {image.samples} pictures, so {self.name} needs a column sample, "
                    "which counts from 0."
                )
            return np.zeros(len(self), np.int64)
        samples = self.values(["sample"])[:, 0]
        for row in np.flatnonzero((samples < 0) | (samples >= image.samples) | (samples % 1 != 0))[:1]:
            raise InputError(
                f"{self.place(row)} has sample {samples[row]:g}, but {image.name} has samples 0 to {image.samples - 1}."
            )
        return samples.astype(np.int64)


def read_point_table(path: Path, names: Collection[str] = _POSITION, also: Collection[str] = ()) -> PointTable:
    """Read those of the lower-case columns `names` that a CSV file has, in any order and case, and ignore the others.

    The header is the line with most of the names, and at least two. Titles, comments and closing totals are skipped.
    `also` holds the names that other programs use, which are read in the same way but are not suggested to the user.
    """
    delimiter, header, rows = _split(path, names, also)
    positions = _column_positions(header, {*names, *also}, path)
    for line, cells in rows:
        if delimiter == " " and sum(map(bool, cells)) != sum(map(bool, header)):
            raise InputError(f"Line {line} of {path} does not fit its header. Put commas between the cells.")
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {line} of {path} has more cells than its header. Write decimals with a point, such as 12.5."
            )
    cells_by_name = {name: [_cell(cells, position) for _, cells in rows] for name, position in positions.items()}
    mark = _decimal_mark([cell for cells in cells_by_name.values() for cell in cells], delimiter)
    lines = tuple(line for line, _ in rows)
    columns = {
        name: np.array(
            [_number(cell, mark, f"Line {line} of {path}", name) for line, cell in zip(lines, cells, strict=True)],
            float,
        )
        for name, cells in cells_by_name.items()
    }
    return PointTable(str(path), columns, lines)


def read_text_column(path: Path, name: str) -> list[str] | None:
    """The text in the column `name`, for each row that `read_point_table` gives; None if there is no such column."""
    _, header, rows = _split(path, _POSITION)
    position = _column_positions(header, [name], path).get(name)
    return None if position is None else [[*cells[position:], ""][0] for _, cells in rows]


def _read_text(path: Path) -> str:
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"The table {path} cannot be read: {error.strerror}. Check the path.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive. Save the table as CSV.")
    # With a sample of one byte and no threshold, the first encoding to fit wins.
    text = from_bytes(
        content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(text.best())


def _split(
    path: Path, names: Collection[str], also: Collection[str] = ()
) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The delimiter, the header's cells, and the line and the cells of each row below it."""
    text = _read_text(path)
    rows = {delimiter: _rows(text, delimiter) for delimiter in _DELIMITERS}

    def likeness(place: tuple[str, int]) -> tuple[bool, bool, int]:
        # A title or a comment may mention the columns too, but is no header if another line can be.
        cells = rows[place[0]][place[1]][1]
        count = len({_heading(cell)[0] for cell in cells} & {*names, *also})
        return count >= 2, place[0] != " " and not _is_comment(cells), count

    places = [(delimiter, row) for delimiter in _DELIMITERS for row in range(len(rows[delimiter][:_MAX_TITLE_ROWS]))]
    if not places or not likeness(best := max(places, key=likeness))[0]:
        raise InputError(f"{path} has no header that names its columns. Start it with a line of: {', '.join(names)}.")
    delimiter, row = best
    (_, header), *below = rows[delimiter][row:]
    # The header comes again where files were joined.
    below = [(line, cells) for line, cells in below if any(cells) and not _is_comment(cells) and cells != header]
    while below and any(cell.casefold() in _SUMMARIES for cell in below[-1][1][:2]):
        below.pop()
    # numpy starts a header with "# ".
    return delimiter, header[1:] if (delimiter, header[0]) == (" ", "#") else header, below


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []


def _is_comment(cells: list[str]) -> bool:
    """Whether a row starts with a #, other than in a name such as #3, or in a spreadsheet's error such as #N/A."""
    return bool(cells and re.match(r"#(?![\dA-Z/]+[!?]?$|\d)", cells[0]))


def _heading(cell: str) -> tuple[str, str]:
    """The name and the unit of a column."""
    match = _HEADING.fullmatch(cell.casefold())
    assert match
    return match[1], (match[2] or "").strip()


def _column_positions(header: list[str], names: Collection[str], path: Path) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, cell in enumerate(header):
        name, unit = _heading(cell)
        if name not in names:
            continue
        if name in positions:
            raise InputError(f"{path} has two columns {name}. Delete or rename one.")
        if unit not in _VOXEL_UNITS:
            raise InputError(f"The column '{cell}' of {path} is not in pixels. Divide it by the size of a pixel.")
        positions[name] = position
    return positions


def _cell(cells: list[str], position: int) -> str:
    return cells[position].casefold().translate(_TYPOGRAPHY) if position < len(cells) else ""


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """The decimal mark of a table; None if nothing in it tells."""
    for cell in cells:
        if (marks := re.findall("[.,]", cell)) and not _AMBIGUOUS.fullmatch(cell):
            return marks[-1]
    has_commas = delimiter == ";" or any("," in cell for cell in cells)
    return None if has_commas else "."


def _number(cell: str, mark: str | None, place: str, name: str) -> float:
    if cell in _EMPTY_CELLS:
        return math.nan
    if mark is None and _AMBIGUOUS.fullmatch(cell):
        raise InputError(
            f"{place} has {name} = {cell}, which may be a fraction or over a thousand. "
            "Save the numbers without separators of thousands, and with two decimals at most."
        )
    plain = cell
    if mark:
        grouping = re.escape("." if mark == "," else ",")
        plain = re.sub(rf"(?<=\d)[ {grouping}](?=\d{{3}}(\D|$))", "", cell).replace(",", ".")
    if not _NUMBER.fullmatch(plain):
        raise InputError(f"{place} has '{cell[:40]}' for {name}, which is not a number. Correct it, or delete the row.")
    return float(plain)
