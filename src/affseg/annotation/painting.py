"""Labels that are painted inside a project: saved as they change, with a list of the edits for training."""

import enum
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from affseg.annotation.paint_cache import PaintCache
from affseg.annotation.pair import Pair
from affseg.annotation.survey import block_grid
from affseg.errors import InputError
from affseg.geometry import Box, format_shape
from affseg.ops.codes import BACKGROUND
from affseg.ops.labels import box_around
from affseg.progress import Monitor
from affseg.store.atomic import replacing
from affseg.store.image import Image, ImageSpec, Labels, StoredArray, standard_axes, standard_index, standard_shape
from affseg.store.zarr_write import create_group, create_image, open_durably

#: An object that has not been touched for this long is taken to be finished.
_IDLE_SECONDS = 8.0
#: The grid in which changes are tracked, by the number of axes. Each cell holds whole chunks.
TILE = {2: (512, 512), 3: (16, 256, 256)}


class Known(enum.IntEnum):
    """The values of the known mask. For training, all but `NO` say the same: a voxel without an id is background."""

    NO = 0
    #: Background that came with labels in which only some objects are drawn.
    MARKED = 1
    #: Background that follows from other labels, and is not drawn.
    IMPLIED = 2
    #: A gesture has set this voxel, so it also overrules what the network predicts.
    PINNED = 3
    #: Pinned, in an object of which only some planes are labelled.
    SECTION = 4


class Painting:
    """The object ids and the known mask of one raw image, each behind a `PaintCache`."""

    def __init__(self, folder: Path, raw: Image) -> None:
        self.folder = folder
        self._stored = open_durably(folder / "labels")
        self.ids = PaintCache(self._stored, self._ids_edited)
        self.known = PaintCache(open_durably(folder / "known"), self._edited)
        if self.ids.shape != standard_shape(raw):
            raise InputError(
                f"The labels in {folder} were painted on an image of shape {format_shape(self.ids.shape)}, "
                f"but {raw.name} is {raw.describe()}. Choose the image that they were painted on."
            )
        labels, mask = (
            Labels(StoredArray(cache, f"painted on {raw.name}", standard_axes(raw)), ImageSpec(path=str(folder / name)))
            for cache, name in ((self.ids, "labels"), (self.known, "known"))
        )
        self.pair = Pair(raw, labels, mask, sparse=True)
        attributes: dict[str, Any] = dict(self._stored.attrs)
        self.pair.accepted = frozenset(attributes.get("accepted", ()))
        self._largest_id: int = attributes.get("largest_id", 0)
        self._saved_attributes = self._largest_id, self.pair.accepted
        self._edits: set[tuple[int, Box]] = set()
        self._unfinished_in: set[tuple[int, Box]] = set()
        self._last_stroke = 0.0
        #: Grows with every edit.
        self.edit_count = 0
        stored_boxes = [*self.ids.stored_boxes(), *self.known.stored_boxes()]
        #: Whether nothing has been painted, or all of it has been undone.
        self.is_blank = not stored_boxes
        self.tile = TILE[len(raw.shape)]
        self._revisions = dict.fromkeys(self._tiles_of(stored_boxes), 0)
        self._lock, self._flushing = threading.RLock(), threading.Lock()

    def unused_id(self) -> int:
        return self._largest_id + 1

    def finish_object(self) -> None:
        """Take the object that was being painted to be whole, so that its outline is learned."""
        with self._lock:
            self.pair.unfinished = None
            self._edits |= self._unfinished_in
            self._unfinished_in = set()

    def set_accepted(self, ids: frozenset[int]) -> None:
        """Say which objects are accepted predictions, on which the network is never scored."""
        with self._lock:
            self.pair.accepted = ids

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids (uint32) and the `Known` values (uint8) in a box of the image."""
        index = standard_index(self.pair.raw, box, sample)
        return self.ids[index], self.known[index]

    def write(self, box: Box, sample: int, ids: np.ndarray, known: np.ndarray) -> None:
        index = standard_index(self.pair.raw, box, sample)
        self.ids[index] = ids
        self.known[index] = known

    def revisions(self) -> dict[tuple[int, Box], int]:
        """Each sample and tile in which anything may be painted, with a number that grows when it is edited."""
        with self._lock:
            return dict(self._revisions)

    def boxes_of(self, label: int, sample: int, near: Box) -> list[Box]:
        """Boxes that hold the object `label`, which is followed from tile to tile, starting in those of `near`."""
        whole = self.pair.raw.box
        waiting = list(near.cells(self.tile))
        seen = set(waiting)
        boxes = []
        for cell in waiting:
            tile = cell & whole
            if box := box_around(self.pair.labels.read(tile, sample) == label, tile):
                boxes.append(box)
                neighbours = set((box.grow(1) & whole).cells(self.tile)) - seen
                waiting += sorted(neighbours)
                seen |= neighbours
        return boxes

    def take_edits(self) -> set[tuple[int, Box]]:
        """The samples and boxes that have changed since the last call."""
        with self._lock:
            if self.pair.unfinished and time.monotonic() - self._last_stroke > _IDLE_SECONDS:
                self.finish_object()
            edits, self._edits = self._edits, set()
        return edits

    @property
    def is_saved(self) -> bool:
        return self.ids.is_saved and self.known.is_saved and self._saved_attributes == self._attributes()

    def flush(self) -> None:
        """Save, in an order that leaves no id above the stored largest, and no background newer than the objects.

        After a crash, an id would otherwise be used twice, or an object in a complete region be learned as background.
        """
        with self._flushing:
            known, ids, attributes = self.known.unsaved(), self.ids.unsaved(), self._attributes()
            if attributes != self._saved_attributes:
                _write_attributes(self._stored, *attributes)
                self._saved_attributes = attributes
            self.ids.save(ids)
            self.known.save(known)

    def write_unsaved(self, annotations: Path) -> None:
        """Bring the painting up to date in a copy of the project's `annotations`."""
        ids, known = (open_durably(annotations / self.folder.name / name) for name in ("labels", "known"))
        _write_attributes(ids, *self._attributes())
        self.ids.write_unsaved(ids)
        self.known.write_unsaved(known)

    def _attributes(self) -> tuple[int, frozenset[int]]:
        return self._largest_id, self.pair.accepted

    def _tiles_of(self, boxes: Iterable[Box]) -> list[tuple[int, Box]]:
        """The samples and tiles that boxes over all the stored axes meet."""
        whole = self.pair.raw.box
        places = map(self.pair.labels.split_box, boxes)
        return [
            (n, cell & whole) for samples, box in places for n in samples for cell in (box & whole).cells(self.tile)
        ]

    def _edited(self, box: Box, values: np.ndarray) -> set[tuple[int, Box]]:
        samples, space = self.pair.labels.split_box(box)
        places = {(sample, space) for sample in samples}
        with self._lock:
            self._edits |= places
            self.edit_count += 1
            self.is_blank = False
            self._revisions |= dict.fromkeys(self._tiles_of([box]), self.edit_count)
        return places

    def _ids_edited(self, box: Box, values: np.ndarray) -> None:
        painted = int(values.max())
        with self._lock:
            self._largest_id = max(self._largest_id, painted)
            is_stroke = 0 < painted == values.min() and painted not in self.pair.accepted
            if is_stroke and painted != self.pair.unfinished:
                self.finish_object()
                self.pair.unfinished = painted
            places = self._edited(box, values)
            if self.pair.unfinished:
                self._unfinished_in |= places
                self._last_stroke = time.monotonic()


