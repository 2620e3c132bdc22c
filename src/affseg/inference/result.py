"""A segmentation: fragments, the scored graph of their contacts, and a table from fragment to object."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from affseg.geometry import Box
from affseg.inference.segment import object_table
from affseg.ops.graph import FragmentGraph
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import Image, Labels, Source, StoredArray


@dataclass(frozen=True)
class Segmentation:
    """Of `box` in `image`: in one `sample`, or in all if that is None. Its arrays have the standard axes."""

    image: Image
    box: Box
    sample: int | None
    fragments: StoredArray
    graph: FragmentGraph
    settings: Settings
    table: np.ndarray
    #: The outputs of the network as 0-255, for display.
    outputs: StoredArray | None = None

    @property
    def count(self) -> int:
        return int(np.count_nonzero(np.unique(self.table)))

    @property
    def objects(self) -> Labels:
        """The object ids, looked up as they are read."""
        array = _LookedUp(self.fragments.array, self.table)
        return Labels(replace(self.fragments, array=array, name="the segmentation"), Source())

    def with_threshold(self, threshold: float) -> Segmentation:
        """Merged or split further. Only the table changes."""
        settings = apply(self.settings, {"segment.threshold": threshold})
        return replace(self, settings=settings, table=object_table(self.graph, settings))


class _LookedUp:
    """An array-like of `table[fragments]`."""

    def __init__(self, fragments: Any, table: np.ndarray) -> None:
        self._fragments, self._table = fragments, table
        self.shape, self.ndim, self.size, self.dtype = fragments.shape, fragments.ndim, fragments.size, table.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._table[self._fragments[index]]
