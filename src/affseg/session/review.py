"""Correcting the window's result: each gesture is worked out, saved and taught in the background, in its turn."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.correcting.to_annotation import sync_annotation
from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.pipelines.result_store import has_corrections, open_corrections, results_in
from affseg.progress import Event, Monitor
from affseg.session.events import PaintingOpened, Segmented
from affseg.session.jobs import Ended
from affseg.store.project import CORRECTIONS

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation
    from affseg.session.session import Session

CORRECTING, TEACHING = "corrections", "teaching"

Gesture = Callable[[Corrected, Monitor], Edit]


@dataclass(frozen=True)
class Edited(Event):
    """The corrected objects are now these. `edit` has just been made, redone or undone, if any has."""

    current: Corrected
    to_undo: Edit | None
    to_redo: Edit | None
    edit: Edit | None


@dataclass(frozen=True)
class Taught(Event):
    """So many corrected and confirmed objects are in the annotation."""

    count: int


class Review:
    """For the workbench's own thread. No method waits; what came of it is told by an `Edited` event."""

    def __init__(self, session: Session) -> None:
        self._session = session
        #: None while there is no whole-image result, or its corrections are being opened.
        self.state: Edited | None = None
        #: Why the result's corrections could not be opened.
        self.fault: str | None = None
        self._turns: collections.deque[Callable[[Monitor], object]] = collections.deque()
        self._is_lesson_due = self._resumes_training = False
        self._replaced: Pair | None = None
        # These three belong to the job whose turn it is.
        self._corrections: Corrections | None = None
        self._folder: Path | None = None
        self._is_edited = False
        session.listen(self._follow)

    @property
    def current(self) -> Corrected | None:
        return self.state.current if self.state else None

    @property
    def is_busy(self) -> bool:
        return self._session.jobs.is_running(CORRECTING)

    @property
    def painting(self) -> Painting | None:
        """The annotation of the image that was segmented, if it has one."""
        result = self._session.result
        return next((p for p in self._session.paintings if result and p.pair.raw.is_same_image(result.image)), None)

    def do(self, gesture: Gesture) -> None:
        def change(corrections: Corrections, monitor: Monitor) -> Edit:
            corrections.apply(edit := gesture(corrections.current, monitor))
            return edit

        self._change(change)

    def undo(self) -> None:
        self._change(lambda corrections, _: corrections.undo())

    def redo(self) -> None:
        self._change(lambda corrections, _: corrections.redo())

    def start_annotation(self) -> None:
        """Give the segmented image an annotation to teach through. Training stops for that, and then goes on."""
        session = self._session
        if (result := session.result) and not self.painting:
            self._resumes_training = session.is_training
            self._replaced = next(
                (pair for pair in session.given.training if pair.raw.is_same_image(result.image)), None
            )
            session.start_annotating(result.image, self._replaced)

    def _forget_replaced_labels(self) -> None:
        """Training may go on before any window has noticed that the annotation has taken their place."""
        given = self._session.given
        self._session.given = replace(given, training=[pair for pair in given.training if pair is not self._replaced])

    def _change(self, change: Callable[[Corrections, Monitor], Edit | None]) -> None:
        def work(monitor: Monitor) -> None:
            if self._corrections and (edit := change(self._corrections, monitor)):
                self._is_edited = True
                _report(self._corrections, edit, monitor)

        if self.state:
            self._in_turn(work)

    def _open(self, result: Segmentation, folder: Path, monitor: Monitor) -> None:
        corrections = open_corrections(result, folder, monitor)
        try:
            if old := self._to_carry(result, folder, monitor):
                corrections.transfer_from(old, monitor)
            else:
                self._is_edited = False
        except InputError as error:
            # Otherwise one damaged result would keep every later one from being corrected.
            monitor.notice(f"Your earlier corrections stay with their result, and were not carried over. {error}")
            self._is_edited = False
        self._corrections, self._folder = corrections, folder
        _report(corrections, None, monitor)

    def _to_carry(self, result: Segmentation, folder: Path, monitor: Monitor) -> Corrected | None:
        """The corrections of another result of the same image, if they are later than any that `folder` has."""
        from affseg.inference.result_io import open_segmentation

        if self._corrections and self._folder and self._folder.parent == folder.parent and self._folder != folder:
            shown = self._corrections.current
            supersedes = self._is_edited and shown.segmentation.box & result.box == result.box
            return shown if supersedes or not has_corrections(folder) else None
        if has_corrections(folder) or not (others := list(filter(has_corrections, results_in(folder.parent)))):
            return None
        latest = max(others, key=lambda other: (other / CORRECTIONS).stat().st_mtime_ns)
        return open_corrections(open_segmentation(latest, result.image), latest, monitor).current

    def _follow_slider(self, monitor: Monitor) -> None:
        # Only the latest of many moves needs to be followed.
        corrections, result = self._corrections, self._session.result
        shown = corrections.current.segmentation if corrections else None
        if corrections and result and shown and shown is not result and shown.fragments is result.fragments:
            corrections.set_segmentation(result)
            _report(corrections, None, monitor)

    def _in_turn(self, work: Callable[[Monitor], object]) -> None:
        self._turns.append(work)
        self._start_what_is_due()

    def _start_what_is_due(self) -> None:
        session, jobs = self._session, self._session.jobs
        if session.is_closed:
            return
        if self._turns and not self.is_busy:
            jobs.start(CORRECTING, self._turns.popleft())
        now, painting, folder = self.current, self.painting, session.results.folder
        if self._is_lesson_due and now and painting and folder and not jobs.is_running(TEACHING):
            self._is_lesson_due = False
            jobs.start(
                TEACHING, lambda monitor: monitor.report(Taught(sync_annotation(painting, now, folder.name, monitor)))
            )

    def _follow(self, kind: str, event: Event) -> None:
        results = self._session.results
        match event:
            case Segmented() if kind == "table":
                self._turns.append(self._follow_slider)
            case Segmented(result, folder):
                self.state = self.fault = None
                if folder:
                    self._turns.append(lambda monitor: self._open(result, folder, monitor))
            case Edited(now) if results.current and now.segmentation.fragments is results.current.fragments:
                self.state, self.fault, self._is_lesson_due = event, None, True
                results.corrected, results.corrected_count = now.objects, now.count
            case PaintingOpened():
                self._is_lesson_due = True
                self._forget_replaced_labels()
            case Ended() if kind == "annotate" and self._resumes_training:
                self._resumes_training = False
                self._session.train()
            case Ended(error) if kind == CORRECTING and not self.state:
                self.fault = error or self.fault
            case Ended():
                pass
            case _:
                return
        self._start_what_is_due()


def _report(corrections: Corrections, edit: Edit | None, monitor: Monitor) -> None:
    monitor.report(Edited(corrections.current, corrections.to_undo, corrections.to_redo, edit))
