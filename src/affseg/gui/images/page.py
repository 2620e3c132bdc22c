"""The Images page: the project's pictures with their roles, and the labels and the reading of the current one."""

from pathlib import Path

from napari.layers import Labels as LabelsLayer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QFileDialog, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, CheckBox, Collapsible, ComboBox, Label, column, fill_page, form, row
from affseg.gui.images.image_fields import ImageFields
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.images.picture_table import PictureTable
from affseg.pipelines.pictures import ProjectPicture
from affseg.store.project import Role

_NO_PICTURE = "Open an image first."


class ImagesPage(QWidget):
    def __init__(self, context: Context, layers: PictureLayers) -> None:
        super().__init__()
        self._context, self._layers, self._data = context, layers, context.session.data
        self.table = PictureTable(context)
        self.role = ComboBox(
            "What the selected pictures are for. The labels of one that is scored on are never learned. "
            "Your clicks on one that is only segmented correct its objects, and teach nothing.",
            {role.value: role for role in Role},
        )
        self.remove = Button("Remove", "Take the selected pictures off the list. No file is deleted.", self._remove)
        self.folders = Button(
            "Add with labels...",
            "Add a folder of images, and a folder of their labels. The files pair by name.",
            self._ask_for_folders,
        )
        self.summary = Label()
        self.labels = ComboBox("A layer with this picture's objects, each with an id of its own.")
        self.sparse = CheckBox("Only some objects are labelled", "Leave this off only if all the rest is background.")
        self.mask = ComboBox("Only voxels inside it count. If only some objects are labelled: where 0 is background.")
        self.fields = fields = ImageFields(context, layers)
        self.copy = CheckBox(
            "Copy large layers into the project", "A layer without a file is copied if it is under 1 GB."
        )
        details = {"Mask": self.mask, "Axes": fields.axes, "Voxel size": fields.voxel_size, "Channels": fields.channels}
        self.fold = Collapsible(
            "More: mask, axes, voxel size, channels", "How the picture is read.", column(form(details), self.copy)
        )
        buttons = row(self.role, self.remove, self.folders)
        fill_page(self, self.table, buttons, self.summary, form({"Labels": self.labels}), self.sparse, self.fold)
        self.layout().setStretchFactor(self.table, 10)

        self.table.selectionModel().selectionChanged.connect(lambda *_: self._show_selected())
        self.table.clicked.connect(lambda _: self._show_selected())
        self.role.activated.connect(lambda _: self._set_role())
        for signal in (self.labels.activated, self.mask.activated, self.sparse.clicked):
            signal.connect(lambda _: self._use_labels())
        self.copy.toggled.connect(lambda is_on: self._data.copy_large_images(is_on))
        layers.changed.connect(self._update)
        self._data.pictures_changed.connect(self._update)

    def add_folders(self, raw: Path, labels: Path) -> None:
        self._context.message.emit("Opening the pictures...", False)
        self._data.open_folders(raw, labels)

    def _ask_for_folders(self) -> None:
        raw = QFileDialog.getExistingDirectory(self, "First, the folder of images")
        labels = raw and QFileDialog.getExistingDirectory(self, "Now the folder of labels", str(Path(raw).parent))
        if labels:
            self.add_folders(Path(raw), Path(labels))

    @property
    def _selected(self) -> list[ProjectPicture]:
        return self.table.selected or list(filter(None, [self._data.current]))

    def _show_selected(self) -> None:
        selected = self.table.selected
        if len(selected) == 1 and (selected[0] is not self._data.current or not self._context.reference):
            self._layers.turn_to(selected[0])

    def _set_role(self) -> None:
        with self._context.user_action():
            self._data.set_role(self._selected, self.role.value)

    def _remove(self) -> None:
        with self._context.user_action():
            self._data.remove(self._selected)

    def _use_labels(self) -> None:
        choice = self.labels.value, self.mask.value
        with self._context.user_action():
            self._layers.use_labels(*choice, sparse=self.sparse.isChecked())
        self._update()

    def _update(self) -> None:
        picture, image = self._data.current, self._data.image
        with QSignalBlocker(self.table.selectionModel()):
            self.table.select(picture)
        self.table.viewport().update()
        self.summary.set_text(image.describe() if image else "Open an image, or drop it on this panel.")
        self.role.set_silently(picture.role if picture else Role.SEGMENT)
        for control in (self.role, self.remove):
            control.block(None if self._selected else _NO_PICTURE)

        is_painted = bool(picture and picture.painting and picture.has_labels)
        offered = {layer.name: layer for layer in self._layers.layers_here(LabelsLayer)}
        labels, mask = self._layers.label_layers
        nothing = "(those of this project)" if picture and picture.has_labels and labels is None else "(none)"
        self.labels.offer({nothing: None} | offered)
        self.labels.set_silently(labels)
        self.labels.block(
            "This picture's labels are the layer 'your labels'." if is_painted else None if picture else _NO_PICTURE
        )
        self.mask.offer({"(none)": None} | offered)
        self.mask.set_silently(mask)
        self.mask.block("A mask goes with labels from a layer or a file." if labels is None else None)
        self.sparse.setVisible(labels is not None)
        self.sparse.setChecked(bool(picture and picture.pair and picture.pair.sparse))
