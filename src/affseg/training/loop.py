"""The training loop: optimiser steps, with validation, early stopping, checkpoints and snapshots between them."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import InitVar, dataclass, replace

import torch

from affseg.annotation.painting import Painting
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
from affseg.network.model import Model, load_model
from affseg.network.unet import count_parameters
from affseg.ops.certainty import anchored_certainty
from affseg.ops.metrics import Scores
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.settings.defaults import changes_for_labels
from affseg.store.curves import CurvePoint
from affseg.store.project import Project
from affseg.store.snapshots import Snapshot, rewind_snapshots, write_snapshots
from affseg.training import events, verdict
from affseg.training.checkpoints import Checkpoint, EarlyStopping, read_best_model, write_checkpoint
from affseg.training.control import TrainingControl
from affseg.training.distributed import SINGLE_PROCESS, ProcessGroup
from affseg.training.places import DotPlaces, FollowedPlaces
from affseg.training.recorder import Recorder
from affseg.training.snapshot import snapshot_of_batch
from affseg.training.threads import ThreadTuner
from affseg.training.trainer import Trainer
from affseg.training.training_set import TrainingSet
from affseg.training.validation import ValidationResult

_REPORT_SECONDS = 0.5
_EDIT_SECONDS = 0.3
_CHECKPOINT_SECONDS = 30.0
_FIRST_SNAPSHOT_SECONDS = 2.0
_FIRST_VALIDATION_STEP = 60
#: The steps between two weighings of an anchor, each of which costs about one and a half.
_ANCHOR_STEPS = 20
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


@dataclass(eq=False)
class SupervisedLoop(TrainingLoop):
    """Training on labels. `paintings` are those that the user may edit meanwhile.

    The project keeps the model with the best validation score, or the latest while there is too little to compare on.
    """

    training_set: TrainingSet
    paintings: Sequence[Painting]
    choices: Choices

    def __post_init__(self, checkpoint: Checkpoint | None) -> None:
        super().__post_init__(checkpoint)
        self._places = FollowedPlaces(self.training_set, self.project.snapshots)
        self._dot_places = self.training_set.dots and DotPlaces(self.training_set.dots)
        self._edits_due = 0.0
        self._edited_step = 0
        self._early_stopping = self._unscored()
        #: The metric of each validation since the labels last changed.
        self._metrics: list[float] = []
        if checkpoint and read_best_model(self.project):
            self._resume_early_stopping(checkpoint)
        elif checkpoint:
            self.trainer.freeze().save(self.project.model_path)
            self.monitor.notice(
                f"The model {self.project.model_path.name} was missing or damaged, "
                f"and has been made again from the checkpoint of step {self.trainer.steps}."
            )

    def _start(self) -> None:
        super()._start()
        self._report_labels()
        if self.trainer.info.can_count:
            self._report_dots()
        self._drop_loaded_model()

    def _step(self) -> None:
        self.training_set.expire_recent_edits(self.trainer.steps)
        super()._step()

    def _after_update(self) -> None:
        # Halfway through the interval, so that the first comes before the window shows the weights.
        if self.trainer.steps % _ANCHOR_STEPS == _ANCHOR_STEPS // 2:
            with self.trainer.profile.between_steps("validation"):
                self.trainer.weigh_anchor(self.training_set.objects)

    def _save(self) -> None:
        super()._save()
        self._drop_loaded_model()

    def _finish(self) -> Model:
        """Validate the last weights, tune the watershed, and return the best model."""
        self._read_edits()
        self._save()
        if self.trainer.steps > self._first_step:
            self._validate(is_final=True)
        model = load_model(self.project.model_path, self.trainer.device)
        self._score_classes(model, is_final=True)
        return model

    def _update_data(self) -> None:
        if time.monotonic() >= self._edits_due:
            self._read_edits()

    def _read_edits(self) -> None:
        """Learn from the strokes and the marks of classes that have changed, from the next step on."""
        pairs = list(self.training_set.cache.pairs)
        edits = [(pairs.index(each.pair), *edit) for each in self.paintings for edit in each.take_edits()]
        if edits:
            self._apply_edits(edits)
        classes = self.training_set.classes
        if classes and classes.apply_edits() and (classes.active or self.trainer.info.classes):
            self.trainer.teach_classes(classes)
            self._reset_scores()
        dots = self.training_set.dots
        if dots and dots.apply_edits(self.trainer.steps):
            self.trainer.teach_dots(dots)
            self._reset_scores()
            self._report_dots()
        self._edits_due = time.monotonic() + _EDIT_SECONDS

    def _apply_edits(self, edits: Collection[BlockKey]) -> None:
        training_set, trainer = self.training_set, self.trainer
        was_empty = training_set.is_empty
        training_set.apply_edits(edits, trainer.steps)
        if training_set.held_back != self.project.manifest.held_back:
            self.project.update(held_back=training_set.held_back)
        if not training_set.is_empty:
            changes = changes_for_labels(trainer.settings, training_set.facts, self.choices)
            if changes:
                trainer.change(changes)
        self._reset_scores()
        self._report_labels()
        if training_set.is_empty and not was_empty:
            self.monitor.notice("No object is left to learn from. Training resumes as soon as you paint one.")
        trainer.info = training_set.with_data_statistics(trainer.info)

    def _report_labels(self) -> None:
        data = self.training_set
        self.monitor.report(events.LabelsRead(data.objects, data.held_boxes, data.facts.objects_fill))

    def _report_dots(self) -> None:
        if dots := self.training_set.dots:
            self.monitor.report(events.DotsRead(dots.survey.dots, dots.held_boxes))

    def _reset_scores(self) -> None:
        """After an edit, earlier scores no longer say which model is best."""
        self.trainer.reset_ema_window()
        self._metrics.clear()
        self._early_stopping = self._unscored()
        self._edited_step = self.trainer.steps

    def _unscored(self) -> EarlyStopping:
        return EarlyStopping(checksum=self.training_set.checksum, raw_checksum=self.training_set.raw_checksum)

    def _resume_early_stopping(self, checkpoint: Checkpoint) -> None:
        """Earlier scores hold if they were made on these images and labels, and in the same way."""
        old, new = checkpoint.info.settings, self.trainer.settings
        saved = checkpoint.early_stopping
        if (saved.checksum, old.data, old.segment) != (self.training_set.checksum, new.data, new.segment):
            return
        raw_checksum = self.training_set.raw_checksum
        if saved.raw_checksum not in (None, raw_checksum):
            self.monitor.notice(
                "The raw data has changed since the last training, so earlier scores no longer count, "
                "and the best model is chosen anew."
            )
        else:
            # Whoever resumes after early stopping wants more than one step.
            stale = saved.stale if saved.stale < new.validation.patience else 0
            self._early_stopping = saved.model_copy(update={"stale": stale, "raw_checksum": raw_checksum})

    def _has_data(self) -> bool:
        return not self.training_set.is_empty

    def _may_stop_early(self) -> bool:
        """Not while the user may paint."""
        return not self.paintings

    @property
    def _can_compare(self) -> bool:
        return self.training_set.validator.objects >= verdict.MIN_TO_COMPARE

    def _is_latest_best(self) -> bool:
        return self._early_stopping.best is None or not self._can_compare

    def _checkpoint(self, model: Model) -> Checkpoint:
        data = self.training_set
        return replace(super()._checkpoint(model), class_cells=data.class_cells, dot_cells=data.dot_cells)

    def _take_snapshots(self, model: Model, view: BlockKey | None) -> list[tuple[Snapshot, Frame]]:
        snapshots = self._places.snapshots(model, view)
        snapshots += self._dot_places.snapshots(model, view) if self._dot_places else []
        # Places are stored by their box, and the dots may lie just where the objects do.
        by_place = {snapshot.place: (snapshot, frame) for snapshot, frame in snapshots}
        return [*by_place.values(), *super()._take_snapshots(model, view)]

    def _next_validation_step(self) -> int:
        settings, last = self.trainer.settings, self._validated_step
        if settings.validation.interval:
            return last + settings.validation.interval
        if self.trainer.steps < last + _FIRST_VALIDATION_STEP:
            return last + _FIRST_VALIDATION_STEP
        options = settings.training
        # The cost in steps. Scoring a voxel takes about as long as learning from it on a CPU, and far longer on a GPU.
        cost = self.training_set.validator.voxels / (math.prod(options.patch) * options.batch * options.accumulate)
        if self.trainer.device.type != "cpu":
            cost *= 10
        # Scores come soon after the start or an edit, and then ever more rarely.
        backed_off = min(3 * max(last - self._edited_step, 0), max(30 * cost, 150))
        return last + round(max(_FIRST_VALIDATION_STEP, backed_off, 10 * cost))

    def _validate(self, *, is_final: bool = False) -> None:
        # With too few objects to compare scores, early stopping goes by the loss.
        metric = self._loss_metric()
        point, scores = self._point, None
        check = self._calibrate_certainty()
        on_dots = self._score_dots()
        if self.training_set.validator.objects:
            result = self._score_and_save_best(is_final)
            scores = result.scores
            if self._can_compare:
                metric = result.metric
            point = replace(point, ap50=scores.ap50, voi=scores.voi, validation_loss=self._validation_loss())
            self._recorder.add(point)
            self._metrics.append(result.metric)
        self._update_early_stopping(metric)
        advice = f"{self._verdict(scores, check)} {on_dots}".strip()
        self.monitor.report(events.Validated(point, scores, advice, self.trainer.settings))
        if self.trainer.info.classes and not is_final:
            self._score_classes(self.trainer.freeze(), is_final=False)
        self._save()

    def _validation_loss(self) -> float:
        data, trainer = self.training_set, self.trainer
        sparse = any(pair.sparse for pair in data.cache.pairs)
        return data.validator.loss(trainer.freeze(), trainer.objectives[0], sparse=sparse)

    def _calibrate_certainty(self) -> verdict.SelfCheck | None:
        """Set `segment.certainty` by the labelled objects. Where objects fill the image, none is ever dropped."""
        training_set = self.training_set
        if self.trainer.settings.data.objects_fill or training_set.is_empty:
            return None
        check = verdict.SelfCheck(self.trainer.freeze(), training_set.sampler, training_set.facts, self.monitor)
        certainty = None if "segment.certainty" in self.choices else check.certainty_threshold()
        if certainty is not None:
            if self.trainer.anchor:
                certainty = anchored_certainty(certainty)
            self.trainer.change({"segment.certainty": certainty})
        return check

    def _score_and_save_best(self, is_final: bool) -> ValidationResult:
        """Score the current weights, adopt the tuned watershed, and save the model if it is the best."""
        model, validator = self.trainer.freeze(), self.training_set.validator
        result = validator.validate(model, thorough=is_final)
        self.trainer.change(result.tuned)
        if self._can_compare and self._early_stopping.is_as_good(result.metric, validator.noise):
            model.adjusted(result.tuned).save(self.project.model_path)
        return result

    def _verdict(self, scores: Scores | None, check: verdict.SelfCheck | None) -> str:
        training_set, step = self.training_set, self.trainer.steps
        warning = verdict.warning(check.compare_objects(self.trainer.settings), step) if check else ""
        if scores:
            validator = training_set.validator
            trend = verdict.trend_of(self._metrics, validator.noise, self._early_stopping.stale)
            on_planes = training_set.facts.single_planes
            advice = verdict.advice(scores, trend, step, is_complete=validator.is_complete, on_planes=on_planes)
        else:
            advice = training_set.why_unscored
        return f"{warning} {advice}".strip()

    def _score_dots(self) -> str:
        """Tune the threshold of peaks, and return the verdict on the dots. It is empty if there are none."""
        dots, trainer = self.training_set.dots, self.trainer
        if not (dots and dots.is_active):
            return ""
        result = dots.validate(trainer.freeze(), self.monitor)
        trainer.set_peak_threshold(result.threshold)
        self.monitor.report(events.DotsScored(trainer.steps, result.held_back, result.threshold))
        return verdict.on_dots(result, verdict.Trend.UNCLEAR, trainer.steps - self._edited_step)

    def _score_classes(self, model: Model, *, is_final: bool) -> None:
        classes = self.training_set.classes
        if classes and model.info.classes:
            self.monitor.report(events.ClassesScored(classes.score(model, self.monitor), is_final))
