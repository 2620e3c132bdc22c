"""The curves of training: the loss above, and the score below."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QSizePolicy

from affseg.gui.controls.widgets import set_tooltip
from affseg.store.curves import CurvePoint, steps_of_label_changes

#: All can be read on a dark and on a light theme.
_TRAINING, _HELD_BACK, _GROUPING, _CHANGES, _AXIS = "#e8821e", "#2f9be8", "#3fae6a", "#b07cd8", "#8a8f98"
_MAX_POINTS = 400


class Curves:
    """The lines of one run, in the `colour` of that run or else in a colour each."""

    def __init__(self, losses: Any, scores: Any, colour: str | None = None) -> None:
        def dotted(plot: Any, usual: str, style: Any = Qt.PenStyle.SolidLine) -> Any:
            pen = pyqtgraph.mkPen(colour or usual, style=style)
            return plot.plot(pen=pen, symbol="o", symbolSize=5, symbolBrush=colour or usual, symbolPen=None)

        self.loss = losses.plot(pen=colour or _TRAINING)
        self.validation_loss = dotted(losses, _HELD_BACK, Qt.PenStyle.DashLine)
        self.score, self.grouping = dotted(scores, _HELD_BACK), dotted(scores, _GROUPING, Qt.PenStyle.DotLine)

    def draw(self, points: Sequence[CurvePoint], *, with_grouping: bool) -> None:
        shown = points[::-1][:: 1 + len(points) // _MAX_POINTS][::-1]
        self.loss.setData([p.step for p in shown], [p.loss for p in shown])
        validated = [p for p in points if math.isfinite(p.validation_loss)]
        self.validation_loss.setData([p.step for p in validated], [p.validation_loss for p in validated])
        scored = [p for p in points if p.is_scored]
        self.score.setData([p.step for p in scored], [100 * p.ap50 for p in scored])
        grouped = scored if with_grouping else []
        self.grouping.setData([p.step for p in grouped], [100 * 2 ** -max(p.voi, 0) for p in grouped])


class CurvePlot(pyqtgraph.GraphicsLayoutWidget):
    """One run with its marks, or several runs over one another."""

    #: The step under the mouse.
    clicked = Signal(float)

    def __init__(self) -> None:
        super().__init__()
        self.setBackground(None)
        self.setMinimumSize(100, 170)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.setStyleSheet("QGraphicsView { background: transparent; border: none; padding: 0; }")
        set_tooltip(
            self,
            "The loss is the network's error, and should fall; if it rises on the held-back labels, label more. The "
            "score is the share of held-back objects that are right (AP at IoU 0.5), and should rise. Where objects "
            "fill the image, so should the share of pixels that are grouped right (2 to the power of minus the VOI).",
        )
        self.ci.setContentsMargins(0, 0, 4, 0)
        self.ci.setSpacing(0)
        self._loss_key = self.addLabel(row=0, col=0, size="8pt", justify="right")
        self._losses = self._add_plot(1, "loss")
        self._score_key = self.addLabel(row=2, col=0, size="8pt", justify="right")
        self._scores = self._add_plot(3, "score, %")
        self._losses.getAxis("bottom").setStyle(showValues=False)
        self._scores.setLabel("bottom", "training step", color=_AXIS)
        self._scores.getAxis("left").setTicks([[(n, str(n)) for n in (0, 50, 100)]])
        self._scores.setYRange(0, 100, padding=0.08)
        self.ci.layout.setRowStretchFactor(1, 4)
        self.ci.layout.setRowStretchFactor(3, 5)
        self.label_changes = self._losses.plot(pen=pyqtgraph.mkPen(_CHANGES), connect="pairs")
        self._snapshots = self._losses.plot(pen=None, symbol="t1", symbolSize=7, symbolBrush=_AXIS, symbolPen=None)
        self.own = Curves(self._losses, self._scores)
        self.overlaid: list[Curves] = []
        self.scene().sigMouseClicked.connect(self._click)

    def draw(self, points: Sequence[CurvePoint], snapshots: Sequence[int], *, objects_fill: bool) -> None:
        """Show one run, with the steps of its `snapshots`."""
        self.own.draw(points, with_grouping=objects_fill)
        top, changes = self._fit([points]), steps_of_label_changes(points)
        self.label_changes.setData(np.repeat(changes, 2), [0.8 * top, top] * len(changes))
        self._snapshots.setData(snapshots, [0.04 * top] * len(snapshots))
        keys = {"— training": _TRAINING, "● held back": _HELD_BACK}
        keys |= {"| labels changed": _CHANGES} if changes else {"▲ snapshot": _AXIS}
        _set_key(self._loss_key, keys)
        keys = {"● objects right": _HELD_BACK} | ({"● pixels grouped right": _GROUPING} if objects_fill else {})
        is_scored = any(point.is_scored for point in points)
        _set_key(self._score_key, keys if is_scored else {"no score yet": _AXIS})

    def overlay(self, runs: Sequence[tuple[Sequence[CurvePoint], str]]) -> None:
        """Show the points of several runs, each in its colour."""
        self._losses.clear()
        self._scores.clear()
        self.overlaid = [Curves(self._losses, self._scores, colour) for _, colour in runs]
        for curves, (points, _) in zip(self.overlaid, runs, strict=True):
            curves.draw(points, with_grouping=False)
        self._fit([points for points, _ in runs])
        _set_key(self._loss_key, {"— training": _AXIS, "● held back": _AXIS})
        _set_key(self._score_key, {"● objects right, as scored at the time": _AXIS})

    def _add_plot(self, row: int, title: str) -> Any:
        plot = self.addPlot(row=row, col=0, enableMenu=False)
        plot.setMouseEnabled(False, False)
        plot.hideButtons()
        plot.setLabel("left", title, color=_AXIS)
        plot.getAxis("left").setWidth(44)
        for side in ("left", "bottom"):
            axis = plot.getAxis(side)
            axis.setPen(_AXIS)
            axis.setTextPen(_AXIS)
            axis.enableAutoSIPrefix(False)
            axis.setStyle(maxTextLevel=0, maxTickLevel=0)
        return plot

    def _fit(self, runs: Sequence[Sequence[CurvePoint]]) -> float:
        """Set the ranges of the axes, and return the top of the loss's."""
        # The loss of the first steps would flatten the rest.
        later = [point for points in runs for point in points[len(points) // 10 :]]
        losses = [loss for point in later for loss in (point.loss, point.validation_loss) if 0 < loss < math.inf]
        top = float(f"{1.2 * max(losses, default=1):.2g}")
        for plot in (self._losses, self._scores):
            plot.setXRange(0, max([100, *(point.step for point in later)]), padding=0.03)
        self._losses.setYRange(0, top, padding=0.08)
        self._losses.getAxis("left").setTicks([[(value, f"{value:g}") for value in (0, top)]])
        return top

    def _click(self, event: Any) -> None:
        self.clicked.emit(self._losses.getViewBox().mapSceneToView(event.scenePos()).x())


def _set_key(label: Any, colours: dict[str, str]) -> None:
    text = "&nbsp;&nbsp; ".join(f"<font color={colour}>{title}</font>" for title, colour in colours.items())
    if text != label.text:
        label.setText(text)
