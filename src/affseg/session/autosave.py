"""Saving what the user does, a few times a second, and holding on to it while the disk refuses."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from affseg.annotation.painting import Painting
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError, explain
from affseg.pipelines.image_names import name_of
from affseg.pipelines.project import ProjectLock
from affseg.progress import Monitor, Notice
from affseg.session.jobs import every
from affseg.settings.choices import Choices
from affseg.store.image import Raster
from affseg.store.project import Project

_FLUSH_SECONDS = 0.4
#: The panel shows only its latest message.
_REMINDER_SECONDS = 15.0


@dataclass(frozen=True)
class NotSaved(Notice):
    """There are strokes that are only in memory."""


class Autosave:
    """Any thread may call the methods. `paintings` may grow."""

    def __init__(
        self, project: Project, lock: ProjectLock, paintings: Sequence[Painting], classes: ClassLabels
    ) -> None:
        self._project, self._lock, self._paintings, self._classes = project, lock, paintings, classes
        self._names: dict[str, str] = {}
        self._choices: Choices | None = None
        self._saved_choices: Choices | None = None
        self._may_give_up = False
        self._saving_strokes, self._saving_manifest = threading.Lock(), threading.Lock()

    def run(self, monitor: Monitor) -> None:
        """Flush again and again, until the job is cancelled."""
        if fault := self._lock.fault:
            monitor.notice(f"Nothing can be saved in this project. {fault} 'Save as...' makes a copy to work in.")
        warned_at: float | None = None
        for _ in every(_FLUSH_SECONDS, monitor):
            fault = self._try_to_flush()
            if fault and (warned_at is None or time.monotonic() > warned_at + _REMINDER_SECONDS):
                monitor.report(NotSaved(f"{fault} They are saved once that is fixed, or by 'Save as...' elsewhere."))
                warned_at = time.monotonic()
            elif not fault and warned_at is not None:
                monitor.notice("All your strokes are saved now.")
                warned_at = None

    @property
    def has_unsaved_choices(self) -> bool:
        return self._choices is not self._saved_choices

    def save_choices(self, choices: Choices) -> None:
        """Write `choices` with the next flush, or once the project exists."""
        self._choices = dict(choices)

    def save_name(self, raster: Raster, name: str) -> None:
        """Record the name of an image that has a file."""
        key = self._project.refer_to(raster.source).key
        if key in self._names or name != name_of(self._project, raster):
            self._names = self._names | {key: name}

    def flush(self) -> None:
        with self._saving_strokes:
            if unsaved := self._unsaved():
                self._lock.take()
            for part in unsaved:
                part.flush()
            self._may_give_up = False
        self._save_manifest()

    def check_saved(self) -> None:
        """Before the project is left: raise an InputError if strokes would be lost, but only the first time."""
        if (fault := self._try_to_flush()) and not self._may_give_up:
            self._may_give_up = True
            raise InputError(f"{fault} Use 'Save as...' to keep them, or do this again to give them up.")

    def copy_to(self, folder: Path) -> Project:
        """A copy of the project, with the strokes that could not be saved in it."""
        with self._saving_strokes:
            copy = self._project.copy_to(folder)
            for part in self._unsaved():
                part.write_unsaved(copy.annotations)
            copy.name_images(self._names)
            self._may_give_up = True
        return copy

    def finish(self) -> None:
        """Flush for the last time. A failure is logged, since there is no window left to show it."""
        if (fault := self._try_to_flush()) and not self._may_give_up:
            logging.getLogger("affseg").warning(fault)

    def _unsaved(self) -> list[Painting | ClassLabels]:
        parts: list[Painting | ClassLabels] = [*self._paintings, self._classes]
        return [part for part in parts if not part.is_saved]

    def _try_to_flush(self) -> str | None:
        try:
            self.flush()
        except Exception as error:
            return f"Your latest strokes are not saved. {explain(error)}"
        return None

    def _save_manifest(self) -> None:
        # No work is lost with names and settings, so they are tried again without a word.
        with self._saving_manifest, contextlib.suppress(OSError, InputError):
            if not self._project.exists:
                return
            choices = self._choices
            if choices is not self._saved_choices:
                self._project.update(choices=choices)
                self._saved_choices = choices
            self._project.name_images(self._names)
