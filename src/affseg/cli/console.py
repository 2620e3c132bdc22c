"""The terminal: showing the events of a pipeline, and Ctrl-C during training."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from affseg.blockwise.events import Estimate, Written
from affseg.geometry import format_shape
from affseg.ops.metrics import Scores
from affseg.pipelines.messages import describe_network, describe_profile, describe_scores
from affseg.progress import Event, Monitor, Notice, Progress
from affseg.text import format_duration
from affseg.training.control import TrainingControl
from affseg.training.events import DotsRead, Finished, LabelsRead, Started, Stepped, Validated


class Console:
    """An event callback that keeps one progress bar on standard error, with lines of text above it."""

    def __init__(self) -> None:
        self.monitor = Monitor(self)
        self._bar: Any = None
        self._profile: Mapping[str, float] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case Progress(task, done, total, left):
                figures = f"{format_duration(left)} left" if left else ""
                self._show(task, done, total, "{l_bar}{bar}| {elapsed}{postfix}", figures)
            case Stepped(point, rate, used, _, profile):
                self._profile = profile
                figures = f"step {point.step}, loss {point.loss:.3f}, {rate:.1f} steps/s"
                gauge = "{desc}: {elapsed}" if used is None else "{l_bar}{bar}| {elapsed}<{remaining}"
                self._show("Training", min(used or 0, 1), 1, gauge + "{postfix}", figures)
            case Written(path, count, things):
                self.result(f"Wrote {count} {things} to {path}")
            case Notice(text=text) | Estimate(text=text):
                self._print(text)
            case Started(settings, device, parameters, step):
                network, patch = describe_network(settings, parameters), format_shape(settings.training.patch)
                self._print(f"Resuming from step {step} on {device}." if step else f"Training on {device}.")
                self._print(f"{network}; patches of {patch}.")
            case LabelsRead(objects, held_back, _):
                scoring = ", and those in a few areas are held back for scoring" if held_back else ""
                self._print(f"Labelled objects: {objects}{scoring}.")
            case DotsRead(dots, held_back):
                scoring = ", and those in a few areas are held back for scoring" if held_back else ""
                self._print(f"Dots: {dots}{scoring}.")
            case Validated(point, None, advice, _):
                self._print(f"Step {point.step}: {advice}")
            case Validated(point, Scores() as scores, advice, _):
                figures = f"ap50 {scores.ap50:.3f}, voi {scores.voi:.3f}"
                self._print(f"Step {point.step}: {describe_scores(scores)} ({figures}). {advice}".strip())
            case Finished(reason, step, model_step, _):
                self.close()
                self._print(f"{reason} After {step} steps, the best model is that of step {model_step}.")
                if self._profile:
                    self._print(f"Time per step: {describe_profile(self._profile)}.")

    def result(self, text: str) -> None:
        """A line for standard output, which a script may read."""
        self.close()
        print(text, flush=True)

    @property
    def can_ask(self) -> bool:
        """Whether someone is at a terminal, to see a question and answer it."""
        return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()

    def confirm(self, question: str) -> bool:
        self.close()
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def _show(self, task: str, done: float, total: float, layout: str, figures: str = "") -> None:
        if self._bar is None or self._bar.desc != task:
            self.close()
            # In a log file, a bar that is redrawn ten times a second would bury everything else.
            pace = 0.1 if sys.stderr.isatty() else 30
            self._bar = tqdm(
                desc=task, total=total, bar_format=layout, leave=False, mininterval=pace, delay=pace, miniters=0
            )
        self._bar.total = total
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(done - self._bar.n)

    def _print(self, text: str) -> None:
        write = tqdm.write if sys.stderr.isatty() else print
        write(text, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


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
