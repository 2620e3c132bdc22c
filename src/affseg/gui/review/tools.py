"""The Review step's tools: one is active at a time, and turns clicks and strokes into corrections."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from affseg.analysis.correcting import edits, holes, seeded
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, SpinBox
from affseg.gui.review.marks import ReviewMarks
from affseg.gui.review.pointer import ReviewPointer, Touch
from affseg.gui.viewer.outputs import OBJECTS, set_visible

_HINTS = {
    "Merge": "Click two objects, to make them one.",
    "Split": "Click in each of the two parts. For more parts, hold Shift for all but the last.",
    "Delete": "Click what is not an object.",
    "Add": "Click the middle of an object that was missed.",
    "Confirm": "Click an object that is right. It then stays as it is, and teaches the network.",
    "Paint": "Start inside an object to extend it, or outside for a new one. With Shift, continue the last.",
    "Erase": "Brush over what should be no object.",
    "Fill": "Click an object, to fill its holes.",
}
_BRUSHES = ("Paint", "Erase")
_SEED_PIXELS = 11


class ReviewTools(QObject):
    taken_up = Signal()
    put_down = Signal()
    #: The user has selected another layer than the objects.
    left = Signal()

    def __init__(self, context: Context, marks: ReviewMarks, shown: Callable[[], Corrected | None]):
        """`shown` gives the corrected objects, if they are those on screen."""
        super().__init__(context)
        self._context, self._marks, self._shown = context, marks, shown
        self._review = context.session.review
        self.buttons = {name: Button(name, hint, partial(self._toggle, name)) for name, hint in _HINTS.items()}
        for button in self.buttons.values():
            button.setCheckable(True)
        self.hint = Label()
        self.width = SpinBox("The width of the brush.", minimum=1, maximum=200, value=7, suffix=" px", visible=False)
        self.tool: str | None = None
        self._layer: Any = None
        #: The clicks so far of a merge or a split.
        self._touches: list[Touch] = []
        self._last: Touch | None = None
        self._pointer = ReviewPointer(context, lambda: shown() if self.tool else None)
        self._pointer.clicked.connect(self._click)
        self._pointer.stroking.connect(lambda touch: self._dots([touch], self.width.value()))
        self._pointer.stroked.connect(self._stroke)
        # Adding a layer takes the selection away for a moment, so it is looked at only afterwards.
        self._after_selecting = QTimer(self, singleShot=True, interval=0)
        self._after_selecting.timeout.connect(self._check_layer)
        context.listen(context.viewer.layers.selection.events.active, self._note_selection)
        context.on_close(self._let_go)
        context.mouse_freed.connect(lambda: self.take_up(None))

    def take_up(self, tool: str | None) -> None:
        """Activate `tool`, or none. The objects layer is selected, so that strokes and undo reach no other."""
        had_one = self.tool is not None
        self._let_go()
        corrected, layer = self._shown(), self._context.outputs.get(OBJECTS)
        self.forget_clicks()
        if tool and corrected and layer is not None:
            self._marks.reserve(corrected)
            set_visible(layer, True)
            self._context.visibility.uncover()
            self._context.viewer.layers.selection.active = layer
            self.tool, self._layer, self._pointer.paints = tool, layer, tool in _BRUSHES
            layer.mouse_pan = tool not in _BRUSHES
        for name, button in self.buttons.items():
            button.setChecked(name == self.tool)
        self.hint.set_text(_HINTS.get(self.tool or "", ""))
        self.width.setVisible(self.tool in _BRUSHES)
        if self.tool:
            self.taken_up.emit()
        elif had_one:
            self.put_down.emit()

    def forget_clicks(self) -> bool:
        """Give up a merge or a split that is under way, and say whether there was one."""
        touches, self._touches = self._touches, []
        if touches:
            self._marks.clear()
        return bool(touches)

    def refresh(self) -> None:
        """Clear stale outlines, and set the mouse mode again, which napari resets when the objects are redrawn."""
        if not self._touches:
            self._marks.clear()
        if self.tool:
            self._layer.mouse_pan = self.tool not in _BRUSHES

    def end_stroke(self) -> None:
        """Clear the drawn stroke, once it has been applied or refused."""
        if not self._touches:
            self._marks.clear_dots()

    def _toggle(self, tool: str) -> None:
        self.take_up(None if self.tool == tool else tool)

    def _let_go(self) -> None:
        if self._layer is not None:
            self._layer.mouse_pan = True
        self.tool = self._layer = None

    def _note_selection(self, event: Any) -> None:
        if not self._context.session.is_closed:
            self._after_selecting.start()

    def _check_layer(self) -> None:
        context = self._context
        if not context.session.is_closed and context.viewer.layers.selection.active is not context.outputs.get(OBJECTS):
            self.take_up(None)
            self.left.emit()

    def _click(self, touch: Touch) -> None:
        if not (corrected := self._shown()):
            return
        self._context.message.emit("", False)
        tool, sample, point = self.tool, touch.sample, touch.path[0]
        if tool in _BRUSHES:
            self._context.message.emit("Painting works on one plane at a time. Switch to the 2D view.", False)
        elif tool == "Add":
            self._do(lambda corrected: seeded.add(corrected, sample, point))
        elif not (label := corrected.object_at(sample, point)):
            self._context.message.emit("There is no object here. Click on a coloured one.", False)
        elif tool in ("Merge", "Split"):
            self._collect_click(corrected, touch, label)
        elif tool == "Fill":
            self._review.do(
                lambda corrected, monitor: holes.fill_holes(corrected, _label_at(corrected, touch), monitor)
            )
        else:
            edit = edits.delete if tool == "Delete" else edits.confirm
            self._do(lambda corrected: edit(corrected, [_label_at(corrected, touch)]))

    def _collect_click(self, corrected: Corrected, touch: Touch, label: int) -> None:
        touches = self._touches = [*self._touches, touch]
        if len(touches) == 1 or touch.has_shift:
            members = [np.concatenate([corrected.members(_label_at(corrected, other) or label) for other in touches])]
            self._marks.outline(corrected, touch.sample, members, touch.path[0])
            zoom = self._context.viewer.scene.camera.zoom
            self._dots(touches, _SEED_PIXELS / zoom / abs(self._layer.scale[-1]))
            return
        self.forget_clicks()
        if self.tool == "Merge":
            self._do(lambda corrected: edits.merge(corrected, [_label_at(corrected, touch) for touch in touches]))
        else:
            self._do(lambda corrected: seeded.split(corrected, touch.sample, [touch.path[0] for touch in touches]))

    def _stroke(self, touch: Touch) -> None:
        self._context.message.emit("", False)
        if not (reference := self._context.reference):
            return
        dims, sizes = self._context.viewer.dims, np.array(reference.image.voxel_size)
        displayed = reference.axes.rjust(dims.ndim)
        in_plane = np.array([displayed.index(axis) in dims.displayed for axis in reference.image.space])
        radii = (in_plane * self.width.value() / 2 * sizes.min() / sizes).tolist()
        is_erasing, start = self.tool == "Erase", self._last if touch.has_shift and self._last else touch
        self._last = self._last if is_erasing else touch

        def stroke(corrected: Corrected) -> Edit:
            label = 0 if is_erasing else _label_at(corrected, start) or None
            return edits.stroke(corrected, label, np.array(touch.path), radii, touch.sample)

        self._do(stroke)

    def _dots(self, touches: list[Touch], width: float) -> None:
        if corrected := self._shown():
            points = [point for touch in touches for point in touch.path[:: max(1, int(width / 4))]]
            self._marks.dots(corrected, touches[0].sample, points, width)

    def _do(self, gesture: Callable[[Corrected], Edit]) -> None:
        self._review.do(lambda corrected, _: gesture(corrected))


def _label_at(corrected: Corrected, touch: Touch) -> int:
    """The object at the start of `touch`. Call it when the edit runs, since earlier edits may change the ids."""
    return corrected.object_at(touch.sample, touch.path[0])
