"""The commands that another thread gives to a training job, which serves them between steps."""

import threading

from affseg.annotation.survey import BlockKey
from affseg.progress import CancelToken


class TrainingControl:
    def __init__(self) -> None:
        #: Cancelling saves a checkpoint and ends at once; `stop` also scores the model and tunes the watershed.
        self.token = CancelToken()
        self.paused = False
        self.stopping = False
        self.wants_snapshot = False
        self.focus: BlockKey | None = None
        #: Cleared while a preview on the CPU has the processor, so that the two do not fight over it.
        self.turn = threading.Event()
        self.turn.set()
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
