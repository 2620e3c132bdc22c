"""The inspector's six pictures of a snapshot, and the grid that shows them with one pan, zoom and cursor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
from qtpy.QtCore import QEvent, QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QBrush, QColor, QImage, QPainter, QPalette, QPen, QTransform
from qtpy.QtWidgets import QSizePolicy, QToolTip, QWidget

from affseg.geometry import Shape
from affseg.gui.train.channels import Channel
from affseg.gui.train.colours import (
    DIVERGING,
    GREYS,
    HEAT,
    OFFSET_COLOUR,
    ColourScale,
    as_image,
    draw_arrow,
    edge_colours,
    raw_colours,
)
from affseg.store.snapshots import Snapshot

_EXPLANATIONS = {
    "Image": "What the network is given, after its brightness has been normalised. Your labels are outlined.",
    "Target": "What your labels say that the network should answer. For an affinity, bright means that a pixel and "
    "its neighbour at the arrow lie in one object. Hatched pixels are unknown, and teach nothing.",
    "Prediction": "What the network answered at this step.",
    "Difference": "Prediction minus target. Red is too high, which for affinities merges objects or invents them. "
    "Blue is too low, which splits objects or loses them.",
    "Weights": "How much each pixel counts in the loss. Hatched pixels do not count.",
    "Gradient": "Where the loss pushes this output: down where it is red, and up where it is blue.",
}
_UNKNOWN, _HATCHING, _CURSOR, _MARK = "#3d5470", "#7f9cbf", "#00d0ff", "#00e070"
_BETWEEN_PATCHES = (128, 128, 128, 255)
#: In pixels of the screen, and of the picture.
_GAP, _PATCH_GAP = 12, 2
_BAR_WIDTH, _MAX_ZOOM = 28, 24


@dataclass(frozen=True)
class Panel:
    """`values` is (channels, y, x), NaN where unknown, and None if the snapshot does not have them."""

    title: str
    values: np.ndarray | None
    image: QImage | None = None
    scale: ColourScale | None = None

    def describe(self, pixel: Shape) -> str:
        """The values at a pixel, (y, x)."""
        if self.values is None:
            return ""
        values = self.values[:3, pixel[0], pixel[1]]
        if np.isnan(values).all():
            return "unknown"
        if self.title == "Gradient":
            return f"{strongest(values):.1e}"
        return " ".join("?" if math.isnan(value) else f"{value:.2f}" for value in values)


def maps_of(snapshot: Snapshot, channel: Channel) -> dict[str, np.ndarray | None]:
    """By title, float32 (channels, patches, *space), which is NaN wherever the target is unknown."""
    output = snapshot.outputs[channel.output]
    prediction, target, weights, gradient = (
        None if values is None else values[:, channel.indices].swapaxes(0, 1).astype(np.float32)
        for values in (output.prediction, output.target, output.weights, output.gradient)
    )
    if target is not None and weights is not None:
        target[weights == 0] = np.nan
        weights[weights == 0] = np.nan
    difference = None if target is None or prediction is None else prediction - target
    raw = snapshot.raw.swapaxes(0, 1).astype(np.float32)
    return dict(zip(_EXPLANATIONS, (raw, target, prediction, difference, weights, gradient), strict=True))


def strongest(values: np.ndarray) -> np.ndarray:
    """Along the first axis, the value that is furthest from 0. NaN only where all are."""
    furthest = np.nan_to_num(np.abs(values), nan=-1).argmax(0)
    return np.take_along_axis(values, furthest[None], 0)[0]


def panels_of(snapshot: Snapshot, channel: Channel, plane: int, *, outlines: bool) -> list[Panel]:
    """The pictures of one `plane` of a snapshot. The patches of a batch lie side by side in each."""
    in_plane = (..., plane, slice(None), slice(None)) if snapshot.raw.ndim == 5 else ...
    codes = snapshot.labels[:, 0][in_plane] if outlines and snapshot.labels is not None else None
    panels = []
    for title, whole in maps_of(snapshot, channel).items():
        if whole is None:
            panels.append(Panel(title, None))
            continue
        values, scale = whole[in_plane], _scale_of(title, whole)
        if scale:
            rgba = scale(strongest(values))
        else:
            rgba = raw_colours(values, codes) if title == "Image" else edge_colours(values)
        tiled = np.moveaxis(_tiled(np.moveaxis(values, 0, -1), np.nan), -1, 0)
        panels.append(Panel(title, tiled, as_image(_tiled(rgba, _BETWEEN_PATCHES)), scale))
    return panels


def _scale_of(title: str, values: np.ndarray) -> ColourScale | None:
    """The scale of a map, which holds for all its planes. None for one whose channels are shown as colours."""
    known = np.abs(values[np.isfinite(values) & (values != 0)])
    match title:
        case "Target" | "Prediction" if len(values) == 1:
            return ColourScale(GREYS, 0, 1)
        case "Difference":
            return ColourScale(DIVERGING, -1, 1)
        case "Weights":
            return ColourScale(HEAT, 0, float(known.max(initial=1)))
        case "Gradient":
            limit = float(np.percentile(known, 99.5)) if known.size else 1.0
            return ColourScale(DIVERGING, -limit, limit)
    return None


def _tiled(patches: np.ndarray, fill: Any) -> np.ndarray:
    """(patches, y, x, values) as one picture (y, x, values), in rows, with gaps of `fill`."""
    count, height, width, depth = patches.shape
    columns = math.ceil(math.sqrt(count))
    down, across = height + _PATCH_GAP, width + _PATCH_GAP
    shape = (math.ceil(count / columns) * down - _PATCH_GAP, columns * across - _PATCH_GAP, depth)
    picture = np.full(shape, fill, patches.dtype)
    for number, patch in enumerate(patches):
        row, column = divmod(number, columns)
        picture[row * down : row * down + height, column * across : column * across + width] = patch
    return picture


class PanelGrid(QWidget):
    """Drag to pan, scroll to zoom, and double-click to see all again."""

    #: The `pixel` under the mouse has changed.
    hovered = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setMouseTracking(True)
        self.setMinimumSize(240, 150)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.panels: Sequence[Panel] = ()
        #: (y, x) in the pictures.
        self.pixel: Shape | None = None
        self._offsets: Sequence[Shape] = ()
        self._marked: Shape | None = None
        self._placeholder = ""
        self._zoom, self._centre = 1.0, QPointF(0.5, 0.5)
        self._dragged_from: QPointF | None = None

    def show_panels(self, panels: Sequence[Panel], offsets: Sequence[Shape], marked: Shape | None) -> None:
        """The `offsets` are drawn from the cursor, and the pixel `marked` gets a ring."""
        before = self._shape
        self.panels, self._offsets, self._marked = panels, offsets, marked
        if self._shape != before:
            self.pixel = None
            self.show_all()
        self.update()

    def show_placeholder(self, text: str) -> None:
        self.panels, self.pixel, self._placeholder = (), None, text
        self.update()

    def show_all(self) -> None:
        self._zoom, self._centre = 1.0, QPointF(0.5, 0.5)
        self.update()

    def position_of(self, panel: int, pixel: Shape) -> QPointF:
        """Where the middle of a pixel, (y, x), of one of the panels lies in this widget."""
        return self._transform(self._frames()[panel]).map(QPointF(pixel[1] + 0.5, pixel[0] + 0.5))

    def paintEvent(self, event: Any) -> None:
        painter = QPainter(self)
        text_colour = self.palette().color(QPalette.ColorRole.WindowText)
        painter.setPen(text_colour)
        if not self.panels:
            flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
            painter.drawText(self.rect().adjusted(20, 0, -20, 0), int(flags), self._placeholder)
        for panel, frame in zip(self.panels, self._frames(), strict=True):
            painter.setPen(text_colour)
            self._draw_caption(painter, panel, frame)
            if panel.image is not None:
                self._draw_picture(painter, panel.image, frame)
        painter.end()

    def mousePressEvent(self, event: Any) -> None:
        self._dragged_from = QPointF(event.pos())
        self._hover(self._dragged_from)

    def mouseReleaseEvent(self, event: Any) -> None:
        self._dragged_from = None

    def mouseDoubleClickEvent(self, event: Any) -> None:
        self.show_all()

    def mouseMoveEvent(self, event: Any) -> None:
        position = QPointF(event.pos())
        if self._dragged_from is not None and self.panels:
            self._pan(position - self._dragged_from)
            self._dragged_from = position
        self._hover(position)

    def leaveEvent(self, event: Any) -> None:
        self._hover(QPointF(-1, -1))

    def wheelEvent(self, event: Any) -> None:
        position = event.position()
        if (number := self._panel_at(position)) is not None:
            frame = self._frames()[number]
            held = self._transform(frame).inverted()[0].map(position)
            self._zoom = min(max(self._zoom * 1.25 ** (event.angleDelta().y() / 120), 1), _MAX_ZOOM)
            self._pan(position - self._transform(frame).map(held))

    def event(self, event: Any) -> bool:
        if event.type() == QEvent.Type.ToolTip and (number := self._panel_at(QPointF(event.pos()))) is not None:
            QToolTip.showText(event.globalPos(), f"<p>{escape(_EXPLANATIONS[self.panels[number].title])}</p>", self)
            return True
        return super().event(event)

    @property
    def _shape(self) -> Shape | None:
        first = self.panels[0].values if self.panels else None
        return None if first is None else first.shape[1:]

    def _frames(self) -> list[QRectF]:
        """Where each picture goes, in one row or two, so that target and prediction always lie side by side."""
        if not self._shape:
            return []
        rows, columns = self._shape
        line = self.fontMetrics().height()
        captions = line + _GAP / 2

        def zoom(across: int) -> float:
            down = len(self.panels) // across
            return min((self.width() / across - _GAP) / columns, (self.height() / down - captions) / rows)

        across = max((6, 3), key=zoom)
        width, height = self.width() / across - _GAP, max(rows * zoom(across), 1)
        # A frame may be wider than its picture, to leave room for the caption.
        width = min(width, max(columns * zoom(across), 10.5 * line))
        left = (self.width() + _GAP - across * (width + _GAP)) / 2
        corners = (divmod(number, across) for number in range(len(self.panels)))
        return [QRectF(left + x * (width + _GAP), line + y * (height + captions), width, height) for y, x in corners]

    def _transform(self, frame: QRectF) -> QTransform:
        """From a picture's pixels to this widget's."""
        rows, columns = self._shape or (1, 1)
        scale = self._zoom * min(frame.width() / columns, frame.height() / rows)
        corner = frame.center() - QPointF(self._centre.x() * columns, self._centre.y() * rows) * scale
        return QTransform(scale, 0, 0, scale, corner.x(), corner.y())

    def _panel_at(self, position: QPointF) -> int | None:
        return next((number for number, frame in enumerate(self._frames()) if frame.contains(position)), None)

    def _pan(self, by: QPointF) -> None:
        rows, columns = self._shape or (1, 1)
        scale, limit = self._transform(self._frames()[0]).m11(), 0.5 / self._zoom
        x, y = self._centre.x() - by.x() / scale / columns, self._centre.y() - by.y() / scale / rows
        self._centre = QPointF(min(max(x, limit), 1 - limit), min(max(y, limit), 1 - limit))
        self.update()

    def _hover(self, position: QPointF) -> None:
        pixel = None
        if (number := self._panel_at(position)) is not None and self._shape:
            point = self._transform(self._frames()[number]).inverted()[0].map(position)
            y, x = math.floor(point.y()), math.floor(point.x())
            pixel = (y, x) if 0 <= y < self._shape[0] and 0 <= x < self._shape[1] else None
        if pixel != self.pixel:
            self.pixel = pixel
            self.hovered.emit()
            self.update()

    def _draw_caption(self, painter: QPainter, panel: Panel, frame: QRectF) -> None:
        """The title above the picture, and beside it the values under the mouse or else the colour scale."""
        metrics, right = self.fontMetrics(), int(Qt.AlignmentFlag.AlignRight)
        line = QRectF(frame.left(), frame.top() - metrics.height(), frame.width(), metrics.height())
        painter.drawText(line, int(Qt.AlignmentFlag.AlignLeft), panel.title)
        line.setLeft(line.left() + metrics.horizontalAdvance(panel.title + " "))
        if panel.values is None:
            painter.drawText(frame, int(Qt.AlignmentFlag.AlignCenter), "not recorded")
        elif self.pixel:
            painter.drawText(line, right, panel.describe(self.pixel))
        elif scale := panel.scale:
            low, high = ("up", "down") if panel.title == "Gradient" else (f"{scale.low:.2g}", f"{scale.high:.2g}")
            painter.drawText(line, right, high)
            end = line.right() - metrics.horizontalAdvance(high) - 3
            bar = QRectF(end - _BAR_WIDTH, line.top() + line.height() / 4, _BAR_WIDTH, line.height() / 2)
            painter.drawImage(bar, as_image(scale(np.linspace(scale.low, scale.high, _BAR_WIDTH)[None])))
            line.setRight(bar.left() - 3)
            painter.drawText(line, right, low)

    def _draw_picture(self, painter: QPainter, image: QImage, frame: QRectF) -> None:
        transform = self._transform(frame)
        # Whole pixels of the screen, or the hatching would show around the picture.
        place = QRectF(transform.mapRect(QRectF(image.rect())).toRect())
        painter.save()
        painter.setClipRect(frame & place)
        painter.fillRect(frame, QColor(_UNKNOWN))
        painter.fillRect(frame, QBrush(QColor(_HATCHING), Qt.BrushStyle.BDiagPattern))
        # Shrinking without smoothing would drop boundaries that are one pixel wide.
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, transform.m11() < 2)
        painter.drawImage(place, image)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if self._marked:
            painter.setPen(QPen(QColor(_MARK), 1.5))
            radius = min(place.width(), place.height()) / 6
            painter.drawEllipse(transform.map(QPointF(self._marked[1] + 0.5, self._marked[0] + 0.5)), radius, radius)
        if self.pixel:
            y, x = self.pixel
            cursor = transform.map(QPointF(x + 0.5, y + 0.5))
            painter.setPen(QPen(QColor(_CURSOR), 1.5))
            half = max(transform.m11() / 2, 3)
            painter.drawRect(QRectF(cursor - QPointF(half, half), cursor + QPointF(half, half)))
            for *_, down, across in self._offsets:
                draw_arrow(painter, cursor, cursor + QPointF(across, down) * transform.m11(), QColor(OFFSET_COLOUR))
        painter.restore()
