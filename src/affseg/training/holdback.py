"""Holding back cells of a grid for validation. A cell that has been decided stays so as painting goes on."""

from collections import Counter
from collections.abc import Iterator
from zlib import crc32

import numpy as np

from affseg.annotation.survey import SPOT, Survey
from affseg.geometry import Box, Shape
from affseg.settings.defaults import DataFacts
from affseg.store.project import HeldBackRecord

#: With fewer objects than this, all are needed for training.
FEWEST_OBJECTS = 16
_FEWEST_CELLS = 12


def plan_cells(survey: Survey, facts: DataFacts) -> HeldBackRecord:
    """The largest cells of which the labels fill a dozen, since large cells cut fewer objects."""
    for side in (512, 256, 128, 64, 32):
        cell: Shape = (side, side)
        if len(facts.shape) == 3:
            cell = (1 if facts.single_planes else max(4, round(side / 2 / facts.plane_spacing)), *cell)
        if len(_objects_per_cell(survey, cell)) >= _FEWEST_CELLS or side / 2 < max(2 * facts.diameter, 2 * SPOT):
            break
    return HeldBackRecord(cell=cell)


def decide_new_cells(record: HeldBackRecord, survey: Survey, share: float) -> HeldBackRecord:
    """Give each newly labelled cell to validation or to training, keeping close to `share` of the objects."""
    objects = _objects_per_cell(survey, record.cell)
    new = sorted(objects.keys() - {*record.held, *record.trained}, key=_lot)
    wanted = share * objects.total() if len(survey.object_sizes()) >= FEWEST_OBJECTS else 0
    held, trained = list(record.held), list(record.trained)
    have = sum(objects[cell] for cell in held)
    for cell in new:
        # While painting, half the new cells are always learned, so that corrections are not ignored several in a row.
        may_be_held = not record.trained or _lot(cell) % 2
        if may_be_held and have < wanted and 0 < objects[cell] <= 1.5 * wanted - have:
            held.append(cell)
            have += objects[cell]
        else:
            trained.append(cell)
    return HeldBackRecord(cell=record.cell, held=tuple(held), trained=tuple(trained))


def held_boxes(record: HeldBackRecord | None) -> Iterator[tuple[int, int, Box]]:
    """The pair, sample and box of each cell that is held back."""
    if record:
        for pair, sample, *position in record.held:
            yield pair, sample, Box.at(np.multiply(position, record.cell), record.cell)


def _lot(cell: Shape) -> int:
    return int(np.random.default_rng(crc32(repr(cell).encode())).integers(2**31))


def _objects_per_cell(survey: Survey, cell: Shape) -> Counter[Shape]:
    """In thousandths of an object. Objects that span several blocks count in each."""
    counts: Counter[Shape] = Counter()
    for (pair, sample, _), block in survey.blocks.items():
        positions, inverse = np.unique(block.spots // cell, axis=0, return_inverse=True)
        for position, count in zip(positions.tolist(), np.bincount(inverse, block.objects), strict=True):
            counts[(pair, sample, *position)] += round(1000 * count)
    return counts
