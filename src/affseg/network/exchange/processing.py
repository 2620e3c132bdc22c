"""The steps before and after the network of a bioimage.io model, on arrays of (channels, *space)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

Operation = Callable[[np.ndarray], np.ndarray]

_NUMERIC = ("gain", "offset", "mean", "std", "threshold", "min", "max", "min_percentile", "max_percentile", "eps")
_REQUIRED_KWARGS: dict[str, set[str]] = {
    "binarize": {"threshold"},
    "clip": set(),
    "ensure_dtype": set(),
    "fixed_zero_mean_unit_variance": {"mean", "std"},
    "scale_linear": set(),
    "scale_range": set(),
    "sigmoid": set(),
    "softmax": set(),
    "zero_mean_unit_variance": set(),
}


@dataclass(frozen=True)
class ProcessingStep:
    name: str
    #: Each is one number, or one for each channel.
    numbers: Mapping[str, np.ndarray]
    #: The letters of the axes that its statistics are taken over.
    axes: str
    dtype: np.dtype
    key_name = "Step"

    @property
    def needs_statistics(self) -> bool:
        """Whether it needs statistics of the image."""
        has_percentiles = any(key.endswith("percentile") for key in self.numbers)
        return has_percentiles or self.name in ("scale_range", "zero_mean_unit_variance")


def read_steps(
    described: Iterable[Mapping[str, Any]], channels: int, *, may_measure: bool
) -> tuple[ProcessingStep, ...]:
    """Raises ValueError for a step that cannot be done tile by tile."""
    steps = []
    for entry in described:
        name, options = str(entry.get("id") or entry["name"]), entry.get("kwargs") or {}
        numbers = {key: np.array(options[key], np.float64).ravel() for key in _NUMERIC if options.get(key) is not None}
        if name == "zero_mean_unit_variance" and options.get("mode", "fixed") == "fixed" and "mean" in numbers:
            name = f"fixed_{name}"
        # Letters before version 0.5, and names since.
        axes = "".join(axis[0] for axis in options.get("axes") or "czyx")
        step = ProcessingStep(name, numbers, axes, np.dtype(options.get("dtype", "float32")))
        fits = all(_fits(key, values, channels) for key, values in numbers.items())
        is_known = name in _REQUIRED_KWARGS and _REQUIRED_KWARGS[name] <= numbers.keys() and step.dtype.kind in "buif"
        is_along_channels = options.get("axis", "channel") in ("c", "channel")
        can_measure = may_measure and "y" in axes and "x" in axes
        if not (is_known and fits and is_along_channels) or (step.needs_statistics and not can_measure):
            raise ValueError(f"its processing has a step, {name}, that cannot be done here as it is described")
        steps.append(step)
    # A first change of type only says what the makers' images were, and would wrap around the values of others.
    return tuple(steps[1:] if may_measure and len(steps) > 1 and steps[0].name == "ensure_dtype" else steps)


def operation_of(
    steps: Sequence[ProcessingStep], sample_for: Callable[[ProcessingStep], np.ndarray] | None = None
) -> Operation:
    """All the `steps` as one function.

    `sample_for` returns (channels, n) finite voxels that stand for all that a step's statistics cover. As in
    bioimageio.core, those are of the image as it was before the first step.
    """
    operations = [
        _operation(step, sample_for(step) if sample_for and step.needs_statistics else None) for step in steps
    ]

    def apply(values: np.ndarray) -> np.ndarray:
        # Numbers for each channel broadcast along the last axis.
        values = np.moveaxis(values, 0, -1)
        for operation in operations:
            values = operation(values)
        keeps_type = bool(steps) and steps[-1].name == "ensure_dtype"
        return np.moveaxis(values if keeps_type else values.astype(np.float32, copy=False), -1, 0)

    return apply


def _fits(key: str, values: np.ndarray, channels: int) -> bool:
    return len(values) == 1 and 0 <= values[0] <= 100 if "percentile" in key else len(values) in (1, channels)


def _operation(step: ProcessingStep, sample: np.ndarray | None) -> Operation:
    numbers: dict[str, Any] = {"gain": 1.0, "offset": 0.0, "eps": 1e-6, **step.numbers}
    if sample is not None:
        numbers |= _statistics(step, sample.reshape(1, -1) if "c" in step.axes else sample)
    match step.name:
        case "binarize":
            return lambda values: values > numbers["threshold"]
        case "clip":
            return lambda values: np.clip(values, numbers.get("min"), numbers.get("max"))
        case "ensure_dtype":
            return lambda values: values.astype(step.dtype)
        case "scale_linear":
            return lambda values: values * numbers["gain"] + numbers["offset"]
        case "scale_range":
            return lambda values: (values - numbers["min"]) / (numbers["max"] - numbers["min"] + numbers["eps"])
        case "sigmoid":
            return special.expit
        case "softmax":
            return lambda values: special.softmax(values, axis=-1)
    return lambda values: (values - numbers["mean"]) / (numbers["std"] + numbers["eps"])


def _statistics(step: ProcessingStep, sample: np.ndarray) -> dict[str, np.ndarray]:
    if step.name == "zero_mean_unit_variance":
        return {"mean": sample.mean(1, dtype=float), "std": sample.std(1, dtype=float)}
    asked = {key.removesuffix("_percentile"): q[0] for key, q in step.numbers.items() if key.endswith("_percentile")}
    if step.name == "clip":
        return {end: np.percentile(sample, q, 1, method="inverted_cdf") for end, q in asked.items()}
    return {end: np.percentile(sample, q, 1).astype(float) for end, q in ({"min": 0, "max": 100} | asked).items()}
