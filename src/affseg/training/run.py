"""One run of training in a project: steps, and the reports, checkpoints and snapshots that fall due between them."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from affseg.annotation.survey import BlockKey
from affseg.errors import InputError, TrainingError, is_out_of_memory
from affseg.network.devices import release_freed_memory, release_gpu_memory
from affseg.network.model import Model
from affseg.progress import Monitor
from affseg.store.curves import CurvePoint
from affseg.store.project import Project
from affseg.store.snapshots import Snapshot, write_snapshot
from affseg.training.checkpoints import Checkpoint, EarlyStopping, write_checkpoint
from affseg.training.events import Budget, SnapshotTaken, Stepped
from affseg.training.recorder import Recorder
from affseg.training.trainer import Trainer

_REPORT_SECONDS = 0.5
_CHECKPOINT_SECONDS = 30.0
_FIRST_SNAPSHOT_SECONDS = 2.0
#: After this share of a budget the weights are not judged, since that follows at its end anyway.
_LAST_JUDGED_AT = 0.8


class _Stopwatch:
    """Wall time from the first step on, without pauses."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick: float | None = None

    def tick(self) -> float:
        """Count the seconds since the last tick, and return them."""
        now = time.perf_counter()
        passed, self._last_tick = now - (self._last_tick or now), now
        self.seconds += passed
        return passed

    def pause(self) -> None:
        self._last_tick = None


