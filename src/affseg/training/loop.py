"""The training loop: optimiser steps, with validation, early stopping, checkpoints and snapshots between them."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import InitVar, dataclass

import torch

from affseg.annotation.survey import BlockKey
from affseg.errors import InputError, TrainingError, is_out_of_memory
from affseg.geometry import Frame
from affseg.network.device_lock import released
from affseg.network.devices import (
    describe_device,
    release_freed_memory,
    release_gpu_memory,
    set_thread_cores,
    short_name,
)
from affseg.network.model import Model
from affseg.network.unet import count_parameters
from affseg.progress import Monitor
from affseg.store.curves import CurvePoint
from affseg.store.project import Project
from affseg.store.snapshots import Snapshot, rewind_snapshots, write_snapshots
from affseg.training import events
from affseg.training.checkpoints import Checkpoint, EarlyStopping, write_checkpoint
from affseg.training.control import TrainingControl
from affseg.training.distributed import SINGLE_PROCESS, ProcessGroup
from affseg.training.recorder import Recorder
from affseg.training.snapshot import snapshot_of_batch
from affseg.training.threads import ThreadTuner
from affseg.training.trainer import Trainer

_REPORT_SECONDS = 0.5
_CHECKPOINT_SECONDS = 30.0
_FIRST_SNAPSHOT_SECONDS = 2.0
#: Validation is skipped after this share of a budget, since it follows at the end anyway.
_LAST_VALIDATION_AT = 0.8


class _Stopwatch:
    """Wall time from the first step on, without pauses."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick: float | None = None

    def tick(self) -> float:
        """Count the seconds since the last tick, and return them."""
        now = time.perf_counter()
        passed = now - (self._last_tick or now)
        self._last_tick = now
        self.seconds += passed
        return passed

    def pause(self) -> None:
        self._last_tick = None


