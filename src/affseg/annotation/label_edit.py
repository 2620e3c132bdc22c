"""What one gesture changes in a painting, recorded so that it can be undone and redone exactly."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from affseg.annotation.painting import Painting
from affseg.geometry import Box


@dataclass(frozen=True)
class _Write:
    """The ids and known values of a box before and after a change. They are deflated, since a history holds many."""

    sample: int
    box: Box
    before: bytes
    after: bytes


class LabelEdit:
    """Each write reaches the painting at once. One thread at a time uses the edits of a painting."""

    def __init__(self, painting: Painting) -> None:
        self.painting = painting
        self._writes: list[_Write] = []
        self._was_blank = painting.is_blank
        self._accepted_before = self._accepted_after = painting.pair.accepted

    @property
    def is_empty(self) -> bool:
        return not self._writes

    @property
    def place(self) -> tuple[int, Box]:
        """The sample and the box of the first change."""
        return self._writes[0].sample, self._writes[0].box

    def new_id(self, *, is_predicted: bool) -> int:
        """An id for an object that is written next. The network is never scored on one that a model has outlined."""
        label = self.painting.unused_id()
        if is_predicted:
            self._accepted_after |= {label}
            self.painting.set_accepted(self._accepted_after)
        return label

    def write(self, mask: np.ndarray, box: Box, sample: int, label: ArrayLike, known: ArrayLike) -> None:
        """Give the voxels of `mask`, which lies over `box`, an id (0 for none) and a `Known` value."""
        before = np.stack(self.painting.read(box, sample))
        after = before.copy()
        np.copyto(after[0], label, "unsafe", mask)
        np.copyto(after[1], known, "unsafe", mask)
        if not np.array_equal(before, after):
            self._writes.append(_Write(sample, box, zlib.compress(before.data, 1), zlib.compress(after.data, 1)))
            self.painting.write(box, sample, after[0], after[1])

    def undo(self) -> None:
        for write in reversed(self._writes):
            self._restore(write, write.before)
        self.painting.set_accepted(self._accepted_before)
        self.painting.finish_object()
        self.painting.is_blank = self._was_blank

    def redo(self) -> None:
        self.painting.set_accepted(self._accepted_after)
        for write in self._writes:
            self._restore(write, write.after)
        self.painting.finish_object()

    def _restore(self, write: _Write, deflated: bytes) -> None:
        ids, known = np.frombuffer(zlib.decompress(deflated), np.uint32).reshape(2, *write.box.shape)
        self.painting.write(write.box, write.sample, ids, known)
