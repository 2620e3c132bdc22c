"""The live preview: segmenting what the user is looking at, again as the view moves and the weights improve."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from affseg.geometry import Box
from affseg.progress import Watcher
from affseg.store.image import Image
from affseg.workbench.events import Previewed

if TYPE_CHECKING:
    from affseg.inference.normalise import NormalisedImage
    from affseg.inference.result import Segmentation
    from affseg.network.model import Model

#: The share of the time that refreshing for new weights may take from training.
_SHARE = 0.18
#: A move of the view is served at once for as long as the preview is ahead of its share by less than this.
_CREDIT_SECONDS = 1.5
_SHORTEST_REST = 0.7


@dataclass(frozen=True)
class View:
    image: Image
    sample: int
    box: Box

    def bounded(self, side: int, planes: int) -> View:
        """The middle of the view: at most `side` pixels across, and `planes` deep unless it is a single slice."""
        is_slice = len(self.box.shape) == 2 or 1 in self.box.shape
        largest = (side if is_slice else planes, side, side)[-len(self.box.shape) :]
        return View(self.image, self.sample, Box.around(self.box.centre, largest).moved_into(self.box) & self.box)


class Preview:
    """Its owner sets `view`, `threshold` and `turn`; `run` follows them in a thread of its own."""

    def __init__(self, model: Callable[[], Model | None], version: Callable[[], object]) -> None:
        """`version` changes whenever `model` would give other weights, and is cheap to ask."""
        self._model, self._version = model, version
        self.view: View | None = None
        self.threshold: float | None = None
        #: The running training's `TrainingControl.turn`.
        self.turn: threading.Event | None = None
        #: The seconds for which training has been kept waiting.
        self.seconds_taken = 0.0
        self._raws: dict[object, NormalisedImage] = {}
        self._shown: Segmentation | None = None

    def run(self, watcher: Watcher) -> None:
        from affseg.inference.view import with_stable_ids

        seen_view = seen_version = None
        paid_off = finished = 0.0
        step = 0
        while True:
            watcher.check()
            view, version, turn, now = self.view, self._version(), self.turn, time.monotonic()
            has_moved = view != seen_view and (not turn or (paid_off - now) * _SHARE < _CREDIT_SECONDS)
            has_learned = version != seen_version and (not turn or now > max(paid_off, finished + _SHORTEST_REST))
            if self._shown and self.threshold not in (None, self._shown.settings.segment.threshold):
                fresh = self._shown.with_threshold(self.threshold or 0.0)
            elif view and (has_moved or has_learned) and (model := self._model()):
                fresh = self._segment(view, model, turn, watcher)
                seen_view, seen_version, step, finished = view, version, model.info.step, time.monotonic()
                if turn:
                    self.seconds_taken += finished - now
                    paid_off = max(paid_off, now) + (finished - now) / _SHARE
            else:
                time.sleep(0.02)
                continue
            self._shown = with_stable_ids(fresh, self._shown)
            watcher.report(Previewed(self._shown, step))

    def _segment(self, view: View, model: Model, turn: threading.Event | None, watcher: Watcher) -> Segmentation:
        from affseg.inference.normalise import NormalisedImage
        from affseg.inference.predict import Predictor
        from affseg.inference.view import segment_box

        key = (view.image, model.settings.data.percentiles, model.info.picked_channels, model.info.channels)
        image = model.fitted_to(view.image)
        if key not in self._raws:
            self._raws = {key: NormalisedImage(image, model.settings.data.percentiles)}
        # A 3D network reads some twenty planes to predict one.
        side = 640 if model.settings.ndim == 2 else 256
        view = view.bounded(side * (1 if model.device.type == "cpu" else 2), planes=8)
        try:
            if turn:
                turn.clear()
            return segment_box(Predictor(model, self._raws[key], watcher), view.box, view.sample, descriptors=False)
        finally:
            if turn:
                turn.set()
