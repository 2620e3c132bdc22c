"""A segmentation: fragments, the scored graph of their contacts, and a table from fragment to object."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.lazy_ids import looked_up
from affseg.inference.segment import object_table
from affseg.inference.source import AffinitySource, Prediction
from affseg.inference.stored import StoredOutputs
from affseg.ops.graph import FragmentBoxes, FragmentGraph
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import Image, ImageSpec, Labels, StoredArray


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
    #: The outputs of the network as 0-255, if they were kept.
    outputs: StoredArray | None = None
    #: Gives the model that made it, on the whole image. That may take a moment, the first time.
    source: Callable[[], AffinitySource] | None = None
    #: Where it is stored, if not in memory.
    folder: Path | None = None

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(np.unique(self.table)))

    @property
    def objects(self) -> Labels:
        """The object ids, looked up as they are read."""
        return Labels(looked_up(self.fragments, self.table), ImageSpec())

    @property
    def places(self) -> FragmentBoxes:
        if self.graph.places is None:
            raise ValueError("This graph was made only to be scored, and does not say where its fragments are.")
        return self.graph.places

    def with_threshold(self, threshold: float) -> Segmentation:
        """Merged or split further. Only the table changes."""
        settings = apply(self.settings, {"segment.threshold": threshold})
        return replace(self, settings=settings, table=object_table(self.graph, settings))

    def predict(self, box: Box, sample: int) -> Prediction:
        """The affinities and foreground in a box of the image: as they were kept, or else predicted again."""
        if self.outputs and (box & self.box) == box and self.sample in (None, sample):
            kept = StoredOutputs(Image(self.outputs, ImageSpec()), self.settings)
            inner = Box.of_slices(box.within(self.box), self.box.shape)
            return replace(kept.predict(inner, sample - (self.sample or 0)), box=box)
        if self.source is None:
            raise InputError(
                "Neither the affinities nor the model were kept with this result. Segment the image again."
            )
        return self.source().predict(box, sample)
