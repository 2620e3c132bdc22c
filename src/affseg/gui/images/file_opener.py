"""Opening files from the panel, with their calibration, whichever reader napari would choose."""

from collections.abc import Sequence
from pathlib import Path

from napari.layers import Layer
from qtpy.QtWidgets import QFileDialog, QMenu, QPushButton

from affseg.annotation.pair import Pair
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import folder_of
from affseg.gui.controls.widgets import set_tooltip
from affseg.gui.images.grouping import GroupingDialog
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.reader import read
from affseg.gui.viewer.layers import LayerData, layers_of
from affseg.pipelines.pictures import ProjectPicture, pair_up
from affseg.store.experiment import Experiment
from affseg.store.formats.containers import is_container
from affseg.store.formats.folders import pictures_in
from affseg.store.image import Image, Raster
from affseg.store.opening import as_labels
from affseg.store.paths import FILE_SUFFIXES, listing, stem_of
from affseg.store.project import Role

_FILES = f"Images (*{' *'.join(FILE_SUFFIXES)});;All files (*)"


class FileOpener(QPushButton):
    def __init__(self, context: Context, layers: PictureLayers) -> None:
        super().__init__("Open")
        self._context, self._layers = context, layers
        set_tooltip(self, "Open images and labels with their voxel size. Dropping them on this panel does the same.")
        menu = QMenu(self)
        menu.addAction("Image file...", lambda: self.open(self._ask_for_files("Open images")))
        menu.addAction("Labels file...", lambda: self._open_labels(self._ask_for_files("Open labels")))
        menu.addAction("Experiment: a folder with its subfolders...", self.ask_for_experiment)
        menu.addAction("Stack of pictures, zarr or N5...", self._ask_for_folder)
        menu.addSeparator()
        menu.addAction("Simulated experiment", self._open_sample_experiment)
        self.setMenu(menu)
        self.setFixedWidth(64)
        context.session.data.experiment_job.succeeded.connect(self._show_grouping)

    def open(self, paths: Sequence[str | Path]) -> None:
        """Add the images of the files to the project, each with its labels, and show the first to learn from."""
        context = self._context
        with context.user_action():
            if len(paths) == 1 and _has_only_subfolders(Path(paths[0])):
                self._find_experiment(Path(paths[0]))
                return
            rasters: dict[str, Raster] = {}
            for path in paths:
                for name, raster in read(str(path), lambda note: context.message.emit(note, False)).items():
                    rasters[f"{stem_of(Path(path).name)}/{name}" if name in rasters else name] = raster
            images = {name: raster for name, raster in rasters.items() if isinstance(raster, Image)}
            if len(images) > 1:
                self._add_pictures(images, {name: rasters[name] for name in rasters if name not in images})
                return
            # Layers are taken up as if napari had opened them.
            for name, raster in rasters.items():
                self._add(layers_of(raster, name))
            self._layers.settle()

    def ask_for_experiment(self) -> None:
        title = "Choose the folder that holds the experiment"
        if name := QFileDialog.getExistingDirectory(self, title, folder_of(self._context.reference)):
            with self._context.user_action():
                self._find_experiment(Path(name))

    def _open_sample_experiment(self) -> None:
        from affseg.pipelines.sample_experiment import sample_experiment_folder

        with self._context.user_action():
            self._find_experiment(sample_experiment_folder())

    def _find_experiment(self, folder: Path) -> None:
        self._context.message.emit(f"Looking for pictures in {folder}", False)
        self._context.session.data.find_experiment(folder)

    def _show_grouping(self, experiment: Experiment) -> None:
        self._context.message.emit("", False)
        dialog = GroupingDialog(experiment, self._context.window)
        dialog.accepted.connect(lambda: self._add_experiment(dialog.experiment))
        dialog.open()

    def _add_experiment(self, experiment: Experiment) -> None:
        data = self._context.session.data
        with self._context.user_action():
            pictures = data.add_experiment(experiment)
            if data.current not in pictures:
                self._layers.turn_to_first(pictures)

    def _add_pictures(self, images: dict[str, Image], labels: dict[str, Raster]) -> None:
        """List many pictures, without making layers of them all."""
        data, names = self._context.session.data, pair_up(list(images), list(labels))
        pictures = []
        for name, image in images.items():
            if not (picture := data.picture_of(image)):
                pair = Pair(image, as_labels(labels[names[name]], like=image)) if name in names else None
                picture = ProjectPicture.of(name, image, pair)
            pictures.append(picture)
        pictures.sort(key=lambda picture: list(Role).index(picture.role))
        data.add([picture for picture in pictures if picture not in data.pictures])
        data.show(pictures[0])
        if unpaired := [name for name in labels if name not in names.values()]:
            self._context.message.emit(
                f"No image has the name of {listing(unpaired, 3)}. Open it with its picture.", False
            )

    def _open_labels(self, paths: Sequence[str]) -> None:
        """Open the files as labels, whatever their name and type suggest."""
        with self._context.user_action():
            for path in paths:
                labels = as_labels(path, like=self._context.raw)
                self._add(layers_of(labels, stem_of(Path(path).name)))
                if labels.notes:
                    self._context.message.emit(" ".join(labels.notes), False)
            self._layers.settle()

    def _add(self, layers: list[LayerData]) -> None:
        for data in layers:
            self._context.viewer.add_layer(Layer.create(*data))

    def _ask_for_files(self, title: str) -> list[str]:
        return QFileDialog.getOpenFileNames(self, title, folder_of(self._context.reference), _FILES)[0]

    def _ask_for_folder(self) -> None:
        title = "Open a stack of pictures, a zarr or an N5"
        if name := QFileDialog.getExistingDirectory(self, title, folder_of(self._context.reference)):
            self.open([name])


def _has_only_subfolders(path: Path) -> bool:
    """Whether it is an ordinary folder whose pictures, if it has any, lie deeper."""
    is_plain = path.is_dir() and not any(map(is_container, (path, *path.parents)))
    return is_plain and not pictures_in(path) and any(e.is_dir() and not is_container(e) for e in path.iterdir())
