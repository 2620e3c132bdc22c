"""Clicks and boxes in a plane, and the channels in which the outlining network reads them.

Positions are (y, x) from the plane's corner, so pixel `p` spans `p` to `p + 1`, and has its centre at `p + 0.5`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from affseg.geometry import Shape

#: Three of the picture; then the clicks inside, those outside, the box, the previous section, and what is taken.
INPUT_CHANNELS = 8

#: In pixels. A click's mark is a peak that shows its place, on a slope that shows the distance from it.
_PEAK_WIDTH, _SLOPE_WIDTH = 2.0, 16.0
_STRETCH_PERCENTILES = (0.5, 99.7)
#: Of the whole picture's range of intensities. A window is stretched no further, so that noise stays noise.
_MIN_SPAN = 0.12


def _no_points() -> np.ndarray:
    return np.empty((0, 2))


@dataclass(frozen=True)
class PlanePrompt:
    """Clicks `inside` and `outside` one object, each (clicks, 2), and the two corners of a `box`, (2, 2)."""

    inside: np.ndarray = field(default_factory=_no_points)
    outside: np.ndarray = field(default_factory=_no_points)
    box: np.ndarray | None = None

    def transformed(self, origin: ArrayLike, zoom: ArrayLike) -> PlanePrompt:
        """The prompt in a window that starts at `origin`, and has `zoom` pixels for each of the plane's."""
        box = None if self.box is None else (self.box - origin) * zoom
        return PlanePrompt((self.inside - origin) * zoom, (self.outside - origin) * zoom, box)

    @property
    def extent(self) -> np.ndarray:
        """The two corners, (2, 2), around the box and the clicks inside."""
        points = self.inside if self.box is None else np.concatenate([self.inside, self.box])
        return np.array([points.min(0), points.max(0)])


def network_input(
    raw: np.ndarray, prompt: PlanePrompt, taken: np.ndarray, previous: np.ndarray | None = None
) -> np.ndarray:
    """The outlining network's input for one window: float32 (INPUT_CHANNELS, y, x).

    `raw` is (3, y, x), scaled as for any network. `taken`, (y, x), is 1 in other objects and beyond the picture.
    `previous`, (y, x), is 1 in the object's section of the neighbouring plane.
    """
    channels = np.zeros((INPUT_CHANNELS, *taken.shape), np.float32)
    channels[:3] = stretched(raw)
    channels[3] = _click_marks(prompt.inside, taken.shape)
    channels[4] = _click_marks(prompt.outside, taken.shape)
    if prompt.box is not None:
        channels[5] = _box_mark(prompt.box, taken.shape)
    if previous is not None:
        channels[6] = previous
    channels[7] = taken
    return channels


def stretched(raw: np.ndarray) -> np.ndarray:
    """`raw`, (channels, y, x), stretched to about 0-1, so that a dim object shows as well as a bright one."""
    black, white = np.percentile(raw[:, ::2, ::2], _STRETCH_PERCENTILES).astype(np.float32)
    return (raw - black) / max(white - black, _MIN_SPAN)


def _click_marks(clicks: np.ndarray, shape: Shape) -> np.ndarray | float:
    if not len(clicks):
        return 0
    y, x = (np.arange(n, dtype=np.float32) + 0.5 for n in shape)
    rows, columns = clicks.astype(np.float32).T[:, :, None, None]
    distance = np.sqrt(((y[:, None] - rows) ** 2 + (x - columns) ** 2).min(0))
    return np.exp(-0.5 * (distance / _PEAK_WIDTH) ** 2) + np.exp(-distance / _SLOPE_WIDTH)


def _box_mark(box: np.ndarray, shape: Shape) -> np.ndarray:
    """0 outside the box, rising from 0.5 in its corners to 1.5 at its centre."""
    covered, radii = [], []
    for length, start, stop in zip(shape, *box, strict=True):
        edges = np.arange(length)
        covered.append(np.clip(np.minimum(edges + 1, stop) - np.maximum(edges, start), 0, 1))
        radii.append((2 * edges + 1 - start - stop) / max(stop - start, 1))
    return np.outer(*covered) * (1.5 - 0.5 * np.add.outer(radii[0] ** 2, radii[1] ** 2))
