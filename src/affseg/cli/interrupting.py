"""Ctrl-C during training."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from affseg.training.control import TrainingControl


@contextlib.contextmanager
def interrupt_stops(control: TrainingControl) -> Iterator[None]:
    """The first Ctrl-C ends training between two steps, as Stop does. The second does not wait for the last score."""

    def stop(*_: object) -> None:
        if control.stopping:
            raise KeyboardInterrupt
        print("\nStopping and saving...", file=sys.stderr)
        control.stop()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
