"""`status.json`: what a trainer says beside its curves, for a window in another process."""

import contextlib
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from affseg.pipelines.messages import describe_pace, describe_scores
from affseg.progress import Event
from affseg.store.atomic import write_bytes
from affseg.store.project import Project
from affseg.training.events import Finished, Started, Stepped, Validated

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
    """An empty one if the file is missing or cannot be used, since nothing depends on it."""
    try:
        with path.open("rb") as file:
            return Status.model_validate_json(file.read(_MAX_BYTES))
    except (OSError, ValueError):
        return Status()


class StatusWriter:
    def __init__(self, project: Project) -> None:
        self._path, self._status = project.status_path, Status()
        self._device, self._pace_due = "", 0.0

    def note(self, event: Event) -> None:
        match event:
            case Started(settings=settings, device=device):
                self._device = device.partition(" (")[0]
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
            write_bytes(self._path, self._status.model_dump_json(indent=1).encode())
