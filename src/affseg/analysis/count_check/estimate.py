"""What the tallies of random boxes say of a model's count: the ratio to the true count, its interval, and the words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.analysis.count_check.tally import Tally
from affseg.text import counted

CONFIDENCE = 0.9
#: No interval is given before so many boxes with objects, and so many objects.
_MIN_BOXES, _MIN_OBJECTS = 5, 30
#: A few boxes may all miss the errors. So the variance is as if there were so many more stray errors, and one more
#: box whose count is off by this share.
_UNSEEN_ERRORS, _UNSEEN_BOX_ERROR = 2, 0.25
#: Rare boxes that are wholly wrong stay unseen for longer. So the interval is never narrower on either side than this,
#: over the root of the number of boxes.
_MIN_WIDTH = 0.25
#: A check may end when the ends of its interval lie within this factor of the estimate; or within the second, if it is
#: clear in which direction the count errs.
_PRECISION, _PRECISION_OF_ERROR = 1.1, 1.15
#: A model is not worth checking if it is clear, from at least two boxes, that less than this share is right.
_POOR = 0.75


@dataclass(frozen=True)
class CountEstimate:
    boxes: int
    #: The objects in those boxes: as the model found them, as the user left them, and those that are in both.
    predicted: float
    true: float
    right: float
    #: Of `ratio`, at the level of `CONFIDENCE`. None while there are too few boxes.
    interval: tuple[float, float] | None
    is_poor: bool

    @property
    def ratio(self) -> float:
        """The model's count over the true one."""
        return self.predicted / self.true

    @property
    def right_share(self) -> float:
        """The lower of precision and recall."""
        return self.right / max(self.predicted, self.true)

    @property
    def is_enough(self) -> bool:
        """Whether the check may end."""
        if self.is_poor or not self.interval:
            return self.is_poor
        low, high = self.interval
        return high / self.ratio <= (_PRECISION if low < 1 < high else _PRECISION_OF_ERROR)

    def describe(self) -> str:
        """Such as "Counts are about 8% too high (2 to 15%); 93% of objects are right."."""
        if self.interval:
            return f"Counts are {_describe_error(self.ratio, *self.interval)}; {self._describe_right()}."
        if self.is_poor:
            return f"Counts cannot be trusted yet: {self._describe_right()}."
        return f"More boxes are needed to tell how good the counts are: {self.describe_basis()} so far."

    def describe_basis(self) -> str:
        return f"{counted(round(self.true), 'object')} in {counted(self.boxes, 'box', 'boxes')}"

    def _describe_right(self) -> str:
        if self.right_share == 1:
            return "every object checked was right"
        return f"{min(self.right_share, 0.99):.0%} of objects are right"


def estimate_count(tallies: Sequence[Tally]) -> CountEstimate:
    """The ratio estimator of cluster sampling, from boxes that were drawn with equal chances."""
    right, extra, missed = np.reshape([(each.right, each.extra, each.missed) for each in tallies], (-1, 3)).T
    predicted, true = right + extra, right + missed
    is_used = np.maximum(predicted, true) >= 0.5
    has_interval = is_used.sum() >= _MIN_BOXES and min(predicted.sum(), true.sum()) >= _MIN_OBJECTS
    return CountEstimate(
        boxes=len(tallies),
        predicted=float(predicted.sum()),
        true=float(true.sum()),
        right=float(right.sum()),
        interval=_interval(predicted, true, int(is_used.sum())) if has_interval else None,
        is_poor=bool(is_used.sum() >= 2 and _is_poor(right.sum(), max(predicted.sum(), true.sum()))),
    )


def _interval(predicted: np.ndarray, true: np.ndarray, used_boxes: int) -> tuple[float, float]:
    """Student's interval for the log of the ratio. The jackknife leaves out whole boxes, as errors come in clumps."""
    # Half an object keeps the log finite where one box has all of them.
    left_out = np.log((predicted.sum() - predicted + 0.5) / (true.sum() - true + 0.5))
    seen = (len(left_out) - 1) * left_out.var()
    totals = predicted.sum() * true.sum()
    # Boxes whose errors happen to be alike do not make the number of errors any surer than Poisson's.
    least = abs(predicted.sum() - true.sum()) / totals
    unseen = _UNSEEN_ERRORS / totals + (_UNSEEN_BOX_ERROR / used_boxes) ** 2
    width = scipy.special.stdtrit(used_boxes - 1, (1 + CONFIDENCE) / 2) * math.sqrt(max(seen, least) + unseen)
    width = max(width, _MIN_WIDTH / math.sqrt(used_boxes))
    ratio = float(predicted.sum() / true.sum())
    return ratio * math.exp(-width), ratio * math.exp(width)


def _is_poor(right: float, objects: float) -> bool:
    """By the binomial's upper bound, for half as many objects, since neighbours tend to be wrong together."""
    return scipy.special.betaincinv(right / 2 + 0.5, (objects - right) / 2 + 0.5, 0.95) < _POOR


def _describe_error(ratio: float, low: float, high: float) -> str:
    """In whole percent, with the interval rounded outwards."""
    error, least, most = round(100 * (ratio - 1)), math.floor(100 * (low - 1)), math.ceil(100 * (high - 1))
    about = f"about {abs(error)}% too {'high' if error > 0 else 'low'}" if error else "about right"
    if least < 0 < most:
        return f"{about} (from {-least}% too low to {most}% too high)"
    return "{} ({} to {}%)".format(about, *sorted((abs(least), abs(most))))
