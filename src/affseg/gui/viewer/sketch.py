"""What follows the mouse: the brush, and the stroke, box or circle that is being dragged.

Qt draws these over the canvas. In a layer, each move of the mouse would have napari redraw the image and the layer
list, which delays the stroke and all but stops training.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from qtpy.QtCore import QEvent, QLineF, QPointF, QRect, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

#: A white line on a wider dark one shows on any image. The widths are in screen pixels.
_PENS = ((QColor(0, 0, 0, 140), 4), (QColor("white"), 2))
_MARGIN = 4


def canvas_of(viewer: Any) -> Any:
    """The OpenGL widget that shows the layers. There is no public way to it, so in a later napari this may be None."""
    try:
        return viewer.window._qt_viewer.canvas.native
    except AttributeError:
        return None


class Sketch(QWidget):
    """A clear sheet on the `canvas`, through which the mouse passes. Points are in the canvas's screen pixels."""

    mouse_left = Signal()

    def __init__(self, canvas: QWidget | None) -> None:
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.lines = QPainterPath()
        if canvas is not None:
            canvas.installEventFilter(self)

    def draw(self, lines: QPainterPath) -> None:
        """Show `lines` in the place of the earlier ones."""
        if canvas := self.parentWidget():
            self.setGeometry(canvas.rect())
            self.show()
        self.update(_area(self.lines).united(_area(lines)))
        self.lines = lines

    def clear(self) -> None:
        if not self.lines.isEmpty():
            self.draw(QPainterPath())

    def focus_canvas(self) -> None:
        if canvas := self.parentWidget():
            canvas.setFocus()

    def dismiss(self) -> None:
        """Leave the canvas, which outlives the panel."""
        # A window that has closed has deleted both.
        with contextlib.suppress(RuntimeError):
            self.hide()
            self.deleteLater()

    def eventFilter(self, canvas: Any, event: Any) -> bool:
        if event.type() == QEvent.Type.Leave:
            self.mouse_left.emit()
        return False

    def paintEvent(self, event: Any) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for colour, width in _PENS:
                pen = QPen(colour, width, cap=Qt.PenCapStyle.RoundCap, join=Qt.PenJoinStyle.RoundJoin)
                painter.strokePath(self.lines, pen)


def stroke_lines(trail: Sequence[QPointF], radius: float) -> QPainterPath:
    """The `trail` of the mouse, with the brush at its end."""
    lines = QPainterPath()
    lines.addPolygon(QPolygonF(trail))
    lines.addEllipse(trail[-1], radius, radius)
    return lines


def box_lines(start: QPointF, stop: QPointF) -> QPainterPath:
    lines = QPainterPath()
    lines.addRect(QRectF(start, stop).normalized())
    return lines


def circle_lines(start: QPointF, stop: QPointF) -> QPainterPath:
    """The circle whose diameter runs between two points."""
    diameter = QLineF(start, stop)
    lines = QPainterPath()
    lines.addEllipse(diameter.center(), diameter.length() / 2, diameter.length() / 2)
    return lines


def _area(lines: QPainterPath) -> QRect:
    if lines.isEmpty():
        return QRect()
    return lines.controlPointRect().toAlignedRect().adjusted(-_MARGIN, -_MARGIN, _MARGIN, _MARGIN)
