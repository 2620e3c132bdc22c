"""Writing the curves: always to the project's CSV, and to TensorBoard when it is installed."""

import importlib.util
import math
from typing import Any

from affseg.store.curves import CurvePoint, append_point, rewind_curves
from affseg.store.project import Project


class Recorder:
    def __init__(self, project: Project, step: int) -> None:
        self._path = project.curves_path
        rewind_curves(self._path, step)
        self._board: Any = None
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(project.tensorboard), purge_step=step + 1)

    def add(self, point: CurvePoint) -> None:
        append_point(self._path, point)
        for name in ("loss", "learning_rate", "ap50", "voi") if self._board else ():
            if not math.isnan(value := getattr(point, name)):
                self._board.add_scalar(name, value, point.step)

    def close(self) -> None:
        if self._board:
            self._board.close()
