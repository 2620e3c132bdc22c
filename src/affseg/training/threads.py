"""Following the load on the processor with the number of torch's threads.

Those wait for one another many times in a step, so beside other busy programs fewer of them are far faster. The load is
not asked of the system, which in a container or a batch job reports other cores than ours. Other numbers are tried.
"""

import math
import statistics
import time
from collections.abc import Callable

#: A round is timed by the median of its steps. It lasts for this many of them, and for this long.
_ROUND_STEPS, _ROUND_SECONDS = 3, 0.2
#: Trials that fail take about this share of the time, and follow one another within these seconds.
_TRIAL_SHARE = 0.01
_MIN_REST_SECONDS, _MAX_REST_SECONDS = 2.0, 30.0
#: A trial wins with steps that take this share of the time. A step that takes so many times as long ends any round.
_BETTER, _HOPELESS = 0.93, 4.0
#: Steps that suddenly take so many times as long bring on a trial of fewer threads.
_SLOWDOWN = 1.7
#: A thread that gets less than this share of a core has no use for more threads. One step with them could take seconds.
_MIN_CORE_SHARE = 0.6
_PROBE_SECONDS = 0.05


def is_crowded() -> bool:
    """Whether other programs take much of this thread's core. It spins for a moment to find out."""
    start, used = time.perf_counter(), time.thread_time()
    while time.perf_counter() - start < _PROBE_SECONDS:
        pass
    return time.thread_time() - used < _MIN_CORE_SHARE * (time.perf_counter() - start)


class ThreadTuner:
    """Chooses `threads` among `cores` and its halves, by how long the steps take."""

    def __init__(self, cores: int, is_crowded: Callable[[], bool] = is_crowded) -> None:
        self._is_crowded = is_crowded
        self._counts = sorted({math.ceil(cores / 2**halvings) for halvings in range(cores.bit_length() + 1)})
        #: Indices of `_counts`. They differ during a trial.
        self._chosen = self._running = 0 if cores == 1 or is_crowded() else len(self._counts) - 1
        self._direction = -1
        self._round: list[float] = []
        self._usual_seconds = math.inf
        self._rest_seconds = 0.0

    @property
    def threads(self) -> int:
        return self._counts[self._running]

    def add_step(self, seconds: float) -> None:
        """Count a step that was taken with `threads`, which may then change."""
        self._round.append(seconds)
        self._rest_seconds -= seconds
        is_trial = self._running != self._chosen
        is_complete = len(self._round) >= _ROUND_STEPS and sum(self._round) >= _ROUND_SECONDS
        if not (is_complete or seconds > _HOPELESS * self._usual_seconds):
            return
        steps, self._round = self._round, []
        if is_trial:
            self._end_trial(steps)
        else:
            self._end_round(steps)

    def _end_round(self, steps: list[float]) -> None:
        median = statistics.median(steps)
        if median > _SLOWDOWN * self._usual_seconds and self._chosen:
            self._direction, self._rest_seconds = -1, 0.0
        self._usual_seconds = median
        if self._rest_seconds <= 0 and len(self._counts) > 1:
            if not 0 <= self._chosen + self._direction < len(self._counts):
                self._direction *= -1
            if self._direction > 0 and self._is_crowded():
                self._direction, self._rest_seconds = -1, _MIN_REST_SECONDS
            else:
                self._running = self._chosen + self._direction

    def _end_trial(self, steps: list[float]) -> None:
        median = statistics.median(steps)
        if median < _BETTER * self._usual_seconds:
            self._chosen, self._usual_seconds, self._rest_seconds = self._running, median, 0.0
            return
        lost = sum(steps) - len(steps) * self._usual_seconds
        self._rest_seconds = min(max(lost / _TRIAL_SHARE, _MIN_REST_SECONDS), _MAX_REST_SECONDS)
        self._running = self._chosen
        self._direction *= -1
