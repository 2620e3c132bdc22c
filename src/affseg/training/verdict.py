"""The verdict: what the latest scores say, what they cannot see, and what to do next."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from affseg.ops.metrics import Scores

#: Fewer objects than this tell a better model or setting from a worse one only by chance.
MIN_TO_COMPARE = 12
_MIN_TO_ASSESS = 5
_LEVEL_AFTER = 3
#: Before this step a network may well find nothing, or nonsense.
_SETTLED_STEP = 200
#: Found objects are unlike the labelled ones beyond these factors, either way.
_MAX_SIZE_FACTOR, _MAX_COUNT_FACTOR = 2.5, 1.6

NOTHING_HELD_BACK = "No score: nothing is held back, because the held-back share is 0."
TOO_FEW = "No score yet. Paint about 20 objects, well spread: accepted ones are not scored."
ALL_LEARNED = "No score: all your objects are learned from. Judge by eye, or paint on further pictures or planes."


class Trend(Enum):
    UNCLEAR = auto()
    RISING = auto()
    FALLING = auto()
    LEVEL = auto()


@dataclass(frozen=True)
class ObjectComparison:
    """How the found objects compare with those that the network learns from, in a few boxes around those."""

    labelled: int
    #: The found objects that lie mostly on labelled voxels, of objects or of background.
    found_on_labels: int
    #: The median size of all found objects over that of the labelled ones; None if none was found.
    size_ratio: float | None


def trend_of(metrics: Sequence[float], noise: float, stale: int) -> Trend:
    """The trend of the metric, of which higher is better, since the last edit. A change within `noise` is none.

    `stale` counts the validations since the last that was an improvement.
    """
    if len(metrics) > 1 and metrics[-1] < max(metrics) - 2 * noise:
        return Trend.FALLING
    if len(metrics) > 1 and metrics[-1] > max(metrics[:-1]) + noise:
        return Trend.RISING
    return Trend.LEVEL if stale >= _LEVEL_AFTER else Trend.UNCLEAR


def advice(scores: Scores, trend: Trend, step: int, *, is_complete: bool, on_planes: bool) -> str:
    """What to do next. `is_complete` says if the labels show extra objects, and `on_planes` if they are sections."""
    if scores.objects < _MIN_TO_ASSESS:
        return "Too few labels to tell how good it is. Paint more objects, in new places."
    if not scores.found and step > _SETTLED_STEP:
        return f"It finds nothing. {_likely_reason(scores)}"
    sentences = []
    if scores.objects < MIN_TO_COMPARE:
        sentences.append("That is only a rough idea.")
    elif trend is Trend.RISING:
        sentences.append("Still improving.")
    elif trend is Trend.FALLING:
        sentences.append("The score has fallen, so an earlier model is kept.")
    elif trend is Trend.LEVEL and (scores.missed or scores.extra):
        sentences.append("It has levelled off: label more, where it is wrong.")
    elif trend is Trend.LEVEL:
        sentences.append("It finds all held-back objects.")
    if not is_complete:
        sentences.append("Extra objects are not counted: look for them.")
    if on_planes:
        sentences.append("This scores single planes, not the volume.")
    return " ".join(sentences)


def warning(comparison: ObjectComparison, step: int) -> str:
    """A sentence if the found objects are unlike the labelled ones in number or size, and otherwise empty."""
    labelled, found, ratio = comparison.labelled, comparison.found_on_labels, comparison.size_ratio
    if step <= _SETTLED_STEP or labelled < _MIN_TO_ASSESS:
        return ""
    if not labelled / _MAX_COUNT_FACTOR <= found <= labelled * _MAX_COUNT_FACTOR:
        return f"Do not trust the count: where you labelled {labelled} objects, it finds {found}."
    if ratio and ratio < 1 / _MAX_SIZE_FACTOR:
        return "Do not trust the count: most objects found are far smaller than yours. Mark specks as background."
    if ratio and ratio > _MAX_SIZE_FACTOR:
        return "Do not trust the count: most objects found are far larger than yours. Paint some that touch."
    return ""


def _likely_reason(scores: Scores) -> str:
    if scores.merged > scores.objects / 2:
        return "Objects run together: label some that touch, each with its own id, and mark some background."
    if scores.split > scores.objects / 2:
        return "Objects fall into pieces: move the slider to 'merge more', or give the network more depth."
    return "Check that the labels lie on the objects, and that the right channel is chosen."
