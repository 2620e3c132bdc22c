"""Profiling: the milliseconds per step that each kind of work takes."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from affseg.network.devices import synchronize

#: A GPU must be waited for to be timed, so only one step in this many is.
_TIMED_EVERY = 25


class Profile:
    """The parts of a step are timed in some steps, and what happens between steps every time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._within: Counter[str] = Counter()
        self._between: Counter[str] = Counter()
        self._steps = self._timed_steps = 0
        self._is_timing = False

    def begin_step(self) -> None:
        self._steps += 1
        # The first steps are slow, while kernels are chosen and the data is read.
        self._is_timing = self._steps % _TIMED_EVERY == 5
        self._timed_steps += self._is_timing

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Time a part of the step, if this is a step that is timed."""
        start = self._now() if self._is_timing else None
        yield
        if start is not None:
            self._within[name] += self._now() - start

    @contextlib.contextmanager
    def between_steps(self, name: str) -> Iterator[None]:
        """Time work that only some steps bring about. A GPU is not waited for, so this is the host's time."""
        start = time.perf_counter_ns()
        yield
        self._between[name] += time.perf_counter_ns() - start

    def milliseconds(self) -> dict[str, float]:
        """The mean time per step of each kind of work. Empty until a step has been timed."""
        if not self._timed_steps:
            return {}
        result: defaultdict[str, float] = defaultdict(float)
        for times, steps in ((self._between, self._steps), (self._within, self._timed_steps)):
            for name, total in times.items():
                result[name] += total / steps / 1e6
        return dict(result)

    def _now(self) -> int:
        synchronize(self._device)
        return time.perf_counter_ns()
