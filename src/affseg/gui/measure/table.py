"""The sortable table of objects. Only the cells on screen are ever made into text."""

import re
from typing import Any

import numpy as np
import pandas as pd
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableView

from affseg.analysis.measuring.columns import format_value, meaning_of, title_of
from affseg.analysis.measuring.tables import MeasurementTable

_ROOT = QModelIndex()
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_MARGIN = 20


class _Model(QAbstractTableModel):
    """A line on screen shows the row `order[line]` of the table."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.order = np.empty(0, int)
        self._columns: list[np.ndarray] = []
        self._unit = ""

    def show(self, table: MeasurementTable | None, sorted_by: str, *, descending: bool) -> None:
        self.beginResetModel()
        self.names, self._columns, self.order = [], [], np.empty(0, int)
        if table:
            hidden = {"unit"} | ({"sample"} if table.labels.samples == 1 else set())
            self.names, self._unit = [name for name in table.rows if name not in hidden], table.unit
            self._columns = [table.rows[name].to_numpy() for name in self.names]
            key = table.rows[sorted_by] if sorted_by in self.names else pd.Series(range(len(table.rows)))
            self.order = key.sort_values(ascending=not descending, kind="stable").index.to_numpy()
        self.endResetModel()

    def rowCount(self, parent: QModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.order)

    def columnCount(self, parent: QModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.names)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole:
            return format_value(self._columns[index.column()][self.order[index.row()]])
        return _RIGHT if role == Qt.ItemDataRole.TextAlignmentRole else None

    def headerData(self, section: int, orientation: Any, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if orientation != Qt.Orientation.Horizontal or section >= len(self.names):
            return None
        if role == Qt.ItemDataRole.ToolTipRole:
            return f"<p>{meaning_of(self.names[section])} Click to sort.</p>"
        # Two lines keep the columns narrow.
        lines = re.sub(r" (?=\(|border)|, ", "\n", title_of(self.names[section], self._unit), count=1)
        return lines if role == Qt.ItemDataRole.DisplayRole else None


class ObjectTable(QTableView):
    #: The user chose this row of the table, with the mouse or the keys.
    picked = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self._model, self._is_marking = _Model(), False
        self._table: MeasurementTable | None = None
        self._row: int | None = None
        self._sorted_by, self._is_descending = "", False
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setWordWrap(False)
        self.verticalHeader().hide()
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().setSortIndicatorShown(True)
        self.horizontalHeader().sectionClicked.connect(self._sort_by)
        self.selectionModel().currentRowChanged.connect(lambda index, _: self._pick(index))
        # A click on the row that is current already brings the view back to its object.
        self.clicked.connect(self._pick)

    @property
    def names(self) -> list[str]:
        return self._model.names

    def show_table(self, table: MeasurementTable | None) -> None:
        """Show `table`, in the same sort order and at the same scroll position."""
        before = self.names
        positions = {bar: bar.value() for bar in (self.verticalScrollBar(), self.horizontalScrollBar())}
        self._table, self._row = table, None
        self._model.show(table, self._sorted_by, descending=self._is_descending)
        header = self.horizontalHeader()
        order = Qt.SortOrder.DescendingOrder if self._is_descending else Qt.SortOrder.AscendingOrder
        header.setSortIndicator(self.names.index(self._sorted_by) if self._sorted_by in self.names else -1, order)
        if table and self.names != before:
            for column, name in enumerate(self.names):
                title = self._model.headerData(column, Qt.Orientation.Horizontal).splitlines()
                values = table.rows[name].dropna()
                texts = [*title, "0.0000" if values.dtype.kind == "f" else "", format_value(values.max())]
                header.resizeSection(column, max(map(self.fontMetrics().horizontalAdvance, texts)) + _MARGIN)
        for bar, position in positions.items():
            bar.setValue(position)

    def mark(self, row: int | None, *, scroll: bool = True) -> None:
        """Select a row of the table, without the signal."""
        self._row, self._is_marking = row, True
        self.setAutoScroll(scroll)
        if row is None:
            self.selectionModel().clear()
        else:
            line = int(np.flatnonzero(self._model.order == row)[0])
            self.setCurrentIndex(self._model.index(line, max(self.columnAt(self.viewport().width() // 2), 0)))
        self.setAutoScroll(True)
        self._is_marking = False

    def _pick(self, index: QModelIndex) -> None:
        if index.isValid() and not self._is_marking:
            self._row = int(self._model.order[index.row()])
            self.picked.emit(self._row)

    def focusInEvent(self, event: Any) -> None:
        # Qt would make the first row current, and the view would jump to it.
        self._is_marking = True
        super().focusInEvent(event)
        self._is_marking = False

    def _sort_by(self, column: int) -> None:
        name, row = self.names[column], self._row
        self._sorted_by, self._is_descending = name, name == self._sorted_by and not self._is_descending
        self.show_table(self._table)
        self.mark(row, scroll=False)
        self.scrollToTop()
