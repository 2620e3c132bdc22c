"""The training and validation data of the class head."""

from collections import Counter
from collections.abc import Iterable, Sequence
from zlib import crc32

import numpy as np

from affseg.annotation.survey import SPOT, BlockKey
from affseg.annotation.voxel_classes import LAST_NUMBER, ClassLabels, ClassMarks
from affseg.geometry import Box, Shape, with_z
from affseg.inference.normalise import Contrasts
from affseg.inference.own_model import NetworkPredictor
from affseg.network.model import Model
from affseg.ops.metrics import Confusion
from affseg.progress import Monitor
from affseg.settings.schema import Settings
from affseg.store.project import HoldoutRecord
from affseg.training.sampler import BlockCache, Sampler, Spots, held_boxes

_CELL = (1, 64, 64)
#: Of each class, this many cells are learned before any is held back.
_MIN_CELLS = 3
_MAX_SCORED_CELLS = 32


class ClassTrainingSet:
    """The sampler and validation cells of class marks, which need not lie where objects are labelled."""

    def __init__(
        self,
        labels: ClassLabels,
        marks: Sequence[ClassMarks],
        settings: Settings,
        held_back: HoldoutRecord | None,
        contrast: Contrasts | None = None,
    ) -> None:
        self.labels, self._marks, self._settings = labels, marks, settings
        self._contrast = contrast
        self.held_back = held_back or HoldoutRecord(cell=_CELL[-len(marks[0].raw.shape) :])
        self.sampler = self._new_sampler()
        #: The classes that are being learned, by their numbers: those with marks, once there are two.
        self.active: dict[int, str] = {}
        self._names: dict[int, str] = {}
        #: For each cell (image, sample, *position), rows of (class, *first voxel) of the spots that hold a mark.
        self._spots: dict[Shape, np.ndarray] = {}
        self.apply_edits()

    @property
    def channel_lut(self) -> np.ndarray:
        """For each class number, its channel in the head; -1 if it is not `active`."""
        channel_lut = np.full(LAST_NUMBER + 1, -1)
        channel_lut[list(self.active)] = range(len(self.active))
        return channel_lut

    @property
    def checksum(self) -> int:
        """A hash of the active classes and their marks; 0 if there are none."""
        if not self.active:
            return 0
        spots = self.sampler.spots
        return crc32(repr(self.active).encode() + spots.rows.tobytes() + spots.cumulative.tobytes())

    def apply_edits(self) -> bool:
        """Read the marks and names that have changed. Returns whether any had."""
        edited = [(n, sample, box) for n, marks in enumerate(self._marks) for sample, box in marks.take_edits()]
        names = dict(self.labels.names)
        if names != self._names:
            self._names = names
            edited += [(n, *cell) for n, m in enumerate(self._marks) for cell in m.labelled_cells(self.held_back.cell)]
            edited += self._boxes(self._spots)
        if not edited:
            return False
        for number, sample, cell in _cells(edited, self.held_back.cell):
            self._read(number, sample, cell)
        before = self.held_back
        self.held_back = self._split_cells()
        if not {*before.held} <= {*self.held_back.held}:
            self.sampler = self._new_sampler()
        self.sampler.cache.forget_labels(_cells(edited, self.sampler.cache.grid))
        self.sampler.cache.hold_back(held_boxes(self.held_back))
        self._balance()
        return True

    def score(self, model: Model, monitor: Monitor) -> Confusion | None:
        """The confusion matrix on the held-back marks; None if there are none, or if the model has other classes."""
        names = tuple(self.active.values())
        marked, predicted = [], []
        held = [cell for cell in self.held_back.held if cell in self._spots]
        if not (names and held and names == model.info.classes):
            return None
        for number, sample, cell in self._boxes(self._rarest_first(held)[:_MAX_SCORED_CELLS]):
            box = cell & self._marks[number].raw.box
            predictor = NetworkPredictor(model, self.sampler.cache.raws[number])
            monitor.check()
            prediction = predictor.predict(box, sample, outputs=["classes"])
            marked.append(self.channel_lut[self._marks[number].read_codes(box, sample).clip(0)][prediction.valid])
            predicted.append(prediction["classes"].argmax(0)[prediction.valid])
        return Confusion.count(names, np.concatenate(marked), np.concatenate(predicted))

    def _new_sampler(self) -> Sampler:
        cache = BlockCache(self._marks, self._settings.data.percentiles, self._contrast)
        # A click marks next to nothing of a patch.
        return Sampler(cache, Spots(np.empty(0), np.empty(0)), least_known=0)

    def _boxes(self, cells: Iterable[Shape]) -> list[BlockKey]:
        return list(held_boxes(self.held_back.model_copy(update={"held": tuple(cells)})))

    def _read(self, number: int, sample: int, cell: Box) -> None:
        codes = self._marks[number].read_codes(cell, sample)
        key = (number, sample, *np.floor_divide(cell.start, cell.shape).tolist())
        spot = with_z((SPOT, SPOT), codes.ndim, 1)
        voxels = np.argwhere(codes > 0)
        self._spots.pop(key, None)
        if len(voxels):
            rows = np.column_stack([codes[codes > 0], voxels // spot * spot + cell.start])
            self._spots[key] = np.unique(rows, axis=0)

    def _classes_in(self, cells: Iterable[Shape]) -> Counter[int]:
        """In how many of the cells each class is marked."""
        return Counter(n for cell in cells if cell in self._spots for n in set(self._spots[cell][:, 0].tolist()))

    def _rarest_first(self, cells: Sequence[Shape]) -> list[Shape]:
        counts = self._classes_in(cells)
        return sorted(cells, key=lambda cell: min(counts[n] for n in self._classes_in([cell])))

    def _split_cells(self) -> HoldoutRecord:
        """The new split. A cell that was trained on is never held back; a held one is released if a class needs it."""
        record = self.held_back
        share = self._settings.validation.share
        held, trained = list(record.held), list(record.trained)
        everywhere, in_held, in_trained = map(self._classes_in, (self._spots, held, trained))
        for cell in sorted(self._spots.keys() - {*held, *trained}, key=lambda cell: crc32(repr(cell).encode())):
            inside = self._classes_in([cell])
            is_spare = all(in_trained[n] >= _MIN_CELLS for n in inside)
            is_held = is_spare and any(in_held[n] < share * everywhere[n] for n in inside)
            if is_held:
                held.append(cell)
                in_held.update(inside)
            else:
                trained.append(cell)
                in_trained.update(inside)
        needed = [cell for cell in held if not share or self._classes_in([cell]).keys() - in_trained.keys()]
        still_held = tuple(cell for cell in held if cell not in needed)
        return HoldoutRecord(cell=record.cell, held=still_held, trained=(*trained, *needed))

    def _balance(self) -> None:
        """Have every class drawn equally often, however little of it is marked."""
        cells = sorted(self._spots.keys() - {*self.held_back.held})
        numbers = sorted(self._classes_in(cells).keys() & self._names.keys())
        self.active = {number: self._names[number] for number in numbers} if len(numbers) > 1 else {}
        if self.active:
            rows = np.array([(*cell[:2], *row) for cell in cells for row in self._spots[cell].tolist()])
            probabilities = 1 / np.bincount(rows[:, 2])[rows[:, 2]]
            self.sampler.spots = Spots(np.delete(rows, 2, axis=1), np.cumsum(probabilities))


def _cells(boxes: Iterable[BlockKey], grid: Shape) -> set[BlockKey]:
    return {(number, sample, cell) for number, sample, box in boxes for cell in box.cells(grid)}
