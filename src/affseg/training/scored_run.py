"""A run of training on labels, which may be edited meanwhile and on which its models are scored."""

import math
from collections.abc import Collection
from dataclasses import replace

from affseg.annotation.survey import BlockKey
from affseg.network.model import Model, load_model
from affseg.ops.metrics import Scores
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.settings.defaults import changes_for_labels
from affseg.store.project import Project
from affseg.store.snapshots import Snapshot
from affseg.training.checkpoints import Checkpoint, EarlyStopping, saved_model
from affseg.training.events import Budget, ClassesScored, LabelsRead, Validated
from affseg.training.run import Run
from affseg.training.self_check import SelfCheck
from affseg.training.snapshot import snapshot_place, take_snapshot
from affseg.training.trainer import Trainer
from affseg.training.training_set import TrainingSet
from affseg.training.validation import Outcome
from affseg.training.verdict import MIN_TO_COMPARE, advice, trend_of, warning

_FIRST_VALIDATION_STEP = 60


class ScoredRun(Run):
    """The project keeps the model with the best score, or the latest while there is too little to compare on."""

    def __init__(
        self,
        project: Project,
        training_set: TrainingSet,
        trainer: Trainer,
        checkpoint: Checkpoint | None,
        budget: Budget,
        monitor: Monitor,
    ) -> None:
        super().__init__(project, trainer, checkpoint, budget, monitor)
        self.training_set, self._edited_step = training_set, 0
        self._early_stopping = EarlyStopping(checksum=training_set.checksum)
        #: Of each validation since the labels last changed.
        self._qualities: list[float] = []
        if checkpoint and saved_model(project):
            self._take_up_standing(checkpoint)
        elif checkpoint:
            trainer.freeze().save(project.model_path)
            monitor.notice(
                f"The model {project.model_path.name} was missing or damaged, "
                f"and has been made again from the checkpoint of step {trainer.steps}."
            )

    def advance(self) -> None:
        self.training_set.age(self.trainer.steps)
        super().advance()

    def absorb(self, edits: Collection[BlockKey], choices: Choices) -> None:
        """Learn from edited labels from the next step on. Earlier scores no longer say which model is best."""
        training_set, was_empty = self.training_set, self.training_set.is_empty
        training_set.absorb(edits, self.trainer.steps)
        if training_set.held_back != self.project.manifest.held_back:
            self.project.update(held_back=training_set.held_back)
        if not training_set.is_empty and (
            changes := changes_for_labels(self.trainer.settings, training_set.facts, choices)
        ):
            self.trainer.change(changes)
        self._begin_afresh()
        self._monitor.report(LabelsRead(training_set.objects, training_set.held_boxes, training_set.facts.objects_fill))
        if training_set.is_empty and not was_empty:
            self._monitor.notice("No object is left to learn from. Training goes on as soon as you paint one.")

    def absorb_classes(self) -> None:
        """Learn from any marks of classes that have changed."""
        if (
            (classes := self.training_set.classes)
            and classes.absorb()
            and (classes.taught or self.trainer.info.classes)
        ):
            self.trainer.teach_classes(classes)
            self._begin_afresh()

    def finish(self) -> Model:
        """Score the last weights, tune the watershed, and return the best model."""
        self.save()
        if self.trainer.steps > self._first_step:
            self._judge(thorough=True)
        model = load_model(self.project.model_path, self.trainer.device)
        self._score_classes(model, is_final=True)
        return model

    def _begin_afresh(self) -> None:
        self.trainer.reset_ema_window()
        self._qualities.clear()
        self._early_stopping, self._edited_step = EarlyStopping(checksum=self.training_set.checksum), self.trainer.steps

    def _take_up_standing(self, checkpoint: Checkpoint) -> None:
        """Earlier scores hold if they were made on these labels and in the same way."""
        then, now, standing = checkpoint.info.settings, self.trainer.settings, checkpoint.standing
        if (standing.checksum, then.data, then.segment) == (self.training_set.checksum, now.data, now.segment):
            # Whoever trains on after it has levelled off wants more than one step.
            stale = standing.stale if standing.stale < now.validation.patience else 0
            self._early_stopping = standing.model_copy(update={"stale": stale})

    @property
    def _can_compare(self) -> bool:
        return self.training_set.validator.objects >= MIN_TO_COMPARE

    @property
    def _is_latest_best(self) -> bool:
        return self._early_stopping.best is None or not self._can_compare

    def _checkpoint(self, model: Model) -> Checkpoint:
        return replace(super()._checkpoint(model), class_cells=self.training_set.class_cells)

    def _take_snapshot(self, model: Model) -> Snapshot:
        sampler = self.training_set.sampler
        return take_snapshot(sampler, model, snapshot_place(sampler, model, self.focus))

    def _judging_due(self) -> int:
        settings, last = self.trainer.settings, self._judged_step
        if settings.validation.interval:
            return last + settings.validation.interval
        if self.trainer.steps < last + _FIRST_VALIDATION_STEP:
            return last + _FIRST_VALIDATION_STEP
        options = settings.training
        # Scoring a voxel takes about as long as learning from it on a CPU, and far longer than that on a GPU.
        cost = self.training_set.validator.voxels / (math.prod(options.patch) * options.batch * options.accumulate)
        cost *= 1 if self.trainer.device.type == "cpu" else 10
        # Scores come soon after the start or an edit, and then ever more rarely.
        backed_off = min(3 * max(last - self._edited_step, 0), max(30 * cost, 150))
        return last + round(max(_FIRST_VALIDATION_STEP, backed_off, 10 * cost))

    def _judge(self, *, thorough: bool = False) -> None:
        # With too few objects to compare scores, it is the loss that tells when training has levelled off.
        quality = self._quality_of_loss()
        point, scores, check = self._point, None, self._calibrate()
        if self.training_set.validator.objects:
            outcome = self._score(thorough)
            quality, scores = outcome.quality if self._can_compare else quality, outcome.scores
            point = replace(point, ap50=scores.ap50, voi=scores.voi)
            self._recorder.add(point)
            self._qualities.append(outcome.quality)
        self._note_quality(quality)
        self._monitor.report(Validated(point, scores, self._verdict(scores, check), self.trainer.settings))
        if self.trainer.info.classes and not thorough:
            self._score_classes(self.trainer.freeze(), is_final=False)
        self.save()

    def _calibrate(self) -> SelfCheck | None:
        """Set the least certainty by the labelled objects. Where objects fill the image, none is ever dropped."""
        training_set = self.training_set
        if self.trainer.settings.data.objects_fill or training_set.is_empty:
            return None
        check = SelfCheck(self.trainer.freeze(), training_set.sampler, training_set.facts, self._monitor)
        if "segment.certainty" not in training_set.chosen and (certainty := check.certainty_threshold()) is not None:
            self.trainer.change({"segment.certainty": certainty})
        return check

    def _verdict(self, scores: Scores | None, check: SelfCheck | None) -> str:
        validator, settings, step = self.training_set.validator, self.trainer.settings, self.trainer.steps
        sentences = [warning(check.likeness(settings), step) if check else ""]
        if scores:
            trend = trend_of(self._qualities, validator.noise, self._early_stopping.stale)
            is_complete, on_planes = validator.is_complete, self.training_set.facts.single_planes
            sentences.append(advice(scores, trend, step, is_complete=is_complete, on_planes=on_planes))
        else:
            sentences.append(self.training_set.why_unscored)
        return " ".join(filter(None, sentences))

    def _score(self, thorough: bool) -> Outcome:
        """Score the weights as they are, take up the tuned watershed, and keep the model if it is the best."""
        model = self.trainer.freeze()
        outcome = self.training_set.validator.validate(model, thorough=thorough)
        self.trainer.change(outcome.tuned)
        if self._can_compare and self._early_stopping.is_as_good(outcome.quality, self.training_set.validator.noise):
            model.adjusted(outcome.tuned).save(self.project.model_path)
        return outcome

    def _score_classes(self, model: Model, *, is_final: bool) -> None:
        if (classes := self.training_set.classes) and model.info.classes:
            self._monitor.report(ClassesScored(classes.score(model, self._monitor), is_final))
