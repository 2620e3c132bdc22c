"""One run of training in a project: steps, and the scores, checkpoints and snapshots that fall due between them."""

import contextlib
import math
import time
from collections.abc import Collection
from dataclasses import replace

import torch

from affseg.annotation.survey import BlockKey
from affseg.errors import InputError, TrainingError
from affseg.network.model import Model, load_model
from affseg.progress import Watcher
from affseg.settings.choices import Choices, watershed_choices
from affseg.settings.defaults import untuned_threshold
from affseg.store.curves import CurvePoint
from affseg.store.project import Project
from affseg.store.snapshots import write_snapshot
from affseg.training.checkpoints import Checkpoint, Standing, write_checkpoint
from affseg.training.events import Budget, LabelsRead, SnapshotTaken, Stepped, Validated
from affseg.training.material import Material
from affseg.training.recorder import Recorder
from affseg.training.snapshot import snapshot_place, take_snapshot
from affseg.training.trainer import Trainer
from affseg.training.validation import Outcome
from affseg.training.verdict import FEWEST_TO_COMPARE, NOT_SCORED, advice

_REPORT_SECONDS = 0.5
_CHECKPOINT_SECONDS = 30.0
_FIRST_SNAPSHOT_SECONDS = 2.0
_FIRST_VALIDATION_STEP = 60


