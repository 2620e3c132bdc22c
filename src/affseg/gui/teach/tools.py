"""The one set of tools, which act on whatever objects are on screen, and their undo history."""

from collections.abc import Callable
from functools import partial

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QWidget

from affseg.analysis.correcting.gestures import Stroke
from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, CheckBox, Label, SpinBox, fill_column, grid, row
from affseg.gui.viewer.guides import YELLOW, circle_figure
from affseg.gui.viewer.pointer import Drag, MouseTool, Pointer, Touch
from affseg.session.gestures import Step
from affseg.store.project import Role
from affseg.text import counted

#: Each tool's key, what a drag does with it, and how it is used.
_TOOLS = {
    "Outline": ("O", Drag.BOX, "Drag a box around a missed or wrong object, or click it. Shift-click refines it."),
    "Right": ("R", Drag.BOX, "Click an outline that is right, or drag a box around several."),
    "Not an object": ("X", Drag.PAN, "Click what should not be outlined. Look-alikes go too, except in a check."),
    "Merge": ("M", Drag.PAN, "Click two objects, to make them one."),
    "Split": ("S", Drag.PAN, "Click in each of the two parts. For more parts, hold Shift for all but the last."),
    "Box is complete": ("C", Drag.BOX, "Drag a box in which every outline is right. The rest of it is background."),
    "Brush": (
        "B",
        Drag.STROKE,
        "Draw around a new object, or start inside one to extend it. Shift continues the last.",
    ),
    "Eraser": ("E", Drag.STROKE, "Brush your labels away, or trim an outline."),
    "Background": ("G", Drag.STROKE, "Brush or circle where there is no object."),
    "Dot": (
        "D",
        Drag.PAN,
        "To count: click each object in a box, then mark it complete. Click a dot to remove it.",
    ),
}
#: How the tools are used while they act on dots.
_HINTS_ON_DOTS = {
    "Right": "Click a ring that is right, or drag a box around several, to make them dots.",
    "Not an object": "Click a ring that should not be counted.",
    "Box is complete": "Drag a box in which every object has a dot. Click in a box to take it back.",
    "Eraser": "Brush your dots away.",
}
_NO_TOOL = "Choose a tool, and click what is wrong. Hold Space to move the picture."
_LEARNS = "Start training when I click"
_CLICKS = "clicks"
#: In screen pixels.
_CLICK_RADIUS = 5
#: In pixels of the image. However far it is zoomed in, a click so near a dot is on it.
_MIN_DOT_RADIUS = 2


