"""The live preview: segmenting what the user is looking at, again as the view moves and the weights improve."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from psygnal import Signal

from affseg.inference.predictor import InputCache, LoadedModel
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.pipelines.datatypes import View, VoxelClasses
from affseg.progress import Event, Monitor
from affseg.session.data import DataController
from affseg.session.first_guess import FirstGuessController
from affseg.session.jobs import Ended, Job, JobQueue
from affseg.session.model import ModelController, ModelSource
from affseg.session.training import TrainingController
from affseg.store.image import Image
from affseg.training.events import LabelsRead

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation

#: The share of the time that the preview may take from training.
_SHARE = 0.2
#: A move of the view is served at once for as long as the preview is ahead of its share by less than this.
_CREDIT_SECONDS = 1.5
#: The view counts as moved once it has stood still for this long, so that no credit is spent in the middle of a pan.
_SETTLE_SECONDS = 0.06
#: The model is an average over a growing number of steps. So between two refreshes lies this share of the time since
#: the labels last changed, within these limits.
_REST_SHARE, _MIN_REST_SECONDS, _MAX_REST_SECONDS = 0.25, 0.7, 5.0
#: An untrained network outlines only noise, which is also slow to segment.
_HEAD_START_SECONDS = 2.0
#: While no training waits for it, a 2D network outlines all of a view with up to this many pixels: a camera's picture.
_MAX_IDLE_PIXELS = 1_500_000


@dataclass(frozen=True)
class Previewed(Event):
    """`step` is that of the weights that made the segmentation."""

    segmentation: Segmentation
    step: int


class PreviewController:
    """`job` reports each `Previewed`."""

    #: `segmentation` has been dropped, since the model that made it is gone, or replaced by one that is held.
    cleared = Signal()

    def __init__(
        self,
        jobs: JobQueue,
        data: DataController,
        first_guess: FirstGuessController,
        model: ModelController,
        training: TrainingController,
    ) -> None:
        self._data = data
        self._model = model
        self._training = training
        self._attempt: object = None
        self.is_held = False
        #: Whether the latest attempt has ended in an error, so that no outlines are to be waited for.
        self.has_failed = False
        self.worker = PreviewWorker()
        #: The latest preview.
        self.segmentation: Segmentation | None = None
        self.job: Job[None] = Job(jobs, "preview", needs_torch=True)
        self.job.on(Previewed, self._take)
        self.job.ended.connect(self._note_end)
        self.classes_job: Job[VoxelClasses | None] = Job(jobs, "voxel-classes", needs_torch=True)
        training.job.started.connect(self._give_head_start)
        training.job.on(LabelsRead, lambda _: self.worker.throttle.hurry(time.monotonic()))
        training.started_over.connect(self._clear)
        first_guess.method_changed.connect(self._clear_guess)

    def look_at(self, view: View | None) -> None:
        if self.is_held:
            return
        # First, since a first guess fits only its own image.
        self.sync()
        if view != self.worker.view:
            self.worker.look_at(view)
        # A preview that failed, as on an image that the model cannot read, is tried again when either changes.
        attempt = (view, self.worker.source.loaded, self.worker.source.control)
        if view and attempt != self._attempt and not self.job.is_running:
            self.has_failed = False
            self.job.start(self.worker.run)
        self._attempt = attempt

    def hold(self, segmentation: Segmentation | None) -> None:
        """Keep to `segmentation` wherever the user looks; or with None, follow the view again."""
        self.job.discard()
        self.worker = PreviewWorker()
        self.segmentation, self.is_held, self._attempt = segmentation, segmentation is not None, None
        self.cleared.emit()

    def withdraw(self) -> None:
        """Drop the outlines, while they mean nothing. The next view brings them back."""
        if (self.segmentation or self.job.is_running) and not self.is_held:
            self._clear()

    def sync(self) -> None:
        """Give the worker the model in use, and the event that holds up a training that is taking steps."""
        control = self._training.control
        self.worker.source = self._model.source
        self.worker.may_step = control.may_step if self._training.is_running and not control.paused else None

    def predict_classes(self, target: View | Image) -> None:
        """`classes_job` gives the class of each voxel; or None for a view, while the model knows no classes."""
        source, names = self._model.source, dict(self._data.classes.names)

        def work(monitor: Monitor) -> VoxelClasses | None:
            from affseg.pipelines.segment_interactive import predict_classes

            return predict_classes(source.get(), target, names, monitor)

        self.classes_job.start(work)

    def _take(self, event: Previewed) -> None:
        self.segmentation = event.segmentation

    def _note_end(self, event: Ended) -> None:
        self.has_failed = bool(event.error)

    def _give_head_start(self) -> None:
        self.worker.throttle.hold(time.monotonic())

    def _clear(self) -> None:
        self.hold(None)

    def _clear_guess(self) -> None:
        if (self.segmentation or self.job.is_running) and not self._model.is_ready:
            self._clear()


class Throttle:
    """Says when the preview may take the processor from training without going beyond its share of the time."""

    def __init__(self) -> None:
        self.seconds_taken = 0.0
        self._paid_off_at = self._held_until = self._ended_at = 0.0
        self._changed_at = math.inf

    def hold(self, now: float) -> None:
        self._held_until = now + _HEAD_START_SECONDS

    def hurry(self, now: float) -> None:
        """The labels have changed, so the outlines soon will."""
        self._changed_at = now

    def allows_move(self, now: float) -> bool:
        return (self._paid_off_at - now) * _SHARE < _CREDIT_SECONDS

    def allows_refresh(self, now: float) -> bool:
        rest = min(max(_REST_SHARE * (self._ended_at - self._changed_at), _MIN_REST_SECONDS), _MAX_REST_SECONDS)
        return now >= max(self._paid_off_at, self._held_until, self._ended_at + rest)

    def charge(self, start: float, end: float) -> None:
        self.seconds_taken += end - start
        self._paid_off_at = max(self._paid_off_at, start) + (end - start) / _SHARE
        self._ended_at, self._changed_at = end, min(self._changed_at, start)


class PreviewWorker:
    """Its owner calls `look_at` and sets `source` and `may_step`; `run` follows them in a thread of its own."""

    def __init__(self) -> None:
        self.view: View | None = None
        self.source = ModelSource()
        #: The `TrainingControl.may_step` of a training that is taking steps.
        self.may_step: threading.Event | None = None
        self.throttle = Throttle()
        self._moved_at = 0.0
        self._inputs = InputCache()
        self._shown: Segmentation | None = None

    def look_at(self, view: View | None) -> None:
        self._moved_at = time.monotonic()
        self.view = view

    def run(self, monitor: Monitor) -> None:
        from affseg.inference.view import with_stable_ids

        monitor = monitor.without_repeats()
        seen_view = seen_version = None
        was_cut_short = False
        step = 0
        while True:
            monitor.check()
            view, source, may_step, shown = self.view, self.source, self.may_step, self._shown
            version, threshold = source.version, source.threshold
            # What was left out for the sake of training is made up for when that stops or pauses.
            is_outdated = version != seen_version or (was_cut_short and not may_step)
            is_due = self._is_due(has_moved=view != seen_view, is_outdated=is_outdated)
            if shown and threshold is not None and threshold != shown.settings.segment.threshold:
                fresh = shown.with_threshold(threshold)
            elif view and is_due and (previewed := self._preview(view, source, may_step, monitor)):
                fresh = previewed.segmentation
                was_cut_short = may_step is not None and fresh.box != view.box
                if view == seen_view != self.view:
                    # Drawing a refresh of the place that the user has just left would only delay the new one.
                    continue
                seen_view, seen_version = view, version
                step = previewed.step
            else:
                time.sleep(0.02)
                continue
            self._shown = with_stable_ids(fresh, shown)
            monitor.report(Previewed(self._shown, step))

    def _is_due(self, *, has_moved: bool, is_outdated: bool) -> bool:
        now = time.monotonic()
        if now < self._moved_at + _SETTLE_SECONDS or not (has_moved or is_outdated):
            return False
        if not self.may_step or self.throttle.allows_refresh(now):
            return True
        return has_moved and self._shown is not None and self.throttle.allows_move(now)

    def _preview(
        self, view: View, source: ModelSource, may_step: threading.Event | None, monitor: Monitor
    ) -> Previewed | None:
        """None while there is no model."""

        def work() -> Previewed | None:
            model = source.get()
            return Previewed(self._segment(view, model, may_step, monitor), model.steps or 0) if model else None

        # OpenMP's workers live as long as the thread that used them. While there are more of them than cores, those
        # of training sleep between operations, which makes a step up to a tenth slower.
        with ThreadPoolExecutor(1, "affseg-preview") as passing_thread:
            return passing_thread.submit(work).result()

    def _segment(
        self, view: View, model: LoadedModel, may_step: threading.Event | None, monitor: Monitor
    ) -> Segmentation:
        from affseg.inference.view import segment_box

        view = _affordable_part(view, model, is_training=may_step is not None)
        start = time.monotonic()
        try:
            # Beside a GPU the processor has time for both.
            if may_step and not model.is_accelerated:
                may_step.clear()
            predictor = self._inputs.get_predictor(model, view.image, view.sample, monitor)
            return segment_box(predictor, view.box, view.sample, outputs=WATERSHED_INPUTS)
        finally:
            if may_step:
                may_step.set()
                self.throttle.charge(start, time.monotonic())


def _affordable_part(view: View, model: LoadedModel, *, is_training: bool) -> View:
    """The view, or its middle if all of it would take too long."""
    is_2d = model.settings.ndim == 2
    # A 3D network reads some twenty planes to predict one.
    side = 640 if is_2d else 256
    if model.is_accelerated:
        side *= 2
    max_pixels = max(side**2, _MAX_IDLE_PIXELS) if is_2d and not is_training else side**2
    is_plane = view.box.shape[:-2] in ((), (1,))
    return view if is_plane and view.box.size <= max_pixels else view.bounded(side, planes=8)
