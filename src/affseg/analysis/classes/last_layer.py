"""The one layer that is trained to tell classes of objects apart: a softmax over their frozen features.

It is a linear discriminant. A few examples say where each class lies, but not in which ways objects of one class
differ. The objects that nobody has clicked do, so the layer is refined on its own guesses about them (expectation
maximisation; Nigam et al. 2000). That misleads when the classes are not natural groups, and so it stops early: before
the rounds that get held-back examples wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy import special

#: The folds of the cross-validation. The only example of a class is never held out.
_FOLDS = 5
_MAX_ROUNDS = 8
_MAX_COMPONENTS = 40
#: All the objects that were not clicked weigh as much as this many examples at most, so further clicks still count.
_UNLABELLED_WEIGHT = 100
#: Added to the spread within classes along each component, as a share of its total: at first, and in later rounds.
_FIRST_SHRINKAGE, _SHRINKAGE = 0.3, 0.02
_INVERSE_TEMPERATURES = np.geomspace(0.03, 10, 30)


@dataclass(frozen=True)
class LastLayer:
    weights: np.ndarray  #: float32 (features, classes)
    bias: np.ndarray  #: float32 (classes,)

    def chances(self, features: np.ndarray) -> np.ndarray:
        """The class probabilities (objects, classes), from (objects, features)."""
        return special.softmax(features @ self.weights + self.bias, axis=1)


@dataclass(frozen=True)
class Population:
    """The unlabelled objects, as the principal components of their features: `(features - centre) @ axes`."""

    centre: np.ndarray
    axes: np.ndarray
    components: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, scale: np.ndarray) -> Population:
        """The PCA of (objects, features), after dividing each feature by its `scale`."""
        centre = features.mean(0, dtype=float)
        axes = np.linalg.svd((features - centre) / scale, full_matrices=False)[2][:_MAX_COMPONENTS].T / scale[:, None]
        return cls(centre, axes, (features - centre) @ axes)


@dataclass(frozen=True)
class Fit:
    """A trained layer, with its cross-validation: `right` of the `held_back` examples were classified rightly."""

    layer: LastLayer
    rounds: int
    held_back: int
    right: int


def fit_last_layer(features: np.ndarray, classes: np.ndarray, unlabelled: Population) -> Fit:
    """Learn the `classes` (examples,), which are numbered from 0 without gaps, of `features` (examples, features)."""
    inputs = (features - unlabelled.centre) @ unlabelled.axes
    targets = np.eye(classes.max() + 1)[classes]
    is_held = targets @ targets.sum(0) > 1
    fold = np.where(is_held, np.argsort(np.argsort(classes, kind="stable")) % _FOLDS, -1)
    logits = np.zeros((_MAX_ROUNDS + 1, *targets.shape))
    for held in (fold == number for number in np.unique(fold[is_held])):
        for scores, (weights, bias) in zip(logits, _rounds(inputs[~held], targets[~held], unlabelled), strict=False):
            scores[held] = inputs[held] @ weights + bias
    right = (logits.argmax(2) == classes)[:, is_held].sum(1)
    # Among so few examples, one more that is wrong is chance.
    rounds = int(np.flatnonzero(right >= right.max() - 1)[-1]) if is_held.any() else 0
    factor = _inverse_temperature(logits[rounds, is_held], targets[is_held])
    weights, bias = (factor * part for part in next(islice(_rounds(inputs, targets, unlabelled), rounds, None)))
    # With the components folded in, classifying is one product, and makes no copy of the features.
    folded = unlabelled.axes @ weights
    layer = LastLayer(folded.astype(np.float32), (bias - unlabelled.centre @ folded).astype(np.float32))
    return Fit(layer, rounds, int(is_held.sum()), int(right[rounds]))


def _inverse_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """The factor for `logits` (examples, classes) that calibrates their probabilities."""
    # A few examples that are all right do not justify certainty (Platt 1999).
    doubt = 1 / (len(targets) + 2)
    softened = (1 - doubt) * targets + doubt / targets.shape[1]
    losses = -(special.log_softmax(np.multiply.outer(_INVERSE_TEMPERATURES, logits), axis=-1) * softened).sum((1, 2))
    return float(_INVERSE_TEMPERATURES[losses.argmin()])


def _rounds(inputs: np.ndarray, targets: np.ndarray, unlabelled: Population) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The weights and the bias from the examples alone, and then after each round of guessing at the `unlabelled`."""
    layer = _discriminant(inputs, targets, _FIRST_SHRINKAGE)
    points = np.vstack([inputs, unlabelled.components])
    weight = min(1, _UNLABELLED_WEIGHT / len(unlabelled.components))
    frequency = np.ones(targets.shape[1])
    while True:
        yield layer
        guesses = special.softmax(unlabelled.components @ layer[0] + layer[1] + np.log(frequency), axis=1)
        frequency = guesses.sum(0) + 1
        layer = _discriminant(points, np.vstack([targets, weight * guesses]), _SHRINKAGE)


def _discriminant(points: np.ndarray, memberships: np.ndarray, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
    """The weights and bias of a linear discriminant (LDA), from soft `memberships` (points, classes)."""
    totals = memberships.sum(0)
    means = points.T @ memberships / totals
    overall = points.T @ (points * memberships.sum(1)[:, None]) / totals.sum()
    within = overall - (means * totals) @ means.T / totals.sum()
    # Single examples have no spread, so a little of that between the classes stands in.
    floor = shrinkage * (np.trace(within) + 0.05 * np.trace(overall)) + 1e-12
    weights = np.linalg.solve(within + floor * np.eye(len(within)), means)
    return weights, -0.5 * (means * weights).sum(0)
