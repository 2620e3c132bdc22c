"""The dialog that shows how an experiment's files make pictures and conditions, and lets that be changed."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QDialogButtonBox, QTreeWidget, QTreeWidgetItem, QVBoxLayout, QWidget
from superqt import QElidingLabel

from affseg.gui.controls.widgets import ComboBox, Label, fill_page, form, scrolling
from affseg.store.experiment import Experiment, Picture
from affseg.store.name_parts import Role
from affseg.store.paths import listing
from affseg.text import counted

_ROLES = {
    "are conditions": Role.CONDITION,
    "are separate pictures": Role.PICTURE,
    "are channels of one picture": Role.CHANNEL,
    "are planes of one picture": Role.PLANE,
    "are times of one picture": Role.TIME,
}


class GroupingDialog(QDialog):
    def __init__(self, experiment: Experiment, parent: QWidget) -> None:
        super().__init__(parent)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setWindowTitle(f"Add the pictures of {experiment.folder.name}")
        #: As it is grouped now.
        self.experiment = experiment
        self.summary = Label()
        self.roles = {
            part.key: ComboBox("What this part of the names stands for.", _ROLES) for part in experiment.parts
        }
        for key, choice in self.roles.items():
            choice.set_silently(experiment.roles[key])
            choice.activated.connect(lambda _: self._regroup())
        self.pictures = QTreeWidget(rootIsDecorated=False, uniformRowHeights=True)
        self.pictures.setHeaderLabels(["Picture", "Condition", "Files"])
        self.pictures.setColumnWidth(0, 220)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Ok | QDialogButtonBox.StandardButton.Cancel)
        self.add = buttons.button(QDialogButtonBox.StandardButton.Ok)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        top = QWidget()
        fill_page(top, self.summary, form({_title(part.title): self.roles[part.key] for part in experiment.parts}))
        layout = QVBoxLayout(self)
        for part in (scrolling(top), self.pictures):
            layout.addWidget(part, stretch=1)
        layout.addWidget(buttons)
        self.resize(660, 520)
        self._regroup()

    def _regroup(self) -> None:
        self.experiment = experiment = self.experiment.regrouped({key: box.value for key, box in self.roles.items()})
        self.summary.set_text("\n".join(experiment.describe()))
        rows = [[picture.name, picture.condition, _files_of(picture)] for picture in experiment.pictures]
        left_out = [
            [picture.name, picture.condition, f"Left out. {picture.reason}"] for picture in experiment.incomplete
        ]
        self.pictures.clear()
        self.pictures.addTopLevelItems([QTreeWidgetItem(row) for row in (*left_out, *rows)])
        self.pictures.resizeColumnToContents(1)
        self.add.setText(f"Add {counted(len(rows), 'picture')}")
        self.add.setEnabled(bool(rows))


def _title(text: str) -> QWidget:
    label = QElidingLabel()
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setText(text)
    label.setFixedWidth(320)
    return label


def _files_of(picture: Picture) -> str:
    group = picture.source.files
    return f"{len(group.paths)}: {listing(group.paths, 4)}" if group else "1"