def create_painting(folder: Path, raw: Image, start: Pair | None, monitor: Monitor) -> Painting:
    """New, empty labels for `raw`; or a copy of those of `start`, whose files are only read."""
    axes, shape, chunks = standard_axes(raw), standard_shape(raw), (1, 256, 256)
    with replacing(folder) as scratch:
        create_group(scratch)
        ids = create_image(scratch / "labels", axes, shape, np.uint32, raw.frame, chunks, **{"image-label": {}})
        known = create_image(scratch / "known", axes, shape, np.uint8, raw.frame, chunks)
        if start:
            _copy_labels(start, ids, known, monitor)
    return Painting(folder, raw)


def _copy_labels(start: Pair, ids: Any, known: Any, monitor: Monitor) -> None:
    """Copy the labels of `start` into the arrays `ids` and `known`. Ids too large for a code are renumbered."""
    raw = start.raw
    grid = block_grid(len(raw.shape))
    largest = 0
    if start.sparse:
        cells = start.labelled_cells(grid)
    else:
        cells = [(sample, cell) for sample in range(raw.samples) for cell in start.region.cells(grid)]
    for done, (sample, cell) in enumerate(cells, 1):
        box = cell & raw.box
        codes, index = start.read_codes(box, sample), standard_index(raw, box, sample)
        ids[index] = np.maximum(codes, 0)
        known[index] = np.where(codes == BACKGROUND, Known.MARKED if start.sparse else Known.IMPLIED, Known.NO)
        largest = max(largest, int(codes.max()))
        monitor.progress("Copying the labels", done, len(cells))
    _write_attributes(ids, largest, map(start.coder.code_of, start.accepted))


def _write_attributes(ids: Any, largest_id: int, accepted: Iterable[int]) -> None:
    ids.update_attributes({"largest_id": largest_id, "accepted": sorted(accepted)})
