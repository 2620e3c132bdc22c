"""Classes per voxel: naming them, marking them, and seeing how well the network tells them apart."""

from collections.abc import Callable

from qtpy.QtCore import QTimer
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QTableWidget, QTableWidgetItem

from affseg.gui.context import Context
from affseg.gui.controls.widgets import (
    Button,
    CheckBox,
    Collapsible,
    ComboBox,
    Label,
    LineEdit,
    column,
    describe_progress,
    row,
    set_tooltip,
    swatch,
)
from affseg.gui.viewer.class_layers import PREDICTED, MarkingLayers, colour_of, show_prediction
from affseg.ops.metrics import Confusion
from affseg.pipelines.messages import describe_classes
from affseg.progress import Progress
from affseg.session.jobs import Ended
from affseg.training.events import ClassesScored

_REFRESH_MILLISECONDS = 1500
_ROW_HEIGHT = 20
_HOW = "Name two or more classes, mark each in a few places, and train. 'Other' makes a good class for all the rest."


class VoxelClassesGroup(Collapsible):
    """The controls for voxel classes. Marks are stored with a picture's labels, which the first mark begins."""

    def __init__(self, context: Context) -> None:
        self._context, self._classes = context, context.session.data.classes
        self.layers: MarkingLayers | None = None
        #: The view and the version of the weights that were last predicted.
        self._predicted: object = None
        self._wanted_tool: Callable[[MarkingLayers], None] | None = None
        self.name = LineEdit("The name for a new class, or the new name of the chosen one.", "name, such as glia")
        self.add = Button("Add", "Add a class of this name.", self._add)
        self.rename = Button("Rename", "Give the chosen class this name.", self._rename)
        self.chosen = ComboBox("The class that you are marking.")
        self.brush = Button("Brush", "Paint strokes within things of this class. No outline is needed.", self._brush)
        self.click = Button("Click", "Click on things of this class. Delete removes a selected point.", self._click)
        self.remove = Button("Remove", "Remove this class. Adding its name again restores its marks.", self._remove)
        self.live = CheckBox("Show predicted classes", "Colour the view by class, as you move and the network learns.")
        self.whole = Button("This picture", "Predict the class of every voxel, as a layer.", self._whole)
        self.scores, self.status, self.matrix = Label(_HOW), Label(), _ConfusionTable()
        body = column(
            row(self.name, self.add, self.rename),
            row(self.chosen, self.brush, self.click, self.remove),
            row(self.live, self.whole),
            self.status,
            self.scores,
            self.matrix,
        )
        super().__init__("Classes of tissue", "Also tell kinds of things apart, such as mitochondria and glia.", body)
        self._refresh = QTimer(self, interval=_REFRESH_MILLISECONDS)
        self._refresh.timeout.connect(self._predict_view)
        self.name.returnPressed.connect(self.add.click)
        self.chosen.currentIndexChanged.connect(lambda _: self._choose())
        self.live.toggled.connect(self._toggle_live)
        context.session.training.job.on(ClassesScored, self._show_scores)
        context.session.preview.classes_job.on(Progress, self._show_progress)
        context.session.preview.classes_job.ended.connect(self._show_prediction)
        self.heading.toggled.connect(lambda _: self._update())
        context.changed.connect(self._update)
        self._offer()

    def _remove_layers(self) -> None:
        if self.layers:
            self.layers.remove()
        self.layers = None

    def _add(self) -> None:
        with self._context.user_action():
            self._offer(self._classes.add(self.name.text()))

    def _rename(self) -> None:
        with self._context.user_action():
            self._classes.rename(self.chosen.value, self.name.text())
            self._offer()

    def _remove(self) -> None:
        with self._context.user_action():
            self._classes.remove(self.chosen.value)
            self._offer()

    def _offer(self, chosen: int | None = None) -> None:
        self.name.clear()
        self.chosen.offer({name: number for number, name in self._classes.names.items()})
        for place, number in enumerate(self._classes.names):
            self.chosen.setItemIcon(place, swatch(QColor.fromRgbF(*colour_of(number)), 10))
        self.chosen.value = chosen or self.chosen.value
        if self.layers:
            self.layers.redraw()
        self._choose()

    def _choose(self) -> None:
        if self.layers:
            self.layers.choose(self.chosen.value or 0)

    def _brush(self) -> None:
        self._take_up(MarkingLayers.brush)

    def _click(self) -> None:
        self._take_up(MarkingLayers.click)

    def _take_up(self, tool: Callable[[MarkingLayers], None]) -> None:
        """A picture that has no labels yet gets its layers a moment later."""
        with self._context.user_action():
            self._wanted_tool = tool
            if not self.layers:
                self._context.session.gestures.start_labelling()

    def _toggle_live(self, is_on: bool) -> None:
        self._predicted = None
        self._context.outputs.set_visible(PREDICTED, is_on)
        if not is_on:
            self._refresh.stop()
            return
        self._refresh.start()
        if reference := self._context.reference:
            self._context.outputs.reserve(PREDICTED, "labels", reference, opacity=0.3)
            self._predict_view()

    def _predict_view(self) -> None:
        context, session = self._context, self._context.session
        if context.outputs.is_dismissed(PREDICTED):
            self.live.setChecked(False)
        elif context.view and session.model.is_ready and not session.preview.classes_job.is_running:
            before, self._predicted = self._predicted, (context.view, session.model.source.version)
            if before != self._predicted:
                session.preview.predict_classes(context.view)

    def _whole(self) -> None:
        if reference := self._context.reference:
            self.live.setChecked(False)
            self._context.outputs.set_visible(PREDICTED, True)
            with self._context.user_action():
                self._context.session.preview.predict_classes(reference.image)

    def _show_scores(self, event: ClassesScored) -> None:
        self.scores.set_text(describe_classes(event.confusion))
        self.matrix.fill(event.confusion)

    def _show_progress(self, event: Progress) -> None:
        if not self.live.isChecked():
            self.status.set_text(describe_progress(event))

    def _show_prediction(self, event: Ended) -> None:
        self.status.set_text("")
        if event.result:
            show_prediction(self._context, event.result)
        elif event.error:
            self.live.setChecked(False)

    def _update(self) -> None:
        picture, reference = self._context.session.data.current, self._context.reference
        is_in_use = picture and picture.painting and reference and self.heading.isChecked()
        marks = self._classes.marks_on(picture.pair) if picture and picture.pair and is_in_use else None
        shown = (self.layers.marks, self.layers.reference) if self.layers else None
        if shown != ((marks, reference) if marks else None):
            self._remove_layers()
            self.layers = MarkingLayers(self._context, marks, reference) if marks and reference else None
            self._choose()
        if self.layers and (tool := self._wanted_tool):
            self._wanted_tool = None
            tool(self.layers)
        self.setVisible(reference is not None)
        for control in (self.chosen, self.brush, self.click, self.rename, self.remove):
            control.block(None if self._classes.names else "Type a name, and add a class first.")
        is_trained = self._context.session.model.is_ready
        self.whole.block(None if is_trained else "Mark at least two classes, and train first.")


class _ConfusionTable(QTableWidget):
    def __init__(self) -> None:
        super().__init__()
        set_tooltip(self, "Each row is a class that you marked: the share of its held-back marks taken for each class.")
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        self.verticalHeader().setMaximumWidth(110)
        self.hide()

    def fill(self, confusion: Confusion | None) -> None:
        self.setVisible(confusion is not None)
        if confusion is None:
            return
        self.setRowCount(len(confusion.names))
        self.setColumnCount(len(confusion.names))
        self.setVerticalHeaderLabels(confusion.names)
        self.setHorizontalHeaderLabels([f"as {name}" for name in confusion.names])
        for marked, counts in enumerate(confusion.counts):
            for predicted, count in enumerate(counts):
                self.setItem(marked, predicted, QTableWidgetItem(f"{count / counts.sum():.0%}" if counts.any() else ""))
        self.setFixedHeight(self.horizontalHeader().sizeHint().height() + self.verticalHeader().length() + 6)
