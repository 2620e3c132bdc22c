"""The plot of one column by condition. It is the very drawing that the report holds."""

from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import tostring

from qtpy.QtCore import QEvent, QRectF, Qt
from qtpy.QtGui import QPainter
from qtpy.QtSvg import QSvgRenderer
from qtpy.QtWidgets import QScrollArea, QWidget

from affseg.analysis.report.by_condition import ConditionValues, plot_by_condition
from affseg.gui.controls.widgets import scrolling, set_tooltip

#: From the pixels of the drawing to those of the screen.
_SCALE = 1.15


class ConditionPlot(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.conditions: Sequence[ConditionValues] = ()
        self._svg = QSvgRenderer(self)
        set_tooltip(self, "A dot is an object, and a disc the mean of its picture. The bar is the mean of the discs.")

    def draw(self, conditions: Sequence[ConditionValues]) -> None:
        self.conditions = conditions
        if conditions:
            room = self.parentWidget().height() / _SCALE
            drawing = plot_by_condition(conditions, "", int(room))[0]
            drawing.set("font-family", self.font().family())
            self._svg.load(tostring(drawing))
        # With many conditions it is taller than its place, and scrolls.
        self.setMinimumHeight(int(_SCALE * self._svg.viewBoxF().height()) if conditions else 0)
        self.update()

    def eventFilter(self, watched: Any, event: Any) -> bool:
        if event.type() == QEvent.Type.Resize:
            self.draw(self.conditions)
        return False

    def in_scroll_area(self) -> QScrollArea:
        """The area to show it in, whose height it fills."""
        area = scrolling(self)
        area.viewport().installEventFilter(self)
        return area

    def paintEvent(self, event: Any) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), Qt.GlobalColor.white)
            if self.conditions:
                place = QRectF(self.rect())
                place.setSize(self._svg.viewBoxF().size().scaled(place.size(), Qt.AspectRatioMode.KeepAspectRatio))
                place.moveCenter(QRectF(self.rect()).center())
                self._svg.render(painter, place)
