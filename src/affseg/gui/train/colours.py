"""Turning arrays into colours, and drawing them with Qt."""

import math
from dataclasses import dataclass

import numpy as np
from qtpy.QtCore import QPointF, Qt
from qtpy.QtGui import QColor, QImage, QPainter, QPen, QPolygonF

#: These can be seen on a dark and on a light theme, and on a grey picture.
OFFSET_COLOUR, OUTLINE_COLOUR = "#ff4fa3", (255, 170, 30)

Colour = tuple[int, int, int]
GREYS: tuple[Colour, ...] = ((0, 0, 0), (255, 255, 255))
DIVERGING: tuple[Colour, ...] = ((20, 70, 200), (130, 180, 245), (245, 245, 245), (250, 150, 110), (190, 20, 30))
HEAT: tuple[Colour, ...] = ((0, 0, 0), (120, 50, 10), (215, 115, 20), (250, 190, 60), (255, 245, 180))
#: For the channels of an image that has neither one nor three.
_STAINS = np.array([(0, 1, 0), (1, 0, 1), (0, 1, 1), (1, 1, 0), (1, 0, 0), (0, 0, 1)], np.float32)


@dataclass(frozen=True)
class ColourScale:
    """`colours` are spread evenly from the value `low` to `high`."""

    colours: tuple[Colour, ...]
    low: float
    high: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """uint8 (*values.shape, 4), transparent where a value is NaN."""
        stops = np.linspace(0, 255, len(self.colours))
        lut = np.transpose([np.interp(np.arange(256), stops, part) for part in zip(*self.colours, strict=True)])
        levels = _as_bytes((values - self.low) / (self.high - self.low))
        return _with_alpha(lut.round().astype(np.uint8)[levels], ~np.isnan(values))


def edge_colours(values: np.ndarray) -> np.ndarray:
    """Two or three affinities, (channels, *space) in 0-1, as uint8 (*space, 4), in the colours of their layers."""
    picked = values[[0, 1, 2] if len(values) == 3 else [0, 1, 0]]
    return _with_alpha(_as_bytes(np.moveaxis(picked, 0, -1)), ~np.isnan(values).all(0))


def raw_colours(raw: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
    """Normalised raw, (channels, ..., y, x), as uint8 (..., y, x, 4), with the outlines of the objects in `codes`."""
    mixing = {1: np.ones((1, 3)), 3: np.eye(3)}.get(len(raw), _STAINS[np.arange(len(raw)) % len(_STAINS)])
    rgb = _as_bytes(np.tensordot(np.clip(raw, 0, 1, dtype=np.float32), mixing, (0, 0)))
    if codes is not None:
        ids = np.maximum(codes, 0)
        here = ids[..., 1:, 1:]
        rgb[..., 1:, 1:, :][(here != ids[..., :-1, 1:]) | (here != ids[..., 1:, :-1])] = OUTLINE_COLOUR
    return _with_alpha(rgb, np.ones(rgb.shape[:-1], bool))


def as_image(rgba: np.ndarray) -> QImage:
    """uint8 (y, x, 4)."""
    rows, columns, _ = rgba.shape
    return QImage(rgba.tobytes(), columns, rows, 4 * columns, QImage.Format.Format_RGBA8888).copy()


def draw_arrow(painter: QPainter, start: QPointF, end: QPointF, colour: QColor, width: float = 2.0) -> None:
    along = end - start
    length = math.hypot(along.x(), along.y())
    if not length:
        return
    back = along * (min(3 * width, length) / length)
    side = QPointF(-back.y(), back.x()) * 0.6
    painter.setPen(QPen(colour, width, cap=Qt.PenCapStyle.FlatCap))
    painter.drawLine(start, end - back * 0.8)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(colour)
    painter.drawPolygon(QPolygonF([end, end - back + side, end - back - side]))
    painter.setBrush(Qt.BrushStyle.NoBrush)


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(values).clip(0, 1) * 255 + 0.5).astype(np.uint8)


def _with_alpha(rgb: np.ndarray, is_opaque: np.ndarray) -> np.ndarray:
    return np.concatenate([rgb, np.uint8(255) * is_opaque[..., None]], axis=-1)
