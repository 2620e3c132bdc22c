"""Saving what the user does, a few times a second, and holding on to it while the disk refuses."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from affseg.annotation.dots import DotLabels
from affseg.annotation.painting import Painting
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError, explain
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.pictures import ProjectPicture, record_pictures
from affseg.pipelines.project import ProjectLock
from affseg.progress import Monitor, Notice
from affseg.session.jobs import every
from affseg.settings.choices import Choices
from affseg.store import recent
from affseg.store.project import Project

_FLUSH_SECONDS = 0.4
#: The panel shows only its latest message.
_REMINDER_SECONDS = 15.0


@dataclass(frozen=True)
class NotSaved(Notice):
    """There are strokes that are only in memory."""


@dataclass(frozen=True)
class PictureList:
    """The project's pictures and pairs at one moment, for another thread to store."""

    pictures: Sequence[ProjectPicture]
    data: TrainingData
    copy_limit: float
    #: Differs between two lists if training would read something else.
    readings: object

    @classmethod
    def of(cls, pictures: Sequence[ProjectPicture], data: TrainingData, copy_limit: float) -> "PictureList":
        readings = [[(pair, pair.raw) for pair in pairs] for pairs in (data.training, data.validation)]
        return cls(pictures, data, copy_limit, readings)

    @property
    def paintings(self) -> list[Painting]:
        return [picture.painting for picture in self.pictures if picture.painting]

    @property
    def holds_work(self) -> bool:
        """Whether it is worth making a project for. Merely opening pictures is not."""
        return any(picture.painting or picture.condition for picture in self.pictures)


class Autosave:
    """Any thread may call the methods."""

    def __init__(
        self, project: Project, lock: ProjectLock, pictures: PictureList, classes: ClassLabels, dots: DotLabels
    ) -> None:
        self._project, self._lock, self._classes, self._dots = project, lock, classes, dots
        self._pictures = self._saved_pictures = pictures
        self._choices: Choices | None = None
        self._saved_choices: Choices | None = None
        self._may_give_up = False
        self._saving = threading.Lock()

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

    def save_pictures(self, pictures: PictureList, *, with_data: bool = False) -> None:
        """Write the list with the next flush, or once there is a project. `with_data`, even unchanged pairs."""
        if with_data:
            self._saved_pictures = replace(self._saved_pictures, readings=None)
        self._pictures = pictures

    def flush(self) -> None:
        with self._saving:
            if unsaved := self._unsaved():
                self._lock.take()
            for part in unsaved:
                part.flush()
            self._save_pictures()
            self._may_give_up = False
            self._save_choices()

    def check_saved(self) -> None:
        """Before the project is left: raise an InputError if strokes would be lost, but only the first time."""
        if (fault := self._try_to_flush()) and not self._may_give_up:
            self._may_give_up = True
            raise InputError(f"{fault} Use 'Save as...' to keep them, or do this again to give them up.")

    def copy_to(self, folder: Path) -> Project:
        """A copy of the project, with the strokes and pictures that could not be saved in it."""
        with self._saving:
            listed = self._pictures
            # This is also the way out of a project that cannot be written to.
            with contextlib.suppress(OSError):
                self._record(listed)
            copy = self._project.copy_to(folder)
            for part in self._unsaved():
                part.write_unsaved(copy.annotations)
            self._may_give_up = True
        return copy

    def finish(self) -> None:
        """Flush for the last time. A failure is logged, since there is no window left to show it."""
        if (fault := self._try_to_flush()) and not self._may_give_up:
            logging.getLogger("affseg").warning(fault)

    def _unsaved(self) -> list[Painting | ClassLabels | DotLabels]:
        parts: list[Painting | ClassLabels | DotLabels] = [*self._pictures.paintings, self._classes, self._dots]
        return [part for part in parts if not part.is_saved]

    def _try_to_flush(self) -> str | None:
        try:
            self.flush()
        except Exception as error:
            return f"Your latest strokes are not saved. {explain(error)}"
        return None

    def _save_pictures(self) -> None:
        listed = self._pictures
        if listed is self._saved_pictures or not (self._project.exists or listed.holds_work):
            return
        is_painting_unlisted = listed.paintings != self._saved_pictures.paintings
        # No work is lost with the rest of the list, so that is tried again without a word.
        with contextlib.suppress(*([] if is_painting_unlisted else [OSError, InputError])):
            self._lock.take()
            self._record(listed)

    def _record(self, listed: PictureList) -> None:
        # Pairs that the window has not changed are left as they are, since another process may have set them.
        with_data = listed.readings != self._saved_pictures.readings
        record_pictures(self._project, listed.pictures, listed.data, listed.copy_limit, with_data=with_data)
        self._saved_pictures = listed
        recent.remember(self._project.folder)

    def _save_choices(self) -> None:
        choices = self._choices
        with contextlib.suppress(OSError, InputError):
            if self._project.exists and choices is not self._saved_choices:
                self._project.update(choices=choices)
                self._saved_choices = choices
