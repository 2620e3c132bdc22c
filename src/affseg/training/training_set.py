"""The training set of one run: its patch sampler, and the holdout that splits validation data from its labels."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal
from zlib import crc32

import numpy as np

from affseg.annotation.diameter import DiameterGauge
from affseg.annotation.pair import Pair, check_alike
from affseg.annotation.survey import SPOT, BlockKey, Survey
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.domain_shift import evenly_spaced, measure_pictures
from affseg.inference.general import foreground_cover, load_general
from affseg.network.model import ModelInfo
from affseg.progress import Monitor
from affseg.settings.defaults import DataFacts
from affseg.settings.schema import Settings
from affseg.store.project import HoldoutRecord
from affseg.training import verdict
from affseg.training.class_training_set import ClassTrainingSet
from affseg.training.dot_training_set import DotSurvey, DotTrainingSet
from affseg.training.sampler import BlockCache, Sampler, Spots, find_spots, held_boxes
from affseg.training.validation import Validator, held_back_pieces, pieces_of_survey

#: With fewer objects than this, all are needed for training.
MIN_OBJECTS = 16
_MIN_CELLS = 12
#: In thousandths of an object. A cell with less than this has nothing to score on.
_SLIVER = 500
#: Edits are oversampled for this many steps, and at most this many of them at once.
_RECENT_STEPS, _MAX_RECENT = 250, 64


_MAX_CHECKED_BOXES = 64


class Surveys:
    """The surveys of the training pairs and of any validation pairs. Refuses labels that cannot be trained on."""

    def __init__(
        self, training: Sequence[Pair], validation: Sequence[Pair], monitor: Monitor, general: Path | None = None
    ) -> None:
        """`general` is where a project keeps its copy of the general model."""
        check_alike([*training, *validation])
        self.training = Survey(training, monitor, functools.cache(functools.partial(_guess_cover, general)))
        self.facts = self.training.facts()
        self.training.require_numbers()
        self.validation = Survey(validation, monitor) if validation else None
        if self.validation:
            self.validation.require_objects()
            self.validation.require_numbers()


class TrainingSet:
    """The sampler and the validator, which share no labelled voxel. `chosen` has the settings that the user chose."""

    def __init__(
        self,
        surveys: Surveys,
        settings: Settings,
        held_back: HoldoutRecord | None,
        chosen: Collection[str],
        monitor: Monitor,
    ) -> None:
        self._survey, self._validation_survey = surveys.training, surveys.validation
        self.facts = surveys.facts
        self._settings, self._chosen, self._monitor = settings, chosen, monitor
        self._diameter_gauge = DiameterGauge(self._survey)
        # Empty fields say nothing about the contrast of objects.
        with_objects = sorted({key[:2] for key, block in self._survey.blocks.items() if len(block.ids)})
        pictures = [(self._survey.pairs[number].raw, sample) for number, sample in with_objects]
        # The contrast is fixed for the run, since cached blocks are scaled by it.
        self._contrast, self._appearance = measure_pictures(pictures, settings.data.percentiles)
        self.cache = BlockCache(self._survey.pairs, settings.data.percentiles, self._contrast)
        self._share = 0.0 if self._validation_survey else settings.validation.share
        self.held_back = held_back or plan_holdout(self._survey, self.facts)
        self._decide_held_back()
        self.sampler = Sampler(self.cache, self._find_spots())
        self._validator: Validator | None = None
        self._raw_checksums: dict[BlockKey, int] = {}
        self._recent_edits: list[tuple[int, BlockKey]] = []
        #: Whether edits have left no object to learn from.
        self.is_empty = False
        self.classes: ClassTrainingSet | None = None
        self.dots: DotTrainingSet | None = None

    def add_classes(self, labels: ClassLabels, held_back: HoldoutRecord | None) -> None:
        """Also learn the classes that are marked, now or later, on the images that are painted in the project."""
        if marks := list(filter(None, map(labels.marks_on, self._survey.pairs))):
            self.classes = ClassTrainingSet(labels, marks, self._settings, held_back, self._contrast)

    def add_dots(self, survey: DotSurvey, held_back: HoldoutRecord | None) -> DotTrainingSet:
        """Also learn to count by the dots that are set, now or later, on the images that are painted in the project."""
        self.dots = DotTrainingSet(survey, self._settings, held_back, self._contrast)
        return self.dots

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
    def dot_cells(self) -> HoldoutRecord | None:
        return self.dots.held_back if self.dots else None

    @property
    def checksum(self) -> int:
        """Of the labels and the holdout. Scores can be compared for as long as it stays the same."""
        objects = (
            self._survey.checksum,
            self._validation_survey and self._validation_survey.checksum,
            self.held_back.held,
        )
        marks = (self.classes.checksum if self.classes else 0) ^ (self.dots.checksum if self.dots else 0)
        return crc32(repr(objects).encode(), marks)

    @property
    def raw_checksum(self) -> int:
        """Of the raw in some of the boxes that are scored on, and of its voxel size."""
        survey = self._validation_survey or self._survey
        keys = sorted(survey.blocks) if self._validation_survey else self.held_boxes
        total = 0
        for key in evenly_spaced(keys, _MAX_CHECKED_BOXES):
            if key not in self._raw_checksums:
                number, sample, box = key
                raw = survey.pairs[number].raw
                values = np.ascontiguousarray(raw.read(box & raw.box, sample), np.float32)
                self._raw_checksums[key] = crc32(values.data, crc32(np.array(raw.voxel_size, np.float32).tobytes()))
            total += self._raw_checksums[key]
        return total

    @property
    def objects(self) -> int:
        return self.facts.objects if self._survey.has_objects else 0

    @property
    def why_unscored(self) -> str:
        """The verdict while there are no objects to validate on."""
        if not (self._validation_survey or self._share):
            return verdict.NOTHING_HELD_BACK
        return verdict.ALL_LEARNED if has_enough_drawn(self._survey) else verdict.TOO_FEW

    @property
    def held_boxes(self) -> tuple[BlockKey, ...]:
        return tuple(held_boxes(self.held_back))

    @property
    def validator(self) -> Validator:
        if self._validator is None:
            if self._validation_survey:
                pieces = pieces_of_survey(
                    self._validation_survey, self._settings.data.percentiles, self._contrast, self.facts
                )
            else:
                pieces = held_back_pieces(self._survey.pairs, self.cache.raws, self.held_boxes, self.facts)
            self._validator = Validator(pieces, self.facts, self._chosen, self._monitor)
        return self._validator

    def apply_edits(self, edits: Collection[BlockKey], step: int) -> None:
        """Read the labels of the edited boxes again, and oversample them for a while."""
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
            self._recent_edits += [(step, (number, sample, box)) for (number, sample, _), box in strokes.items()]
            self._oversample_recent(step)
        if self.held_back.held != was_held or self._touches_held_back(strokes):
            self._validator = None

    def expire_recent_edits(self, step: int) -> None:
        """Stop oversampling the edits that have been learned for long enough."""
        if self._recent_edits and self._recent_edits[0][0] + _RECENT_STEPS < step:
            self._oversample_recent(step)

    def _find_spots(self) -> Spots:
        fills = self.facts.objects_fill
        if "data.objects_fill" in self._chosen:
            fills = self._settings.data.objects_fill
        return find_spots(self._survey, self.held_back, roams=self.facts.sparse and not fills)

    def _oversample_recent(self, step: int) -> None:
        latest = self._recent_edits[-_MAX_RECENT:]
        self._recent_edits = [(since, place) for since, place in latest if since + _RECENT_STEPS >= step]
        self.sampler.favour(place for _, place in self._recent_edits)

    def _touches_held_back(self, strokes: dict[BlockKey, Box]) -> bool:
        """Whether any stroke lies in a held-back cell, or within a cell's width of one, where its objects may reach."""
        return any(
            key[:2] == (number, sample) and (box & held.grow(held.shape)).size
            for number, sample, held in self.held_boxes
            for key, box in strokes.items()
        )

    def _decide_held_back(self) -> None:
        self.held_back = extend_holdout(self.held_back, self._survey, self._share)
        self.cache.hold_back(self.held_boxes)


