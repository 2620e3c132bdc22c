"""The connected components of a mask of any size, as a lazy array of labels."""

import contextlib
import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import scipy

from affseg.geometry import Box
from affseg.store.cache import Decoder, PiecewiseArray
from affseg.store.lazy import LazyArray

#: A larger picture or volume is labelled block by block.
_MAX_WHOLE_VOXELS = 2**26
_BLOCKS = {2: {"y": 4096, "x": 4096}, 3: {"z": 64, "y": 512, "x": 512}}


class Components(PiecewiseArray):
    """The face-connected components of `mask`, whose axes are `axes`, numbered from 1 in each sample.

    Objects are wherever the mask is not `background`; without one, wherever it is above 0.
    """

    def __init__(self, mask: Any, axes: str, background: int | None = None) -> None:
        self._sample_shape = [1 if axis == "s" else n for axis, n in zip(axes, mask.shape, strict=True)]
        block = _BLOCKS[3 if dict(zip(axes, mask.shape, strict=True)).get("z", 1) > 1 else 2]
        self._is_blockwise = math.prod(self._sample_shape) > _MAX_WHOLE_VOXELS
        chunks = [block.get(axis, 1) for axis in axes] if self._is_blockwise else self._sample_shape
        super().__init__(mask.shape, np.uint32, chunks)
        self._mask, self._background = mask, background
        self._luts = functools.lru_cache(8)(self._join_blocks)

    def stored_boxes(self) -> list[Box] | None:
        is_known = self._is_blockwise and not self._background and isinstance(self._mask, LazyArray)
        return self._mask.stored_boxes() if is_known else None

    def decoder(self) -> AbstractContextManager[Decoder]:
        return contextlib.nullcontext(self._read_block)

    def _read_block(self, block: Box) -> np.ndarray:
        labels, count = self._label(block)
        if not (self._is_blockwise and count):
            return labels
        return self._luts(block.snap(self._sample_shape))[block][labels]

    def _label(self, block: Box) -> tuple[np.ndarray, int]:
        values = np.asarray(self._mask[block.slices])
        return scipy.ndimage.label(values != self._background if self._background else values > 0, output=np.uint32)

    def _join_blocks(self, sample: Box) -> dict[Box, np.ndarray]:
        """For each block of a sample, the LUT from its own labels to those of the whole sample."""
        occupied = self.stored_boxes() or [sample]
        blocks = sorted({cell & sample for box in occupied for cell in (box & sample).cells(self.chunks)})
        ranges: dict[Box, np.ndarray] = {}
        # The last face of a block along an axis, under the corner of the block that lies behind it.
        faces: dict[tuple[int, ...], np.ndarray] = {}
        touching = [np.zeros((2, 0), np.int64)]
        total = 0
        for block in blocks:
            labels, count = self._label(block)
            ranges[block] = numbers = np.r_[0, total + 1 : total + count + 1]
            total += count
            for axis in range(self.ndim):
                before = faces.pop((axis, *block.start), None)
                if before is not None:
                    pairs = np.stack([before, numbers[labels.take(0, axis)]]).reshape(2, -1)
                    touching.append(np.unique(pairs[:, pairs.all(0)], axis=1))
                if block.stop[axis] < sample.stop[axis]:
                    corner = (*block.start[:axis], block.stop[axis], *block.start[axis + 1 :])
                    faces[axis, *corner] = numbers[labels.take(-1, axis)]
        edges = np.concatenate(touching, axis=1)
        graph = scipy.sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(total + 1, total + 1))
        # The background is node 0, which has no edges, and so is component 0.
        joined = scipy.sparse.csgraph.connected_components(graph, directed=False)[1].astype(np.uint32)
        return {block: joined[numbers] for block, numbers in ranges.items()}
