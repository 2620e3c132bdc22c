"""The live preview: segmenting what the user is looking at, again as the view moves and the weights improve."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from affseg.inference.predictor import InputCache
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.pipelines.datatypes import View
from affseg.progress import Monitor
from affseg.session.events import Previewed

if TYPE_CHECKING:
    from affseg.inference.predictor import Predictor
    from affseg.inference.result import Segmentation
    from affseg.session.events import LoadedModel

#: The share of the time that the preview may take from training.
_SHARE = 0.2
#: A move of the view is served at once for as long as the preview is ahead of its share by less than this.
_CREDIT_SECONDS = 1.5
#: The view counts as moved once it has stood still for this long, so that no credit is spent in the middle of a pan.
_SETTLE_SECONDS = 0.06
_SHORTEST_REST = 0.7
#: An untrained network outlines only noise, which is also slow to segment.
_HEAD_START_SECONDS = 2.0
#: While no training waits for it, a 2D network outlines all of a view with up to this many pixels: a camera's picture.
_MAX_AT_LEISURE = 1_500_000


class Allowance:
    """Tells when the preview may take the processor from training without going beyond its share of the time."""

    def __init__(self) -> None:
        self.seconds_taken = 0.0
        self._paid_off = self._rested = 0.0

    def hold(self, now: float) -> None:
        self._rested = now + _HEAD_START_SECONDS

    def covers_move(self, now: float) -> bool:
        return (self._paid_off - now) * _SHARE < _CREDIT_SECONDS

    def covers_refresh(self, now: float) -> bool:
        return now >= max(self._paid_off, self._rested)

    def charge(self, start: float, end: float) -> None:
        self.seconds_taken += end - start
        self._paid_off = max(self._paid_off, start) + (end - start) / _SHARE
        self._rested = end + _SHORTEST_REST


class Preview:
    """Its owner calls `look_at` and sets `threshold` and `turn`; `run` follows them in a thread of its own."""

    def __init__(self, model: Callable[[], LoadedModel | None], version: Callable[[], object]) -> None:
        """`version` changes whenever `model` would give other weights, and is cheap to ask."""
        self._model, self._version = model, version
        self.view: View | None = None
        self.threshold: float | None = None
        #: The `TrainingControl.turn` of a training that is taking steps.
        self.turn: threading.Event | None = None
        self.allowance = Allowance()
        self._moved_at = 0.0
        self._inputs = InputCache()
        self._shown: Segmentation | None = None

    def look_at(self, view: View | None) -> None:
        self._moved_at, self.view = time.monotonic(), view

    def forget(self) -> None:
        self._shown = None

    def run(self, monitor: Monitor) -> None:
        from affseg.inference.view import with_stable_ids

        seen_view = seen_version = None
        was_cut_short = False
        step, monitor = 0, monitor.without_repeats()
        while True:
            monitor.check()
            view, version, shown, threshold = self.view, self._version(), self._shown, self.threshold
            # What was left out for the sake of training is made up for when that stops or pauses.
            has_news = version != seen_version or (was_cut_short and not self.turn)
            if shown and threshold is not None and threshold != shown.settings.segment.threshold:
                fresh = shown.with_threshold(threshold)
            elif view and self._is_due(view != seen_view, has_news) and (model := self._model()):
                fresh = self._segment(view, model, turn := self.turn, monitor)
                was_cut_short = turn is not None and fresh.box != view.box
                if view == seen_view != self.view:
                    # Drawing a refresh of the place that the user has just left would only delay the new one.
                    continue
                seen_view, seen_version, step = view, version, steps_of(model) or 0
            else:
                time.sleep(0.02)
                continue
            self._shown = fresh = with_stable_ids(fresh, shown)
            monitor.report(Previewed(fresh, step))

    def _is_due(self, has_moved: bool, has_learned: bool) -> bool:
        now, allowance = time.monotonic(), self.allowance
        if now < self._moved_at + _SETTLE_SECONDS or not (has_moved or has_learned):
            return False
        if not self.turn or allowance.covers_refresh(now):
            return True
        return has_moved and self._shown is not None and allowance.covers_move(now)

    def _segment(self, view: View, model: LoadedModel, turn: threading.Event | None, monitor: Monitor) -> Segmentation:
        from affseg.inference.view import segment_box
        from affseg.network.model import Model

        # A 3D network reads some twenty planes to predict one.
        side = 640 if model.settings.ndim == 2 else 256
        is_accelerated = isinstance(model, Model) and model.device.type != "cpu"
        side *= 1 + is_accelerated
        most = side**2 if turn or model.settings.ndim != 2 else max(side**2, _MAX_AT_LEISURE)
        if view.box.size > most or view.box.shape[:-2] not in ((), (1,)):
            view = view.bounded(side, planes=8)
        start = time.monotonic()
        try:
            # Beside a GPU the processor has time for both.
            if turn and not is_accelerated:
                turn.clear()
            return segment_box(self._source(model, view, monitor), view.box, view.sample, outputs=WATERSHED_INPUTS)
        finally:
            if turn:
                turn.set()
                self.allowance.charge(start, time.monotonic())

    def _source(self, model: LoadedModel, view: View, monitor: Monitor) -> Predictor:
        from affseg.inference.own_model import as_affinity_model

        return self._inputs.get_predictor(as_affinity_model(model), view.image, view.sample, monitor)


def steps_of(model: LoadedModel) -> int | None:
    """How long it was trained. That is not known of another program's model."""
    return model.info.step if hasattr(model, "info") else None
