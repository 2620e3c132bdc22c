"""Drawings of what the settings do: the U-Net, how far it sees on the user's image, and the augmentation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPalette, QPen
from qtpy.QtWidgets import QSizePolicy, QWidget

from affseg.geometry import format_shape
from affseg.gui.controls.widgets import set_tooltip
from affseg.gui.train.channels import describe_offset
from affseg.gui.train.colours import OFFSET_COLOUR, as_image, draw_arrow, raw_colours
from affseg.network.outputs import declare_outputs
from affseg.pipelines.datatypes import LabelledPlane, TrainingPlan
from affseg.settings import layout
from affseg.text import counted

_LEVEL, _LINK, _FIELD, _PATCH = "#35618f", "#8a8f98", "#e0a800", "#2f9be8"
_CENTRED = int(Qt.AlignmentFlag.AlignCenter)
_WRAPPED = int(Qt.AlignmentFlag.AlignHCenter | Qt.AlignmentFlag.AlignTop | Qt.TextFlag.TextWordWrap)


class PlanDrawing(QWidget):
    """A drawing of a `TrainingPlan`, which is blank until there is one."""

    explanation = ""

    def __init__(self) -> None:
        super().__init__()
        self.plan: TrainingPlan | None = None
        self.setMinimumSize(380, 170)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        set_tooltip(self, self.explanation)

    def show_plan(self, plan: TrainingPlan | None) -> None:
        self.plan = plan
        self.update()

    def paintEvent(self, event: Any) -> None:
        if self.plan:
            painter = QPainter(self)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            self._draw(painter, self.plan)
            painter.end()

    def _draw(self, painter: QPainter, plan: TrainingPlan) -> None:
        raise NotImplementedError

    def _write(self, painter: QPainter, box: QRectF, text: str, colour: str = "", flags: int = _CENTRED) -> None:
        painter.setPen(QColor(colour) if colour else self.palette().color(QPalette.ColorRole.WindowText))
        painter.drawText(box, flags, text)


class NetworkDrawing(PlanDrawing):
    explanation = (
        "A patch goes down the left side, where it shrinks and the network sees ever further, and up the right side, "
        "where the details come back along the dashed lines. Each box is a level, with its number of feature maps."
    )

    def _draw(self, painter: QPainter, plan: TrainingPlan) -> None:
        network, line = plan.settings.network, self.fontMetrics().height()
        widths, depth, middle = layout.widths(network), network.depth, self.width() / 2
        down = min((self.height() - 3 * line) / depth, 3.0 * line)
        box_width, box_height = 5.0 * line, min(down - 6, 1.5 * line)
        outermost = middle - box_width / 2 - line

        def box(level: int, side: int) -> QRectF:
            x = middle + side * outermost * (1 - level / (depth - 1) if depth > 1 else 0) ** 0.6
            return QRectF(x - box_width / 2, 3 * line + level * down, box_width, box_height)

        outputs = declare_outputs(plan.settings, plan.channels).trained()
        made = ", ".join(f"{len(o.channel_names)}\xa0{o.name}" if len(o.channel_names) > 1 else o.name for o in outputs)
        given = f"In: {format_shape(plan.settings.training.patch)} px\n{counted(plan.channels, 'channel')}"
        wrapped = Qt.TextFlag.TextWordWrap
        self._write(painter, QRectF(line, 0, middle, 2 * line), given, flags=int(Qt.AlignmentFlag.AlignLeft))
        right = QRectF(middle - 3 * line, 0, middle + 2 * line, 2 * line)
        self._write(painter, right, f"Out: {made}", flags=int(Qt.AlignmentFlag.AlignRight | wrapped))
        above = QPointF(0, line - 2)
        first, last = (QPointF(box(0, side).center().x() + 6 * side, box(0, side).top()) for side in (-1, 1))
        draw_arrow(painter, first - above, first, QColor(_LINK))
        draw_arrow(painter, last, last - above, QColor(_LINK))
        size = np.array(plan.settings.training.patch)
        for level, factors in enumerate((network.stem, *network.pooling)):
            size //= factors
            left, right = box(level, -1), box(level, 1)
            if level < depth - 1:
                self._link(painter, left, right, box(level + 1, -1), box(level + 1, 1), format_shape(size))
            else:
                self._write(
                    painter, right.translated(box_width + line, 0).adjusted(-line, 0, line, 0), format_shape(size)
                )
            for each in (left, right):
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(QColor(_LEVEL))
                painter.drawRoundedRect(each, 4, 4)
                self._write(painter, each, f"{widths[level]} maps", "white")

    def _link(self, painter: QPainter, left: QRectF, right: QRectF, lower: QRectF, other: QRectF, size: str) -> None:
        """The skip connection of a level, with the level's size on it, and the arrows to and from the next."""
        y, gap = left.center().y(), self.fontMetrics().horizontalAdvance(size) / 2 + 4
        painter.setPen(QPen(QColor(_LINK), 1, Qt.PenStyle.DashLine))
        painter.drawLine(QPointF(left.right(), y), QPointF(self.width() / 2 - gap, y))
        painter.drawLine(QPointF(self.width() / 2 + gap, y), QPointF(right.left(), y))
        self._write(painter, left | right, size)
        inset = QPointF(lower.width() / 4, 0)
        draw_arrow(painter, QPointF(left.center().x(), left.bottom()), lower.topLeft() + inset, QColor(_LINK))
        draw_arrow(painter, other.topRight() - inset, QPointF(right.center().x(), right.bottom()), QColor(_LINK))


