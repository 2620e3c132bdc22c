"""The channels of a network's outputs as the user picks them: by a plain title, and for an offset with its arrow."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from qtpy.QtCore import QPointF, Qt
from qtpy.QtGui import QColor, QIcon, QPainter, QPixmap

from affseg.geometry import Shape
from affseg.gui.controls.widgets import ComboBox
from affseg.gui.train.colours import OFFSET_COLOUR, draw_arrow
from affseg.text import counted

_DIRECTIONS = {"z": ("back", "on"), "y": ("up", "down"), "x": ("left", "right")}
_ICON_SIDE = 32


@dataclass(frozen=True)
class Channel:
    """The channels of an `output` that are shown together: one, or several as colours."""

    title: str
    output: str
    indices: tuple[int, ...]
    #: One for each index, if these are affinities.
    offsets: tuple[Shape, ...] = ()


def describe_offset(offset: Shape) -> str:
    """Such as "9 px up" or "1 plane back, 3 px left"."""
    parts = []
    for axis, steps in zip("zyx"[-len(offset) :], offset, strict=True):
        if steps:
            length = counted(abs(steps), "plane") if axis == "z" else f"{abs(steps)} px"
            parts.append(f"{length} {_DIRECTIONS[axis][steps > 0]}")
    return ", ".join(parts)


def channels_of(outputs: Mapping[str, Sequence[str]], offsets: Sequence[Shape]) -> Iterator[Channel]:
    """All that can be shown of `outputs`, which gives the names of each one's channels."""
    for output, names in outputs.items():
        if output != "affinities":
            yield from (Channel(name[:1].upper() + name[1:], output, (n,)) for n, name in enumerate(names))
            continue
        nearest = tuple(n for n, offset in enumerate(offsets) if sum(map(abs, offset)) == 1)[:3]
        if len(nearest) > 1:
            yield Channel("Nearest affinities", output, nearest, tuple(offsets[n] for n in nearest))
        for n, offset in enumerate(offsets):
            yield Channel(f"Affinity {describe_offset(offset)}", output, (n,), (offset,))


class ChannelChoice(ComboBox):
    """A list of channels, which may start with an entry `nothing` whose value is None."""

    def __init__(self, tooltip: str, nothing: str = "") -> None:
        self._nothing = {nothing: None} if nothing else {}
        self._offered: list[Channel] = []
        super().__init__(tooltip, dict(self._nothing))
        self.setMaxVisibleItems(24)
        self.view().setMinimumWidth(220)

    def offer_channels(self, channels: Sequence[Channel]) -> None:
        """Replace the channels without a signal. An open list stays as it is unless they differ."""
        if list(channels) != self._offered:
            self._offered = list(channels)
            self.offer(self._nothing | {channel.title: channel for channel in channels})
            for index, channel in enumerate(channels, len(self._nothing)):
                self.setItemIcon(index, _arrow_icon(channel.offsets))


def _arrow_icon(offsets: Sequence[Shape]) -> QIcon:
    """An arrow for each offset, longer for a long one. One across planes points away at a slant."""
    pixmap = QPixmap(_ICON_SIDE, _ICON_SIDE)
    pixmap.fill(Qt.GlobalColor.transparent)
    painter = QPainter(pixmap)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    middle = QPointF(_ICON_SIDE / 2, _ICON_SIDE / 2)
    for *across, y, x in offsets:
        z = sum(across)
        direction = QPointF(x - z, y + z)
        direction /= math.hypot(direction.x(), direction.y()) or 1
        length = min(20 + 3 * math.log2(math.hypot(z, y, x)), _ICON_SIDE - 3)
        start = middle - direction * length / 2 if len(offsets) == 1 else middle * 1.4
        draw_arrow(painter, start, start + direction * length, QColor(OFFSET_COLOUR), width=3.5)
    painter.end()
    return QIcon(pixmap)
