"""Sentences that the window and the command line both show. Does not load torch."""

import math
from collections.abc import Mapping

from affseg.geometry import format_shape
from affseg.ops.metrics import Confusion, Scores
from affseg.settings import layout
from affseg.settings.schema import Settings


def describe_network(settings: Settings, parameters: int) -> str:
    view = format_shape(layout.field_of_view(settings.network))
    return f"A {settings.ndim}D U-Net with {parameters:,} parameters and a field of view of {view}"


def describe_scores(scores: Scores) -> str:
    """Such as "41 of 48 found, 3 merged, 2 split, 2 missed"."""
    lost = scores.missed - scores.merged - scores.split
    faults = {"merged": scores.merged, "split": scores.split, "missed": lost, "extra": scores.extra}
    return ", ".join([f"{scores.found} of {scores.objects} found", *(f"{n} {kind}" for kind, n in faults.items() if n)])


def describe_classes(confusion: Confusion | None) -> str:
    if confusion is None:
        return "The classes have no score yet: mark each in five or more places that lie well apart."
    shares = ("not scored" if math.isnan(iou) else f"{iou:.0%}" for iou in confusion.iou)
    return f"Overlap (IoU) with the held-back marks: {', '.join(map('{} {}'.format, confusion.names, shares))}."


def describe_pace(step: int, rate: float, device: str, seconds_left: float | None) -> str:
    """Such as "step 240, 18 a second, CPU, 1:05 left"."""
    decimals = 0 if rate >= 3 else 1
    pace = f"step {step}, {rate:.{decimals}f} a second, {device}"
    if seconds_left is None:
        return pace
    minutes, seconds = divmod(round(seconds_left), 60)
    return f"{pace}, {minutes}:{seconds:02} left"


def describe_profile(profile: Mapping[str, float]) -> str:
    """Milliseconds per step by kind of work, such as "reading 0.6 ms (2%), forward 12 ms (40%)"."""
    total = sum(profile.values())
    parts = (
        f"{work} {ms:.{0 if ms >= 10 else 1}f} ms ({ms / total:.0%})" for work, ms in profile.items() if ms >= 0.05
    )
    return ", ".join(parts)
