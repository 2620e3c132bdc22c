"""The dialog in which the user picks from the many images of a container."""

from collections.abc import Sequence

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QDialogButtonBox, QTreeWidget, QTreeWidgetItem, QVBoxLayout, QWidget

from affseg.gui.controls.widgets import Label
from affseg.pipelines.pictures import role_of_group
from affseg.store.browsing import Entry

_MAX_UNFOLDED = 40


class Picker(QDialog):
    def __init__(self, container: str, entries: Sequence[Entry], parent: QWidget | None) -> None:
        super().__init__(parent)
        self.setWindowTitle(f"Open from {container}")
        self.tree = QTreeWidget()
        self.tree.setHeaderLabels(["Name", "Opens as", "Role", "Size"])
        # napari's theme leaves an empty tick box all but invisible.
        outline = "border: 1px solid #8a8f98; width: 11px; height: 11px;"
        self.tree.setStyleSheet(f"QTreeView::indicator:unchecked {{ {outline} }}")
        self._branches = {entry.names[:depth] for entry in entries for depth in range(len(entry.names))}
        self._items: dict[tuple[str, ...], QTreeWidgetItem] = {}
        self._leaves = [(entry, self._add(entry)) for entry in entries]
        if len(entries) <= _MAX_UNFOLDED:
            self.tree.expandAll()
        self.tree.setColumnWidth(0, 220)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Open | QDialogButtonBox.StandardButton.Cancel)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self.open_button = buttons.button(QDialogButtonBox.StandardButton.Open)
        self._ticked()
        self.tree.itemChanged.connect(self._ticked)
        layout = QVBoxLayout(self)
        for part in (Label(f"It holds {len(entries)} arrays. Tick those that you want."), self.tree, buttons):
            layout.addWidget(part)
        self.resize(720, 420)

    @property
    def picked(self) -> list[Entry]:
        return [entry for entry, item in self._leaves if item.checkState(0) == Qt.CheckState.Checked]

    def _ticked(self) -> None:
        self.open_button.setEnabled(any(item.checkState(0) == Qt.CheckState.Checked for _, item in self._leaves))

    def _add(self, entry: Entry) -> QTreeWidgetItem:
        # An OME-Zarr image is also the group that holds its labels.
        *groups, name = (*entry.names, "(the image)") if entry.names in self._branches else entry.names
        role = role_of_group("/".join(entry.names))
        item = QTreeWidgetItem(self._group(tuple(groups)), [name, entry.kind, role or "", entry.summary])
        if entry.kind == "unreadable":
            item.setDisabled(True)
        else:
            # The groups train, val and test are ticked already, since they say what they are for.
            item.setCheckState(0, Qt.CheckState.Checked if role else Qt.CheckState.Unchecked)
        return item

    def _group(self, names: tuple[str, ...]) -> QTreeWidgetItem:
        """The branch that `names` lead to. Ticking it ticks all that is below it."""
        if not names:
            return self.tree.invisibleRootItem()
        if names not in self._items:
            self._items[names] = item = QTreeWidgetItem(self._group(names[:-1]), [names[-1]])
            item.setFlags(item.flags() | Qt.ItemFlag.ItemIsAutoTristate)
            item.setCheckState(0, Qt.CheckState.Unchecked)
        return self._items[names]


def pick(container: str, entries: Sequence[Entry], parent: QWidget | None) -> list[Entry]:
    """The entries that the user ticks; none if they cancel."""
    dialog = Picker(container, entries, parent)
    picked = dialog.picked if dialog.exec() else []
    dialog.deleteLater()
    return picked
