"""Progress events and cancellation, for long-running work."""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    """Something that happened in a job. Events are immutable, so they can cross threads."""


@dataclass(frozen=True)
class Progress(Event):
    task: str
    done: int
    total: int
    seconds_left: float | None = None


@dataclass(frozen=True)
class Notice(Event):
    """A sentence for the user about something that did not stop the work."""

    text: str


EventCallback = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The callback of a caller that does not listen."""


class Cancelled(Exception):
    """Raised inside work whose token was cancelled."""


class CancelToken:
    def __init__(self) -> None:
        self._flag = threading.Event()

    def cancel(self) -> None:
        self._flag.set()

    @property
    def cancelled(self) -> bool:
        # A worker that outlived the main thread would keep the process from ending.
        return self._flag.is_set() or not threading.main_thread().is_alive()


@dataclass(frozen=True)
class Monitor:
    """The caller's side of a piece of work: it receives the events, and may cancel."""

    report: EventCallback = ignore
    token: CancelToken | None = None

    def check(self) -> None:
        if self.token and self.token.cancelled:
            raise Cancelled

    def progress(self, task: str, done: int, total: int, seconds_left: float | None = None) -> None:
        self.check()
        self.report(Progress(task, done, total, seconds_left))

    def notice(self, text: str) -> None:
        self.report(Notice(text))

    def quiet(self) -> "Monitor":
        """A monitor that can still cancel, but drops all events."""
        return Monitor(token=self.token)

    def without_repeats(self) -> "Monitor":
        """A monitor that passes on each notice only once."""
        seen: set[Notice] = set()

        def report(event: Event) -> None:
            if isinstance(event, Notice):
                if event in seen:
                    return
                seen.add(event)
            self.report(event)

        return Monitor(report, self.token)


NO_MONITOR = Monitor()
