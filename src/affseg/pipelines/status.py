"""A training run's `log.txt` and `status.json`, which a window in another process follows. Does not load torch."""

import contextlib
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from affseg.pipelines.messages import describe_classes, describe_pace, describe_scores
from affseg.progress import Event, EventCallback, Notice
from affseg.store.atomic import write_bytes
from affseg.store.curves import write_class_scores
from affseg.store.project import Project
from affseg.training.events import ClassesScored, Finished, Started, Stepped, Validated

_PACE_SECONDS = 3.0
_MAX_BYTES = 2**16


class Status(BaseModel, frozen=True):
    """The sentences that the trainer's own window or terminal shows."""

    format_version: Literal[1] = 1
    objects_fill: bool = False
    pace: str = ""
    verdict: str = ""
    #: Empty while training runs, and if it was killed.
    ending: str = ""


def describe_validation(event: Validated) -> str:
    return f"{describe_scores(event.scores)}. {event.advice}".strip() if event.scores else event.advice


def describe_ending(event: Finished) -> str:
    return f"{event.reason} Using step {event.model_step}."


def read_status(path: Path) -> Status:
    """The status in `path`. It is empty if the file is missing or cannot be used, since nothing depends on it."""
    try:
        with path.open("rb") as file:
            return Status.model_validate_json(file.read(_MAX_BYTES))
    except (OSError, ValueError):
        return Status()


class TrainingLog:
    """An event callback that writes the events of training into the project, and passes them on to `listener`."""

    def __init__(self, project: Project, listener: EventCallback) -> None:
        self._project = project
        self._listener = listener
        self._status = Status()
        self._device = ""
        self._pace_due = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice | Started | Finished):
            self._project.log(event.text if isinstance(event, Notice) else repr(event))
        self._update_status(event)
        self._listener(event)
        if isinstance(event, ClassesScored) and event.is_final:
            path = write_class_scores(self._project.folder, event.confusion)
            where = f" The confusion matrix is in {path}" if event.confusion else ""
            self(Notice(describe_classes(event.confusion) + where))

    def _update_status(self, event: Event) -> None:
        match event:
            case Started(settings=settings, device_name=name):
                self._device = name
                self._write(objects_fill=settings.data.objects_fill, pace="starting...")
            case Stepped() if time.monotonic() >= self._pace_due:
                self._pace_due = time.monotonic() + _PACE_SECONDS
                pace = describe_pace(event.point.step, event.steps_per_second, self._device, event.seconds_left)
                self._write(pace=pace)
            case Validated(settings=settings):
                self._write(objects_fill=settings.data.objects_fill, verdict=describe_validation(event))
            case Finished():
                self._write(ending=describe_ending(event))

    def _write(self, **changes: Any) -> None:
        self._status = self._status.model_copy(update=changes)
        # Windows refuses while a follower reads the file, which is no reason to end training.
        with contextlib.suppress(OSError):
            write_bytes(self._project.status_path, self._status.model_dump_json(indent=1).encode())
