"""Opening files from the panel, with their calibration, whichever reader napari would choose."""

from collections.abc import Sequence
from pathlib import Path

from napari.layers import Layer
from qtpy.QtWidgets import QFileDialog, QMenu, QPushButton

from affseg.gui.context import Context
from affseg.gui.layers import LayerData, layers_of
from affseg.gui.reader import read
from affseg.gui.widgets import set_tooltip
from affseg.store.opening import as_labels
from affseg.store.paths import stem_of

_FILES = "Images (*.tif *.tiff *.png *.jpg *.jpeg *.h5 *.hdf *.hdf5 *.zip);;All files (*)"


class FileOpener(QPushButton):
    def __init__(self, context: Context) -> None:
        super().__init__("Open")
        self._context = context
        set_tooltip(self, "Open images and labels with their voxel size. Dropping them on this panel does the same.")
        menu = QMenu(self)
        menu.addAction("Image file...", lambda: self.open(self._ask_for_files("Open images")))
        menu.addAction("Labels file...", lambda: self.open_labels(self._ask_for_files("Open labels")))
        menu.addAction("Zarr, N5 or folder of pictures...", self._ask_for_folder)
        self.setMenu(menu)
        self.setFixedWidth(64)

    def open(self, paths: Sequence[str | Path]) -> None:
        with self._context.reporting():
            for path in paths:
                self._add(read(str(path), lambda note: self._context.message.emit(note, False)))

    def open_labels(self, paths: Sequence[str | Path]) -> None:
        """As labels, whatever their name and type suggest."""
        anchor = self._context.anchor
        with self._context.reporting():
            for path in paths:
                self._add(layers_of(as_labels(path, like=anchor.image if anchor else None), stem_of(Path(path).name)))

    def _add(self, layers: list[LayerData]) -> None:
        for data in layers:
            self._context.viewer.add_layer(Layer.create(*data))

    def _ask_for_files(self, title: str) -> list[str]:
        return QFileDialog.getOpenFileNames(self, title, "", _FILES)[0]

    def _ask_for_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Open a zarr, an N5 or a folder of pictures"):
            self.open([name])
