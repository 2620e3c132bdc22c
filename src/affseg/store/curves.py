"""The CSV files that training writes: its curves, and the confusion matrix of the voxel classes."""

import contextlib
import csv
import io
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from affseg.ops.metrics import Confusion
from affseg.store.atomic import remove, with_retries, write_bytes


@dataclass(frozen=True)
class CurvePoint:
    """One row of `curves.csv`. The scores and the validation loss are NaN on steps without validation."""

    step: int
    seconds: float
    loss: float
    learning_rate: float
    ap50: float = math.nan
    voi: float = math.nan
    validation_loss: float = math.nan
    #: A checksum of the labels that this step learned from, or 0 if that is not known.
    labels_checksum: int = 0

    @property
    def is_scored(self) -> bool:
        return not math.isnan(self.voi)


def steps_of_label_changes(points: Sequence[CurvePoint]) -> list[int]:
    """The last step before each change of the labels."""
    known = (point for point in points if point.labels_checksum)
    return [old.step for old, new in itertools.pairwise(known) if old.labels_checksum != new.labels_checksum]


def read_curves(path: Path) -> list[CurvePoint]:
    """The rows of the file, without any that a crash cut short. Those of format 1 end with the VOI."""
    header, *rows = _content(path).split(b"\n")
    points = []
    for row in rows[:-1]:
        with contextlib.suppress(ValueError, OverflowError):
            cells = [float(cell) if cell.strip() else math.nan for cell in row.split(b",")]
            step, seconds, loss, rate, ap50, voi, *later = cells
            validation_loss, checksum = later or (math.nan, 0)
            if len(cells) > header.count(b","):
                points.append(CurvePoint(int(step), seconds, loss, rate, ap50, voi, validation_loss, int(checksum)))
    return points


def rewind_curves(path: Path, step: int) -> None:
    """Start the file, or drop the rows after `step`, whose training was never saved."""
    header = ",".join(field.name for field in fields(CurvePoint)) + "\n"
    content = "".join([header, *(_row(p) for p in read_curves(path) if p.step <= step)]).encode()
    # On Windows, it cannot be replaced while a spreadsheet shows it.
    if content != _content(path):
        write_bytes(path, content)


def append_point(path: Path, point: CurvePoint) -> None:
    """Append a row. One that a full disk cuts short is truncated away, so that the next does not run into it."""
    length = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(_row(point).encode())
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, length)
        raise


def write_class_scores(project: Path, confusion: Confusion | None) -> Path:
    """Write the confusion matrix into the `project` folder; with None, delete that of an earlier model."""
    path = project / "class-scores.csv"
    if confusion is None:
        remove(path)
        return path
    # No cell starts with the user's text, which a spreadsheet might take for a formula.
    rows: list[list[object]] = [["voxels", *(f"predicted {name}" for name in confusion.names), "IoU"]]
    for name, counts, iou in zip(confusion.names, confusion.counts.tolist(), confusion.iou, strict=True):
        rows.append([f"marked {name}", *counts, "" if math.isnan(iou) else f"{iou:.4f}"])
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    write_bytes(path, text.getvalue().encode("utf-8-sig"))
    return path


def _content(path: Path) -> bytes:
    return with_retries(path.read_bytes) if path.is_file() else b""


def _row(point: CurvePoint) -> str:
    step, *numbers, checksum = astuple(point)
    return ",".join([str(step), *("" if math.isnan(n) else f"{n:.6g}" for n in numbers), str(checksum)]) + "\n"
