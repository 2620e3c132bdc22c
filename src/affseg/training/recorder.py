"""Writing the curves: always to the project's CSV, and to TensorBoard when it is installed."""

import contextlib
import importlib.util
import math
from typing import Any

from affseg.store.curves import CurvePoint, append_point, rewind_curves
from affseg.store.project import Project


class Recorder:
    def __init__(self, project: Project, step: int) -> None:
        self._path = project.curves_path
        rewind_curves(self._path, step)
        self._unwritten: list[CurvePoint] = []
        self._board: Any = None
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(project.tensorboard), purge_step=step + 1)

    def add(self, point: CurvePoint) -> None:
        self._unwritten.append(point)
        self._write()
        if self._board:
            # A point with scores repeats the loss of the one before it.
            for name in ("loss", "learning_rate") if math.isnan(point.voi) else ("ap50", "voi"):
                self._board.add_scalar(name, getattr(point, name), point.step)

    def close(self) -> None:
        self._write()
        if self._board:
            self._board.close()

    def _write(self) -> None:
        # On Windows, a spreadsheet that shows the file locks it. The rows wait until it lets go.
        with contextlib.suppress(PermissionError):
            while self._unwritten:
                append_point(self._path, self._unwritten[0])
                del self._unwritten[0]
