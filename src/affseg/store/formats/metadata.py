"""An array's axes and calibration, as its file states them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from affseg.geometry import NANOMETERS
from affseg.store.axes import is_complete, parse_unit
from affseg.store.image import StoredArray
from affseg.store.lazy import Squeezed


@dataclass(frozen=True)
class ArrayMetadata:
    """Axes and calibration in array order. Lists cover all axes or the spatial ones; an unnamed axis is "?"."""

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
        needed = _needed_axes(array.shape, axes or "?" * ndim)
        if len(needed) < ndim:
            levels = [Squeezed(level, needed) for level in others.pop("coarser_levels", ())]
            return self._along(needed, ndim).attach(Squeezed(array, needed), name, coarser_levels=levels, **others)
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

    def _along(self, needed: Sequence[int], ndim: int) -> "ArrayMetadata":
        def pick(values: Any) -> Any:
            return [values[axis] for axis in needed] if values and len(values) == ndim else values

        axes = self.axes and "".join(pick(self.axes))
        return replace(self, axes=axes, size=pick(self.size), offset=pick(self.offset), units=pick(self.units))


def _needed_axes(shape: Sequence[int], axes: str) -> list[int]:
    """All axes but those of length 1 that an image has no room for: a sixth, or a second of one kind."""
    needed = list(range(len(shape)))
    for axis in (axis for axis, length in enumerate(shape) if length == 1):
        is_twin = axes[axis] != "?" and [axes[other] for other in needed].count(axes[axis]) > 1
        if is_twin or (len(needed) > 5 and axes[axis] == "?"):
            needed.remove(axis)
    return needed
