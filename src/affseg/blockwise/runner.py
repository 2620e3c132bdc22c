"""Running one task on many blocks, on this computer's threads or on a cluster."""

import contextlib
import itertools
import os
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from affseg.progress import Monitor

Item = TypeVar("Item")
Result = TypeVar("Result")
_Held = TypeVar("_Held", covariant=True)

#: Each thread holds a block in memory, so a machine with more cores than this does not start more.
_MAX_THREADS = 8
_PATIENCE_SECONDS = 0.1


class Items(Protocol[_Held]):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[_Held]: ...


class Runner(ABC):
    """Keeps only a few items under way, so that neither memory nor a scheduler's queue grows with the image."""

    #: Whether tasks run in other processes, which share nothing with this one but the disk.
    is_remote = False

    @property
    @abstractmethod
    def width(self) -> int:
        """How many items can be worked on at once."""

    @property
    def is_idle(self) -> bool:
        """Whether there is nobody yet to do the work."""
        return False

    @abstractmethod
    def _taking(self, task: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Callable[[Any], Any]]:
        """Gives a function from an item to the future of its result. On leaving, no further work is begun."""

    def map(
        self, task: Callable[[Item], Result], items: Items[Item], monitor: Monitor, title: str, *, done: int = 0
    ) -> Generator[tuple[Item, Result], None, None]:
        """Each item with its result, in the order of finishing. `done` items were finished by an earlier run.

        For a cluster all three must be picklable. The task is sent to each worker once, and its threads share it.
        """
        total, waiting, started = done + len(items), iter(items), time.monotonic()
        finished: queue.SimpleQueue[tuple[Item, Any]] = queue.SimpleQueue()
        under_way = count = 0
        monitor.progress(title, done, total)
        if self.is_idle:
            monitor.notice("The cluster has no workers yet. The work begins when one joins.")
        with self._taking(task) as submit:
            while count < len(items):
                for item in itertools.islice(waiting, max(2 * self.width - under_way, 0)):
                    submit(item).add_done_callback(lambda future, item=item: finished.put((item, future)))
                    under_way += 1
                try:
                    item, future = finished.get(timeout=_PATIENCE_SECONDS)
                except queue.Empty:
                    monitor.check()
                    continue
                under_way, count = under_way - 1, count + 1
                yield item, future.result()
                # Until each thread has finished something, most of the work so far is not counted yet.
                pace = (time.monotonic() - started) / count
                monitor.progress(
                    title, done + count, total, pace * (len(items) - count) if count >= self.width else None
                )


class ThreadRunner(Runner):
    """`prepare` is called in each thread before its first item."""

    def __init__(self, count: int | None = None, prepare: Callable[[], None] | None = None) -> None:
        self._count, self._prepare = count or min(_usable_cores(), _MAX_THREADS), prepare

    @property
    def width(self) -> int:
        return self._count

    @contextlib.contextmanager
    def _taking(self, task: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
        pool = ThreadPoolExecutor(self._count, "affseg-block", self._prepare)
        try:
            yield lambda item: pool.submit(task, item)
        finally:
            pool.shutdown(cancel_futures=True)


class SerialRunner(Runner):
    """Works in the thread that calls it, which may itself belong to a runner."""

    @property
    def width(self) -> int:
        return 1

    @contextlib.contextmanager
    def _taking(self, task: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
        def submit(item: Any) -> Future[Any]:
            future: Future[Any] = Future()
            future.set_result(task(item))
            return future

        yield submit


def open_runner(scheduler: str | None = None, local: Runner | None = None) -> contextlib.AbstractContextManager[Runner]:
    """The dask cluster whose scheduler has that address; without one, `local` or else a thread for each core."""
    if not scheduler:
        return contextlib.nullcontext(local or ThreadRunner())
    from affseg.blockwise.cluster import connected

    return connected(scheduler)


def _usable_cores() -> int:
    # A batch system gives a job only some of a machine's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
