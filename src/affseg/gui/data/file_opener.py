"""Opening files from the panel, with their calibration, whichever reader napari would choose."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from napari.layers import Image as ImageLayer
from napari.layers import Layer
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QMenu, QPushButton

from affseg.gui.context import Context
from affseg.gui.controls.dialogs import folder_of
from affseg.gui.controls.widgets import set_tooltip
from affseg.gui.reader import read
from affseg.gui.viewer.layers import LayerData, image_of, layers_of
from affseg.store.opening import as_labels
from affseg.store.paths import FILE_SUFFIXES, stem_of

_FILES = f"Images (*{' *'.join(FILE_SUFFIXES)});;All files (*)"


class FileOpener(QPushButton):
    #: The layer of an image that the user has opened to work on.
    opened = Signal(object)

    def __init__(self, context: Context) -> None:
        super().__init__("Open")
        self._context = context
        set_tooltip(self, "Open images and labels with their voxel size. Dropping them on this panel does the same.")
        menu = QMenu(self)
        menu.addAction("Image file...", lambda: self.open(self._ask_for_files("Open images")))
        menu.addAction("Labels file...", lambda: self._open_labels(self._ask_for_files("Open labels")))
        menu.addAction("Folder of pictures, zarr or N5...", self._ask_for_folder)
        self.setMenu(menu)
        self.setFixedWidth(64)

    def open(self, paths: Sequence[str | Path]) -> None:
        """Add the files as layers. The first image becomes the raw, and those of the other paths are hidden."""
        context = self._context
        with context.user_action():
            added = [self._add(read(str(path), lambda note: context.message.emit(note, False))) for path in paths]
            files = [[layer for layer in layers if isinstance(layer, ImageLayer)] for layers in added]
            files = [images for images in files if images]
            if files and not self._accompanies_raw(files[0][0]):
                for images in files[1:]:
                    for layer in images:
                        context.visibility.attach(layer, layer)
                self.opened.emit(files[0][0])

    def _accompanies_raw(self, layer: Any) -> bool:
        """Whether `layer` has the raw's plane size but other channels or axes, as its affinities would."""
        if not (reference := self._context.reference) or reference.layer not in self._context.viewer.layers:
            return False
        new, raw = image_of(layer), image_of(reference.layer)
        return new.shape[-2:] == raw.shape[-2:] and (new.channels, len(new.shape)) != (raw.channels, len(raw.shape))

    def _open_labels(self, paths: Sequence[str]) -> None:
        """Open the files as labels, whatever their name and type suggest."""
        with self._context.user_action():
            for path in paths:
                self._add(layers_of(as_labels(path, like=self._context.raw), stem_of(Path(path).name)))

    def _add(self, layers: list[LayerData]) -> list[Any]:
        return [self._context.viewer.add_layer(Layer.create(*data)) for data in layers]

    def _ask_for_files(self, title: str) -> list[str]:
        return QFileDialog.getOpenFileNames(self, title, folder_of(self._context.reference), _FILES)[0]

    def _ask_for_folder(self) -> None:
        title = "Open a folder of pictures, a zarr or an N5"
        if name := QFileDialog.getExistingDirectory(self, title, folder_of(self._context.reference)):
            self.open([name])
