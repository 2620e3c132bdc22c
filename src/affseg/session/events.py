"""What the workbench's jobs deliver, beside the events of training."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from affseg.annotation.checks import Finding
from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.blockwise.events import Written
from affseg.progress import Event
from affseg.settings.defaults import DataFacts, StepTimes
from affseg.settings.schema import Settings
from affseg.store.image import Labels

if TYPE_CHECKING:
    from affseg.inference.packaged import PackagedModel
    from affseg.inference.result import Segmentation
    from affseg.network.model import Model

    LoadedModel = Model | PackagedModel


@dataclass(frozen=True)
class EngineReady(Event):
    """Torch has loaded. `devices` maps the name of each that works to its description."""

    devices: dict[str, str]
    default: str
    #: The one that the window was opened with, if it works.
    asked: str | None
    #: Why others cannot be used, each with its fix.
    faults: tuple[str, ...]


@dataclass(frozen=True)
class Checked(Event):
    """The labels can be trained on, with these settings."""

    facts: DataFacts
    settings: Settings
    parameters: int
    findings: tuple[Finding, ...]
    #: Of the GPU that the settings are for, if they are for one.
    step_times: StepTimes | None


@dataclass(frozen=True)
class Augmented(Event):
    """Examples of training patches, each (y, x): the first channel of the raw, and the codes."""

    raw: tuple[np.ndarray, ...]
    codes: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class MaskFound(Event):
    """These labels only say object or background."""

    labels: Labels


@dataclass(frozen=True)
class PairsOpened(Event):
    pairs: tuple[Pair, ...]


@dataclass(frozen=True)
class PaintingOpened(Event):
    painting: Painting


@dataclass(frozen=True)
class ModelReady(Event):
    model: LoadedModel


@dataclass(frozen=True)
class Segmented(Event):
    """`folder` holds the result of a whole image. That of a view is only in memory."""

    segmentation: Segmentation
    folder: Path | None = None


@dataclass(frozen=True)
class FolderSegmented(Event):
    """`failures` gives, by its name, why an image has no output in `place`. `tables` are measurements and counts."""

    place: Path
    written: tuple[Written, ...]
    failures: Mapping[str, str]
    tables: tuple[Path, ...]


@dataclass(frozen=True)
class Previewed(Event):
    """`step` is that of the weights that made it."""

    segmentation: Segmentation
    step: int