class _Stopwatch:
    """Wall time from the first step on, without pauses."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick: float | None = None

    def tick(self) -> None:
        now = time.perf_counter()
        self.seconds += now - (self._last_tick or now)
        self._last_tick = now

    def pause(self) -> None:
        self._last_tick = None


class TrainingRun:
    """Call `advance` until `end_reason` gives one, then `finish`. One thread makes all the calls."""

    def __init__(
        self,
        project: Project,
        material: Material,
        trainer: Trainer,
        checkpoint: Checkpoint | None,
        budget: Budget,
        watcher: Watcher,
    ) -> None:
        self.project, self.material, self.trainer = project, material, trainer
        self._budget, self._watcher = budget, watcher
        self._standing = Standing(checksum=material.checksum)
        if checkpoint:
            trainer.restore(checkpoint.tensors, checkpoint.info.step)
            self._take_up_standing(checkpoint)
        self._first_step = self._saved_step = self._validated_step = trainer.steps
        self._edited_step = 0
        self._earlier_seconds = checkpoint.seconds if checkpoint else 0.0
        self._clock = _Stopwatch()
        self._has_diverged = False
        #: While the user is painting, training never stops by itself.
        self.is_annotating = False
        self._point = CurvePoint(trainer.steps, self._earlier_seconds, math.nan, 0.0)
        self._losses: list[torch.Tensor] = []
        self._recent_losses: list[float] = []
        self._checkpoint_due, self._snapshot_due = _CHECKPOINT_SECONDS, _FIRST_SNAPSHOT_SECONDS
        self._recorder = Recorder(project, trainer.steps)
        #: Snapshots are taken at the labels nearest to this, such as the user's view.
        self.focus: BlockKey | None = None

    def advance(self) -> None:
        self._clock.tick()
        self.material.age(self.trainer.steps)
        self._losses.append(self.trainer.step(self._budget_used, is_timed=bool(self._budget.seconds)))
        self._clock.tick()
        if self._total_seconds - self._point.seconds >= _REPORT_SECONDS:
            self._report()
        # The last validation follows at the end anyway.
        if (self._budget_used or 0) < 0.8 and self.trainer.steps >= self._validation_due():
            with self.trainer.profile.between_steps("validation"):
                self._validate()
        with self.trainer.profile.between_steps("saving and snapshots"):
            if self._clock.seconds >= self._checkpoint_due:
                self.save()
            if self.trainer.settings.snapshots.interval and self._clock.seconds >= self._snapshot_due:
                self.snapshot()
        self._clock.tick()

    def pause(self) -> None:
        """Save, and stop the clock until the next step."""
        self.save()
        self._clock.pause()

    def absorb(self, edits: Collection[BlockKey], choices: Choices) -> None:
        """Learn from edited labels from the next step on. Earlier scores no longer say which model is best."""
        material, was_empty = self.material, self.material.is_empty
        material.absorb(edits, self.trainer.steps)
        if material.held_back != self.project.manifest.held_back:
            self.project.update(held_back=material.held_back)
        fills = choices.get("data.objects_fill", material.facts.objects_fill)
        if not material.is_empty and fills != self.trainer.settings.data.objects_fill:
            # The watershed was tuned for the other kind of image.
            untuned = {"segment.threshold": untuned_threshold(fills)} | watershed_choices(choices)
            self.trainer.change({"data.objects_fill": fills} | untuned)
        self.trainer.shorten_memory()
        self._standing, self._edited_step = Standing(checksum=material.checksum), self.trainer.steps
        self._watcher.report(LabelsRead(material.objects, material.held_boxes))
        if material.is_empty and not was_empty:
            self._watcher.notice("No object is left to learn from. Training goes on as soon as you paint one.")

    @property
    def end_reason(self) -> str | None:
        if self._budget_used is not None:
            return "Trained for as long as asked." if self._budget_used >= 1 else None
        has_levelled_off = self._standing.stale >= self.trainer.settings.validation.patience and not self.is_annotating
        return "Stopped by itself: it was no longer improving." if has_levelled_off else None

    def snapshot(self) -> None:
        self._report()
        model, sampler, options = self.trainer.freeze(), self.material.sampler, self.trainer.settings.snapshots
        snapshot = take_snapshot(sampler, model, snapshot_place(sampler, model, self.focus))
        path = write_snapshot(
            self.project.snapshots, snapshot, sampler.cache.pairs[snapshot.pair].raw.frame, options.keep
        )
        self._snapshot_due = self._clock.seconds + options.interval
        self._watcher.report(SnapshotTaken(path, snapshot))

    def save(self) -> None:
        """Write a checkpoint; and the model too, unless an earlier one is known to be better."""
        self._report()
        if not self.trainer.steps or self._has_diverged:
            return
        model = self.trainer.freeze()
        checkpoint = Checkpoint(model.info, self._total_seconds, self._standing, self.trainer.state())
        write_checkpoint(self.project.checkpoints, checkpoint)
        self._saved_step, self._checkpoint_due = self.trainer.steps, self._clock.seconds + _CHECKPOINT_SECONDS
        if self._standing.best is None or not self._can_compare:
            model.save(self.project.model_path)

    def finish(self) -> Model:
        """Score the last weights, tune the watershed, and return the best model."""
        self.save()
        if self.trainer.steps > self._first_step:
            self._validate(thorough=True)
        return load_model(self.project.model_path, self.trainer.device)

    def close(self) -> None:
        self._recorder.close()
        self.trainer.close()

    def _take_up_standing(self, checkpoint: Checkpoint) -> None:
        """Earlier scores hold if they were made on these labels and in the same way, and their model is still there."""
        then, now, standing = checkpoint.info.settings, self.trainer.settings, checkpoint.standing
        if (standing.checksum, then.data, then.segment) != (self.material.checksum, now.data, now.segment):
            return
        with contextlib.suppress(InputError):
            load_model(self.project.model_path, torch.device("cpu"))
            # Whoever trains on after it has levelled off wants more than one step.
            stale = standing.stale if standing.stale < now.validation.patience else 0
            self._standing = standing.model_copy(update={"stale": stale})

    @property
    def _total_seconds(self) -> float:
        return self._earlier_seconds + self._clock.seconds

    @property
    def _budget_used(self) -> float | None:
        return self._budget.used(self._clock.seconds, self.trainer.steps - self._first_step)

    @property
    def _can_compare(self) -> bool:
        return self.material.validator.objects >= FEWEST_TO_COMPARE

    def _validation_due(self) -> int:
        """Counted in steps and not by the clock, so that the same settings give the same model."""
        settings, last = self.trainer.settings, self._validated_step
        if settings.validation.interval:
            return last + settings.validation.interval
        if self.trainer.steps < last + _FIRST_VALIDATION_STEP:
            return last + _FIRST_VALIDATION_STEP
        options = settings.training
        # Scoring a voxel takes about as long as learning from it on a CPU, and far longer than that on a GPU.
        cost = self.material.validator.voxels / (math.prod(options.patch) * options.batch * options.accumulate)
        cost *= 1 if self.trainer.device.type == "cpu" else 10
        # Scores come soon after the start or an edit, and then ever more rarely.
        backed_off = min(3 * max(last - self._edited_step, 0), max(30 * cost, 150))
        return last + round(max(_FIRST_VALIDATION_STEP, backed_off, 10 * cost))

    def _report(self) -> None:
        if not self._losses:
            return
        loss, steps = float(torch.stack(self._losses).mean()), len(self._losses)
        self._losses.clear()
        if not (math.isfinite(loss) and self.trainer.is_finite()):
            self._has_diverged = True
            kept = f"The checkpoint of step {self._saved_step} is kept" if self._saved_step else "Nothing was saved"
            raise TrainingError(
                f"Training stopped because the loss became NaN or infinite by step {self.trainer.steps}. {kept}. "
                "Lower the learning rate (training.learning_rate), and train again."
            )
        point = CurvePoint(self.trainer.steps, self._total_seconds, loss, self.trainer.learning_rate)
        rate, used = steps / max(point.seconds - self._point.seconds, 1e-6), self._budget_used
        self._point = point
        self._recent_losses += [loss] * steps
        self._recorder.add(point)
        seconds_left = self._clock.seconds * max(1 / used - 1, 0) if used else None
        self._watcher.report(Stepped(point, rate, used, seconds_left, self.trainer.profile.milliseconds()))

    def _validate(self, *, thorough: bool = False) -> None:
        self._report()
        # With too few objects to compare scores, it is the loss that tells when training has levelled off.
        quality = -sum(self._recent_losses) / max(len(self._recent_losses), 1)
        point, scores = self._point, None
        if self.material.validator.objects:
            outcome = self._score(thorough)
            quality, scores = outcome.quality if self._can_compare else quality, outcome.scores
            point = replace(point, ap50=scores.ap50, voi=scores.voi)
            self._recorder.add(point)
        if self._recent_losses:
            self._standing = self._standing.after(quality, self.trainer.settings.validation.min_change)
        verdict = advice(scores, self._standing.stale, point.step) if self.material.wants_scores else NOT_SCORED
        self._watcher.report(Validated(point, scores, verdict, self.trainer.settings))
        self._recent_losses, self._validated_step = [], self.trainer.steps
        self.save()

    def _score(self, thorough: bool) -> Outcome:
        """Score the weights as they are, take up the tuned watershed, and keep the model if it is the best."""
        model = self.trainer.freeze()
        outcome = self.material.validator.validate(model, thorough=thorough)
        self.trainer.change(outcome.tuned)
        if self._can_compare and self._standing.is_as_good(outcome.quality, self.material.validator.noise):
            model.adjusted(outcome.tuned).save(self.project.model_path)
        return outcome
