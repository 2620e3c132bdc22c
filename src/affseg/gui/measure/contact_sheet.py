"""The contact sheet: a small view of each picture with its outlines, the doubtful first."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractListModel, QModelIndex, QSize, Qt
from qtpy.QtGui import QIcon, QImage, QPixmap
from qtpy.QtWidgets import QListView

from affseg.analysis.report.contact_sheet import Doubt
from affseg.gui.context import Context
from affseg.session.experiment import TILE_SIDE

#: Above this share of objects in doubt, a picture is marked.
_NOTABLE_DOUBT = 0.1
#: A tile with two lines of text.
_CELL = QSize(TILE_SIDE + 28, TILE_SIDE + 42)


class _Model(QAbstractListModel):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._experiment = context.session.experiment
        self.doubts: Sequence[Doubt] = ()

    def follow(self) -> None:
        self.beginResetModel()
        self.doubts = self._experiment.measured.doubts if self._experiment.measured else ()
        self.endResetModel()

    def rowCount(self, parent: Any = None) -> int:
        return len(self.doubts)

    def data(self, index: QModelIndex, role: Any = Qt.ItemDataRole.DisplayRole) -> Any:
        doubt = self.doubts[index.row()]
        name = doubt.picture.name
        if role == Qt.ItemDataRole.DisplayRole:
            warning = "⚠ " if doubt.concerns or doubt.share > _NOTABLE_DOUBT else ""
            return f"{name}\n{warning}{doubt.describe().partition(', ')[0]}"
        if role == Qt.ItemDataRole.ToolTipRole:
            lines = (name, doubt.describe(), *doubt.concerns, "Click to look at it.")
            return "".join(f"<p>{escape(line)}</p>" for line in lines)
        if role == Qt.ItemDataRole.SizeHintRole:
            return _CELL
        if role == Qt.ItemDataRole.DecorationRole:
            tile = self._experiment.tile(name)
            return _icon(tile.rgb if tile else np.zeros((1, 1, 3), np.uint8))
        return None


class ContactSheet(QListView):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._experiment = context, context.session.experiment
        self._model = _Model(context)
        self.setModel(self._model)
        self.setViewMode(QListView.ViewMode.IconMode)
        self.setMovement(QListView.Movement.Static)
        self.setResizeMode(QListView.ResizeMode.Adjust)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setUniformItemSizes(True)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.setIconSize(QSize(TILE_SIDE, TILE_SIDE))
        self.clicked.connect(self._go_to)
        self.activated.connect(self._go_to)
        self._experiment.changed.connect(self._follow)
        self._experiment.tile_drawn.connect(self._repaint)

    def _follow(self) -> None:
        position = self.verticalScrollBar().value()
        self._model.follow()
        self.executeDelayedItemsLayout()
        self.verticalScrollBar().setValue(position)

    def _repaint(self) -> None:
        self.viewport().update()

    def _go_to(self, index: QModelIndex) -> None:
        context, data, measured = self._context, self._context.session.data, self._experiment.measured
        name = self._model.doubts[index.row()].picture.name
        place = measured.pictures[name].picture.place if measured else None
        with context.user_action():
            data.show(next((picture for picture in data.pictures if picture.place == place), data.current))
            if data.image and (tile := self._experiment.tile(name)) and tile.place:
                context.go_to(data.image, tile.sample, tile.box.centre, width=max(tile.box.shape))
            elif context.reference:
                context.reference.fit_view(context.viewer)


def _icon(rgb: np.ndarray) -> QIcon:
    """`rgb` in the middle of a black square, so that all tiles have one size."""
    square = np.zeros((TILE_SIDE, TILE_SIDE, 3), np.uint8)
    y, x = (TILE_SIDE - np.array(rgb.shape[:2])) // 2
    square[y : y + rgb.shape[0], x : x + rgb.shape[1]] = rgb
    image = QImage(square.tobytes(), TILE_SIDE, TILE_SIDE, 3 * TILE_SIDE, QImage.Format.Format_RGB888).copy()
    icon = QIcon(pixmap := QPixmap.fromImage(image))
    # Qt would tint the selected one.
    icon.addPixmap(pixmap, QIcon.Mode.Selected)
    return icon
