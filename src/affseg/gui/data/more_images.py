"""The list of further raw and labels pairs, for training or for validation."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QListWidget, QVBoxLayout, QWidget

from affseg.annotation.pair import Pair
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Choice, form, row, set_tooltip
from affseg.gui.viewer.layers import image_of, labels_of
from affseg.pipelines.project import TrainingData
from affseg.store.image import ImageSpec

#: For each use of a pair: whether it is for validation, and whether its labels are sparse.
_USES = {"training": (False, False), "training, only some labelled": (False, True), "validation": (True, False)}


class MoreImages(QWidget):
    changed = Signal()

    def __init__(self, context: Context, layers: Callable[[type], dict[str, Any]]) -> None:
        super().__init__()
        self._context, self._layers = context, layers
        self._pairs: list[tuple[Pair, bool]] = []
        self.raw, self.labels = Choice("Another image."), Choice("The labels of that image.")
        self.use = Choice("With validation data, none of the training labels are held back.", _USES)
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
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        pickers = form({"Other raw": self.raw, "Its labels": self.labels, "Use for": self.use})
        for part in (pickers, row(self.add, self.folders, self.remove), self.listing):
            layout.addWidget(part)

    @property
    def data(self) -> TrainingData:
        return TrainingData(
            *([pair for pair, validates in self._pairs if validates == wanted] for wanted in (False, True))
        )

    @property
    def validates(self) -> bool:
        """Whether what is added is for validation."""
        return bool(self.use.value[0])

    def extend(self, pairs: Sequence[Pair]) -> None:
        self._pairs += [(pair, self.validates) for pair in pairs]
        self.list_pairs(self.data)
        self.changed.emit()

    def add_folders(self, raw: Path, labels: Path) -> None:
        reference = self._context.reference
        options = ImageSpec(channels=reference.image.source.channels if reference else None)
        self._context.message.emit("Opening the pictures...", False)
        self._context.session.open_folders(raw, labels, options, sparse=self.use.value[1])

    def list_pairs(self, data: TrainingData) -> None:
        self._pairs = [*((pair, False) for pair in data.training), *((pair, True) for pair in data.validation)]
        self.listing.clear()
        self.listing.addItems(
            [f"{'validation' if v else 'training'}: {_short(pair.raw.name)}" for pair, v in self._pairs]
        )
        self._update()

    def offer_layers(self) -> None:
        self.raw.offer(self._layers(ImageLayer))
        self.labels.offer(self._layers(LabelsLayer))
        self._update()

    def _update(self) -> None:
        is_missing = self.raw.value is None or self.labels.value is None
        self.add.block("Open another image and its labels first." if is_missing else None)
        self.remove.block("Select an image in the list first." if self.listing.currentRow() < 0 else None)
        self.listing.setVisible(bool(self._pairs))

    def _add(self) -> None:
        with self._context.reporting():
            reference = self._context.reference
            main = reference.image.source if reference else ImageSpec()
            image = image_of(self.raw.value, main.axes, main.channels)
            self.extend([Pair(image, labels_of(self.labels.value, image), sparse=self.use.value[1])])

    def _ask_for_folders(self) -> None:
        raw = QFileDialog.getExistingDirectory(self, "First, the folder of images")
        if raw and (
            labels := QFileDialog.getExistingDirectory(self, "Now the folder of labels", str(Path(raw).parent))
        ):
            self.add_folders(Path(raw), Path(labels))

    def _remove(self) -> None:
        del self._pairs[self.listing.currentRow()]
        self.list_pairs(self.data)
        self.changed.emit()


def _short(name: str) -> str:
    """The end of a path, which is what tells it from the others."""
    return "/".join(Path(name).parts[-3:])
