"""Background jobs, at most one of each kind, whose events wait in one queue for the thread that shows them."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from affseg.errors import UserError, explain
from affseg.progress import Cancelled, CancelToken, Event, Monitor


@dataclass(frozen=True)
class Ended(Event):
    """The last event of a job. `error` is a sentence for the user."""

    error: str | None = None
    cancelled: bool = False


@dataclass(eq=False)
class _Job:
    kind: str
    token: CancelToken
    thread: threading.Thread | None = None


class Jobs:
    """All methods are for the one thread that owns the jobs."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[_Job, Event]] = queue.SimpleQueue()
        self._current: dict[str, _Job] = {}
        self._started: list[_Job] = []

    def start(
        self, kind: str, work: Callable[[Monitor], object], token: CancelToken | None = None, *, after: str = ""
    ) -> None:
        """Run `work` in a thread, once any job of the kind `after` has ended.

        An earlier job of this kind is cancelled, and nothing more is heard of it.
        """
        self.cancel(kind)
        before = [job.thread for job in self._started if job.kind == after and job.thread]
        job = self._current[kind] = _Job(kind, token or CancelToken())
        monitor = Monitor(lambda event: self._events.put((job, event)), job.token)
        # Not a daemon: one that is killed inside torch at exit aborts the process.
        job.thread = threading.Thread(target=_run, args=(work, monitor, before), name=f"affseg-{kind}")
        job.thread.start()
        self._started = [other for other in self._started if other.thread and other.thread.is_alive()] + [job]

    def is_running(self, kind: str) -> bool:
        return kind in self._current

    def cancel(self, kind: str) -> None:
        if kind in self._current:
            self._current[kind].token.cancel()

    def poll(self) -> list[tuple[str, Event]]:
        """The events since the last call, each with the kind of its job."""
        events = []
        while not self._events.empty():
            job, event = self._events.get()
            if self._current.get(job.kind) is job:
                events.append((job.kind, event))
                if isinstance(event, Ended):
                    del self._current[job.kind]
        return events

    def close(self) -> None:
        """Cancel every job, and wait until each has put its things away."""
        for job in self._started:
            job.token.cancel()
        for job in self._started:
            if job.thread:
                job.thread.join()
        self._current.clear()


def every(seconds: float, monitor: Monitor) -> Iterator[None]:
    """Yields at once, and then after each pause, until the job is cancelled."""
    while True:
        yield
        due = time.monotonic() + seconds
        while time.monotonic() < due:
            monitor.check()
            time.sleep(0.05)


def _run(work: Callable[[Monitor], object], monitor: Monitor, before: list[threading.Thread]) -> None:
    for thread in before:
        thread.join()
    try:
        work(monitor)
    except Cancelled:
        monitor.report(Ended(cancelled=True))
    except Exception as error:
        if not isinstance(error, UserError | OSError):
            logging.getLogger("affseg").exception("A background job failed")
        monitor.report(Ended(explain(error)))
    else:
        monitor.report(Ended())
