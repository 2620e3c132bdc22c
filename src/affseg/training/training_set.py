"""What a run learns from and is scored on."""

from collections.abc import Collection, Sequence
from zlib import crc32

from affseg.annotation.diameter import DiameterGauge
from affseg.annotation.pair import Pair, check_alike
from affseg.annotation.survey import BlockKey, Survey
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.domain_shift import measure_pictures
from affseg.network.model import ModelInfo
from affseg.progress import Monitor
from affseg.settings.schema import Settings
from affseg.store.project import HoldoutRecord
from affseg.training import holdout, verdict
from affseg.training.cache import BlockCache
from affseg.training.class_training_set import ClassTrainingSet
from affseg.training.sampler import Sampler, Spots, find_spots
from affseg.training.validation import Validator, given_pieces, held_back_pieces

_FRESH_STEPS = 250
_MAX_FRESH = 64


class Surveys:
    """The labels of the training pairs, and of any validation pairs, read once and found fit to use."""

    def __init__(self, training: Sequence[Pair], validation: Sequence[Pair], monitor: Monitor) -> None:
        check_alike([*training, *validation])
        self.training = Survey(training, monitor)
        self.facts = self.training.facts()
        self.training.require_numbers()
        self.validation = Survey(validation, monitor) if validation else None
        if self.validation:
            self.validation.require_objects()
            self.validation.require_numbers()


class TrainingSet:
    """The sampler and the validator, which share no labelled voxel."""

    def __init__(
        self,
        surveys: Surveys,
        settings: Settings,
        held_back: HoldoutRecord | None,
        chosen: Collection[str],
        monitor: Monitor,
    ) -> None:
        self._survey, self._given, self.facts = surveys.training, surveys.validation, surveys.facts
        self._settings, self.chosen, self._monitor = settings, chosen, monitor
        self._diameter_gauge = DiameterGauge(self._survey)
        # Empty fields say nothing about the contrast of objects.
        with_objects = sorted({key[:2] for key, block in self._survey.blocks.items() if len(block.ids)})
        pictures = [(self._survey.pairs[number].raw, sample) for number, sample in with_objects]
        # The contrast is fixed for the run, since cached blocks are scaled by it.
        self._contrast, self._appearance = measure_pictures(pictures, settings.data.percentiles)
        self.cache = BlockCache(self._survey.pairs, settings.data.percentiles, self._contrast)
        self._share = 0.0 if self._given else settings.validation.share
        self.held_back = held_back or holdout.plan_cells(self._survey, self.facts)
        self._decide_held_back()
        self.sampler = Sampler(self.cache, self._find_spots())
        self._validator: Validator | None = None
        self._fresh: list[tuple[int, BlockKey]] = []
        #: Whether edits have left no object to learn from.
        self.is_empty = False
        self.classes: ClassTrainingSet | None = None

    def add_classes(self, labels: ClassLabels, held_back: HoldoutRecord | None) -> None:
        """Take in the classes that are marked, now or later, on the images that are painted in the project."""
        if marks := list(filter(None, map(labels.marks_on, self._survey.pairs))):
            self.classes = ClassTrainingSet(labels, marks, self._settings, held_back, self._contrast)

    def with_data_statistics(self, info: ModelInfo) -> ModelInfo:
        """`info` with the contrast and appearance of the images, and the size of the objects labelled so far."""
        statistics: dict[str, object] = {"contrast": self._contrast, "appearance": self._appearance}
        if self._survey.has_objects:
            statistics["diameter"] = self._diameter_gauge.diameter()
            statistics["settings"] = info.settings.model_copy(update={"typical": self._survey.facts().typical})
        return info.model_copy(update=statistics)

    @property
    def class_cells(self) -> HoldoutRecord | None:
        return self.classes.held_back if self.classes else None

    @property
    def checksum(self) -> int:
        """Scores can be compared for as long as this stays the same."""
        objects = self._survey.checksum, self._given and self._given.checksum, self.held_back.held
        return crc32(repr(objects).encode(), self.classes.checksum if self.classes else 0)

    @property
    def objects(self) -> int:
        return self.facts.objects if self._survey.has_objects else 0

    @property
    def why_unscored(self) -> str:
        """What to tell the user while there are no objects to score on."""
        if not (self._given or self._share):
            return verdict.NOTHING_HELD_BACK
        return verdict.ALL_LEARNED if holdout.has_enough_drawn(self._survey) else verdict.TOO_FEW

    @property
    def held_boxes(self) -> tuple[BlockKey, ...]:
        return tuple(holdout.held_boxes(self.held_back))

    @property
    def validator(self) -> Validator:
        if self._validator is None:
            if self._given:
                pieces = given_pieces(self._given, self._settings.data.percentiles, self._contrast, self.facts)
            else:
                pieces = held_back_pieces(self._survey.pairs, self.cache.raws, self.held_boxes, self.facts)
            self._validator = Validator(pieces, self.facts, self.chosen, self._monitor)
        return self._validator

    def apply_edits(self, edits: Collection[BlockKey], step: int) -> None:
        """Take in the labels of the boxes that were edited, and draw from them more often for a while."""
        strokes = _one_per_block(edits, self._survey.grid)
        for key in strokes:
            self._survey.read(key)
        self.cache.forget_labels(strokes)
        was_held = self.held_back.held
        try:
            self.facts = self._survey.facts()
            self._decide_held_back()
            self.sampler.spots = self._find_spots()
        except InputError:
            self.is_empty = True
        else:
            self.is_empty = False
            self._fresh += [(step, (number, sample, box)) for (number, sample, _), box in strokes.items()]
            self._update_fresh(step)
        if self.held_back.held != was_held or self._touches_held_back(strokes):
            self._validator = None

    def expire_recent_edits(self, step: int) -> None:
        """Let strokes that have been learned for long enough count as any other."""
        if self._fresh and self._fresh[0][0] + _FRESH_STEPS < step:
            self._update_fresh(step)

    def _find_spots(self) -> Spots:
        fills = self.facts.objects_fill
        if "data.objects_fill" in self.chosen:
            fills = self._settings.data.objects_fill
        return find_spots(self._survey, self.held_back, roams=self.facts.sparse and not fills)

    def _update_fresh(self, step: int) -> None:
        self._fresh = [(since, place) for since, place in self._fresh[-_MAX_FRESH:] if since + _FRESH_STEPS >= step]
        self.sampler.favour(place for _, place in self._fresh)

    def _touches_held_back(self, strokes: dict[BlockKey, Box]) -> bool:
        """Whether any lies in a held-back cell, or within a cell's width of one, where its objects may reach."""
        return any(
            key[:2] == (number, sample) and (box & held.grow(held.shape)).size
            for number, sample, held in self.held_boxes
            for key, box in strokes.items()
        )

    def _decide_held_back(self) -> None:
        self.held_back = holdout.decide_new_cells(self.held_back, self._survey, self._share)
        self.cache.hold_back(self.held_boxes)


def _one_per_block(edits: Collection[BlockKey], grid: Shape) -> dict[BlockKey, Box]:
    """The many small boxes of a stroke, as one for each block that it crosses."""
    strokes: dict[BlockKey, Box] = {}
    for number, sample, box in edits:
        for cell in box.cells(grid):
            strokes[number, sample, cell] = (box & cell) | strokes.get((number, sample, cell), box & cell)
    return strokes
