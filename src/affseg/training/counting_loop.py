"""The training loop for a project that has dots, and no labelled object."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from affseg.annotation.painting import Painting
from affseg.annotation.survey import BlockKey
from affseg.geometry import Frame
from affseg.network.model import Model, load_model
from affseg.store.snapshots import Snapshot
from affseg.training import events, verdict
from affseg.training.checkpoints import Checkpoint, EarlyStopping, read_best_model
from affseg.training.dot_training_set import DotTrainingSet
from affseg.training.loop import TrainingLoop
from affseg.training.places import DotPlaces

#: The steps between scores: the least, and the most for each unit of their cost in steps.
_MIN_INTERVAL, _INTERVAL_PER_COST = 50, 15


@dataclass(eq=False)
class CountingLoop(TrainingLoop):
    """Training on dots alone. `paintings` are those on which the user may set dots meanwhile.

    The project keeps the model with the best F1, or the latest while too few dots are held back to compare on.
    """

    dots: DotTrainingSet
    paintings: Sequence[Painting]

    def __post_init__(self, checkpoint: Checkpoint | None) -> None:
        super().__post_init__(checkpoint)
        self._places = DotPlaces(self.dots)
        self._edited_step = 0
        #: The F1 of each validation since the dots last changed.
        self._metrics: list[float] = []
        self._early_stopping = EarlyStopping(checksum=self.dots.checksum)
        best = read_best_model(self.project) if checkpoint else None
        if checkpoint and best and best.info.can_count and checkpoint.early_stopping.checksum == self.dots.checksum:
            # Whoever resumes after early stopping wants more than one step.
            self._early_stopping = checkpoint.early_stopping.model_copy(update={"stale": 0})

    def _start(self) -> None:
        super()._start()
        self.monitor.report(events.DotsRead(self.dots.survey.dots, self.dots.held_boxes))

    def _save(self) -> None:
        super()._save()
        self._drop_loaded_model()

    def _finish(self) -> Model:
        self._update_data()
        self._save()
        if self.trainer.steps > self._first_step and self.dots.is_active:
            self._validate()
        return load_model(self.project.model_path, self.trainer.device)

    def _update_data(self) -> None:
        dots, trainer = self.dots, self.trainer
        was_active = dots.is_active
        if dots.apply_edits(trainer.steps):
            trainer.teach_dots(dots, counts_only=True)
            trainer.info = dots.with_diameter(trainer.info)
            trainer.reset_ema_window()
            self._metrics.clear()
            self._early_stopping = EarlyStopping(checksum=dots.checksum)
            self._edited_step = trainer.steps
            self.monitor.report(events.DotsRead(dots.survey.dots, dots.held_boxes))
        if was_active and not dots.is_active:
            self.monitor.notice("Nothing is left to learn from. Training resumes as soon as a box has a dot.")

    def _has_data(self) -> bool:
        return self.dots.is_active

    def _may_stop_early(self) -> bool:
        """Not while the user may set dots."""
        return not self.paintings

    def _is_latest_best(self) -> bool:
        return self._early_stopping.best is None or not self._can_compare

    @property
    def _can_compare(self) -> bool:
        return self.dots.held_dots >= verdict.MIN_TO_COMPARE

    def _checkpoint(self, model: Model) -> Checkpoint:
        return replace(super()._checkpoint(model), dot_cells=self.dots.held_back)

    def _next_validation_step(self) -> int:
        settings, last = self.trainer.settings, self._validated_step
        if settings.validation.interval:
            return last + settings.validation.interval
        options = settings.training
        cost = self.dots.scored_voxels / (math.prod(options.patch) * options.batch * options.accumulate)
        if self.trainer.device.type != "cpu":
            cost *= 10
        # Scores come soon after the start or an edit, and then ever more rarely.
        backed_off = min(2 * max(last - self._edited_step, 0), max(_INTERVAL_PER_COST * cost, 3 * _MIN_INTERVAL))
        return last + round(max(_MIN_INTERVAL, backed_off))

    def _validate(self) -> None:
        # With too few dots to compare scores, early stopping goes by the loss.
        metric, trainer = self._loss_metric(), self.trainer
        result = self.dots.validate(trainer.freeze(), self.monitor)
        trainer.set_peak_threshold(result.threshold)
        scores = result.held_back
        if self._can_compare:
            metric = scores.f1
            self._metrics.append(metric)
            if self._early_stopping.is_as_good(metric, result.noise):
                trainer.freeze().save(self.project.model_path)
        self._update_early_stopping(metric)
        trend = verdict.trend_of(self._metrics, result.noise, self._early_stopping.stale)
        advice = verdict.on_dots(result, trend, trainer.steps)
        self.monitor.report(events.DotsScored(trainer.steps, scores, result.threshold))
        self.monitor.report(events.Validated(self._point, None, advice, trainer.settings))
        self._save()

    def _take_snapshots(self, model: Model, view: BlockKey | None) -> list[tuple[Snapshot, Frame]]:
        return self._places.snapshots(model, view) + super()._take_snapshots(model, view)
