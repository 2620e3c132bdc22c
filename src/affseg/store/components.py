"""A binary mask seen as objects: one for each connected piece."""

import functools
from typing import Any

import numpy as np
import scipy

from affseg.geometry import Box
from affseg.store.lazy import LazyArray
from affseg.store.limits import past_limit

#: A piece may reach anywhere, so a whole picture or volume is numbered at once, in memory.
MAX_VOXELS = 2**29


class Components(LazyArray):
    """The pieces of `mask`, whose axes are `axes`, numbered from 1 in each sample. Voxels join across faces only."""

    def __init__(self, mask: Any, axes: str) -> None:
        super().__init__(mask.shape, np.uint32, [1 if a == "s" else n for a, n in zip(axes, mask.shape, strict=True)])
        self._mask, self._sample_axis = mask, axes.find("s")
        self._numbered = functools.lru_cache(max(1, MAX_VOXELS // int(np.prod(self.chunks))))(self._number)

    def read_box(self, box: Box) -> np.ndarray:
        parts = [self._numbered(sample)[(sample & box).within(sample)] for sample in box.cells(self.chunks)]
        return np.concatenate(parts, max(self._sample_axis, 0))

    def _number(self, sample: Box) -> np.ndarray:
        if sample.size > MAX_VOXELS:
            raise past_limit("The mask", "voxels to number at once", MAX_VOXELS, "Give each object an id of its own.")
        return scipy.ndimage.label(np.asarray(self._mask[sample.slices]) > 0, output=np.uint32)[0]