@dataclass(eq=False)
class TrainingLoop(ABC):
    """One run of a `Trainer` in a project. Subclasses say how to validate, and what a snapshot shows.

    The trainer has been restored from `checkpoint` if there is one. The caller holds the device's `exclusive` lock.
    """

    project: Project
    trainer: Trainer
    checkpoint: InitVar[Checkpoint | None]
    budget: events.Budget
    control: TrainingControl
    monitor: Monitor

    def __post_init__(self, checkpoint: Checkpoint | None) -> None:
        self._early_stopping = EarlyStopping()
        self._first_step = self._saved_step = self._validated_step = self._snapshot_step = self.trainer.steps
        self._earlier_seconds = checkpoint.seconds if checkpoint else 0.0
        self._clock = _Stopwatch()
        self._cores = torch.get_num_threads()
        # A number of steps gives the same weights every time, which takes the same threads.
        follows_load = self.trainer.device.type == "cpu" and self.budget.steps is None
        self._tuner = ThreadTuner(self._cores) if follows_load else None
        self._checkpoint_due = _CHECKPOINT_SECONDS
        self._snapshot_due = _FIRST_SNAPSHOT_SECONDS
        self._has_diverged = False
        self._point = CurvePoint(self.trainer.steps, self._earlier_seconds, math.nan, 0.0)
        self._unreported_losses: list[torch.Tensor] = []
        #: The sum of the losses since the last validation, and the number of those steps.
        self._recent_loss, self._recent_steps = 0.0, 0
        self._recorder = Recorder(self.project, self.trainer.steps)
        rewind_snapshots(self.project.snapshots, self.trainer.steps)

    def run(self, process_group: ProcessGroup = SINGLE_PROCESS) -> Model:
        """Train until the budget, early stopping or the control ends it. Returns the project's saved model."""
        with self._saving_on_error():
            self.control.live = self.trainer
            self._start()
            reason = self._take_steps()
            process_group.broadcast_rate(None)
            if self.trainer.settings.snapshots.interval and self.trainer.steps > self._snapshot_step:
                self._snapshot()
            model = self._finish()
        self.monitor.report(events.Finished(reason, self.trainer.steps, model.info.step, model.settings))
        return model

    def _start(self) -> None:
        trainer, device = self.trainer, self.trainer.device
        parameters = count_parameters(trainer.settings, trainer.info.channels)
        described, name = describe_device(device), short_name(device)
        self.monitor.report(events.Started(trainer.settings, described, parameters, trainer.steps, name))

    def _take_steps(self) -> str:
        """Serve the control and take steps. Returns the reason for ending, as a sentence."""
        control = self.control
        idle_because = None
        while not (reason := self._end_reason()):
            self.monitor.check()
            self._update_data()
            if control.wants_snapshot:
                control.wants_snapshot = False
                self._snapshot(control.focus)
            # Each is read once, since another thread may change it.
            is_paused, is_stopping = control.paused, control.stopping
            if is_stopping and self.trainer.steps:
                return "Stopped."
            if is_stopping or (self._has_data() and not is_paused):
                idle_because = None
                self._step()
                continue
            cause = "paused" if is_paused else "no data"
            if cause != idle_because:
                idle_because = cause
                self._go_idle(is_paused)
            with released():
                control.wait()
        return reason

    def _end_reason(self) -> str | None:
        if self._budget_used is not None:
            return "Trained for as long as asked." if self._budget_used >= 1 else None
        if self._may_stop_early() and self._early_stopping.stale >= self.trainer.settings.validation.patience:
            return "Stopped by itself: it was no longer improving."
        return None

    def _step(self) -> None:
        """One optimiser step, and whatever falls due after it."""
        trainer, clock = self.trainer, self._clock
        if self._tuner:
            self._use_threads(self._tuner.threads)
        with trainer.profile.between_steps("preview"), released():
            self.control.may_step.wait()
        clock.tick()
        self._unreported_losses.append(trainer.step(self._budget_used, is_timed=bool(self.budget.seconds)))
        step_seconds = clock.tick()
        if self._tuner:
            self._tuner.add_step(step_seconds)
        self._after_update()
        clock.tick()
        if self._total_seconds - self._point.seconds >= _REPORT_SECONDS:
            self._report_losses()
        if (self._budget_used or 0) < _LAST_VALIDATION_AT and trainer.steps >= self._next_validation_step():
            with trainer.profile.between_steps("validation"):
                self._validate()
        with trainer.profile.between_steps("saving and snapshots"):
            if clock.seconds >= self._checkpoint_due:
                self._save()
            if trainer.settings.snapshots.interval and clock.seconds >= self._snapshot_due:
                self._snapshot()
                # A slow snapshot must not make the next one due at once.
                self._snapshot_due += clock.tick()
        clock.tick()

    def _use_threads(self, threads: int) -> None:
        if threads != torch.get_num_threads():
            set_thread_cores(threads, self._cores)

    def _go_idle(self, is_paused: bool) -> None:
        self._save()
        self._clock.pause()
        release_gpu_memory(self.trainer.device)
        if is_paused:
            self.monitor.report(events.Paused(self.trainer.steps))

    def _snapshot(self, view: BlockKey | None = None) -> None:
        self._report_losses()
        options = self.trainer.settings.snapshots
        snapshots = self._take_snapshots(self.trainer.freeze(), view)
        if snapshots:
            path = write_snapshots(self.project.snapshots, snapshots, options.keep)
            self.monitor.report(events.SnapshotTaken(path, self.trainer.steps))
        self._snapshot_due, self._snapshot_step = self._clock.seconds + options.interval, self.trainer.steps

    def _save(self) -> None:
        """Write a checkpoint; and the model too, unless an earlier one is known to be better."""
        self._report_losses()
        if not self.trainer.steps or self._has_diverged:
            return
        model = self.trainer.freeze()
        write_checkpoint(self.project.checkpoints, self._checkpoint(model))
        self._saved_step = self.trainer.steps
        self._checkpoint_due = self._clock.seconds + _CHECKPOINT_SECONDS
        if self._is_latest_best() or not self.project.model_path.exists():
            model.save(self.project.model_path)
        release_freed_memory()

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Save what has been learned if anything goes wrong, and clean up. Neither may hide the first error."""
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Exception):
                self._save()
            if isinstance(error, InputError):
                raise InputError(f"{error} {self._describe_saved()}") from error
            if is_out_of_memory(error):
                raise TrainingError(
                    f"Training stopped because memory ran out. {self._describe_saved()} "
                    "Close other programs, and train again."
                ) from error
            raise
        finally:
            self.control.live = None
            self._use_threads(self._cores)
            self._recorder.close()
            self.trainer.close()
            # A GPU that has failed fails here too.
            with contextlib.suppress(RuntimeError):
                release_gpu_memory(self.trainer.device)

    def _report_losses(self) -> None:
        """Add the mean loss since the last report to the curves. Raises if training has diverged."""
        if not self._unreported_losses:
            return
        trainer, steps = self.trainer, len(self._unreported_losses)
        loss = float(torch.stack(self._unreported_losses).mean())
        self._unreported_losses.clear()
        if not math.isfinite(loss) or trainer.has_exploded():
            self._has_diverged = True
            cause = "the weights grew without bound" if math.isfinite(loss) else "the loss became NaN or infinite"
            raise TrainingError(
                f"Training stopped because {cause} by step {trainer.steps}. "
                f"{self._describe_saved()} Lower the learning rate (training.learning_rate), and train again."
            )
        rate = steps / max(self._total_seconds - self._point.seconds, 1e-6)
        self._point = CurvePoint(
            trainer.steps,
            self._total_seconds,
            loss,
            trainer.learning_rate,
            labels_checksum=self._early_stopping.checksum,
        )
        self._recent_loss += loss * steps
        self._recent_steps += steps
        self._recorder.add(self._point)
        used = self._budget_used
        seconds_left = self._clock.seconds * max(1 / used - 1, 0) if used else None
        self.monitor.report(events.Stepped(self._point, rate, used, seconds_left, trainer.profile.milliseconds()))

    def _loss_metric(self) -> float:
        """Minus the mean loss since the last validation, so that higher is better."""
        self._report_losses()
        return -self._recent_loss / max(self._recent_steps, 1)

    def _update_early_stopping(self, metric: float) -> None:
        if self._recent_steps:
            self._early_stopping = self._early_stopping.after(metric, self.trainer.settings.validation.min_change)
        self._recent_loss, self._recent_steps = 0.0, 0
        self._validated_step = self.trainer.steps

    def _checkpoint(self, model: Model) -> Checkpoint:
        return Checkpoint(model.info, self._total_seconds, self._early_stopping, self.trainer.state())

    def _drop_loaded_model(self) -> None:
        """A model from elsewhere stays until the project's own has been saved, so that a crash leaves one."""
        if self.project.manifest.loaded and self.project.model_path.exists():
            self.project.forget_loaded()

    def _describe_saved(self) -> str:
        return f"The checkpoint of step {self._saved_step} is kept." if self._saved_step else "Nothing was saved."

    @property
    def _total_seconds(self) -> float:
        return self._earlier_seconds + self._clock.seconds

    @property
    def _budget_used(self) -> float | None:
        return self.budget.used(self._clock.seconds, self.trainer.steps - self._first_step)

    def _has_data(self) -> bool:
        return True

    def _may_stop_early(self) -> bool:
        return True

    def _is_latest_best(self) -> bool:
        return True

    def _take_snapshots(self, model: Model, view: BlockKey | None) -> list[tuple[Snapshot, Frame]]:
        """Each with the frame of its first voxel. `view` is what the user looks at, if they asked for these."""
        batches = self.trainer.last_batches
        return [(snapshot_of_batch(model, batches), Frame.plain(model.settings.ndim))] if batches else []

    def _update_data(self) -> None:  # noqa: B027
        """Before each step, and while idle: take in any changes to the training data."""

    def _after_update(self) -> None:  # noqa: B027
        """After each step, and before anything is scored or saved."""

    @abstractmethod
    def _next_validation_step(self) -> int:
        """Counted in steps and not by the clock, so that the same settings give the same model."""

    @abstractmethod
    def _validate(self) -> None:
        """Measure how good the weights are, and pass that to `_update_early_stopping`."""

    @abstractmethod
    def _finish(self) -> Model:
        """Save, and return the project's model."""
