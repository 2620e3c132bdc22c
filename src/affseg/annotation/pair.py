"""A raw image with all that is known about its objects."""

from collections.abc import Sequence

import numpy as np

from affseg.annotation.placement import Placed
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED, IdCoder
from affseg.store.image import Image, Labels


class Pair:
    """Raw and labels, read together in the raw's voxels.

    Without `sparse`, 0 is background, and only voxels inside the `mask`, if there is one, count. With it, painted
    objects count everywhere, and 0 is background only inside the mask.
    """

    def __init__(self, raw: Image, labels: Labels, mask: Labels | None = None, *, sparse: bool = False) -> None:
        self.raw, self.labels, self.mask, self.sparse = raw, labels, mask, sparse
        self._labels = Placed(labels, raw)
        self._mask = Placed(mask, raw) if mask else None
        #: The part of the raw that the labels cover.
        self.region = self._labels.box & raw.box
        self.coder = IdCoder(labels.name)
        #: The id of the object that is being painted right now.
        self.unfinished: int | None = None
        #: The ids of objects that were predicted and then accepted, on which no model is scored.
        self.accepted: frozenset[int] = frozenset(labels.stored.attributes.get("accepted", ()))

    def read_codes(self, box: Box, sample: int) -> np.ndarray:
        """What is known of each voxel of `box`, which may stick out of the image (see `ops.codes`)."""
        codes = np.full(box.shape, HIDDEN, np.int32)
        part = box & self.region
        if not part.size:
            return codes
        found = self.coder.encode(self._labels.read(part, sample))
        if self.sparse:
            found[(found == BACKGROUND) & ~self._read_mask(part, sample)] = UNPAINTED
        elif self.mask:
            found[~self._read_mask(part, sample)] = HIDDEN
        if self.unfinished:
            found[found == self.coder.code_of(self.unfinished)] = UNFINISHED
        codes[part.within(box)] = found
        return codes

    def labelled_cells(self, grid: Shape) -> list[tuple[int, Box]]:
        """The samples, and cells of `grid`, in which there may be something to learn. Absent chunks are not read."""
        cells = set()
        for layer in (self._labels, *([self._mask] if self.sparse and self._mask else [])):
            for samples, box in layer.occupied():
                cells |= {(sample, cell) for sample in samples for cell in (box & self.region).cells(grid)}
        return sorted(cells)

    def _read_mask(self, box: Box, sample: int) -> np.ndarray:
        return self._mask.covers(box, sample) if self._mask else np.zeros(box.shape, bool)


def check_alike(pairs: Sequence[Pair]) -> None:
    """Refuse images that one network cannot learn from together."""
    first = pairs[0].raw
    for raw in (pair.raw for pair in pairs[1:]):
        if (len(raw.shape), raw.channels) != (len(first.shape), first.channels):
            raise InputError(
                f"{raw.name} is {raw.describe()}, but {first.name} is {first.describe()}. All images of a project "
                "need the same dimensions and number of channels: choose the channels, or set the axes."
            )
