"""A segmentation: fragments, the scored graph of their contacts, and a lookup table (LUT) to objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.predictor import Prediction, Predictor, StoredPredictor
from affseg.inference.segment import object_lut
from affseg.ops.graph import FragmentBoxes, FragmentGraph
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import Image, ImageSpec, Labels, StoredArray
from affseg.store.lazy import LazyArray

#: In place of a block's first id, while it has none.
UNNUMBERED = -1


@dataclass(frozen=True)
class Segmentation:
    """The objects in `box` of one `sample` of `image`, or of all if that is None. Arrays have the standard axes."""

    image: Image
    box: Box
    sample: int | None
    fragments: StoredArray
    graph: FragmentGraph
    settings: Settings
    #: The object id of each fragment.
    lut: np.ndarray
    #: The outputs of the network as 0-255, if they were stored.
    outputs: StoredArray | None = None
    #: Returns the predictor that made it, on the whole image. The first call may have to load the model.
    get_predictor: Callable[[], Predictor] | None = None
    #: Where it is stored, if not in memory.
    folder: Path | None = None

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(np.unique(self.lut)))

    @property
    def objects(self) -> Labels:
        """The object ids, looked up as they are read."""
        return Labels(apply_lut(self.fragments, self.lut), ImageSpec())

    @property
    def fragment_boxes(self) -> FragmentBoxes:
        if self.graph.places is None:
            raise ValueError("This graph was made only to be scored, and does not say where its fragments are.")
        return self.graph.places

    def with_threshold(self, threshold: float) -> Segmentation:
        """The same fragments, agglomerated at another threshold. Only the LUT changes."""
        settings = apply(self.settings, {"segment.threshold": threshold})
        return replace(self, settings=settings, lut=object_lut(self.graph, settings))

    def predict(self, box: Box, sample: int) -> Prediction:
        """The affinities and foreground in a box of the image: as stored, or else predicted again."""
        if self.outputs and (box & self.box) == box and self.sample in (None, sample):
            stored = StoredPredictor(Image(self.outputs, ImageSpec()), self.settings)
            inner = Box.of_slices(box.within(self.box), self.box.shape)
            return replace(stored.predict(inner, sample - (self.sample or 0)), box=box)
        if self.get_predictor is None:
            raise InputError(
                "Neither the affinities nor the model were saved with this result. Segment the image again."
            )
        return self.get_predictor().predict(box, sample)


class GlobalIds(LazyArray):
    """Fragment ids that are unique in the image, computed as they are read.

    Each block numbers its fragments from 1, so that none waits for another; this adds the count of those before.
    `earlier` holds that count for each block: it is (samples, *blocks along each axis). `local` has the standard
    axes, and is coarser than the blocks' voxels by `factors`.
    """

    def __init__(self, local: Any, earlier: np.ndarray, block: Shape, factors: Shape) -> None:
        super().__init__(local.shape, np.uint64, getattr(local, "chunks", None))
        if self.ndim > len(block):
            block, factors = (1, *block), (1, *factors)
        else:
            earlier = earlier[0]
        self._local, self._earlier, self._block, self._factors = local, earlier, block, factors
        self._extent = Box.of_shape(np.multiply(self._earlier.shape, self._block).tolist())

    def read_box(self, box: Box) -> np.ndarray:
        ids = np.zeros(box.shape, np.uint64)
        local = np.asarray(self._local[box.slices])
        full_size = Box(*(tuple(np.multiply(corner, self._factors).tolist()) for corner in (box.start, box.stop)))
        for cell in (full_size & self._extent).cells(self._block):
            earlier = self._earlier[tuple(np.floor_divide(cell.start, self._block))]
            if earlier != UNNUMBERED:
                part = Box(*(tuple(-np.floor_divide(np.negative(c), self._factors)) for c in (cell.start, cell.stop)))
                inner = (part & box).within(box)
                np.add(local[inner], np.uint64(earlier), out=ids[inner], where=local[inner] > 0)
        return ids


def with_global_ids(
    like: StoredArray, levels: Sequence[Any], factors: Sequence[Shape], earlier: np.ndarray, block: Shape
) -> StoredArray:
    """The fragments with global ids at every pyramid level, placed as `like` is."""
    first, *coarser = (GlobalIds(level, earlier, block, by) for level, by in zip(levels, factors, strict=False))
    return replace(like, array=first, name="the fragments", coarser_levels=coarser, level_paths=())


class LutArray:
    """An array-like of `lut[fragments]`. The LUT may be replaced by a longer one."""

    def __init__(self, fragments: Any, lut: np.ndarray) -> None:
        self._fragments, self.lut = fragments, lut
        self.shape, self.ndim, self.size, self.dtype = fragments.shape, fragments.ndim, fragments.size, lut.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        fragments = np.asarray(self._fragments[index])
        # numpy looks up signed indices several times as fast.
        return self.lut.take(fragments.view(np.int64) if fragments.dtype == np.uint64 else fragments)


def apply_lut(fragments: StoredArray, lut: np.ndarray) -> StoredArray:
    first, *coarser = (LutArray(level, lut) for level in (fragments.array, *fragments.coarser_levels))
    return replace(fragments, array=first, name="the segmentation", coarser_levels=coarser)
