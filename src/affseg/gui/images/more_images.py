"""The list of further raw and labels pairs, for training or for validation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from qtpy.QtWidgets import QFileDialog, QListWidget, QWidget

from affseg.annotation.pair import Pair
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, ComboBox, fill_column, form, row, set_tooltip
from affseg.gui.viewer.layers import image_of, labels_of
from affseg.session.data import Role
from affseg.store.image import ImageSpec

#: For each use of a pair: its role, and whether its labels are sparse.
_USES = {
    "training": (Role.TRAINING, False),
    "training, only some labelled": (Role.TRAINING, True),
    "validation": (Role.VALIDATION, False),
}


class MoreImages(QWidget):
    def __init__(self, context: Context, layers: Callable[[type], dict[str, Any]]) -> None:
        super().__init__()
        self._context, self._layers = context, layers
        self._data = context.session.data
        self.raw, self.labels = ComboBox("Another image."), ComboBox("The labels of that image.")
        self.use = ComboBox("With validation data, none of the training labels are held back.", _USES)
        self.add = Button("Add", "Add this image and its labels to the project.", self._add)
        self.folders = Button(
            "Add two folders...",
            "Add a folder of independent images and a folder of their labels. The files pair by name.",
            self._ask_for_folders,
        )
        self.remove = Button("Remove", "Take the selected image out of the project.", self._remove)
        self.listing = QListWidget()
        self.listing.setMaximumHeight(64)
        set_tooltip(self.listing, "The other images of this project.")
        self.listing.currentRowChanged.connect(self._update)
        pickers = form({"Other raw": self.raw, "Its labels": self.labels, "Use for": self.use})
        fill_column(self, pickers, row(self.add, self.folders, self.remove), self.listing)
        self._data.extra_pairs_changed.connect(self._list_pairs)
        self._list_pairs()

    @property
    def role(self) -> Role:
        """The role that is chosen for pairs that are added."""
        return self.use.value[0]

    def add_folders(self, raw: Path, labels: Path) -> None:
        reference = self._context.reference
        options = ImageSpec(channels=reference.image.source.channels if reference else None)
        self._context.message.emit("Opening the pictures...", False)
        self._data.open_folders(raw, labels, options, sparse=self.use.value[1])

    def _list_pairs(self) -> None:
        self.listing.clear()
        self.listing.addItems([f"{role}: {_short(pair.raw.name)}" for pair, role in self._data.extra_pairs.items()])
        self._update()

    def offer_layers(self) -> None:
        self.raw.offer(self._layers(ImageLayer))
        self.labels.offer(self._layers(LabelsLayer))
        self._update()

    def _update(self) -> None:
        is_missing = self.raw.value is None or self.labels.value is None
        self.add.block("Open another image and its labels first." if is_missing else None)
        self.remove.block("Select an image in the list first." if self.listing.currentRow() < 0 else None)
        self.listing.setVisible(bool(self._data.extra_pairs))

    def _add(self) -> None:
        with self._context.user_action():
            reference = self._context.reference
            main = reference.image.source if reference else ImageSpec()
            image = image_of(self.raw.value, main.axes, main.channels)
            self._data.add([Pair(image, labels_of(self.labels.value, image), sparse=self.use.value[1])], self.role)

    def _ask_for_folders(self) -> None:
        raw = QFileDialog.getExistingDirectory(self, "First, the folder of images")
        labels = raw and QFileDialog.getExistingDirectory(self, "Now the folder of labels", str(Path(raw).parent))
        if labels:
            self.add_folders(Path(raw), Path(labels))

    def _remove(self) -> None:
        self._data.remove(list(self._data.extra_pairs)[self.listing.currentRow()])


def _short(name: str) -> str:
    """The end of a path, which distinguishes it from the others."""
    return "/".join(Path(name).parts[-3:])
