"""How much a found object looks like a real one, from the network's peak affinity in it and from its size.

The weights were chosen once, on the validation splits of fourteen kinds of image, with simulated painting.
"""

import numpy as np
import scipy
from numpy.typing import ArrayLike

#: Affinities are trusted only this far, since beyond it their logits differ by chance.
_MAX_AFFINITY = 0.996
#: The logits that an object loses for each factor of e by which it is smaller than the typical one.
_SIZE_WEIGHT = 0.4
#: An object is dropped if it lies this many logits below the median labelled object.
_MARGIN = 1.8
#: The general model's own threshold, with which a model that is anchored to it begins, and the most that it gets.
GENERAL_CERTAINTY, _MAX_ANCHORED_CERTAINTY = 0.85, 0.92
#: In logits. Such a model has not learned its labelled objects by heart, so others lie less far below them.
_ANCHORED_SHIFT = 0.8
#: In logits below the median found object: no look-alike is dropped above this.
_LOOK_ALIKE_MARGIN = 0.75


def log_odds(affinity: ArrayLike) -> np.ndarray:
    return scipy.special.logit(np.clip(affinity, 1 - _MAX_AFFINITY, _MAX_AFFINITY))


def object_evidence(
    peaks: np.ndarray, sizes: np.ndarray, typical_size: float, certainty_threshold: float
) -> np.ndarray:
    """The evidence in logits for objects with these `peaks` of insideness and `sizes`. Below 0, one is dropped."""
    smallness = np.log(np.maximum(sizes, 1) / typical_size).clip(max=0)
    return log_odds(peaks) + _SIZE_WEIGHT * smallness - log_odds(certainty_threshold)


def certainty_threshold(labelled_peaks: np.ndarray) -> float:
    """The `segment.certainty` that suits a network which has these peaks of insideness in its labelled objects."""
    return shifted_certainty(float(np.median(labelled_peaks)), -_MARGIN)


def anchored_certainty(threshold: float) -> float:
    """The `certainty_threshold` for a model that is anchored to the general one."""
    return min(shifted_certainty(threshold, _ANCHORED_SHIFT), _MAX_ANCHORED_CERTAINTY)


def shifted_certainty(certainty: float, logits: float) -> float:
    return round(float(scipy.special.expit(log_odds(certainty) + logits)), 3)


def look_alikes(evidence: np.ndarray, is_rejected: np.ndarray, is_confirmed: np.ndarray) -> np.ndarray:
    """Which objects have no more evidence than one that the user has rejected.

    A rejected object that is as convincing as a confirmed one, or nearly as the median one, says nothing about others.
    """
    ceiling = min(np.median(evidence) - _LOOK_ALIKE_MARGIN, evidence[is_confirmed].min(initial=np.inf))
    return evidence <= evidence[is_rejected & (evidence < ceiling)].max(initial=-np.inf)
