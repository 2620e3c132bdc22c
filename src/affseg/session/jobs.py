"""Background jobs. Each runs in a thread, and its events wait in one queue until the session's thread emits them."""

import collections
import enum
import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from psygnal import Signal

from affseg.errors import UserError, explain
from affseg.progress import Cancelled, CancelToken, Event, Monitor, Progress

T = TypeVar("T")
E = TypeVar("E", bound=Event)

Work = Callable[[Monitor], T]

_IMPORT_LOCK = threading.Lock()


class Policy(enum.Enum):
    """What becomes of work that is started while its job is running."""

    #: It starts at once, and the running work is discarded.
    REPLACE = enum.auto()
    #: It waits, in the place of any work that was waiting.
    COALESCE = enum.auto()
    #: It waits, behind any work that was waiting.
    QUEUE = enum.auto()


@dataclass(frozen=True)
class Ended(Event):
    """The last event of a piece of work: what it returned, or what it raised."""

    result: Any = None
    exception: Exception | None = None

    @property
    def cancelled(self) -> bool:
        return isinstance(self.exception, Cancelled)

    @property
    def error(self) -> str | None:
        """The sentence for the user, if the work failed."""
        return explain(self.exception) if self.exception and not self.cancelled else None


class JobQueue:
    """The jobs of one session, and the queue of their events. Only the session's thread calls the methods."""

    #: Any job and one of its events, after the job's own signals.
    delivered = Signal(object, Event)

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.is_closed = False
        #: Each event comes with its job, and with the token of the work that reported it.
        self.events: queue.SimpleQueue[tuple[Job, CancelToken, Event]] = queue.SimpleQueue()

    def poll(self) -> bool:
        """Emit the events that are waiting, and return whether there were any."""
        count = self.events.qsize()
        for _ in range(count):
            # A slot may have polled too, from a dialog's event loop.
            if not self.events.empty():
                job, token, event = self.events.get()
                job.deliver(token, event)
        return count > 0

    def close(self) -> None:
        """Discard all work. Its threads end soon after."""
        self.is_closed = True
        for job in self.jobs:
            job.discard()

    def join(self) -> None:
        """Wait for the threads of a closed queue. Any thread may call this."""
        for job in self.jobs:
            for thread in job.threads:
                thread.join()


class Job(Generic[T]):
    """One kind of background work, which returns a `T`. Only the session's thread calls the methods."""

    started = Signal()
    #: Each `Event` that the work reports. See also `on`.
    reported = Signal(Event)
    succeeded = Signal(object)
    #: After `succeeded`, and also when the work failed or was cancelled.
    ended = Signal(Ended)

    def __init__(
        self,
        jobs: JobQueue,
        name: str,
        on_success: Callable[[T], object] | None = None,
        *,
        policy: Policy = Policy.REPLACE,
        needs_torch: bool = False,
    ) -> None:
        """`name` is that of its threads. With `needs_torch`, they load torch first, so that the window never waits."""
        self.name = name
        self._jobs = jobs
        self._policy = policy
        self._needs_torch = needs_torch
        self._token: CancelToken | None = None
        self._waiting: collections.deque[Callable[[], Work[T] | None]] = collections.deque()
        #: The latest progress of the running work.
        self.progress: Progress | None = None
        self.threads: list[threading.Thread] = []
        jobs.jobs.append(self)
        if on_success:
            self.succeeded.connect(on_success)

    @property
    def is_running(self) -> bool:
        return self._token is not None or bool(self._waiting)

    def on(self, event_type: type[E], slot: Callable[[E], object]) -> None:
        """Call `slot` with each event of one type that the work reports."""
        self.reported.connect(lambda event: isinstance(event, event_type) and slot(event))

    def start(self, work: Work[T], *, after: "Job | None" = None) -> None:
        """Run `work` under the job's policy. Work that replaces other work may wait `after` another job."""
        if self._policy is Policy.REPLACE:
            self.discard()
            self._launch(work, after.threads if after else [])
        else:
            self.schedule(lambda: work)

    def schedule(self, prepare: Callable[[], Work[T] | None]) -> None:
        """Like `start`, for work that depends on the state when its turn comes. `prepare` makes it then, or None."""
        if self._policy is not Policy.QUEUE:
            self._waiting.clear()
        self._waiting.append(prepare)
        self._launch_next()

    def cancel(self) -> None:
        """Ask the running work to stop. Its end is still emitted, and queued work still has its turn."""
        if self._policy is not Policy.QUEUE:
            self._waiting.clear()
        if self._token:
            self._token.cancel()

    def discard(self) -> None:
        """Cancel all work, and emit nothing more of it."""
        self.cancel()
        self._waiting.clear()
        self._token = self.progress = None

    def deliver(self, token: CancelToken, event: Event) -> None:
        """Emit an event of the work that holds `token`, unless that has been discarded."""
        if token is not self._token:
            return
        if isinstance(event, Ended):
            self._end(event)
        else:
            if isinstance(event, Progress):
                self.progress = event
            self.reported.emit(event)
        self._jobs.delivered.emit(self, event)

    def _end(self, event: Ended) -> None:
        self._token = self.progress = None
        try:
            if event.exception is None:
                self.succeeded.emit(event.result)
            self.ended.emit(event)
        finally:
            self._launch_next()

    def _launch_next(self) -> None:
        while self._waiting and self._token is None:
            if work := self._waiting.popleft()():
                # Discarded work may still be using what the two share.
                self._launch(work, self.threads)

    def _launch(self, work: Work[T], predecessors: list[threading.Thread]) -> None:
        if self._jobs.is_closed:
            return
        token = CancelToken()
        monitor = Monitor(lambda event: self._jobs.events.put((self, token, event)), token)
        # Not a daemon: one that is killed inside torch at exit aborts the process.
        thread = threading.Thread(target=self._run, args=(work, monitor, predecessors), name=f"affseg-{self.name}")
        thread.start()
        self._token = token
        self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]
        self.started.emit()

    def _run(self, work: Work[T], monitor: Monitor, predecessors: list[threading.Thread]) -> None:
        for thread in predecessors:
            thread.join()
        try:
            if self._needs_torch:
                load_torch()
            monitor.report(Ended(work(monitor)))
        except Exception as error:
            if not isinstance(error, Cancelled | UserError | OSError):
                logging.getLogger("affseg").exception("A background job failed")
            # The frames of a traceback would keep the work's tensors and files alive.
            traceback.clear_frames(error.__traceback__)
            monitor.report(Ended(exception=error))


def every(seconds: float, monitor: Monitor) -> Iterator[None]:
    """Yield at once, and then after each pause, until the work is cancelled."""
    while True:
        yield
        due = time.monotonic() + seconds
        while time.monotonic() < due:
            monitor.check()
            time.sleep(0.05)


def load_torch() -> None:
    """Call this in a job before anything imports torch, since two threads that do so at once can deadlock."""
    with _IMPORT_LOCK:
        import affseg.pipelines.train  # noqa: F401
