"""Keeping the curves short, however long training runs. Importing this does not load torch."""

import math
from collections.abc import Sequence

from affseg.store.curves import CurvePoint

#: Points lie apart by at least this share of their step, so that ten times the steps add 460 of each kind.
_MIN_GAP = 1 / 200


def is_scored(point: CurvePoint) -> bool:
    """Scores and losses are curves of their own."""
    return not math.isnan(point.voi)


def adds_detail(point: CurvePoint, before: CurvePoint | None) -> bool:
    """Whether it is far enough from the point of its kind that was kept `before` it."""
    return before is None or point.step - before.step >= _MIN_GAP * point.step


def thinned(points: Sequence[CurvePoint]) -> list[CurvePoint]:
    """Those that add detail, and the newest of each kind."""
    newest = {is_scored(point): point for point in points}
    kept: list[CurvePoint] = []
    before: dict[bool, CurvePoint] = {}
    for point in points:
        kind = is_scored(point)
        if point is newest[kind] or adds_detail(point, before.get(kind)):
            kept.append(point)
            before[kind] = point
    return kept
