"""Covering a box of an image with inputs of the sizes that another program's network takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from affseg.geometry import round_up
from affseg.store.limits import MAX_AXIS_LENGTH

#: A network of one size does not say how much it pools. Few pool more than this.
_USUAL_POOLING = 16


@dataclass(frozen=True)
class TileSpan:
    """Along one axis of the image: the voxels that go in, which may pass its ends, and those whose output is used."""

    input: range
    output: range


@dataclass(frozen=True)
class AxisTiling:
    """The valid sizes of one spatial axis of the input: `least` plus any number of steps; a `step` of 0 fixes it.

    At each end the output is shorter by `shrink`, and has a further `halo` that is not to be relied on.
    """

    least: int
    step: int
    halo: int = 0
    shrink: int = 0
    key_name = "Side"

    def __post_init__(self) -> None:
        if self.least < 1 or min(self.step, self.halo) < 0 or (not self.step and self.least <= 2 * self.margin):
            raise ValueError("its sizes and its halo leave nothing to predict")
        if max(self.least, self.step, self.margin) > MAX_AXIS_LENGTH:
            raise ValueError("its sizes are too large")

    @property
    def margin(self) -> int:
        return self.halo + self.shrink

    @property
    def grid(self) -> int:
        """Inputs start on multiples of this, so that the network pools the same voxels in each."""
        grid = self.step or math.gcd(self.least, _USUAL_POOLING)
        while not self.step and 2 * grid > self.least - 2 * self.margin + 1:
            grid //= 2
        return grid

    def fixed_at(self, size: int) -> "AxisTiling":
        return replace(self, least=size, step=0)

    def valid_size(self, wanted: int) -> int:
        """The smallest size that holds `wanted` voxels; if there is only one size, that one."""
        return self.least + (round_up(max(wanted - self.least, 0), self.step) if self.step else 0)

    def largest_size(self, preferred: int) -> int:
        """About the `preferred` size, or more if that would spend most of the work on margins."""
        return self.valid_size(max(preferred, 3 * self.margin + self.step))

    def spans(self, wanted: range, length: int, preferred: int) -> Iterator[TileSpan]:
        """The tiles that cover the `wanted` part of an axis of that `length`.

        All lie within the one input that would hold the whole axis, so with an honest halo they give what that would.
        """
        whole = self.least + round_up(max(length + 2 * self.shrink - self.least, 0), self.grid)
        start = wanted.start
        while start < wanted.stop:
            # The first voxel of the output, which lies `shrink` after that of the input.
            first = max(start - self.halo, 0) // self.grid * self.grid
            needed = wanted.stop + self.halo + 2 * self.shrink - first
            size = min(self.valid_size(needed), self.largest_size(preferred), whole)
            first = min(first, whole - size)
            reliable = first + size - 2 * self.shrink - (self.halo if first + size < whole else 0)
            stop = min(wanted.stop, reliable)
            yield TileSpan(range(first - self.shrink, first - self.shrink + size), range(start, stop))
            start = stop
