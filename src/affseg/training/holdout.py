"""Holding back cells of a grid for validation. A cell that has been decided stays so as painting goes on."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal
from zlib import crc32

import numpy as np

from affseg.annotation.survey import SPOT, Survey
from affseg.geometry import Box, Shape
from affseg.settings.defaults import DataFacts
from affseg.store.project import HoldoutRecord

#: With fewer objects than this, all are needed for training.
MIN_OBJECTS = 16
_MIN_CELLS = 12
#: In thousandths of an object. A cell with less than this has nothing to score on.
_SLIVER = 500


def plan_cells(survey: Survey, facts: DataFacts) -> HoldoutRecord:
    """The largest cells of which the labels fill a dozen, since large cells cut fewer objects."""
    for side in (512, 256, 128, 64, 32):
        cell: Shape = (side, side)
        if len(facts.shape) == 3:
            cell = (1 if facts.single_planes else max(4, round(side / 2 / facts.plane_spacing)), *cell)
        if len(_count_per_cell(survey, cell, "objects")) >= _MIN_CELLS or side / 2 < max(2 * facts.diameter, 2 * SPOT):
            break
    return HoldoutRecord(cell=cell)


def decide_new_cells(record: HoldoutRecord, survey: Survey, share: float) -> HoldoutRecord:
    """Give each cell with new objects to validation or to training, keeping close to `share` of the objects.

    A `share` of 0 gives all cells to training for good, so that a later run cannot be scored on what this one learns.
    """
    objects, drawn = (_count_per_cell(survey, record.cell, what) for what in ("objects", "drawn"))
    held, trained = (list(record.held), list(record.trained)) if share else ([], [*record.trained, *record.held])
    wanted = share * drawn.total() if has_enough_drawn(survey) else 0
    have = sum(drawn[cell] for cell in held)
    for cell in sorted(objects.keys() - {*held, *trained}, key=_lot):
        # While painting, half the new cells are always learned, so that corrections are not ignored several in a row.
        may_be_held = (not record.trained or _lot(cell) % 2) and drawn[cell] == objects[cell] >= _SLIVER
        if may_be_held and have < wanted and drawn[cell] <= 1.5 * wanted - have:
            held.append(cell)
            have += drawn[cell]
        else:
            trained.append(cell)
    return HoldoutRecord(cell=record.cell, held=tuple(held), trained=tuple(trained))


def held_boxes(record: HoldoutRecord | None) -> Iterator[tuple[int, int, Box]]:
    """The pair, sample and box of each cell that is held back."""
    if record:
        for pair, sample, *position in record.held:
            yield pair, sample, Box.at(np.multiply(position, record.cell), record.cell)


def _lot(cell: Shape) -> int:
    return int(np.random.default_rng(crc32(repr(cell).encode())).integers(2**31))


def has_enough_drawn(survey: Survey) -> bool:
    drawn, objects = (sum(getattr(b, what).sum() for b in survey.blocks.values()) for what in ("drawn", "objects"))
    return round(len(survey.object_sizes()) * drawn / max(objects, 1)) >= MIN_OBJECTS


def _count_per_cell(survey: Survey, cell: Shape, what: Literal["objects", "drawn"]) -> Counter[Shape]:
    """In thousandths of an object, for the cells that have any. Objects that span several blocks count in each."""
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
