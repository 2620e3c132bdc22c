"""The requests and results of the pipelines that need torch. Does not load torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from affseg.annotation.checks import Finding
from affseg.annotation.dot_import import ImportedDots
from affseg.annotation.dots import DotLabels
from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import ClassLabels
from affseg.blockwise.events import Written
from affseg.errors import InputError, UserError
from affseg.geometry import Box, Shape
from affseg.ops.dots import Density
from affseg.ops.metrics import Scores
from affseg.progress import Cancelled
from affseg.settings.choices import Choices
from affseg.settings.defaults import DataFacts, StepTimes
from affseg.settings.schema import Settings
from affseg.store.curves import CurvePoint
from affseg.store.image import Image, Labels
from affseg.store.snapshots import Snapshot
from affseg.training.events import Budget

#: By default, an image without a file is copied into the project if it has at most this many bytes.
COPY_LIMIT = 2**30
_MAX_LISTED_FAILURES = 20


@dataclass(frozen=True)
class Devices:
    """What `probe_devices` found. `working` maps the name of each usable device to its description."""

    working: dict[str, str]
    default: str
    #: The name of the device that was asked for, if it works.
    asked: str | None
    #: Why others cannot be used, each with its fix.
    faults: tuple[str, ...]


@dataclass(frozen=True)
class TrainingData:
    training: Sequence[Pair] = ()
    validation: Sequence[Pair] = ()
    #: Dots from files, which training stores in the project once it has accepted them.
    new_dots: Sequence[ImportedDots] = ()


@dataclass(frozen=True)
class TrainingRequest:
    """All that decides a training run, beside the project's own state."""

    data: TrainingData
    choices: Choices
    budget: Budget
    device: str | None = None
    copy_limit: float = COPY_LIMIT
    #: The training pairs that may be painted on while training runs.
    paintings: Sequence[Painting] = ()
    #: Whether to report flaws in the labels first. The window checks them by itself, as they are painted.
    check_labels: bool = False
    #: A model whose weights a new network starts from.
    start: Path | None = None
    #: The class labels that a window has open and may change. Otherwise the project's are read.
    classes: ClassLabels | None = None
    #: Likewise, the dots.
    dots: DotLabels | None = None


@dataclass(frozen=True)
class LabelCheck:
    """The flaws of labels that can be trained on, and the settings that training would use."""

    facts: DataFacts
    settings: Settings
    parameters: int
    findings: tuple[Finding, ...]
    #: Of the GPU that the settings are for, if they are for one.
    step_times: StepTimes | None


@dataclass(frozen=True)
class LabelledPlane:
    """Normalised raw, (channels, y, x), and its codes, (y, x)."""

    raw: np.ndarray
    codes: np.ndarray


@dataclass(frozen=True)
class TrainingPlan:
    """The settings that training would use, and one patch: in its surroundings, as it is, and augmented."""

    settings: Settings
    channels: int
    parameters: int
    #: Without labels, the settings are for objects of a usual size.
    has_labels: bool
    surroundings: LabelledPlane
    patch: LabelledPlane
    augmented: tuple[LabelledPlane, ...]


@dataclass(frozen=True)
class StepTime:
    """`seconds` is None if the step was too large to try."""

    seconds: float | None
    device_name: str


@dataclass(frozen=True)
class HighLoss:
    """A `voxel` around which prediction and labels disagree, by this mean `loss`."""

    voxel: Shape
    loss: float
    snapshot: Snapshot


@dataclass(frozen=True)
class HighLosses:
    """The places of highest loss, the worst first, in the share of the labels that was `searched`."""

    places: tuple[HighLoss, ...]
    searched: float


@dataclass(frozen=True)
class Run:
    """One training of a project. Its model is that of `step`, and was saved at the time stamp `saved_at`."""

    folder: Path
    is_current: bool
    saved_at: float
    settings: Settings
    step: int
    #: What its weights started from, such as "the general model".
    start: str
    points: tuple[CurvePoint, ...]
    #: Whether it is known not to have learned from the objects that it is scored on.
    is_fair: bool
    scores: Scores | None = None
    #: The one number by which runs are ranked. Higher is better.
    metric: float = 0.0
    #: About how far the metrics of two equally good runs differ.
    noise: float = 0.0


@dataclass(frozen=True)
class View:
    """The part of an image that is on screen."""

    image: Image
    sample: int
    box: Box

    def bounded(self, side: int, planes: int) -> View:
        """The middle of the view: at most `side` pixels across, and `planes` deep unless it is a single slice."""
        is_slice = len(self.box.shape) == 2 or 1 in self.box.shape
        largest = (side if is_slice else planes, side, side)[-len(self.box.shape) :]
        return View(self.image, self.sample, Box.around(self.box.centre, largest).moved_into(self.box) & self.box)


@dataclass(frozen=True)
class VoxelClasses:
    """The likeliest class of each voxel. `numbers` is uint8 (samples, *box.shape), from `first_sample` on."""

    image: Image
    first_sample: int
    box: Box
    numbers: np.ndarray
    #: The name of the class that each number stands for.
    names: Mapping[int, str]


@dataclass(frozen=True)
class PictureCount:
    """The peaks in all `samples` of an image, as int64 rows of the sample and the voxel."""

    rows: np.ndarray
    samples: int
    #: The width of a bell, in the image's voxels.
    sigma: tuple[float, ...]
    #: One for each sample, if they were kept.
    densities: tuple[Density, ...]


@dataclass(frozen=True)
class Failure:
    """Why one image of a batch has no output."""

    reason: str


def ends_batch(error: Exception) -> bool:
    """Whether `error` is not one image's own. A full disk or a lost cluster would fail every other image too."""
    return isinstance(error, Cancelled | OSError | UserError) and not isinstance(error, InputError)


@dataclass(frozen=True)
class BatchResult:
    """The outputs, on disk or in memory, and the failures, each by the name of its image and in the images' order."""

    outputs: dict[str, Written | Image | Labels]
    failures: dict[str, Failure]

    @property
    def written(self) -> list[Written]:
        return [output for output in self.outputs.values() if isinstance(output, Written)]

    def raise_for_failures(self) -> None:
        if not self.failures:
            return
        names = list(self.failures)
        sentences = [f"{len(names)} of {len(names) + len(self.outputs)} images could not be done."]
        sentences += [f"{name}: {self.failures[name].reason}" for name in names[:_MAX_LISTED_FAILURES]]
        if others := names[_MAX_LISTED_FAILURES:]:
            sentences.append(f"The others are {', '.join(others)}.")
        raise InputError(" ".join(sentences))
