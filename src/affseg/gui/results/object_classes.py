"""Classes of objects: naming them, clicking a few examples of each, and seeing the rest classified."""

from functools import partial

import numpy as np
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QFileDialog, QLabel, QVBoxLayout, QWidget

from affseg.analysis.classes.examples import MAX_CLASSES, SUGGESTED_NETWORKS
from affseg.gui.context import Context
from affseg.gui.controls.widgets import (
    Button,
    Collapsible,
    ComboBox,
    Label,
    LineEdit,
    column,
    describe_progress,
    row,
    swatch,
)
from affseg.gui.results.fragment_colours import ClearView, colour_fragments
from affseg.gui.viewer.class_layers import colour_of
from affseg.gui.viewer.pointer import Drag, MouseTool, Pointer, Touch
from affseg.session.objects import Showing

CLASSES, EXAMPLES = "object classes", "class examples"
_COLOURS = [QColor.fromRgbF(*colour_of(number)).name() for number in range(1, MAX_CLASSES + 1)]
_UNCLASSIFIED = "#b0b0b0"
_FOLDER = "from a folder..."
_DOT_PIXELS = 9


class ObjectClassesGroup(Collapsible):
    def __init__(self, context: Context, pointer: Pointer) -> None:
        self._context, self._pointer = context, pointer
        self._objects = context.session.objects
        self._tool = MouseTool(Drag.PAN, self._click)
        self._classes = context.session.object_classes
        #: The class that a click assigns.
        self.chosen: str | None = None
        self.buttons: dict[str, Button] = {}
        self._view = ClearView(context, CLASSES)
        self.name = LineEdit("The name of a new class of objects.", "name, such as dividing")
        self.add = Button("Add class", "Add a class of this name, and then click examples of it.", self._add)
        self.cancel = Button("Cancel", "Stop looking at the objects. Your clicks are kept.", self._classes.cancel)
        self.network = ComboBox(
            "What describes the objects. This project's own network is the quickest. DINOv2 and ResNet have learned "
            "from photographs, are downloaded once (about 100 MB), and may see differences that it does not."
        )
        self.status, self._rows = Label(), column()
        status = row(self.status, self.cancel)
        status.layout().setStretchFactor(self.status, 1)
        body = column(row(self.name, self.add), self._rows, status, row(QLabel("Network"), self.network))
        super().__init__("Classes of objects", "Click a few objects of each kind, and the rest are classified.", body)
        self._list_classes()
        self._offer_networks()
        self.name.returnPressed.connect(self.add.click)
        self.network.currentIndexChanged.connect(lambda _: self._choose_network())
        self.heading.toggled.connect(self._fold)
        pointer.changed.connect(self._follow_pointer)
        context.picture_leaving.connect(lambda: self._choose(None))
        context.session.results.replaced.connect(self._forget)
        self._classes.job.succeeded.connect(lambda: self._draw(unless_dismissed=True))
        context.changed.connect(self._update)

    def _add(self) -> None:
        with self._context.user_action():
            self._classes.add_class(self.name.text())
            self.name.clear()
            self._list_classes()
            self._choose(self._classes.examples.names[-1])

    def _remove(self, name: str) -> None:
        with self._context.user_action():
            self._classes.remove_class(name)
            self._list_classes()
            self._choose(None)

    def _toggle_class(self, name: str) -> None:
        self._choose(None if name == self.chosen else name)

    def _choose(self, name: str | None) -> None:
        """Choose the class that clicks assign. Other labels are hidden meanwhile, so that the objects can be seen."""
        self.chosen = name
        if name:
            self._objects.show(Showing.RESULT)
            self._pointer.take_up(self._tool)
        elif self._pointer.tool is self._tool:
            self._pointer.take_up(None)
        self._draw(unless_dismissed=not name)
        if name:
            self._context.outputs.set_visible(CLASSES, True)
        self._view.switch(is_on=name is not None)
        self._update()

    def _follow_pointer(self) -> None:
        if self.chosen and self._pointer.tool is not self._tool:
            self._choose(None)

    def _click(self, touch: Touch) -> None:
        if corrected := self._objects.result_here:
            point = touch.place.box.shift(-a for a in corrected.segmentation.box.start).start
            self._classes.click(touch.place.sample, point, self.chosen or "")
            self._draw_examples()

    def _choose_network(self) -> None:
        network = self.network.value
        if network == _FOLDER:
            network = QFileDialog.getExistingDirectory(self, "A folder with config.json and model.safetensors")
        if network != "":
            with self._context.user_action():
                self._classes.use_network(network)
        self._offer_networks()

    def _offer_networks(self) -> None:
        used, options = self._classes.examples.network, {"this project's": None, **SUGGESTED_NETWORKS}
        self.network.offer(options | ({} if used in options.values() else {str(used): used}) | {_FOLDER: _FOLDER})
        self.network.set_silently(used)

    def _list_classes(self) -> None:
        layout: QVBoxLayout = self._rows.layout()
        while item := layout.takeAt(0):
            item.widget().hide()
            item.widget().deleteLater()
        self.buttons = {}
        for name, colour in zip(self._classes.examples.names, _COLOURS, strict=False):
            layout.addWidget(self._class_row(name, colour))

    def _class_row(self, name: str, colour: str) -> QWidget:
        hint = "Press this, then click objects of this class. Clicking an example again takes it back."
        button = self.buttons[name] = Button("", hint, partial(self._toggle_class, name))
        button.setIcon(swatch(QColor(colour), 12))
        button.setCheckable(True)
        button.setMinimumWidth(1)
        holder = row(button, Button("Remove", "Remove this class, with its examples.", partial(self._remove, name)))
        holder.layout().setStretchFactor(button, 1)
        return holder

    def _fold(self, is_open: bool) -> None:
        if is_open:
            self._context.put_tools_down()
        else:
            self._choose(None)
        for role in (CLASSES, EXAMPLES):
            self._context.outputs.set_visible(role, is_open and self._objects.result_here is not None)

    def _forget(self) -> None:
        self._choose(None)
        self._context.outputs.remove(CLASSES, EXAMPLES)

    def _draw(self, *, unless_dismissed: bool) -> None:
        context, found, corrected = self._context, self._classes.classified, self._objects.result_here
        if not (corrected and self.heading.isChecked()) or (unless_dismissed and context.outputs.is_dismissed(CLASSES)):
            return
        if not self._classes.examples.names:
            context.outputs.remove(CLASSES, EXAMPLES)
            return
        # The first colour is for objects that have no class yet.
        corrected = found.corrected if found else corrected
        numbers = found.numbers[corrected.lut] + 2 if found else 1
        # Neighbours of one class would share an outline, so objects that fill the image are tinted instead.
        is_tinted = corrected.objects_fill
        is_new = context.outputs.get(CLASSES) is None
        numbers, colours = numbers * (corrected.lut > 0), [_UNCLASSIFIED, *_COLOURS]
        layer = colour_fragments(context, CLASSES, corrected, numbers, colours, opacity=0.25 if is_tinted else 1)
        if layer is not None and is_new and not is_tinted:
            layer.contour = 1
        self._draw_examples()

    def _draw_examples(self) -> None:
        context, clicks, names = self._context, self._classes.clicks_here, self._classes.examples.names
        if reference := context.reference:
            positions = [reference.to_data(click.voxel, click.sample) for click in clicks]
            points = np.reshape(positions, (-1, reference.layer.ndim))
            layer = context.outputs.show(EXAMPLES, "points", points, reference.transforms(), border_color="white")
            layer.selected_data, layer.editable = set(), False
            layer.size = _DOT_PIXELS / context.viewer.scene.camera.zoom / abs(reference.layer.scale[-1])
            if clicks:
                layer.face_color = [_COLOURS[names.index(click.name)] for click in clicks]

    def _update(self) -> None:
        examples, found = self._classes.examples, self._classes.classified
        reason = self._classes.fault or self._context.result_blocker
        for control in (self.add, self.network, *self.buttons.values()):
            control.block(reason)
        for name, button in self.buttons.items():
            clicked = sum(click.name == name for click in examples.clicks)
            total = f", {found.count(name):,} in all" if found else ""
            # Qt would take an ampersand for the mark of a shortcut.
            button.setText(f"{name.replace('&', '&&')}: {clicked} clicked{total}")
            button.setChecked(name == self.chosen)
        self.cancel.setVisible(self._classes.job.progress is not None)
        self.status.set_text(reason or self._advice())

    def _advice(self) -> str:
        examples, found = self._classes.examples, self._classes.classified
        if progress := self._classes.job.progress:
            return describe_progress(progress)
        if len(examples.names) < 2:
            return "Add two or more classes, and click about five objects of each."
        if not self.chosen and not examples.clicks:
            return "Press a class, then click about five objects of it."
        if found and found.held_back:
            return (
                f"In a test on your examples, {found.right} of {found.held_back} were right. Click any that are wrong."
            )
        return f"Click about five objects that are {self.chosen}." if self.chosen else ""
