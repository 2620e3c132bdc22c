"""The histogram of one column. Its bars have the colours of their objects, so it is the legend too."""

import numpy as np
import pyqtgraph

from affseg.analysis.measuring.colouring import Bins
from affseg.gui.controls.widgets import set_tooltip

#: Both show on a dark and on a light theme.
_AXIS, _MARK = "#8a8f98", "#ff3d7f"
_LONGEST_NAME = 12


def colours_of(bins: Bins) -> list[str]:
    """A colour for each bin."""
    count = len(bins.counts)
    if bins.edges is None:
        return [pyqtgraph.intColor(n, hues=count, minHue=30, maxHue=390, sat=190).name() for n in range(count)]
    # The darkest end would be lost on a black background.
    scale = pyqtgraph.colormap.get("viridis")
    return [colour.name() for colour in scale.map(np.linspace(0.15, 1, count), mode="qcolor")]


class Histogram(pyqtgraph.PlotWidget):
    def __init__(self) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setStyleSheet("background: transparent; border: none; padding: 0;")
        self.setMouseEnabled(False, False)
        self.hideButtons()
        set_tooltip(self, "How many objects have each value. The end bars include the few that lie beyond them.")
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(_AXIS)
            self.getAxis(side).setTextPen(_AXIS)
        self.bins: Bins | None = None
        self._edges: np.ndarray = np.zeros(1)
        self._bars = pyqtgraph.BarGraphItem(x0=[0], x1=[1], height=[0], pen=pyqtgraph.mkPen(None))
        self._mark = pyqtgraph.InfiniteLine(pen=pyqtgraph.mkPen(_MARK, width=2))
        self.addItem(self._bars)
        self.addItem(self._mark, ignoreBounds=True)
        self.draw(None)

    def draw(self, bins: Bins | None) -> None:
        self.bins = bins if bins and bins.counts.any() else None
        self._bars.setVisible(self.bins is not None)
        self._mark.hide()
        if not (bins := self.bins):
            return
        self._edges = edges = np.arange(len(bins.counts) + 1) - 0.5 if bins.edges is None else bins.edges
        gap = 0.06 * (edges[1] - edges[0])
        self._bars.setOpts(x0=edges[:-1] + gap, x1=edges[1:] - gap, height=bins.counts, brushes=colours_of(bins))
        names = [(place, name[:_LONGEST_NAME]) for place, name in enumerate(bins.names)]
        self.getAxis("bottom").setTicks([names] if names else None)
        top = int(bins.counts.max())
        self.getAxis("left").setTicks([[(count, f"{count:,}") for count in (0, top // 2, top)]])
        self.setRange(xRange=edges[[0, -1]], yRange=(0, top), padding=0.05)

    def mark(self, row: int | None) -> None:
        """Draw a line through the bar that holds a row."""
        number = 0 if row is None or self.bins is None else int(self.bins.number[row])
        self._mark.setVisible(number > 0)
        if number:
            self._mark.setPos(self._edges[number - 1 : number + 1].mean())
