"""A call of `predict` or `segment`, as a command or from Python. torch is loaded once the input is accepted."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from affseg.errors import InputError
from affseg.inference.affinity_format import AffinityHints
from affseg.pipelines.external import reading_for
from affseg.pipelines.inputs import Batch, gather_batch
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.store.image import ImageSpec

if TYPE_CHECKING:
    from affseg.network.model import Model
    from affseg.pipelines.segment import Product
    from affseg.pipelines.segment_many import Outcome


@dataclass(frozen=True)
class ApplyRequest:
    """Images of a batch that cannot be done raise an `InputError`, once the rest are."""

    model: Model | str | os.PathLike[str] | None
    images: Any
    out: str | os.PathLike[str] | None
    box: Sequence[slice] | None
    mask: Any
    overwrite: bool
    options: ImageSpec
    choices: Choices
    device: str | None
    scheduler: str | None
    layout: AffinityHints
    trust: bool
    diameter: float | None

    def __post_init__(self) -> None:
        given = self.diameter
        if given is not None and (isinstance(given, bool) or not isinstance(given, Real) or not 0 < given < math.inf):
            raise InputError(
                f"The diameter cannot be {given!r}. Give the width of a typical object in pixels, above 0."
            )

    def predict(self, dtype: str | None, monitor: Monitor) -> Outcome:
        batch = self._gather(monitor)
        from affseg.pipelines.segment import Predicting

        return self._apply(batch, Predicting(dtype), monitor)

    def segment(self, monitor: Monitor, *, keep_affinities: bool) -> Outcome:
        batch = self._gather(monitor)
        from affseg.pipelines.segment import Segmenting

        return self._apply(batch, Segmenting(keep_affinities), monitor)

    def _gather(self, monitor: Monitor) -> Batch:
        options = reading_for(self.model, self.images, self.layout, self.options)
        return gather_batch(
            self.images,
            self.out,
            box=self.box,
            mask=self.mask,
            overwrite=self.overwrite,
            options=options,
            monitor=monitor,
        )

    def _apply(self, batch: Batch, product: Product, monitor: Monitor) -> Outcome:
        from affseg.pipelines.segment import ready_model
        from affseg.pipelines.segment_many import apply_to_all

        model = ready_model(
            self.model,
            self.choices,
            self.device,
            diameter=self.diameter and float(self.diameter),
            layout=self.layout,
            trust=self.trust,
            on_cluster=bool(self.scheduler),
            monitor=monitor,
        )
        outcome = apply_to_all(model, batch, product, monitor, scheduler=self.scheduler)
        if outcome.failures:
            raise InputError(outcome.complaint)
        return outcome
