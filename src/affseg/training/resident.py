"""The training data on a GPU, so that crops are cut there and only their places cross the bus."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from affseg.annotation.survey import BlockKey
from affseg.network.devices import to_device
from affseg.ops.codes import HIDDEN
from affseg.training.sampler import BlockCache, mirrored


class ResidentBlocks:
    """A copy of the cache's blocks, laid end to end. A block is sent when first needed, and again after an edit."""

    def __init__(self, cache: BlockCache, device: torch.device) -> None:
        self._cache, self._device = cache, device
        self._raw = torch.empty(0, cache.pairs[0].raw.channels, device=device)
        self._codes = torch.empty(0, dtype=torch.int32, device=device)
        #: For each block, its first voxel in the buffers and the codes that were sent.
        self._sent: dict[BlockKey, tuple[int, np.ndarray]] = {}
        self._used = 0

    def read(self, places: Sequence[BlockKey]) -> tuple[Tensor, Tensor]:
        """As `BlockCache.read_all`: raw (batch, channels, *space), codes (batch, *space)."""
        grid, shape = self._cache.grid, places[0][2].shape
        images = [self._cache.pairs[number].raw.box for number, _, _ in places]
        insides = [box & image for (_, _, box), image in zip(places, images, strict=True)]
        starts = np.zeros((len(places), *(n // cell + 2 for n, cell in zip(shape, grid, strict=True))), np.int64)
        for item, ((number, sample, _), inside) in enumerate(zip(places, insides, strict=True)):
            for cell in inside.cells(grid):
                position = np.floor_divide(cell.start, grid) - np.floor_divide(inside.start, grid)
                starts[item, *position] = self._start_of((number, sample, cell))
        boxes = zip(places, insides, images, strict=True)
        bounds = np.array([(box.start, inside.start, inside.stop, image.stop) for (*_, box), inside, image in boxes])
        cells, index, is_outside = [], 0, False
        for axis, length in enumerate(shape):
            spread = (4, len(places), *(length if other == axis else 1 for other in range(len(shape))))
            lookup = to_device(_along(bounds[:, :, axis], length, grid[axis]), self._device)
            block, voxel, side, is_mirrored = lookup.view(spread)
            cells.append(block)
            index = index * side + voxel
            is_outside = is_outside | (is_mirrored > 0)
        items = torch.arange(len(places), device=self._device).view(-1, *(1,) * len(shape))
        flat = to_device(starts, self._device)[items, *cells] + index
        return self._raw[flat].movedim(-1, 1).contiguous(), torch.where(is_outside, HIDDEN, self._codes[flat])  # type: ignore[call-overload]

    def _start_of(self, key: BlockKey) -> int:
        raw, codes = self._cache.block(key)
        start, sent = self._sent.get(key, (self._used, None))
        part = slice(start, start + codes.size)
        if sent is None:
            self._reserve(part.stop)
            self._raw[part] = to_device(raw.reshape(len(raw), -1), self._device).T
        if sent is not codes:
            self._codes[part] = to_device(codes.ravel(), self._device)
            self._sent[key] = start, codes
        return start

    def _reserve(self, voxels: int) -> None:
        self._used = voxels
        if voxels > len(self._codes):
            more = max(voxels - len(self._codes), len(self._codes) // 2)
            self._raw = torch.cat([self._raw, self._raw.new_empty(more, self._raw.shape[1])])
            self._codes = torch.cat([self._codes, self._codes.new_empty(more)])


def _along(bounds: np.ndarray, length: int, cell: int) -> np.ndarray:
    """(4, batch, length) for one axis: each voxel's block, its place in it, that block's side, and if it is mirrored.

    `bounds`, (batch, 4), say where each crop starts, where its part in the image starts and stops, and where that ends.
    """
    start, low, high, end = bounds.T[..., None]
    wanted = start + np.arange(length)
    source = mirrored(wanted, low, high)
    block, voxel = np.divmod(source, cell)
    return np.stack([block - low // cell, voxel, np.minimum(end - block * cell, cell), source != wanted])
