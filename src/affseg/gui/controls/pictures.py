"""Small pictures inside the panel, such as strips of image patches."""

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtGui import QImage, QPixmap
from qtpy.QtWidgets import QLabel

from affseg.gui.controls.widgets import set_tooltip

HEIGHT = 84


class Picture(QLabel):
    def __init__(self, tooltip: str) -> None:
        super().__init__()
        set_tooltip(self, tooltip)
        self.hide()

    def draw(self, rgb: np.ndarray, width: int) -> None:
        """Show floats in 0-1, (y, x, 3)."""
        data = np.ascontiguousarray(np.clip(rgb, 0, 1) * 255, np.uint8)
        image = QImage(
            data.tobytes(), data.shape[1], data.shape[0], data.strides[0], QImage.Format.Format_RGB888
        ).copy()
        self.setPixmap(QPixmap.fromImage(image).scaledToWidth(width, Qt.TransformationMode.SmoothTransformation))
        self.setFixedSize(self.pixmap().size())
        self.show()


def outlined(raw: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Grey `raw`, (y, x), with the outlines of the objects in orange and a gap around it, as (y, x, 3)."""
    ids, rgb = np.maximum(codes, 0), np.repeat(raw[..., None], 3, axis=-1)
    rgb[1:, 1:][(ids[1:, 1:] != ids[:-1, 1:]) | (ids[1:, 1:] != ids[1:, :-1])] = (1, 0.6, 0.1)
    return np.pad(rgb, [(1, 1), (1, 1), (0, 0)], constant_values=0.3)