class ToolBox(QWidget):
    def __init__(self, context: Context, pointer: Pointer) -> None:
        super().__init__()
        self._context, self._pointer = context, pointer
        self._gestures = gestures = context.session.gestures
        #: The clicks so far of a merge or a split.
        self._clicks: list[Touch] = []
        actions: dict[str, Callable[[Touch], object]] = {
            "Outline": self._outline,
            "Right": lambda touch: gestures.confirm(touch.place),
            "Not an object": lambda touch: gestures.reject(touch.place.sample, touch.path[0]),
            "Merge": partial(self._collect_click, gestures.merge),
            "Split": partial(self._collect_click, gestures.split),
            "Box is complete": self._complete,
            "Brush": lambda touch: gestures.brush(self._stroke(touch), continues=touch.has_shift),
            "Eraser": lambda touch: gestures.erase(self._stroke(touch)),
            "Background": lambda touch: gestures.mark_background(self._stroke(touch)),
        }
        self._dots = dots = context.session.dots
        on_dots: dict[str, Callable[[Touch], object]] = {
            "Dot": lambda touch: dots.toggle(touch.place.sample, touch.path[0], self._click_radii(touch)),
            "Right": lambda touch: dots.confirm(touch.place, self._click_radii(touch)),
            "Not an object": lambda touch: dots.reject(touch.place, self._click_radii(touch)),
            "Box is complete": self._complete_dots,
            "Eraser": lambda touch: dots.erase(self._stroke(touch)),
        }

        def act(name: str, touch: Touch) -> None:
            (on_dots if dots.is_on and name in on_dots else actions)[name](touch)

        self._tools = {name: MouseTool(drag, partial(act, name)) for name, (_, drag, _) in _TOOLS.items()}
        self.buttons = {name: self._tool_button(name, key, hint) for name, (key, _, hint) in _TOOLS.items()}
        self.hint = Label(_NO_TOOL)
        # No button may move from under the mouse as the hint changes.
        self.hint.setFixedHeight(2 * self.hint.fontMetrics().lineSpacing() + 8)
        self.dot_status = Label()
        self.brush_width = SpinBox("The width of the brush. Keys: [ and ]", minimum=1, maximum=200, suffix=" px")
        self.brush_width.setValue(pointer.brush_width)
        self.undo = Button("Undo", "", self._undo)
        self.redo = Button("Redo", "", gestures.redo)
        self.learns = CheckBox(
            _LEARNS,
            "A gesture starts training, which stops again a minute after the last one. Without this, press Train.",
        )
        self.learns.setChecked(gestures.starts_training)
        for button in (self.undo, self.redo):
            # One that had the focus would, on being disabled, pass it to a field that swallows the keys.
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        fill_column(
            self,
            grid(3, *self.buttons.values()),
            self.hint,
            row(self.undo, self.redo, self.brush_width),
            self.learns,
            self.dot_status,
        )

        keys = {
            "Escape": self._leave,
            "Control-Z": self._undo,
            "Control-Shift-Z": gestures.redo,
            "Control-Y": gestures.redo,
        }
        keys |= {"[": self.brush_width.stepDown, "]": self.brush_width.stepUp}
        for key, action in keys.items():
            context.bind_key(key, action)
        self.brush_width.valueChanged.connect(pointer.set_brush_width)
        self.learns.toggled.connect(lambda is_on: gestures.set_starts_training(is_on))
        gestures.stepped.connect(self._show_step)
        pointer.changed.connect(self._show_tool)
        context.picture_leaving.connect(self._forget_clicks)
        context.changed.connect(self._update)

    @property
    def tool(self) -> str | None:
        return next((name for name, tool in self._tools.items() if tool is self._pointer.tool), None)

    def take_up(self, name: str) -> None:
        if self.buttons[name].isEnabled():
            self._pointer.take_up(self._tools[name])

    def _tool_button(self, name: str, key: str, hint: str) -> Button:
        button = Button(name, f"{hint} Key: {key}", partial(self._pointer.toggle, self._tools[name]))
        button.setCheckable(True)
        self._context.bind_key(key, partial(self.take_up, name))
        return button

    def _outline(self, touch: Touch) -> None:
        if touch.has_shift and touch.is_click:
            self._gestures.refine_outline(touch.place.sample, touch.path[0])
        else:
            self._gestures.outline(touch.place)

    def _complete(self, touch: Touch) -> None:
        if touch.is_click:
            raise InputError("Drag a box, from one corner to the other.")
        self._gestures.complete(touch.place)

    def _complete_dots(self, touch: Touch) -> None:
        if touch.is_click:
            self._dots.reopen(touch.place.sample, touch.path[0])
        else:
            self._dots.complete(touch.place)

    def _click_radii(self, touch: Touch) -> tuple[float, ...]:
        """How far a click reaches, in voxels along each axis. Across the plane in view, that is 0."""
        context, sizes = self._context, np.array(touch.place.image.voxel_size)
        is_in_plane = context.reference.displayed(context.viewer) if context.reference else True
        reach = max(_CLICK_RADIUS / context.viewer.scene.camera.zoom, _MIN_DOT_RADIUS * sizes.min())
        return tuple((is_in_plane * reach / sizes).tolist())

    def _stroke(self, touch: Touch) -> Stroke:
        return Stroke(touch.place.sample, touch.path, self._pointer.brush_radii(touch.place.image))

    def _collect_click(self, gesture: Callable[..., None], touch: Touch) -> None:
        clicks = [*(click for click in self._clicks if click.place.sample == touch.place.sample), touch]
        if len(clicks) > 1 and not touch.has_shift:
            self._forget_clicks()
            gesture(touch.place.sample, [click.path[0] for click in clicks])
        elif reference := self._context.reference:
            self._clicks = clicks
            radii = _CLICK_RADIUS / self._context.viewer.scene.camera.zoom / np.array(reference.image.voxel_size)
            self._pointer.guides.set(_CLICKS, YELLOW, [circle_figure(click.path[0], radii) for click in clicks])

    def _forget_clicks(self) -> bool:
        """Give up a merge or a split that is under way, and say whether there was one."""
        clicks, self._clicks = self._clicks, []
        self._pointer.guides.clear(_CLICKS)
        return bool(clicks)

    def _undo(self) -> None:
        if not self._forget_clicks():
            self._gestures.undo()

    def _leave(self) -> None:
        if not self._forget_clicks():
            self._context.put_tools_down()

    def _show_step(self, step: Step) -> None:
        if step.picture is not self._context.session.data.current:
            self._context.message.emit(f"That was '{step.name}' in {step.picture.name}.", False)

    def _show_tool(self) -> None:
        self._forget_clicks()
        for name, button in self.buttons.items():
            button.setChecked(name == self.tool)
        was_on = self._dots.is_on
        # A box belongs to what was marked before it.
        if self.tool not in (None, "Box is complete"):
            self._dots.choose(self.tool == "Dot")
        self._update()
        if self._dots.is_on != was_on:
            self._context.changed.emit()

    def _describe_dots(self) -> str:
        data = self._context.session.data
        dots = counted(sum(dotted.dots for dotted in data.dotted), "dot")
        if data.can_learn_dots:
            return f"It learns from {dots}. Rings are what it finds."
        return "To learn, it needs dots, and a box of them that is marked as complete." if data.has_dots else ""

    def _update(self) -> None:
        context, gestures = self._context, self._gestures
        for button in self.buttons.values():
            button.block(None if context.reference else "Open an image first.")
        hints = {name: hint for name, (*_, hint) in _TOOLS.items()} | (_HINTS_ON_DOTS if self._dots.is_on else {})
        self.hint.set_text(hints[self.tool] if self.tool else _NO_TOOL)
        self.dot_status.set_text(self._describe_dots())
        for button, step, key in ((self.undo, gestures.to_undo, "Z"), (self.redo, gestures.to_redo, "Y")):
            button.explanation = f"{button.text()}: {step and step.name}. Key: Ctrl-{key}"
            button.block(None if step else f"There is nothing to {button.text().lower()}.")
        picture = context.session.data.current
        role = picture.chosen_role if picture else None
        teaches = role in (None, Role.LEARN)
        self.learns.setText(_LEARNS if teaches else f"Nothing is learned from this picture: '{role}'")
        self.learns.block(None if teaches else "Your gestures still correct its objects. Change its role under Images.")
        if self.tool == "Outline" and context.view:
            context.session.outlining.prepare(context.view)
