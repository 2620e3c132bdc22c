"""The list of the project's pictures, in which a name or a condition can be typed over."""

from typing import Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QFont
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableView

from affseg.gui.context import Context
from affseg.gui.controls.widgets import set_tooltip
from affseg.pipelines.pictures import ProjectPicture

_COLUMNS = ("Picture", "Role", "Condition", "Objects")
_NAME, _CONDITION = 0, 2
_ROW_HEIGHT = 20


class _PictureModel(QAbstractTableModel):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._context, self._data = context, context.session.data
        self.pictures = self._data.pictures
        self._data.pictures_changed.connect(self._follow)
        self._data.current_changed.connect(self._follow)

    def rowCount(self, parent: Any = None) -> int:
        return len(self.pictures)

    def columnCount(self, parent: Any = None) -> int:
        return len(_COLUMNS)

    def headerData(self, section: int, orientation: Any, role: Any = Qt.ItemDataRole.DisplayRole) -> str | None:
        is_title = role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        return _COLUMNS[section] if is_title else None

    def data(self, index: QModelIndex, role: Any = Qt.ItemDataRole.DisplayRole) -> Any:
        picture = self.pictures[index.row()]
        if role in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.EditRole):
            count = "" if picture.count is None else f"{picture.count:,}"
            return (picture.name, picture.role.value, picture.condition, count)[index.column()]
        if role == Qt.ItemDataRole.FontRole and picture is self._data.current:
            font = QFont()
            font.setBold(True)
            return font
        return None

    def flags(self, index: QModelIndex) -> Any:
        flags = super().flags(index)
        return flags | Qt.ItemFlag.ItemIsEditable if index.column() in (_NAME, _CONDITION) else flags

    def setData(self, index: QModelIndex, value: str, role: Any = Qt.ItemDataRole.EditRole) -> bool:
        picture = self.pictures[index.row()]
        with self._context.user_action():
            if index.column() == _NAME:
                self._data.rename(picture, value)
            else:
                self._data.set_condition([picture], value)
        return True

    def _follow(self) -> None:
        if self.pictures is self._data.pictures:
            self.dataChanged.emit(self.index(0, 0), self.index(len(self.pictures) - 1, len(_COLUMNS) - 1))
        else:
            self.beginResetModel()
            self.pictures = self._data.pictures
            self.endResetModel()


class PictureTable(QTableView):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._model = _PictureModel(context)
        self.setModel(self._model)
        set_tooltip(self, "Click a picture to look at it. Double-click a name or a condition to change it.")
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setEditTriggers(QAbstractItemView.EditTrigger.DoubleClicked | QAbstractItemView.EditTrigger.EditKeyPressed)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setWordWrap(False)
        self.setMinimumHeight(5 * _ROW_HEIGHT)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setSectionResizeMode(_NAME, QHeaderView.ResizeMode.Stretch)
        for column, width in enumerate((102, 78, 62), 1):
            header.resizeSection(column, width)

    @property
    def selected(self) -> list[ProjectPicture]:
        return [self._model.pictures[index.row()] for index in self.selectionModel().selectedRows()]

    def select(self, picture: ProjectPicture | None) -> None:
        """Select only `picture`, unless it is among several that are selected."""
        if picture in self._model.pictures and picture not in self.selected:
            self.selectRow(self._model.pictures.index(picture))
