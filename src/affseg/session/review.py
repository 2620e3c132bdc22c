"""Correcting the result: each gesture is worked out and saved in the background, in its turn, and then teaches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from psygnal import Signal

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.correcting.to_annotation import sync_annotation
from affseg.annotation.painting import Painting
from affseg.errors import InputError
from affseg.inference.result import open_segmentation
from affseg.pipelines.result_store import has_corrections, open_corrections, results_in
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Ended, Job, JobQueue, Policy, Work
from affseg.session.results import ResultController
from affseg.session.training import TrainingController
from affseg.store.image import Labels
from affseg.store.project import CORRECTIONS

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation

Gesture = Callable[[Corrected, Monitor], Edit]


@dataclass(frozen=True)
class ReviewState:
    """The corrected objects and their history. `edit` has just been made, redone or undone, if any has."""

    corrected: Corrected
    to_undo: Edit | None
    to_redo: Edit | None
    edit: Edit | None


class ReviewController:
    edited = Signal(ReviewState)

    def __init__(
        self, jobs: JobQueue, data: DataController, training: TrainingController, results: ResultController
    ) -> None:
        self._data = data
        self._training = training
        self._results = results
        self._editor = _Editor()
        #: None while there is no whole-image result, or its corrections are being opened.
        self.state: ReviewState | None = None
        #: Why the result's corrections could not be opened.
        self.fault: str | None = None
        self.job: Job[ReviewState | None] = Job(jobs, "corrections", self._take_state, policy=Policy.QUEUE)
        self.job.ended.connect(self._note_fault)
        #: Gives the number of corrected and confirmed objects that are in the annotation.
        self.teach_job: Job[int] = Job(jobs, "teach", policy=Policy.COALESCE)
        results.replaced.connect(self._open)
        results.rethresholded.connect(lambda: self.job.schedule(self._prepare_rethreshold))
        data.painting_job.succeeded.connect(lambda: self.teach_job.schedule(self._prepare_teaching))

    @property
    def current(self) -> Corrected | None:
        return self.state.corrected if self.state else None

    @property
    def objects(self) -> Labels | None:
        """The objects that are shown and saved: with their corrections, once those are open."""
        segmentation = self.current or self._results.current
        return segmentation.objects if segmentation else None

    @property
    def is_busy(self) -> bool:
        return self.job.is_running

    @property
    def painting(self) -> Painting | None:
        """The annotation of the image that was segmented, if it has one."""
        return next((painting for painting in self._data.paintings if self._results.is_of(painting.pair.raw)), None)

    def do(self, gesture: Gesture) -> None:
        def change(corrections: Corrections, monitor: Monitor) -> Edit:
            edit = gesture(corrections.current, monitor)
            corrections.apply(edit)
            return edit

        self._change(change)

    def undo(self) -> None:
        self._change(lambda corrections, _: corrections.undo())

    def redo(self) -> None:
        self._change(lambda corrections, _: corrections.redo())

    def start_annotation(self) -> None:
        """Give the segmented image an annotation, through which its corrections teach."""
        if (result := self._results.current) and not self.painting:
            labelled = (pair for pair in self._data.external if self._results.is_of(pair.raw))
            self._training.start_annotating(result.image, next(labelled, None))

    def _change(self, change: Callable[[Corrections, Monitor], Edit | None]) -> None:
        if self.state:
            self.job.start(partial(self._editor.change, change))

    def _open(self) -> None:
        self.state = self.fault = None
        if (result := self._results.current) and result.folder:
            self.job.start(partial(self._editor.open, result, result.folder))

    def _prepare_rethreshold(self) -> Work[ReviewState | None] | None:
        # Of many moves of the slider, only the latest needs to be followed.
        result = self._results.current
        return partial(self._editor.rethreshold, result) if result else None

    def _prepare_teaching(self) -> Work[int] | None:
        corrected, painting, folder = self.current, self.painting, self._results.folder
        return partial(sync_annotation, painting, corrected, folder.name) if corrected and painting and folder else None

    def _take_state(self, state: ReviewState | None) -> None:
        if state and self._results.has_fragments_of(state.corrected.segmentation):
            self.state = state
            self.fault = None
            self.teach_job.schedule(self._prepare_teaching)
            self.edited.emit(state)

    def _note_fault(self, event: Ended) -> None:
        if event.error and not self.state:
            self.fault = event.error


class _Editor:
    """The open corrections. They belong to the work whose turn it is, and never to the session's thread."""

    def __init__(self) -> None:
        self._corrections: Corrections | None = None
        self._folder: Path | None = None
        self._is_edited = False

    def open(self, result: Segmentation, folder: Path, monitor: Monitor) -> ReviewState:
        corrections = open_corrections(result, folder, monitor)
        try:
            if earlier := self._earlier_corrections(result, folder, monitor):
                corrections.transfer_from(earlier, monitor)
            else:
                self._is_edited = False
        except InputError as error:
            # Otherwise one damaged result would keep every later one from being corrected.
            monitor.notice(f"Your earlier corrections stay with their result, and were not carried over. {error}")
            self._is_edited = False
        self._corrections, self._folder = corrections, folder
        return _state_of(corrections)

    def change(self, change: Callable[[Corrections, Monitor], Edit | None], monitor: Monitor) -> ReviewState | None:
        if self._corrections and (edit := change(self._corrections, monitor)):
            self._is_edited = True
            return _state_of(self._corrections, edit)
        return None

    def rethreshold(self, result: Segmentation, monitor: Monitor) -> ReviewState | None:
        if not self._corrections:
            return None
        before = self._corrections.current.segmentation
        if before is result or before.fragments is not result.fragments:
            return None
        self._corrections.set_segmentation(result)
        return _state_of(self._corrections)

    def _earlier_corrections(self, result: Segmentation, folder: Path, monitor: Monitor) -> Corrected | None:
        """The corrections of another result of the same image, if they are later than any that `folder` has."""
        if self._corrections and self._folder and self._folder.parent == folder.parent and self._folder != folder:
            shown = self._corrections.current
            supersedes = self._is_edited and shown.segmentation.box & result.box == result.box
            return shown if supersedes or not has_corrections(folder) else None
        others = list(filter(has_corrections, results_in(folder.parent)))
        if has_corrections(folder) or not others:
            return None
        latest = max(others, key=lambda other: (other / CORRECTIONS).stat().st_mtime_ns)
        return open_corrections(open_segmentation(latest, result.image), latest, monitor).current


def _state_of(corrections: Corrections, edit: Edit | None = None) -> ReviewState:
    return ReviewState(corrections.current, corrections.to_undo, corrections.to_redo, edit)
