"""Following what another process trains in the project, by looking at the files that it writes."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from affseg.errors import InputError
from affseg.pipelines.status import Status, read_status
from affseg.progress import Event, Monitor
from affseg.session.jobs import every
from affseg.store.curves import CurvePoint, read_curves
from affseg.store.locking import holder_of
from affseg.store.project import Project
from affseg.store.snapshots import list_snapshots, step_of
from affseg.training.events import SnapshotTaken

_LOOK_SECONDS = 1.0


@dataclass(frozen=True)
class Followed(Event):
    """The state of a training that is not ours. `trainer` names its process, and is None once that has ended."""

    trainer: str | None
    points: tuple[CurvePoint, ...]
    status: Status


@dataclass(frozen=True)
class ModelSaved(Event):
    """The project's model file has been replaced."""


class Follower:
    """Reports every change to the project's curves, model and snapshots since it was made."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._history: tuple[object, ...] = (None, *self._history_stamps())
        self._model = _stamp(project.model_path)
        self._snapshot = list_snapshots(project.snapshots)[-1:]

    def run(self, monitor: Monitor) -> None:
        for _ in every(_LOOK_SECONDS, monitor):
            # A file may be replaced or thinned out while it is read, and is tried again at the next look.
            with contextlib.suppress(OSError, InputError, KeyError, ValueError):
                self.look(monitor)

    def look(self, monitor: Monitor) -> None:
        project = self._project
        trainer = holder_of(project.training_lock)
        history, model = (trainer, *self._history_stamps()), _stamp(project.model_path)
        snapshot = list_snapshots(project.snapshots)[-1:]
        # This is cancelled before the window itself trains, so all that was seen up to here is another's work.
        monitor.check()
        if history != self._history:
            project.reload()
            monitor.report(Followed(trainer, tuple(read_curves(project.curves_path)), read_status(project.status_path)))
            self._history = history
        if model and model != self._model:
            monitor.report(ModelSaved())
            self._model = model
        if snapshot and snapshot != self._snapshot:
            monitor.report(SnapshotTaken(snapshot[0], step_of(snapshot[0])))
            self._snapshot = snapshot

    def _history_stamps(self) -> tuple[object, object]:
        return _stamp(self._project.curves_path), _stamp(self._project.status_path)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file does."""
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_mtime_ns, facts.st_size
