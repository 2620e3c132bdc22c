"""The plot of one column by condition. It is the very drawing that the report holds."""

from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import tostring

from qtpy.QtCore import QRectF, Qt
from qtpy.QtGui import QPainter
from qtpy.QtSvg import QSvgRenderer
from qtpy.QtWidgets import QWidget

from affseg.analysis.report.by_condition import ConditionValues, plot_by_condition
from affseg.gui.controls.widgets import set_tooltip

#: In pixels. Below this height for each condition, the plot scrolls.
_MIN_ROW_HEIGHT = 16


class ConditionPlot(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.conditions: Sequence[ConditionValues] = ()
        self._svg = QSvgRenderer(self)
        set_tooltip(self, "A dot is an object, and a disc the mean of its picture. The bar is the mean of the discs.")

    def draw(self, conditions: Sequence[ConditionValues]) -> None:
        self.conditions = conditions
        if conditions:
            drawing = plot_by_condition(conditions, "")[0]
            drawing.set("font-family", self.font().family())
            self._svg.load(tostring(drawing))
        self.setMinimumHeight(_MIN_ROW_HEIGHT * len(conditions))
        self.update()

    def paintEvent(self, event: Any) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), Qt.GlobalColor.white)
            if self.conditions:
                place = QRectF(self.rect())
                place.setSize(self._svg.viewBoxF().size().scaled(place.size(), Qt.AspectRatioMode.KeepAspectRatio))
                place.moveCenter(QRectF(self.rect()).center())
                self._svg.render(painter, place)
