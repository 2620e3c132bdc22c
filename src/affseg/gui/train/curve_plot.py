"""The curves of training."""

import math
from collections.abc import Sequence

import pyqtgraph
from qtpy.QtWidgets import QSizePolicy

from affseg.gui.controls.widgets import PICTURE_HEIGHT, set_tooltip
from affseg.store.curves import CurvePoint

_LOSS, _SCORE, _AXIS = "#f28e2b", "#3fa9f5", "#8a8f98"


class CurvePlot(pyqtgraph.PlotWidget):
    """The loss and the score over the steps, on one scale."""

    def __init__(self) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setFixedHeight(PICTURE_HEIGHT)
        self.setMinimumWidth(100)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setStyleSheet("background: transparent; border: none; padding: 0;")
        self.setMouseEnabled(False, False)
        self.hideButtons()
        set_tooltip(
            self,
            "Over the training steps. Orange: the loss, which should fall. Blue: on held-back labels, the share of "
            "objects that are right (AP), or where objects fill the image the error (VOI), which should fall.",
        )
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(_AXIS)
            self.getAxis(side).setTextPen(_AXIS)
        self.getAxis("left").setWidth(18)
        self.getAxis("bottom").setStyle(maxTextLevel=0, maxTickLevel=0)
        self.loss = self.plot(pen=_LOSS)
        self.score = self.plot(pen=_SCORE, symbol="o", symbolSize=4, symbolBrush=_SCORE, symbolPen=None)
        self._key = pyqtgraph.LabelItem(parent=self.getViewBox(), size="8pt")
        self._key.anchor((1, 0), (1, 0), offset=(0, -6))
        self.draw([], objects_fill=False)

    def draw(self, points: Sequence[CurvePoint], *, objects_fill: bool) -> None:
        thinned = points[:: 1 + len(points) // 400]
        self.loss.setData([p.step for p in thinned], [p.loss for p in thinned])
        scored = [p for p in points if not math.isnan(p.voi)]
        self.score.setData([p.step for p in scored], [p.voi if objects_fill else p.ap50 for p in scored])
        # The loss of the first steps would flatten the rest.
        top = 1.15 * max([1, *(p.loss for p in thinned[len(thinned) // 10 :] if math.isfinite(p.loss))])
        self.setRange(xRange=(0, max([100, *(p.step for p in points[-1:])])), yRange=(0, top), padding=0.02)
        self.getAxis("left").setTicks([[(n, str(n)) for n in range(0, math.ceil(top), math.ceil(top / 3))]])
        metric = "error" if objects_fill else "score"
        self._key.setText(f"<font color={_LOSS}>loss</font> <font color={_SCORE}>{metric}</font>")