def _guess_cover(general: Path | None, pair: Pair, sample: int, diameter: float) -> float:
    try:
        model = load_general(general)
    except InputError:
        # Training from scratch must work without it. The labels then decide alone.
        return 1.0
    return foreground_cover(model, pair.raw, sample, diameter)


def plan_holdout(survey: Survey, facts: DataFacts) -> HoldoutRecord:
    """An empty holdout, with the largest cells of which the labels fill a dozen. Large cells cut fewer objects."""
    for side in (512, 256, 128, 64, 32):
        cell: Shape = (side, side)
        if len(facts.shape) == 3:
            cell = (1 if facts.single_planes else max(4, round(side / 2 / facts.plane_spacing)), *cell)
        if len(_count_per_cell(survey, cell, "objects")) >= _MIN_CELLS or side / 2 < max(2 * facts.diameter, 2 * SPOT):
            break
    return HoldoutRecord(cell=cell)


def extend_holdout(record: HoldoutRecord, survey: Survey, share: float) -> HoldoutRecord:
    """Give each cell with new objects to validation or to training, keeping close to `share` of the objects.

    A cell that has been decided stays so as painting continues.
    A `share` of 0 gives all cells to training for good, so that a later run cannot be scored on what this one learns.
    """
    objects, drawn = (_count_per_cell(survey, record.cell, what) for what in ("objects", "drawn"))
    held = list(record.held) if share else []
    trained = list(record.trained) if share else [*record.trained, *record.held]
    wanted = share * drawn.total() if has_enough_drawn(survey) else 0
    have = sum(drawn[cell] for cell in held)
    for cell in sorted(objects.keys() - {*held, *trained}, key=_cell_hash):
        # While painting, half the new cells are always learned, so that corrections are not ignored several in a row.
        may_be_held = (not record.trained or _cell_hash(cell) % 2) and drawn[cell] == objects[cell] >= _SLIVER
        if may_be_held and have < wanted and drawn[cell] <= 1.5 * wanted - have:
            held.append(cell)
            have += drawn[cell]
        else:
            trained.append(cell)
    return HoldoutRecord(cell=record.cell, held=tuple(held), trained=tuple(trained))


