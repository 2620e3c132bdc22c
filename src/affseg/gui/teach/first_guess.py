"""The controls of the first guess, which are shown until the project has a model: its method, and the objects' size."""

import math

from napari.layers import Labels as LabelsLayer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QLabel, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, ComboBox, SpinBox, fill_column, row
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.viewer.layers import labels_of
from affseg.gui.viewer.outputs import is_output, set_visible
from affseg.gui.viewer.pointer import Drag, MouseTool, Pointer, Touch
from affseg.pipelines.models import ModelWord
from affseg.session.first_guess import example_diameter
from affseg.store.image import Labels

_BUILT_IN = {"general": ModelWord.GENERAL, "threshold": ModelWord.THRESHOLD, "none": None}
_MAX_DIAMETER = 2000
_HOW_TO_MEASURE = "Drag across a typical object, from edge to edge. Or click one that is painted, or outlined rightly."


class FirstGuessGroup(QWidget):
    def __init__(self, context: Context, layers: PictureLayers, pointer: Pointer) -> None:
        super().__init__()
        self._context = context
        self._layers, self._pointer = layers, pointer
        self._guess = context.session.first_guess
        self._tool = MouseTool(Drag.CIRCLE, self._measure)
        self.method = ComboBox(
            "What outlines the image until you train: the general model, a threshold for bright objects, "
            "or a layer of labels from another program, such as Cellpose."
        )
        self.diameter = SpinBox(
            "How many pixels a typical object is across. Type 0 to have it found in each image.",
            maximum=_MAX_DIAMETER,
            suffix=" px",
            keyboardTracking=False,
        )
        self.diameter.setButtonSymbols(SpinBox.ButtonSymbols.NoButtons)
        # napari's style sheet overrules a width that is set in any other way.
        self.diameter.setStyleSheet("QSpinBox { padding: 1px; min-width: 82px; }")
        self.measure = Button("Size", f"Show how large the objects are. {_HOW_TO_MEASURE}", self._toggle_tool)
        self.measure.setCheckable(True)
        fill_column(self, row(QLabel("First guess"), self.method, self.diameter, self.measure))
        self.method.currentIndexChanged.connect(self._choose_method)
        self.diameter.valueChanged.connect(self._set_diameter)
        pointer.changed.connect(lambda: self.measure.setChecked(pointer.tool is self._tool))
        self._guess.method_changed.connect(self._show_method)
        context.listen_to_layers(self._offer_methods)
        context.changed.connect(self._update)
        self._offer_methods()

    def _offer_methods(self) -> None:
        layers = [layer for layer in self._context.viewer.layers if isinstance(layer, LabelsLayer)]
        chosen = self.method.value
        self.method.offer(_BUILT_IN | {f"layer '{layer.name}'": layer for layer in layers if not is_output(layer)})
        if self.method.value is not chosen and isinstance(self._guess.method, Labels):
            # Its layer was deleted, and napari cannot change others while it is telling of that.
            self._context.soon(self._choose_method)

    def _choose_method(self) -> None:
        method = self.method.value
        with self._context.user_action():
            if isinstance(method, LabelsLayer):
                # Another program's errors must not be learned as the truth, nor cover the outlines.
                if method is self._layers.label_layers[0]:
                    self._layers.use_labels(None, None, sparse=False)
                set_visible(method, False)
                method = labels_of(method, self._context.raw)
            self._guess.set_method(method)

    def _show_method(self) -> None:
        if not isinstance(self._guess.method, Labels):
            self.method.set_silently(self._guess.method)

    def _set_diameter(self, pixels: int) -> None:
        with self._context.user_action():
            self._guess.set_diameter(pixels or None)

    def _toggle_tool(self) -> None:
        self._pointer.toggle(self._tool)
        self._context.message.emit(_HOW_TO_MEASURE if self._pointer.tool else "", False)

    def _measure(self, touch: Touch) -> None:
        session = self._context.session
        if touch.is_click:
            diameter = example_diameter(touch.place, session.data.training, session.preview.segmentation)
        else:
            diameter = math.dist(touch.path[0], touch.path[-1])
        self._guess.set_diameter(round(diameter))
        self._pointer.take_up(None)

    def _update(self) -> None:
        guess, session = self._guess, self._context.session
        self.setVisible(self._context.raw is not None and not (session.model.is_expected or session.dots.is_alone))
        has_size = isinstance(guess.method, ModelWord)
        for control in (self.diameter, self.measure):
            control.block(None if has_size else "Only the general model and the threshold use the size of objects.")
        found = guess.guess.diameter if guess.guess and not guess.diameter else None
        automatic = f"auto: {found:.0f} px" if found else "auto"
        # Setting either would undo what the user is typing.
        with QSignalBlocker(self.diameter):
            if self.diameter.specialValueText() != automatic:
                self.diameter.setSpecialValueText(automatic)
            if self.diameter.value() != (guess.diameter or 0):
                self.diameter.setValue(round(guess.diameter or 0))
