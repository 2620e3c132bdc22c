"""How another thread steers the training loop and reaches its live weights. Does not load torch."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Protocol

from affseg.annotation.survey import BlockKey
from affseg.settings.schema import Settings

if TYPE_CHECKING:
    from affseg.network.model import Model, ModelInfo


class LiveWeights(Protocol):
    """The network that is being trained, as far as other threads may use it."""

    @property
    def steps(self) -> int: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def info(self) -> ModelInfo: ...

    def freeze(self) -> Model:
        """A copy of the model as it is now, which training no longer changes."""


class TrainingControl:
    """Commands, which the loop serves between steps.

    `stop` validates the model and tunes the watershed first. Cancelling the loop's monitor only saves a checkpoint.
    """

    def __init__(self) -> None:
        self.paused = False
        self.stopping = False
        self.wants_snapshot = False
        #: Snapshots are taken at the labels nearest to this, such as the user's view.
        self.focus: BlockKey | None = None
        #: Set by the loop for as long as it runs.
        self.live: LiveWeights | None = None
        #: Cleared while a preview on the CPU has the processor, so that the two do not fight over it.
        self.may_step = threading.Event()
        self.may_step.set()
        self._changed = threading.Event()

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        self._changed.set()

    def stop(self) -> None:
        self.stopping = True
        self._changed.set()

    def snapshot(self) -> None:
        self.wants_snapshot = True
        self._changed.set()

    def wait(self) -> None:
        """Sleep until a command comes, or a moment has passed in which the token may have been cancelled."""
        self._changed.wait(0.1)
        self._changed.clear()
