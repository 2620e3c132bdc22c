"""The budget of a training run, and the events that it reports. Does not load torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from affseg.annotation.survey import BlockKey
from affseg.errors import InputError
from affseg.ops.dots import DotScores
from affseg.ops.metrics import Confusion, Scores
from affseg.progress import Event
from affseg.settings.schema import Settings
from affseg.store.curves import CurvePoint


@dataclass(frozen=True)
class Budget:
    """How much longer to train. With neither limit, training ends when it stops improving."""

    seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.seconds is not None and self.steps is not None:
            raise InputError("Give the training time in seconds or in steps, not both.")
        if not all(0 < limit < math.inf for limit in (self.seconds, self.steps) if limit is not None):
            raise InputError("The seconds or steps to train for must be a number above 0.")

    def used(self, seconds: float, steps: int) -> float | None:
        """The share of the budget that these have used. None if there is no limit."""
        if self.seconds:
            return seconds / self.seconds
        return steps / self.steps if self.steps else None


@dataclass(frozen=True)
class Started(Event):
    """`device` is like "CPU (4 threads)", and `device_name` like "CPU". `step` is above 0 if training resumes."""

    settings: Settings
    device: str
    parameters: int
    step: int
    device_name: str


@dataclass(frozen=True)
class Stepped(Event):
    point: CurvePoint
    steps_per_second: float
    budget_used: float | None
    seconds_left: float | None
    #: The milliseconds that each kind of work takes, per step.
    profile: Mapping[str, float]


@dataclass(frozen=True)
class Validated(Event):
    """`scores` is None while there is nothing to score on. `settings` holds the tuned watershed."""

    point: CurvePoint
    scores: Scores | None
    advice: str
    settings: Settings


@dataclass(frozen=True)
class ClassesScored(Event):
    """`confusion` is None while no mark of a class is held back. The final one is of the saved model."""

    confusion: Confusion | None
    is_final: bool


@dataclass(frozen=True)
class LabelsRead(Event):
    """Training now learns from the labels as they are, except in the cells that are held back."""

    objects: int
    held_back: tuple[BlockKey, ...]
    #: Whether too little background is marked for the objects to lie on one.
    objects_fill: bool


@dataclass(frozen=True)
class DotsRead(Event):
    """Training now learns from the dots as they are, except in the cells that are held back."""

    dots: int
    held_back: tuple[BlockKey, ...]


@dataclass(frozen=True)
class DotsScored(Event):
    """The `scores` on the held-back dots, of which there may be none, at the tuned `threshold` of peaks."""

    step: int
    scores: DotScores
    threshold: float


@dataclass(frozen=True)
class SnapshotTaken(Event):
    """`path` is the group that holds the snapshots of `step`."""

    path: Path
    step: int


@dataclass(frozen=True)
class Paused(Event):
    step: int


@dataclass(frozen=True)
class Finished(Event):
    """`reason` is a sentence. The saved model has `settings`, and is that of `model_step`."""

    reason: str
    step: int
    model_step: int
    settings: Settings
