"""The training loop for labelled objects: it takes in edits, validates, and keeps the best model."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from affseg.annotation.painting import Painting
from affseg.annotation.survey import BlockKey
from affseg.geometry import Frame
from affseg.network.model import Model, load_model
from affseg.ops.certainty import anchored_certainty
from affseg.ops.metrics import Scores
from affseg.settings.choices import Choices
from affseg.settings.defaults import changes_for_labels
from affseg.store.snapshots import Snapshot
from affseg.training import events, verdict
from affseg.training.checkpoints import Checkpoint, EarlyStopping, read_best_model
from affseg.training.loop import TrainingLoop
from affseg.training.places import DotPlaces, FollowedPlaces
from affseg.training.training_set import TrainingSet
from affseg.training.validation import ValidationResult

_EDIT_SECONDS = 0.3
_FIRST_VALIDATION_STEP = 60
#: The steps between two weighings of an anchor, each of which costs about one and a half.
_ANCHOR_STEPS = 20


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
