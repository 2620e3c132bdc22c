"""A training pair: a raw image with its labels and mask."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED, IdCoder
from affseg.store.image import Image, Labels, channels_are_reordered

#: The attribute of labels in which every chunk that is to be learned from is stored, even if it is all 0.
KEEPS_ZEROS = "keeps_zeros"
#: Of the cells for which complete labels have no chunk, at most this many teach background.
_MAX_EMPTY_CELLS = 128


class Pair:
    """Raw and labels, read together in the raw's voxels.

    Without `sparse`, 0 is background, and only voxels inside the `mask`, if there is one, count. With it, painted
    objects count everywhere, and 0 is background only inside the mask.
    """

    def __init__(self, raw: Image, labels: Labels, mask: Labels | None = None, *, sparse: bool = False) -> None:
        self.raw, self.labels, self.mask, self.sparse = raw, labels, mask, sparse
        self._labels = PlacedLabels(labels, raw)
        self._mask = PlacedLabels(mask, raw) if mask else None
        #: The part of the raw that the labels cover.
        self.region = self._labels.box & raw.box
        self.coder = IdCoder(labels.name)
        #: The id of the object that is being painted right now.
        self.unfinished: int | None = None
        #: The ids of objects that were predicted and then accepted, on which no model is scored.
        self.accepted: frozenset[int] = frozenset(labels.stored.attributes.get("accepted", ()))

    def read_codes(self, box: Box, sample: int) -> np.ndarray:
        """The codes (see `ops.codes`) of `box`, which may stick out of the image."""
        codes = np.full(box.shape, HIDDEN, np.int32)
        part = box & self.region
        if not part.size:
            return codes
        known = self.coder.encode(self._labels.read(part, sample))
        if self.sparse:
            known[(known == BACKGROUND) & ~self._read_mask(part, sample)] = UNPAINTED
        elif self.mask:
            known[~self._read_mask(part, sample)] = HIDDEN
        if self.unfinished:
            known[known == self.coder.code_of(self.unfinished)] = UNFINISHED
        codes[part.within(box)] = known
        return codes

    def labelled_cells(self, grid: Shape) -> list[tuple[int, Box]]:
        """The samples, and cells of `grid`, in which there may be something to learn. No voxel is read."""
        cells = self._occupied_cells(self._labels, grid)
        if self.sparse:
            cells |= self._occupied_cells(self._mask, grid) if self._mask else set()
        elif not self.labels.stored.attributes.get(KEEPS_ZEROS):
            # zarr stores no chunk that is all 0, but an empty field is background as it is in any other format.
            cells |= set(itertools.islice((c for c in self._shuffled_cells(grid) if c not in cells), _MAX_EMPTY_CELLS))
        return sorted(cells)

    def _occupied_cells(self, layer: PlacedLabels, grid: Shape) -> set[tuple[int, Box]]:
        parts = [(samples, box & self.region) for samples, box in layer.occupied()]
        return {(sample, cell) for samples, box in parts for sample in samples for cell in box.cells(grid)}

    def _shuffled_cells(self, grid: Shape) -> Iterator[tuple[int, Box]]:
        """Cells in which 0 is background, in a seeded order: all of them, or some thousands of a huge image."""
        rng = np.random.default_rng(0)
        if self._mask:
            cells = sorted(self._occupied_cells(self._mask, grid))
            yield from (cells[n] for n in rng.permutation(len(cells)))
            return
        whole = self.region.snap(grid)
        counts = (self.raw.samples, *(n // side for n, side in zip(whole.shape, grid, strict=True)))
        total = min(math.prod(counts), 2**62)
        for flat in rng.choice(total, min(total, 32 * _MAX_EMPTY_CELLS), replace=False).tolist():
            position = []
            for count in reversed(counts[1:]):
                flat, index = divmod(flat, count)
                position.append(index)
            yield flat, Box.at(np.multiply(position[::-1], grid) + whole.start, grid)

    def _read_mask(self, box: Box, sample: int) -> np.ndarray:
        return self._mask.covers(box, sample) if self._mask else np.zeros(box.shape, bool)


def check_alike(pairs: Sequence[Pair]) -> None:
    check_images_alike([pair.raw for pair in pairs])


def check_images_alike(raws: Sequence[Image]) -> None:
    """Refuse images that one network cannot learn from together."""
    first = raws[0]
    for raw in raws[1:]:
        if (len(raw.shape), raw.channels) != (len(first.shape), first.channels):
            raise InputError(
                f"{raw.name} is {raw.describe()}, but {first.name} is {first.describe()}. All images of a project "
                "need the same dimensions and number of channels: choose the channels, or set the axes."
            )
    named = [(raw.name, names) for raw in raws if (names := raw.channel_names)]
    for name, names in named[1:]:
        if channels_are_reordered(names, named[0][1]):
            raise InputError(
                f"{name} has the channels {', '.join(names)}, but {named[0][0]} has {', '.join(named[0][1])}. "
                "All images of a project need their channels in one order: save them so, or correct the names."
            )
