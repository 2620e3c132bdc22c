"""Recording the curves, thinned so that they stay short: as CSV, and for any TensorBoard. Does not load torch."""

import contextlib
import importlib.util
import time
from collections.abc import Sequence
from pathlib import Path

from affseg.store.curves import CurvePoint, append_point, rewind_curves
from affseg.store.project import Project

#: Points lie apart by at least this share of their step, so that ten times the steps add 460 of each kind.
_MIN_GAP = 1 / 200


def adds_detail(point: CurvePoint, before: CurvePoint | None) -> bool:
    """Whether `point` is far enough from the one of its kind that was recorded `before` it."""
    return before is None or point.step - before.step >= _MIN_GAP * point.step


def thinned(points: Sequence[CurvePoint]) -> list[CurvePoint]:
    """The points that add detail, and the newest of each kind."""
    newest = {point.is_scored: point for point in points}
    remaining: list[CurvePoint] = []
    before: dict[bool, CurvePoint] = {}
    for point in points:
        kind = point.is_scored
        if point is newest[kind] or adds_detail(point, before.get(kind)):
            remaining.append(point)
            before[kind] = point
    return remaining


class Recorder:
    """Writes the points that add detail, and on closing the last ones."""

    def __init__(self, project: Project, step: int) -> None:
        self._path = project.curves_path
        rewind_curves(self._path, step)
        #: The last point that was written, with scores and without.
        self._written: dict[bool, CurvePoint] = {}
        #: Likewise, the last that was left out since anything was written.
        self._left_out: dict[bool, CurvePoint] = {}
        self._waiting: list[CurvePoint] = []
        self._board = _TensorBoardFile(project.tensorboard, step) if importlib.util.find_spec("tensorboard") else None

    def add(self, point: CurvePoint) -> None:
        if adds_detail(point, self._written.get(point.is_scored)):
            self._left_out.clear()
            self._write(point)
        else:
            self._left_out[point.is_scored] = point

    def close(self) -> None:
        for point in sorted(self._left_out.values(), key=lambda point: (point.step, point.is_scored)):
            self._write(point)
        self._append_rows()

    def _write(self, point: CurvePoint) -> None:
        self._written[point.is_scored] = point
        self._waiting.append(point)
        self._append_rows()
        if self._board:
            self._board.add(point)

    def _append_rows(self) -> None:
        # The rows wait while the disk is full, or while on Windows a spreadsheet that shows the file locks it.
        with contextlib.suppress(OSError):
            while self._waiting:
                append_point(self._path, self._waiting[0])
                del self._waiting[0]


class _TensorBoardFile:
    """A file of events for TensorBoard. Its own writer has a thread, which ends in a traceback on a full disk."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.affseg"
        self._has_failed = False
        self._append(file_version="brain.Event:2")
        # This hides what earlier files hold of later steps, which were never saved.
        self._append(step=step + 1, session_log={"status": "START"})

    def add(self, point: CurvePoint) -> None:
        # A point with scores repeats the loss of the one before it.
        names = ("ap50", "voi", "validation_loss") if point.is_scored else ("loss", "learning_rate")
        values = [{"tag": name, "simple_value": getattr(point, name)} for name in names]
        self._append(step=point.step, summary={"value": values})

    def _append(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        # Nothing can be read beyond a record that was cut short.
        if self._has_failed:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError:
            self._has_failed = True