class ReachDrawing(PlanDrawing):
    explanation = (
        "On your image. The answer for the pixel in the middle can depend on all of the field of view, which should "
        "hold a whole object. A patch is one training example. Along each arrow, the network learns whether two "
        "pixels lie in one object."
    )

    def _draw(self, painter: QPainter, plan: TrainingPlan) -> None:
        settings, line, half = plan.settings, self.fontMetrics().height(), self.width() / 2
        side = min(half - 8, self.height() - 3 * line)
        left, right = (QRectF(x + (half - side) / 2, 0, side, side) for x in (0, half))
        seen, patch = layout.field_of_view(settings.network), settings.training.patch
        zoom = _draw_plane(painter, left, plan.surroundings, 1.1 * max(*seen[-2:], *patch[-2:]))
        for row, (title, shape, colour) in enumerate((("Field of view", seen, _FIELD), ("Patch", patch, _PATCH))):
            corner = QPointF(shape[-1], shape[-2]) * zoom / 2
            painter.setPen(QPen(QColor(colour), 2))
            painter.drawRect(QRectF(left.center() - corner, left.center() + corner))
            unit = " px" if len(shape) == 2 else ""
            caption = QRectF(0, side + row * line, half, line)
            self._write(painter, caption, f"{title} {format_shape(shape)}{unit}", colour)

        longest = max(abs(n) for offset in settings.offsets for n in offset[-2:])
        zoom = _draw_plane(painter, right, plan.surroundings, max(3 * longest, 24) // 2 * 2 + 1)
        for *_, down, across in settings.offsets:
            draw_arrow(
                painter, right.center(), right.center() + QPointF(across, down) * zoom, QColor(OFFSET_COLOUR), 2.5
            )
        caption = QRectF(half, side, half, 3 * line)
        self._write(painter, caption, _describe_offsets(settings.offsets), OFFSET_COLOUR, _WRAPPED)


class AugmentationDrawing(PlanDrawing):
    explanation = "One patch of your data, and eight of the endless ways in which the network may see it."

    def _draw(self, painter: QPainter, plan: TrainingPlan) -> None:
        line = self.fontMetrics().height()
        side = min(self.width(), self.height() - line) / 3
        left = (self.width() - 3 * side) / 2
        self._write(painter, QRectF(left, 0, side, line), "Original", _PATCH)
        self._write(painter, QRectF(left + side, 0, 2 * side, line), "The same patch, augmented")
        for number, plane in enumerate((plan.patch, *plan.augmented)):
            row, column = divmod(number, 3)
            frame = QRectF(left + column * side, line + row * side, side, side).adjusted(2, 2, -2, -2)
            _draw_plane(painter, frame, plane, max(plane.codes.shape), outlines=True)
            if not number:
                painter.setPen(QPen(QColor(_PATCH), 3))
                painter.drawRect(frame)


def _draw_plane(
    painter: QPainter, frame: QRectF, plane: LabelledPlane, pixels: float, *, outlines: bool = False
) -> float:
    """Fill a square `frame` with so many `pixels` across the middle of the `plane`. Returns the zoom."""
    zoom = frame.width() / pixels
    rows, columns = plane.codes.shape
    image = as_image(raw_colours(plane.raw, plane.codes if outlines else None))
    corner = frame.center() - QPointF(math.ceil(columns / 2) - 0.5, math.ceil(rows / 2) - 0.5) * zoom
    painter.save()
    painter.setClipRect(frame)
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, zoom < 3)
    painter.drawImage(QRectF(corner.x(), corner.y(), columns * zoom, rows * zoom), image)
    painter.restore()
    return zoom


def _describe_offsets(offsets: Sequence[tuple[int, ...]]) -> str:
    """Such as "Offsets of 1, 3, 9 px, and 1 plane back"."""
    lengths = sorted({round(math.hypot(*offset[-2:])) for offset in offsets if not any(offset[:-2])})
    across = [describe_offset(offset) for offset in offsets if any(offset[:-2])]
    return "; ".join([f"Offsets of {', '.join(map(str, lengths))} px", *across])
