"""Cutting an image into blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from affseg.geometry import Box, Shape

#: The block shape: whole chunks of what we write. It is the same on every machine, so that results are too.
BLOCK = {2: (1024, 2048), 3: (32, 256, 256)}


@dataclass(frozen=True, order=True)
class Block:
    number: int
    sample: int
    box: Box


class BlockPlan(Sequence[Block]):
    """The blocks of every sample of an image, in raster order. Each is made when it is asked for."""

    def __init__(self, shape: Shape, samples: int = 1, block: Shape | None = None) -> None:
        self.box = Box.of_shape(shape)
        self.block = block or BLOCK[len(shape)]
        #: The number of samples, and then that of the blocks along each axis.
        self.grid = (samples, *(-(-n // side) for n, side in zip(shape, self.block, strict=True)))

    def __len__(self) -> int:
        return math.prod(self.grid)

    def __getitem__(self, number: int) -> Block:  # type: ignore[override]
        sample, *place = np.unravel_index(number, self.grid)
        return Block(int(number), int(sample), Box.at(np.multiply(place, self.block), self.block) & self.box)

    def __iter__(self) -> Iterator[Block]:
        return map(self.__getitem__, range(len(self)))

    def meeting(self, parts: list[tuple[range, Box]]) -> list[Block]:
        """The blocks that meet any of these boxes, each of which lies in some samples."""
        is_met = np.zeros(self.grid, bool)
        for samples, box in parts:
            if (inside := box & self.box).size:
                cells = inside.snap(self.block)
                first, last = np.floor_divide([cells.start, cells.stop], self.block).tolist()
                is_met[Box((samples.start, *first), (samples.stop, *last)).slices] = True
        return [self[number] for number in np.flatnonzero(is_met).tolist()]
