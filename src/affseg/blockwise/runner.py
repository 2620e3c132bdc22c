"""Running one task on many blocks, on this computer's threads or on a cluster."""

import contextlib
import itertools
import os
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from affseg.progress import Monitor

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Each thread holds a block in memory, so a machine with more cores than this does not start more.
_MAX_THREADS = 8
_POLL_SECONDS = 0.1


class Runner(ABC):
    """Maps a task over items, with only a few in flight, so that no memory or queue grows with the image."""

    #: Whether tasks run in other processes, which share nothing with this one but the disk.
    is_remote = False

    @property
    @abstractmethod
    def width(self) -> int:
        """How many items can be worked on at once."""

    @property
    def is_idle(self) -> bool:
        """Whether there are no workers yet."""
        return False

    @abstractmethod
    def _submitter(self, task: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Callable[[Any], Any]]:
        """A context with a function from an item to the future of its result. On leaving, no more work starts."""

    def map(
        self, task: Callable[[Item], Result], items: Collection[Item], monitor: Monitor, title: str, *, done: int = 0
    ) -> Generator[tuple[Item, Result], None, None]:
        """Each item with its result, in the order of finishing. `done` items were finished by an earlier run.

        For a cluster all three must be picklable. The task is sent to each worker once, and its threads share it.
        """
        total = done + len(items)
        waiting = iter(items)
        started = time.monotonic()
        finished: queue.SimpleQueue[tuple[Item, Any]] = queue.SimpleQueue()
        in_flight = count = 0
        monitor.progress(title, done, total)
        if self.is_idle:
            monitor.notice("The cluster has no workers yet. The work begins when one joins.")
        with self._submitter(task) as submit:
            while count < len(items):
                for item in itertools.islice(waiting, max(2 * self.width - in_flight, 0)):
                    submit(item).add_done_callback(lambda future, item=item: finished.put((item, future)))
                    in_flight += 1
                try:
                    item, future = finished.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    monitor.check()
                    continue
                in_flight -= 1
                count += 1
                yield item, future.result()
                # Until each thread has finished something, most of the work so far is not counted yet.
                seconds_left = (time.monotonic() - started) / count * (len(items) - count)
                monitor.progress(title, done + count, total, seconds_left if count >= self.width else None)


class ThreadRunner(Runner):
    """Runs tasks in a thread pool. `prepare` is called in each thread before its first item."""

    def __init__(self, count: int | None = None, prepare: Callable[[], None] | None = None) -> None:
        self._count, self._prepare = count or min(_usable_cores(), _MAX_THREADS), prepare

    @property
    def width(self) -> int:
        return self._count

    @contextlib.contextmanager
    def _submitter(self, task: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
        pool = ThreadPoolExecutor(self._count, "affseg-block", self._prepare)
        try:
            yield lambda item: pool.submit(task, item)
        finally:
            pool.shutdown(cancel_futures=True)


class SerialRunner(Runner):
    """Runs tasks in the calling thread, which may itself belong to a runner."""

    @property
    def width(self) -> int:
        return 1

    @contextlib.contextmanager
    def _submitter(self, task: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
        def submit(item: Any) -> Future[Any]:
            future: Future[Any] = Future()
            future.set_result(task(item))
            return future

        yield submit


def _usable_cores() -> int:
    # A batch system gives a job only some of a machine's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
