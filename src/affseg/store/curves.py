"""The training curves, as a CSV file that a spreadsheet opens."""

import csv
import io
import math
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from affseg.store.atomic import write_bytes


@dataclass(frozen=True)
class CurvePoint:
    """One row. The scores are NaN on steps without validation."""

    step: int
    seconds: float
    loss: float
    learning_rate: float
    ap50: float = math.nan
    voi: float = math.nan


def read_curves(path: Path) -> list[CurvePoint]:
    """The rows of the file, without any that a crash cut short."""
    points = []
    if path.is_file():
        for row in list(csv.reader(io.StringIO(path.read_text(encoding="utf-8"))))[1:]:
            try:
                step, seconds, loss, rate, ap50, voi = (float(cell or "nan") for cell in row)
                points.append(CurvePoint(int(step), seconds, loss, rate, ap50, voi))
            except ValueError:
                continue
    return points


def rewind_curves(path: Path, step: int) -> None:
    """Start the file, or drop the rows after `step`, whose training was never saved."""
    header = ",".join(field.name for field in fields(CurvePoint)) + "\n"
    write_bytes(path, "".join([header, *(_row(p) for p in read_curves(path) if p.step <= step)]).encode())


def append_point(path: Path, point: CurvePoint) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(_row(point))


def _row(point: CurvePoint) -> str:
    step, *numbers = astuple(point)
    return ",".join([str(step), *("" if math.isnan(n) else f"{n:.6g}" for n in numbers)]) + "\n"
