"""Patches: fragments that the user has cut or painted, stored as compressed masks over the original fragments."""

from __future__ import annotations

import base64
import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from affseg.geometry import Box, Shape
from affseg.ops.labels import box_around
from affseg.store.lazy import LazyArray
from affseg.store.records import Record

#: The largest shape of one patch, by the number of axes. Drawing any part of a patch unpacks all of it.
TILE = {2: (1024, 1024), 3: (16, 256, 256)}
_MAX_VOXELS = 2**20


class Extent(Record):
    """Where a fragment is, and how many of its voxels no patch covers."""

    sample: int
    box: Box
    size: int


class Patch(Extent):
    #: The mask over `box`: one bit a voxel in raster order, deflated, in base 64.
    bits: str

    @classmethod
    def cut_from(cls, mask: np.ndarray, box: Box, sample: int) -> Iterator[Patch]:
        """Patches that together hold the true voxels of `mask`, which lies over `box`."""
        for tile in box.split(TILE[mask.ndim]):
            if (tight := box_around(mask[tile.within(box)], tile)) is not None:
                part = mask[tight.within(box)]
                bits = base64.b64encode(zlib.compress(np.packbits(part).tobytes())).decode()
                yield cls(sample=sample, box=tight, size=int(np.count_nonzero(part)), bits=bits)

    def mask(self) -> np.ndarray:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
        return np.unpackbits(packed, count=self.box.size).view(bool).reshape(self.box.shape)

    @model_validator(mode="after")
    def _check_bits(self) -> Self:
        """Validate the mask, so that damage is found when a file is read, and not while objects are being drawn."""
        if not 0 < self.box.size <= _MAX_VOXELS:
            raise ValueError("a patch is empty or too large")
        length, stream = -(-self.box.size // 8), zlib.decompressobj()
        with contextlib.suppress(zlib.error):
            if len(stream.decompress(base64.b64decode(self.bits), length + 1)) == length and stream.eof:
                return self
        raise ValueError("a patch's mask does not fill its box")


class Patched(LazyArray):
    """A lazy array of `fragments` with `patches` painted over them in order, whose ids count from `first`.

    `bounds` is (patches, 2, axes): the start and stop of each over all the axes. On a coarser level of a pyramid,
    a voxel stands for `step` voxels of the patches.
    """

    def __init__(self, fragments: Any, patches: Sequence[Patch], bounds: np.ndarray, first: int, step: Shape) -> None:
        super().__init__(fragments.shape, np.uint64, getattr(fragments, "chunks", None))
        self._fragments, self._patches, self._first, self._step = fragments, patches, first, step
        self._origins, self._bounds = bounds[:, 0], -(-bounds // step)

    def read_box(self, box: Box) -> np.ndarray:
        starts, stops = np.maximum(self._bounds[:, 0], box.start), np.minimum(self._bounds[:, 1], box.stop)
        touched = np.flatnonzero((starts < stops).all(1))
        values = np.array(self._fragments[box.slices], np.uint64, copy=True if len(touched) else None)
        for number in touched.tolist():
            part = Box.at(starts[number], stops[number] - starts[number])
            mask = self._patches[number].mask()
            low = starts[number] * self._step - self._origins[number]
            strided = map(slice, low, low + np.multiply(part.shape, self._step), self._step)
            values[part.within(box)][mask[(None,) * (self.ndim - mask.ndim)][tuple(strided)]] = self._first + number
        return values


def box_of_points(points: np.ndarray | Sequence[Shape]) -> Box:
    """The smallest box that holds these voxels, (n, axes)."""
    return Box(tuple(np.min(points, 0).tolist()), tuple((np.max(points, 0) + 1).tolist()))
