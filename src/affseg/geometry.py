"""Boxes (ROIs) in integer voxels, and frames that place voxels in the world. Axes are (z,) y, x."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

Shape = tuple[int, ...]
_T = TypeVar("_T")

_UNITS = (
    ("picometer", "pm", 1e-3),
    ("angstrom", "Å", 0.1),
    ("nanometer", "nm", 1.0),
    ("micrometer", "µm", 1e3),
    ("millimeter", "mm", 1e6),
    ("centimeter", "cm", 1e7),
    ("meter", "m", 1e9),
)
NANOMETERS = {name: length for name, _, length in _UNITS}
UNIT_SYMBOLS = {name: symbol for name, symbol, _ in _UNITS}


def unit_factor(source: str | None, target: str | None) -> float:
    """The factor that converts lengths between two units; 1 if either is unknown."""
    return NANOMETERS[source] / NANOMETERS[target] if source and target else 1.0


def format_shape(values: Iterable[float]) -> str:
    return " x ".join(f"{value:.10g}" for value in values)


def parse_slices(text: str) -> list[slice] | None:
    """The slices that text such as "0:10, 100:300, :" stands for; None if it is not of that form."""
    ranges = [re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", part) for part in text.strip("[]() ").split(",")]
    slices = [slice(*(int(end) if end else None for end in bounds.groups())) for bounds in ranges if bounds]
    return slices if all(ranges) else None


def with_z(values: Iterable[_T], ndim: int, z: _T) -> tuple[_T, ...]:
    """One value for each of `ndim` axes: `z` is put before (y, x) for a volume, and dropped from (z, y, x) for 2D."""
    return (z, *values)[-ndim:]


def nearest_offsets(ndim: int) -> tuple[Shape, ...]:
    """The step back by one voxel along each axis, in axis order."""
    return tuple(tuple(-(a == axis) for a in range(ndim)) for axis in range(ndim))


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


@dataclass(frozen=True, order=True)
class Box:
    """A region of interest: the voxels from `start` up to, but not including, `stop`."""

    start: Shape
    stop: Shape
    key_name = "Box"

    @classmethod
    def of_shape(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(int(n) for n in shape))

    @classmethod
    def at(cls, start: Iterable[int], shape: Iterable[int]) -> Box:
        corner = tuple(int(a) for a in start)
        return cls(corner, tuple(a + int(n) for a, n in zip(corner, shape, strict=True)))

    @classmethod
    def of_voxel(cls, voxel: Sequence[int]) -> Box:
        return cls.at(voxel, (1,) * len(voxel))

    @classmethod
    def around(cls, centre: Iterable[float], shape: Sequence[int]) -> Box:
        return cls.at((int(c) - n // 2 for c, n in zip(centre, shape, strict=True)), shape)

    @classmethod
    def of_slices(cls, slices: Sequence[slice], shape: Sequence[int]) -> Box:
        bounds = [part.indices(n) for part, n in zip(slices, shape, strict=True)]
        return cls(tuple(b[0] for b in bounds), tuple(b[1] for b in bounds))

    @property
    def shape(self) -> Shape:
        return tuple(max(b - a, 0) for a, b in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def centre(self) -> Shape:
        return tuple(a + n // 2 for a, n in zip(self.start, self.shape, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The slices that cut this box from an array that holds `outer`."""
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, outer.start, strict=True))

    def contains(self, voxel: Iterable[int]) -> bool:
        return all(a <= p < b for a, p, b in zip(self.start, voxel, self.stop, strict=True))

    def __and__(self, other: Box) -> Box:
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def __or__(self, other: Box) -> Box:
        """The smallest box that holds both."""
        return Box(tuple(map(min, self.start, other.start)), tuple(map(max, self.stop, other.stop)))

    def shift(self, by: Iterable[int]) -> Box:
        return Box.at((a + d for a, d in zip(self.start, by, strict=True)), self.shape)

    def grow(self, margin: Sequence[int] | int) -> Box:
        margin = (margin,) * len(self.start) if isinstance(margin, int) else margin
        return Box(
            tuple(a - m for a, m in zip(self.start, margin, strict=True)),
            tuple(b + m for b, m in zip(self.stop, margin, strict=True)),
        )

    def snap(self, grid: Sequence[int]) -> Box:
        """This box, grown until every face lies on a multiple of `grid`."""
        return Box(
            tuple(a // g * g for a, g in zip(self.start, grid, strict=True)),
            tuple(round_up(b, g) for b, g in zip(self.stop, grid, strict=True)),
        )

    def moved_into(self, outer: Box) -> Box:
        """This box, moved just inside `outer`, and centred on it along axes where it does not fit."""
        start = (
            min(max(a, low), high - n) if n <= high - low else low + (high - low - n) // 2
            for a, n, low, high in zip(self.start, self.shape, outer.start, outer.stop, strict=True)
        )
        return Box.at(start, self.shape)

    def inner_faces(self, outer: Box) -> list[tuple[int, int]]:
        """The axis and the index, 0 or -1, of each face of this box beyond which `outer` continues."""
        low = [(axis, 0) for axis, start in enumerate(self.start) if start > outer.start[axis]]
        return low + [(axis, -1) for axis, stop in enumerate(self.stop) if stop < outer.stop[axis]]

    def cells(self, grid: Sequence[int]) -> Iterator[Box]:
        """The whole cells that meet this box, in raster order, of a grid that starts at the origin."""
        if self.size:
            outer = self.snap(grid)
            for corner in itertools.product(*map(range, outer.start, outer.stop, grid)):
                yield Box.at(corner, grid)

    def tiles(self, grid: Sequence[int]) -> list[Box]:
        """This box, cut along the grid of `cells`."""
        return [cell & self for cell in self.cells(grid)]

    def split(self, largest: Sequence[int]) -> list[Box]:
        """This box, cut into as few parts of at most `largest` as can be, all of about one size."""
        even = [math.ceil(n / math.ceil(n / most)) for n, most in zip(self.shape, largest, strict=True)]
        return [part.shift(self.start) for part in Box.of_shape(self.shape).tiles(even)]


@dataclass(frozen=True)
class Frame:
    """Where voxels lie in the world: voxel `p` is at `offset + p * voxel_size`, in `unit`."""

    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    unit: str | None = None
    key_name = "Frame"

    @classmethod
    def plain(cls, ndim: int) -> Frame:
        return cls((1.0,) * ndim, (0.0,) * ndim)

    @property
    def calibrated(self) -> bool:
        return self != Frame.plain(len(self.voxel_size))

    def in_unit(self, unit: str | None) -> Frame:
        """This frame in another unit. If either unit is unknown, the numbers stay as they are."""
        factor = unit_factor(self.unit, unit)
        return Frame(tuple(v * factor for v in self.voxel_size), tuple(o * factor for o in self.offset), unit)

    def starting_at(self, voxel: Sequence[int]) -> Frame:
        """The frame of a crop whose first voxel is `voxel`."""
        offset = tuple(o + p * v for o, p, v in zip(self.offset, voxel, self.voxel_size, strict=True))
        return Frame(self.voxel_size, offset, self.unit)