def _cell_hash(cell: Shape) -> int:
    return int(np.random.default_rng(crc32(repr(cell).encode())).integers(2**31))


def has_enough_drawn(survey: Survey) -> bool:
    """Whether the user has drawn, and not only accepted, enough objects to hold some back."""
    drawn, objects = (sum(getattr(b, what).sum() for b in survey.blocks.values()) for what in ("drawn", "objects"))
    return round(len(survey.object_sizes()) * drawn / max(objects, 1)) >= MIN_OBJECTS


def _count_per_cell(survey: Survey, cell: Shape, what: Literal["objects", "drawn"]) -> Counter[Shape]:
    """The objects in each cell that has any, in thousandths. Objects that span several blocks count in each."""
    counts: Counter[Shape] = Counter()
    for (pair, sample, _), block in survey.blocks.items():
        # Flat numbers, because np.unique is slow on rows and this runs after every stroke.
        positions = block.spots // cell
        low = positions.min(0)
        extent = positions.max(0) - low + 1
        sums = np.bincount(np.ravel_multi_index((positions - low).T, extent), getattr(block, what), extent.prod())
        for position, count in zip((np.argwhere(sums.reshape(extent)) + low).tolist(), sums[sums > 0], strict=True):
            counts[pair, sample, *position] += math.ceil(1000 * count)
    return counts


def _one_per_block(edits: Collection[BlockKey], grid: Shape) -> dict[BlockKey, Box]:
    """The many small boxes of a stroke, as one for each block that it crosses."""
    strokes: dict[BlockKey, Box] = {}
    for number, sample, box in edits:
        for cell in box.cells(grid):
            strokes[number, sample, cell] = (box & cell) | strokes.get((number, sample, cell), box & cell)
    return strokes
