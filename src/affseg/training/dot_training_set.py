"""The training and validation data of the density head: dots, and the regions in which none is left out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from scipy import ndimage

from affseg.annotation.dot_survey import Dotted, dot_facts, object_diameters
from affseg.annotation.dots import DotLabels, DottedImage, DottedPicture, as_points, masked_cells
from affseg.annotation.pair import Pair
from affseg.annotation.survey import SPOT, BlockKey
from affseg.geometry import Box, Shape, with_z
from affseg.inference.counting import PeakFinder
from affseg.inference.normalise import Contrasts
from affseg.inference.own_model import NetworkPredictor
from affseg.network.model import Model, ModelInfo
from affseg.ops import dots as ops
from affseg.ops.codes import HIDDEN
from affseg.progress import Monitor
from affseg.settings.defaults import DataFacts
from affseg.settings.schema import Settings
from affseg.store.project import HoldoutRecord
from affseg.training.sampler import BlockCache, Sampler, Spots, held_boxes

#: The code of a density of 1. As codes, it passes through the cache and the augmentation of labels.
DENSITY_CODE = 1000
#: With fewer dots than this, all are needed for training.
MIN_DOTS = 30
#: In sigmas. So near a dot the density is known even outside a box, since no other object has room there.
_OWN_REACH = (3.0, 2.0, 2.0)
#: The share of patches that lie anywhere in the complete regions, and not on a dot.
_ANYWHERE_SHARE = 0.4
_MAX_PLACES_PER_BOX = 4096
#: The objects are measured again when the number of dots has changed by this factor.
_REMEASURE_FACTOR = 1.5
#: An edit is oversampled for this many steps.
_RECENT_STEPS = 100
_MAX_HELD_CELLS = 64
#: Scores are made in tiles, of at most so many voxels in all.
_SCORED_TILE, _MAX_SCORED_VOXELS = {2: (512, 512), 3: (32, 128, 128)}, 1_200_000


class DensityPair(Pair):
    """An image whose codes are the density of its dots, as they were when `read_edits` was last called."""

    def __init__(self, pair: Pair, dotted: DottedImage | None) -> None:
        # Sparse, so that augmentation never swaps z with another axis: a point-spread function is not round.
        super().__init__(pair.raw, pair.labels, sparse=True)
        self.objects = pair
        self._dotted, self._complete_mask = dotted, dotted and dotted.mask
        self.pictures: Mapping[int, DottedPicture] = {}
        #: The dots of each sample that has any marks, as (n, axes).
        self.points: dict[int, np.ndarray] = {}
        self.sigma: tuple[float, ...] = (1.0,) * len(pair.raw.shape)
        self._places: dict[tuple[int, Box, bool], tuple[np.ndarray, np.ndarray]] = {}

    def read_edits(self) -> list[tuple[int, Box]]:
        """Take over the user's edits. Returns the sample and the box of each dot and box that came or went."""
        old, new = self.pictures, self._dotted.pictures if self._dotted else self.pictures
        edits = []
        for sample in sorted(old.keys() | new.keys()) if new is not old else ():
            before, after = (pictures.get(sample, DottedPicture()) for pictures in (old, new))
            voxels = ops.nearest_voxels(as_points(before.dots ^ after.dots, len(self.raw.shape))).tolist()
            edits += [(sample, box) for box in (*map(Box.of_voxel, voxels), *sorted(before.boxes ^ after.boxes))]
        if edits:
            self.points = {n: as_points(picture.dots, len(self.raw.shape)) for n, picture in sorted(new.items())}
        self.pictures = new
        return edits

    def read_codes(self, box: Box, sample: int) -> np.ndarray:
        codes, part = np.full(box.shape, HIDDEN, np.int32), box & self.raw.box
        if sample in self.points and part.size:
            points = self.points[sample]
            own_reach = np.multiply(self.sigma, _OWN_REACH[-len(self.sigma) :]).tolist()
            is_known = self.is_complete(part, sample) | (ops.density_of(points, own_reach, part) >= math.exp(-0.5))
            density = (DENSITY_CODE * ops.density_of(points, self.sigma, part)).round()
            codes[part.within(box)] = np.where(is_known, density, HIDDEN)
        return codes

    def is_complete(self, box: Box, sample: int) -> np.ndarray:
        """(*box.shape), where every object has a dot. Not at a region's rim, where one may have been left out."""
        rim = ops.rim_of_regions(self.sigma)
        around = box.grow(rim) & self.raw.box
        mask = self._complete_mask
        complete = mask.covers(around, sample) if mask else np.zeros(around.shape, bool)
        for marked in self.pictures[sample].boxes:
            complete[(marked & around).within(around)] = True
        return ndimage.minimum_filter(complete, [2 * n + 1 for n in rim], mode="nearest")[box.within(around)]

    def places(self, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """Seeded random voxels of the complete regions, (n, axes), and how many voxels each stands for."""
        mask = self._complete_mask
        keys = [(sample, box, False) for box in sorted(self.pictures[sample].boxes)]
        keys += [(sample, cell, True) for cell in (masked_cells(mask, sample, self.raw.box) if mask else ())]
        for key in (key for key in keys if key not in self._places):
            _, box, is_masked = key
            count = min(math.ceil(box.size / SPOT**2), _MAX_PLACES_PER_BOX)
            voxels = np.random.default_rng(0).integers(0, box.shape, (count, len(box.shape)))
            if mask and is_masked:
                voxels = voxels[mask.covers(box, sample)[tuple(voxels.T)]]
            self._places[key] = voxels + box.start, np.full(len(voxels), box.size / count)
        voxels = np.concatenate([np.empty((0, len(self.raw.shape)), int), *(self._places[key][0] for key in keys)])
        return voxels, np.concatenate([[], *(self._places[key][1] for key in keys)])


class DotSurvey:
    """The dots on the training pairs, which keep their numbers, and the size of the objects under them."""

    def __init__(self, labels: DotLabels, pairs: Sequence[Pair]) -> None:
        self.pairs = [DensityPair(pair, labels.on(pair)) for pair in pairs]
        self.diameters: tuple[float, ...] = ()
        self._measured_dots = 0
        self.read_edits()

    @property
    def pictures(self) -> list[Dotted]:
        """Those that have dots."""
        return [(pair.raw, n, points) for pair in self.pairs for n, points in pair.points.items() if len(points)]

    @property
    def dots(self) -> int:
        return sum(len(points) for _, _, points in self.pictures)

    @property
    def can_teach(self) -> bool:
        """Whether there is a dot, and a complete region to tell it from the background."""
        return bool(self.dots) and any(len(pair.places(n)[0]) for pair in self.pairs for n in pair.points)

    @property
    def sigma(self) -> tuple[float, ...]:
        return ops.sigma_for(self.diameters)

    def facts(self) -> DataFacts:
        return dot_facts(self.pictures, self.diameters)

    def read_edits(self) -> list[BlockKey]:
        edits = [(number, *edit) for number, pair in enumerate(self.pairs) for edit in pair.read_edits()]
        if edits and (dots := self.dots):
            measured = self._measured_dots
            if not measured / _REMEASURE_FACTOR < dots < measured * _REMEASURE_FACTOR:
                self.diameters, self._measured_dots = object_diameters(self.pictures), dots
                for pair in self.pairs:
                    pair.sigma = self.sigma
        return edits


@dataclass(frozen=True)
class DotValidation:
    """The tuned `threshold`, and the scores that it gives on the held-back dots and on those that are learned."""

    threshold: float
    held_back: ops.DotScores
    learned: ops.DotScores

    @property
    def noise(self) -> float:
        """About how far two equally good models differ in their F1 on this many held-back dots."""
        return 0.3 / math.sqrt(max(self.held_back.dots, 1))


class DotTrainingSet:
    """The sampler and the validation cells of dots, which need not lie where objects are labelled."""

    def __init__(
        self, survey: DotSurvey, settings: Settings, held_back: HoldoutRecord | None, contrast: Contrasts | None
    ) -> None:
        self.survey, self._settings, self._contrast = survey, settings, contrast
        #: None until there has been something to learn.
        self.held_back = held_back
        self.sampler = self._new_sampler()
        #: Whether there is anything to learn now.
        self.is_active = False
        self.held_dots = 0
        self._scored_tiles: list[BlockKey] = []
        self._recent_edits: list[tuple[int, BlockKey]] = []
        self._split_and_weigh()

    @property
    def held_boxes(self) -> tuple[BlockKey, ...]:
        return tuple(held_boxes(self.held_back))

    @property
    def scored_voxels(self) -> int:
        return sum(box.size for _, _, box in self._scored_tiles)

    def with_diameter(self, info: ModelInfo) -> ModelInfo:
        """`info` with the size of the dotted objects, for a model that has no labelled ones to take it from."""
        return info.model_copy(update={"diameter": self.survey.diameters[-1]})

    @property
    def checksum(self) -> int:
        """A hash of the dots, the complete regions and the holdout; 0 if there is nothing to learn."""
        if not self.is_active:
            return 0
        spots = self.sampler.spots
        return crc32(repr(self.held_boxes).encode() + spots.rows.tobytes() + spots.cumulative.tobytes())

    def apply_edits(self, step: int) -> bool:
        """Read the dots and boxes that have changed, and oversample them for a while. Returns whether any had."""
        survey, cache = self.survey, self.sampler.cache
        diameters = survey.diameters
        edits = survey.read_edits()
        if edits and survey.diameters != diameters:
            self.sampler = self._new_sampler()
        elif edits:
            reach = ops.in_voxels(survey.sigma, 4 * max(_OWN_REACH)) if diameters else 0
            cache.forget_labels({(n, s, cell) for n, s, box in edits for cell in box.grow(reach).cells(cache.grid)})
        if edits:
            self._split_and_weigh()
        recent = [edit for edit in self._recent_edits if step < edit[0] + _RECENT_STEPS]
        recent += [(step, edit) for edit in edits]
        if recent != self._recent_edits and self.is_active:
            around = with_z((SPOT, SPOT), len(survey.diameters), 0)
            self.sampler.favour((number, sample, box.grow(around)) for _, (number, sample, box) in recent)
        self._recent_edits = recent
        return bool(edits)

    def validate(self, model: Model, monitor: Monitor) -> DotValidation:
        """Tune the threshold on all dots in the scored tiles, and score the held-back ones apart."""
        matched = [self._match(model, tile, monitor) for tile in self._scored_tiles]
        held, learned = (ops.PeakHeights.joined(parts) for parts in zip(*matched, strict=True))
        threshold = ops.tune_threshold(ops.PeakHeights.joined([held, learned]))
        return DotValidation(threshold, held.scores(threshold), learned.scores(threshold))

    def _new_sampler(self) -> Sampler:
        cache = BlockCache(self.survey.pairs, self._settings.data.percentiles, self._contrast)
        # A box of a few planes is only a small part of a patch.
        return Sampler(cache, Spots(np.empty(0), np.empty(0)), least_known=0)

    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows of (pair, sample, *voxel) of the dots, and of places in the complete regions, with their weights."""
        dots, places, weights = [], [], []
        for number, pair in enumerate(self.survey.pairs):
            for sample, points in pair.points.items():
                voxels, stands_for = pair.places(sample)
                dots.append(_as_rows(number, sample, ops.nearest_voxels(points)))
                places.append(_as_rows(number, sample, voxels))
                weights.append(stands_for)
        return np.concatenate(dots), np.concatenate(places), np.concatenate(weights)

    def _split_and_weigh(self) -> None:
        """Give new cells to training or validation, and have patches drawn from the former."""
        self.is_active = self.survey.can_teach
        if not self.is_active:
            return
        dots, places, weights = self._rows()
        before = self.held_back or HoldoutRecord(cell=_cell_for(self.survey.diameters))
        share = self._settings.validation.share
        self.held_back = extend_dot_holdout(before, _cells(dots, before.cell), _cells(places, before.cell), share)
        if not {*before.held} <= {*self.held_back.held}:
            self.sampler = self._new_sampler()
        self.sampler.cache.hold_back(self.held_boxes)
        self._scored_tiles = self._tiles_around(np.concatenate([dots, places]))
        is_held, is_used = self._is_held(dots), ~self._is_held(places)
        self.held_dots, dots = int(is_held.sum()), dots[~is_held]
        on_dots = np.full(len(dots), (1 - _ANYWHERE_SHARE) / len(dots))
        anywhere = _ANYWHERE_SHARE * weights[is_used] / weights.sum()
        rows = np.concatenate([dots, places[is_used]])
        # The sampler takes the corner of a square, and aims at its middle.
        rows[:, -2:] -= SPOT // 2
        self.sampler.spots = Spots(rows, np.cumsum(np.concatenate([on_dots, anywhere])))

    def dot_rows(self, *, held: bool) -> np.ndarray:
        """Rows of (pair, sample, *voxel) of the dots that are `held` back, or of those that are learned from."""
        dots = self._rows()[0]
        return dots[self._is_held(dots) == held]

    def _is_held(self, rows: np.ndarray) -> np.ndarray:
        assert self.held_back
        held = set(self.held_back.held)
        return np.array([cell in held for cell in _cells(rows, self.held_back.cell)], bool)

    def _tiles_around(self, rows: np.ndarray) -> list[BlockKey]:
        """Boxes to score in, around rows of (pair, sample, *voxel). Those with held-back cells come first."""
        grid = _SCORED_TILE[rows.shape[1] - 2]
        cells, inverse = np.unique(np.array(_cells(rows, grid)), axis=0, return_inverse=True)
        has_held = np.bincount(inverse, self._is_held(rows)) > 0
        tiles: list[BlockKey] = []
        for index in sorted(range(len(cells)), key=lambda n: (not has_held[n], _hash(cells[n].tolist()))):
            number, sample, *position = cells[index].tolist()
            voxels = rows[inverse == index, 2:]
            # Places lie only here and there, so the region reaches a little beyond them.
            marked = Box.at(voxels.min(0), np.ptp(voxels, axis=0) + 1).grow(with_z((2 * SPOT,) * 2, len(grid), 1))
            tile = marked & Box.at(np.multiply(position, grid), grid) & self.survey.pairs[number].raw.box
            if tiles and tile.size + sum(box.size for _, _, box in tiles) > _MAX_SCORED_VOXELS:
                break
            tiles.append((number, sample, tile))
        return tiles

    def _match(self, model: Model, place: BlockKey, monitor: Monitor) -> tuple[ops.PeakHeights, ops.PeakHeights]:
        """The peaks of a tile against its dots: in the held-back cells, and in the others."""
        number, sample, tile = place
        pair, sigma = self.survey.pairs[number], self.survey.sigma
        # A dot in the tile may be found by a peak outside it, and the other way round.
        around = tile.grow(ops.in_voxels(sigma, ops.MATCH_DISTANCE)) & pair.raw.box
        predictor = NetworkPredictor(model, self.sampler.cache.raws[number], monitor.quiet())
        found = PeakFinder(predictor, sigma, ops.THRESHOLDS[0]).density(around, sample)
        dots = pair.points[sample][ops.inside(pair.points[sample], around)]
        matches = ops.match_peaks(found.peaks, found.heights, dots, sigma)
        on_dots = np.zeros(len(dots))
        on_dots[matches[matches >= 0]] = found.heights[matches >= 0]
        is_complete = pair.is_complete(around, sample)[tuple((found.peaks - around.start).T)]
        is_extra = (matches < 0) & is_complete & ops.inside(found.peaks, tile)
        is_scored = ops.inside(dots, tile)
        is_dot_held = self._is_held(_as_rows(number, sample, ops.nearest_voxels(dots)))
        is_peak_held = self._is_held(_as_rows(number, sample, found.peaks))
        return (
            ops.PeakHeights(on_dots[is_scored & is_dot_held], found.heights[is_extra & is_peak_held]),
            ops.PeakHeights(on_dots[is_scored & ~is_dot_held], found.heights[is_extra & ~is_peak_held]),
        )


def extend_dot_holdout(
    record: HoldoutRecord, dot_cells: Sequence[Shape], complete_cells: Iterable[Shape], share: float
) -> HoldoutRecord:
    """Give each new cell of the complete regions to validation or to training, keeping close to `share` of the cells.

    `dot_cells` has the cell of each dot. A cell that has been learned from is never held back. Held ones are released
    only if `share` is 0, or if no other dot is left.
    """
    dots, complete = Counter(dot_cells), set(complete_cells)
    held, trained = list(record.held), list(record.trained)
    if not share or dots.keys() <= {*held}:
        held, trained = [], trained + held
    wanted = min(round(share * len(complete)), _MAX_HELD_CELLS) if dots.total() >= MIN_DOTS else 0
    for cell in sorted((complete | dots.keys()) - {*held, *trained}, key=_hash):
        # While the user is at work, half the new cells are always learned, so that no correction is ignored whole.
        may_be_held = cell in complete and (not record.trained or _hash(cell) % 2)
        held_dots = sum(dots[each] for each in (*held, cell))
        if may_be_held and len(held) < wanted and held_dots <= 1.5 * share * dots.total():
            held.append(cell)
        else:
            trained.append(cell)
    return HoldoutRecord(cell=record.cell, held=tuple(held), trained=tuple(trained))


def _cell_for(diameters: Sequence[float]) -> Shape:
    """Cells that are a few objects wide and deep."""
    side = 32 * max(round(3 * diameters[-1] / 32), 1)
    return with_z((side, side), len(diameters), 8 * max(round(3 * diameters[0] / 8), 2))


def _as_rows(number: int, sample: int, voxels: np.ndarray) -> np.ndarray:
    return np.column_stack([np.full((len(voxels), 2), (number, sample)), voxels])


def _cells(rows: np.ndarray, grid: Shape) -> list[Shape]:
    """The cell, (pair, sample, *position), of each row of (pair, sample, *voxel)."""
    return list(map(tuple, (rows // (1, 1, *grid)).tolist()))


def _hash(cell: Sequence[int]) -> int:
    return int(np.random.default_rng(cell).integers(2**31))
