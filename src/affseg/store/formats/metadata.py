"""An array's axes and calibration, as its file states them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from affseg.geometry import NANOMETERS
from affseg.store.axes import is_complete, parse_unit
from affseg.store.image import StoredArray
from affseg.store.lazy import Regrouped


@dataclass(frozen=True)
class ArrayMetadata:
    """Axes and calibration in array order. Lists cover all axes or the spatial ones.

    In `axes`, "?" is an axis without a name, and "p" counts stage positions, which are samples as time points are.
    """

    axes: str | None = None
    size: Sequence[float] | None = None
    offset: Sequence[float] | None = None
    units: Sequence[Any] = ()
    offset_is_centre: bool = False
    notes: Sequence[str] = ()

    def attach(self, array: Any, name: str, **others: Any) -> StoredArray:
        """Combine `array` with the spatial entries, converted to the unit of the last axis that has one."""
        ndim = len(array.shape)
        if max(len(self.size or ()), len(self.offset or ())) > max(ndim, 3):
            raise ValueError(f"its voxel size or offset has more numbers than its {ndim} axes")
        axes = self.axes if self.axes and len(self.axes) == ndim else None
        # Flattening the samples hides which of them are positions, so the first count stands.
        others.setdefault("positions", math.prod(n for n, a in zip(array.shape, axes or "", strict=False) if a == "p"))
        groups = _axis_groups(array.shape, axes or "?" * ndim)
        needed = sorted(axis for group in groups for axis in group)
        if len(needed) < ndim:
            return self._regrouped([[axis] for axis in needed], array, name, others)
        stored = self._attached(axes and axes.replace("p", "s"), array, name, others)
        if len(groups) < ndim:
            return replace(self._regrouped(groups, array, name, others), ungrouped=stored)
        return stored

    def _attached(self, axes: str | None, array: Any, name: str, others: dict[str, Any]) -> StoredArray:
        ndim = len(array.shape)
        is_named = is_complete(axes or "")

        def spatial(values: Sequence[Any]) -> list[Any]:
            if axes and is_named and len(values) == ndim:
                return [value for value, axis in zip(values, axes, strict=True) if axis in "zyx"]
            return list(values)

        units = [parse_unit(unit) for unit in spatial(self.units)]
        unit = next(filter(None, reversed(units)), None)
        unknown = {str(text) for text in spatial(self.units) if unit and text and not parse_unit(text)}
        notes = [f"The unit '{u}' is not known, and is taken to be {unit}s, as on the other axes." for u in unknown]

        def converted(values: Sequence[float] | None) -> list[float] | None:
            if values is None:
                return None
            numbers = [float(value) for value in spatial(values)]
            own = ([unit] * len(numbers) + units)[-len(numbers) :]
            factors = (NANOMETERS[other] / NANOMETERS[unit] if other and unit else 1 for other in own)
            return [number * factor for number, factor in zip(numbers, factors, strict=True)]

        return StoredArray(
            array,
            name,
            axes if is_named else None,
            converted(self.size),
            converted(self.offset),
            unit if self.size is not None or self.offset is not None else None,
            known_axes=axes,
            offset_is_centre=self.offset_is_centre,
            notes=[*self.notes, *notes],
            **others,
        )

    def _regrouped(self, groups: list[list[int]], array: Any, name: str, others: dict[str, Any]) -> StoredArray:
        def pick(values: Any) -> Any:
            return [values[group[0]] for group in groups] if values and len(values) == array.ndim else values

        axes = self.axes and "".join(pick(self.axes))
        metadata = replace(self, axes=axes, size=pick(self.size), offset=pick(self.offset), units=pick(self.units))
        levels = [Regrouped(level, groups) for level in others.get("coarser_levels", ())]
        return metadata.attach(Regrouped(array, groups), name, **others | {"coarser_levels": levels})


def _axis_groups(shape: Sequence[int], axes: str) -> list[list[int]]:
    """The axes of the array that make each axis of an image.

    Several axes of samples, or of channels, are flattened into one, with stage positions outermost. Axes of length 1
    for which an image has no room are left out: a sixth, or a second of one kind.
    """
    kinds = axes.replace("p", "s")
    needed = list(range(len(shape)))
    for axis in (axis for axis, length in enumerate(shape) if length == 1):
        is_twin = kinds[axis] != "?" and [kinds[other] for other in needed].count(kinds[axis]) > 1
        if is_twin or (len(needed) > 5 and kinds[axis] == "?"):
            needed.remove(axis)
    groups: dict[str | int, list[int]] = {}
    for axis in needed:
        groups.setdefault(kinds[axis] if kinds[axis] in "sc" else axis, []).append(axis)
    return [sorted(group, key=lambda axis: axes[axis] != "p") for group in groups.values()]