class Run(ABC):
    """Call `advance` until `end_reason` gives one, then `finish`. One thread makes all the calls."""

    def __init__(
        self, project: Project, trainer: Trainer, checkpoint: Checkpoint | None, budget: Budget, monitor: Monitor
    ) -> None:
        """The `trainer` has been restored from the `checkpoint`, if there is one."""
        self.project, self.trainer, self._budget, self._monitor = project, trainer, budget, monitor
        self._early_stopping = EarlyStopping()
        self._first_step = self._saved_step = self._judged_step = trainer.steps
        self._earlier_seconds = checkpoint.seconds if checkpoint else 0.0
        self._clock = _Stopwatch()
        self._has_diverged = False
        #: While the user is painting, training never stops by itself.
        self.is_annotating = False
        self._point = CurvePoint(trainer.steps, self._earlier_seconds, math.nan, 0.0)
        self._losses: list[torch.Tensor] = []
        #: The sum of the losses since the weights were last judged, and the number of those steps.
        self._recent_loss, self._recent_steps = 0.0, 0
        self._checkpoint_due, self._snapshot_due = _CHECKPOINT_SECONDS, _FIRST_SNAPSHOT_SECONDS
        self._recorder = Recorder(project, trainer.steps)
        #: Snapshots are taken at the labels nearest to this, such as the user's view.
        self.focus: BlockKey | None = None

    def advance(self) -> None:
        self._clock.tick()
        self._losses.append(self.trainer.step(self._budget_used, is_timed=bool(self._budget.seconds)))
        self._clock.tick()
        if self._total_seconds - self._point.seconds >= _REPORT_SECONDS:
            self._report()
        if (self._budget_used or 0) < _LAST_JUDGED_AT and self.trainer.steps >= self._judging_due():
            with self.trainer.profile.between_steps("validation"):
                self._judge()
        with self.trainer.profile.between_steps("saving and snapshots"):
            if self._clock.seconds >= self._checkpoint_due:
                self.save()
            if self.trainer.settings.snapshots.interval and self._clock.seconds >= self._snapshot_due:
                self.snapshot()
                # A slow snapshot must not make the next one due at once.
                self._snapshot_due += self._clock.tick()
        self._clock.tick()

    def pause(self) -> None:
        """Save, and stop the clock until the next step."""
        self.save()
        self._clock.pause()
        release_gpu_memory(self.trainer.device)

    @property
    def end_reason(self) -> str | None:
        if self._budget_used is not None:
            return "Trained for as long as asked." if self._budget_used >= 1 else None
        has_levelled_off = (
            self._early_stopping.stale >= self.trainer.settings.validation.patience and not self.is_annotating
        )
        return "Stopped by itself: it was no longer improving." if has_levelled_off else None

    def snapshot(self) -> None:
        self._report()
        snapshot, options = self._take_snapshot(self.trainer.freeze()), self.trainer.settings.snapshots
        frame = self.trainer.sampler.cache.pairs[snapshot.pair].raw.frame
        path = write_snapshot(self.project.snapshots, snapshot, frame, options.keep)
        self._snapshot_due = self._clock.seconds + options.interval
        self._monitor.report(SnapshotTaken(path, snapshot))

    def save(self) -> None:
        """Write a checkpoint; and the model too, unless an earlier one is known to be better."""
        self._report()
        if not self.trainer.steps or self._has_diverged:
            return
        model = self.trainer.freeze()
        write_checkpoint(self.project.checkpoints, self._checkpoint(model))
        self._saved_step, self._checkpoint_due = self.trainer.steps, self._clock.seconds + _CHECKPOINT_SECONDS
        if self._is_latest_best or not self.project.model_path.exists():
            model.save(self.project.model_path)
        release_freed_memory()

    @abstractmethod
    def finish(self) -> Model:
        """Save, and return the model that the project keeps."""

    @contextlib.contextmanager
    def kept_safe(self) -> Iterator[None]:
        """Around the whole run. Whatever goes wrong, what has been learned is kept if it can be."""
        try:
            yield
        except BaseException as error:
            # It is the first error that is told.
            with contextlib.suppress(Exception):
                self.save()
            if isinstance(error, InputError):
                raise InputError(f"{error} {self._describe_saved()}") from error
            if is_out_of_memory(error):
                raise TrainingError(
                    f"Training stopped because memory ran out. {self._describe_saved()} "
                    "Close other programs, and train again."
                ) from error
            raise
        finally:
            self._recorder.close()
            self.trainer.close()
            # A card that has failed fails here too, and it is the first error that is told.
            with contextlib.suppress(RuntimeError):
                release_gpu_memory(self.trainer.device)

    @abstractmethod
    def _judging_due(self) -> int:
        """Counted in steps and not by the clock, so that the same settings give the same model."""

    @abstractmethod
    def _judge(self) -> None:
        """Find out how good the weights are, and tell `_note_quality`."""

    @abstractmethod
    def _take_snapshot(self, model: Model) -> Snapshot: ...

    @property
    def _is_latest_best(self) -> bool:
        return True

    @property
    def _total_seconds(self) -> float:
        return self._earlier_seconds + self._clock.seconds

    @property
    def _budget_used(self) -> float | None:
        return self._budget.used(self._clock.seconds, self.trainer.steps - self._first_step)

    def _describe_saved(self) -> str:
        return f"The checkpoint of step {self._saved_step} is kept." if self._saved_step else "Nothing was saved."

    def _checkpoint(self, model: Model) -> Checkpoint:
        return Checkpoint(model.info, self._total_seconds, self._early_stopping, self.trainer.state())

    def _quality_of_loss(self) -> float:
        """Since the weights were last judged. Higher is better."""
        self._report()
        return -self._recent_loss / max(self._recent_steps, 1)

    def _note_quality(self, quality: float) -> None:
        if self._recent_steps:
            self._early_stopping = self._early_stopping.after(quality, self.trainer.settings.validation.min_change)
        self._recent_loss, self._recent_steps, self._judged_step = 0.0, 0, self.trainer.steps

    def _report(self) -> None:
        if not self._losses:
            return
        loss, steps = float(torch.stack(self._losses).mean()), len(self._losses)
        self._losses.clear()
        if not math.isfinite(loss) or self.trainer.has_exploded():
            self._has_diverged = True
            cause = "the weights grew without bound" if math.isfinite(loss) else "the loss became NaN or infinite"
            raise TrainingError(
                f"Training stopped because {cause} by step {self.trainer.steps}. "
                f"{self._describe_saved()} Lower the learning rate (training.learning_rate), and train again."
            )
        point = CurvePoint(self.trainer.steps, self._total_seconds, loss, self.trainer.learning_rate)
        rate, used = steps / max(point.seconds - self._point.seconds, 1e-6), self._budget_used
        self._point = point
        self._recent_loss += loss * steps
        self._recent_steps += steps
        self._recorder.add(point)
        seconds_left = self._clock.seconds * max(1 / used - 1, 0) if used else None
        self._monitor.report(Stepped(point, rate, used, seconds_left, self.trainer.profile.milliseconds()))
