"""The runner for a dask.distributed cluster. Its workers must see the same files at the same paths."""

import contextlib
import functools
import logging
import pickle
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from affseg.blockwise.runner import Runner
from affseg.errors import InputError, UserError

#: Retries of a task that raised. The task of a worker that died goes to another worker in any case.
_RETRIES = 2
_CONNECT_SECONDS = 10
_RECOUNT_SECONDS = 5

_unpacking = threading.Lock()


def open_runner(scheduler: str | None, local: Runner) -> contextlib.AbstractContextManager[Runner]:
    """The dask cluster whose scheduler has that address; without one, `local`."""
    return connected(scheduler) if scheduler else contextlib.nullcontext(local)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Runner]:
    try:
        import distributed
    except ImportError:
        raise InputError("A cluster needs dask. Install it with: pip install 'napari-affseg[cluster]'") from None
    try:
        client = distributed.Client(address.strip(), timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"No dask scheduler answers at {address} ({str(error).splitlines()[0]}). "
            "Give the address that 'dask scheduler' printed, such as tcp://node7:8786"
        ) from error
    logging.getLogger("distributed.client").addFilter(_has_no_traceback)
    try:
        yield _Cluster(client)
    except (distributed.KilledWorker, distributed.client.ClosedClientError, CancelledError) as error:
        cause = "The scheduler went away. Start it again"
        if isinstance(error, distributed.KilledWorker):
            cause = "Workers kept dying. See their logs, check that each of their threads has 1 GB of memory"
        raise UserError(f"{cause}, and then repeat the job: it resumes where it stopped.") from error
    finally:
        client.close()
        logging.getLogger("distributed.client").removeFilter(_has_no_traceback)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """A log filter: dask logs pages about a lost scheduler, which we report in one sentence."""
    return not record.exc_info


class _Cluster(Runner):
    is_remote = True

    def __init__(self, client: Any) -> None:
        self._client = client
        self._threads, self._counted_at = 0, -float("inf")

    @property
    def width(self) -> int:
        # Workers come and go, as a batch system grants and ends their jobs.
        if time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            with contextlib.suppress(OSError, AttributeError):
                self._threads, self._counted_at = sum(self._client.nthreads().values()), time.monotonic()
        return max(self._threads, 1)

    @property
    def is_idle(self) -> bool:
        return self.width > self._threads

    @contextlib.contextmanager
    def _submitter(self, task: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # Scattered data would be lost with the worker that held it. The result of a task is made again.
            packed = self._client.submit(bytes, pickle.dumps(task), key=f"affseg-task-{uuid.uuid4().hex}")
        futures: weakref.WeakSet[Any] = weakref.WeakSet()

        def submit(item: Any) -> Any:
            key = f"affseg-block-{uuid.uuid4().hex}"
            future = self._client.submit(_work, packed, item, key=key, retries=_RETRIES)
            futures.add(future)
            return future

        try:
            yield submit
        finally:
            if self._client.status == "running":
                self._client.cancel([*futures, packed])


def _work(task: bytes, item: Any) -> Any:
    with _unpacking:
        work = _unpacked(task)
    return work(item)


@functools.lru_cache(maxsize=1)
def _unpacked(task: bytes) -> Any:
    return pickle.loads(task)
