"""The data that a report is written from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.object_matches import ObjectMatches
from affseg.analysis.measuring.tables import MeasurementTable
from affseg.annotation.pair import Pair
from affseg.store.curves import CurvePoint
from affseg.store.image import Image

if TYPE_CHECKING:
    from affseg.network.model import ModelInfo


@dataclass(frozen=True)
class TrainingHistory:
    """How a project trained its network."""

    pairs: Sequence[Pair]
    validation: Sequence[Pair]
    curves: Sequence[CurvePoint]

    def scored_by(self, step: int) -> CurvePoint | None:
        """The last scores at or before a step."""
        return next((p for p in reversed(self.curves) if p.step <= step and not math.isnan(p.voi)), None)


@dataclass(frozen=True)
class CheckedCount:
    """What a check of the count has found, and how."""

    statement: str
    method: str
    #: Whether it is known to be of the model that made the objects.
    applies: bool


@dataclass(frozen=True)
class ReportContents:
    """The contents of a report. All but the table may be missing, as for labels that were made elsewhere."""

    title: str
    table: MeasurementTable
    #: None also where the result stores no model of ours.
    model: ModelInfo | None = None
    #: Only if the project trained `model`.
    training: TrainingHistory | None = None
    matches: ObjectMatches | None = None
    #: The network saw the image at the voxel size that it had learned on, and not at its own.
    is_resampled: bool = False
    #: The name under which `model` was loaded from a file; or that of the loaded one that it was fine-tuned from.
    loaded_as: str | None = None
    fine_tuned_from: str | None = None
    checked_count: CheckedCount | None = None

    @property
    def corrected(self) -> Corrected | None:
        return self.table.objects if isinstance(self.table.objects, Corrected) else None

    @property
    def images(self) -> list[Image]:
        """The image that was segmented, and the others whose intensities were measured."""
        images = [self.corrected.segmentation.image] if self.corrected else []
        for image in self.table.sums.images.values():
            if not any(map(image.is_same_image, images)):
                images.append(image)
        return images
