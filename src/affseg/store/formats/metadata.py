"""What a file states about an array's axes and place, as it states it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from affseg.geometry import NANOMETERS
from affseg.store.axes import is_complete, parse_unit
from affseg.store.image import StoredArray
from affseg.store.lazy import Squeezed


@dataclass(frozen=True)
class Stated:
    """In array order. The lists cover every axis, or only the spatial ones; `axes` has "?" where it is silent."""

    axes: str | None = None
    size: Sequence[float] | None = None
    offset: Sequence[float] | None = None
    units: Sequence[Any] = ()
    offset_is_centre: bool = False
    notes: Sequence[str] = ()

    def applied_to(self, array: Any, name: str, **others: Any) -> StoredArray:
        """With the spatial entries alone, in the unit of the last axis that has one."""
        ndim = len(array.shape)
        if max(len(self.size or ()), len(self.offset or ())) > max(ndim, 3):
            raise ValueError(f"its voxel size or offset has more numbers than its {ndim} axes")
        axes = self.axes if self.axes and len(self.axes) == ndim else None
        if len(kept := _needed_axes(array.shape, axes or "?" * ndim)) < ndim:
            levels = [Squeezed(level, kept) for level in others.pop("coarser_levels", ())]
            return self._along(kept, ndim).applied_to(Squeezed(array, kept), name, coarser_levels=levels, **others)
        is_named = is_complete(axes or "")

        def spatial(values: Sequence[Any]) -> list[Any]:
            if axes and is_named and len(values) == ndim:
                return [value for value, axis in zip(values, axes, strict=True) if axis in "zyx"]
            return list(values)

        units = [parse_unit(unit) for unit in spatial(self.units)]
        unit = next(filter(None, reversed(units)), None)
        unknown = {str(text) for text in spatial(self.units) if text and not parse_unit(text)} if unit else ()
        notes = [
            f"The unit '{text}' is not known, and is taken to be {unit}s, as on the other axes." for text in unknown
        ]

        def converted(values: Sequence[float] | None) -> list[float] | None:
            if values is None:
                return None
            numbers = [float(value) for value in spatial(values)]
            own = ([unit] * len(numbers) + units)[-len(numbers) :]
            return [
                n * (NANOMETERS[u] / NANOMETERS[unit]) if u and unit else n for n, u in zip(numbers, own, strict=True)
            ]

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

    def _along(self, kept: Sequence[int], ndim: int) -> "Stated":
        def pick(values: Any) -> Any:
            return [values[axis] for axis in kept] if values and len(values) == ndim else values

        axes = self.axes and "".join(pick(self.axes))
        return replace(self, axes=axes, size=pick(self.size), offset=pick(self.offset), units=pick(self.units))


def _needed_axes(shape: Sequence[int], axes: str) -> list[int]:
    """All but those of length 1 that an image has no room for: a sixth, or a second of one kind."""
    kept = list(range(len(shape)))
    for axis in (axis for axis, length in enumerate(shape) if length == 1):
        is_twin = axes[axis] != "?" and [axes[other] for other in kept].count(axes[axis]) > 1
        if is_twin or (len(kept) > 5 and axes[axis] == "?"):
            kept.remove(axis)
    return kept
