"""Checking the count: the buttons that lead through random boxes, and the view of each."""

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QWidget

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, column, fill_column, row, set_tone, set_tooltip
from affseg.gui.viewer.guides import BLUE, Guides, box_figure
from affseg.pipelines.datatypes import View

_GUIDE = "count check"
_START, _GO_ON = "Check the count", "Check more boxes"
_PURPOSE = "Fix what is wrong in a few random boxes, and learn how far to trust the counts."
_UNCHECKED = f"Counts are unchecked: Teach > {_START}."
_CONFIRM, _RETURN = "Box is right (K)", "Back to the box"
#: The view is this much wider than the box, since the objects that reach into it count too.
_VIEW_WIDTH = 1.5
#: For each axis that a volume can be looked along, the button that turns to the next.
_TURNS = {"z": ("y", "Front view"), "y": ("x", "Side view"), "x": ("z", "Top view")}


class CountCheckGroup(QWidget):
    def __init__(self, context: Context, guides: Guides) -> None:
        super().__init__()
        self._context, self._guides = context, guides
        self._check = check = context.session.count_check
        self._has_turned = False
        #: For each axis of a volume, the planes of the box that the user has looked at.
        self._seen_planes: list[set[int]] = [set(), set(), set()]
        self.start = Button(_START, f"{_PURPOSE} Training stops meanwhile.", self._start)
        self.confirm = Button(
            _CONFIRM,
            "Every object in the blue box has its own outline, also those that reach out of it. Key: K",
            self._confirm,
        )
        self.turn = Button("", "Look at the box from another side. The tools work there too. Key: T", self._turn)
        self.finish = Button(
            "Finish", "End the check. What it has found is kept, and you can go on later.", check.leave
        )
        self.hint = Label()
        self._active = column(row(self.confirm, self.turn, self.finish), self.hint)
        fill_column(self, self.start, self._active)
        for button in (self.start, self.confirm, self.turn, self.finish):
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        context.bind_key("K", self.confirm.click)
        context.bind_key("T", self.turn.click)
        check.box_shown.connect(self._show_box)
        check.changed.connect(self._follow_check)
        check.ended.connect(self._show_end)
        context.picture_shown.connect(self._draw_box)
        context.view_changed.connect(self._note_plane)
        context.view_changed.connect(self._update)
        context.changed.connect(self._update)

    @property
    def _box_here(self) -> View | None:
        """The box to check, if it is in the picture that is shown."""
        view, reference = self._check.view, self._context.reference
        return view if view and reference and reference.shows(view.image) else None

    @property
    def _is_in_sight(self) -> bool:
        """Whether the box is on screen with its outlines, or is so on other planes."""
        box, seen = self._box_here, self._context.view
        if not (box and seen and seen.sample == box.sample and self._check.can_confirm):
            return False
        return bool(np.all(np.greater((box.box & seen.box).shape, 0) | np.equal(seen.box.shape, 1)))

    @property
    def _depth_axis(self) -> str:
        """The axis of a volume that the user looks along."""
        reference = self._context.reference
        return "zyx"[int(np.argmin(reference.displayed(self._context.viewer)))] if reference else "z"

    @property
    def _has_looked_through(self) -> bool:
        """Whether the user has moved through the planes of a volume's box, to within an object of both its ends."""
        view, check = self._check.view, self._check.check
        if not (view and check) or len(view.box.shape) == 2:
            return True
        needed = np.maximum(np.subtract(view.box.shape, 2 * np.array(check.extent)), np.minimum(view.box.shape, 2))
        spans = [max(planes) - min(planes) + 1 if planes else 0 for planes in self._seen_planes]
        return bool(np.any(spans >= needed))

    def _note_plane(self) -> None:
        view, seen = self._box_here, self._context.view
        if view and seen and seen.sample == view.sample and len(view.box.shape) == 3:
            axis = "zyx".index(self._depth_axis)
            # The 3D view shows all planes at once.
            self._seen_planes[axis] |= {seen.box.start[axis], seen.box.stop[axis] - 1}

    def _start(self) -> None:
        with self._context.user_action():
            self._check.start()

    def _confirm(self) -> None:
        with self._context.user_action():
            if not self._is_in_sight:
                self._check.return_to_box()
            elif self._has_looked_through:
                self._check.confirm()
            else:
                raise InputError("Look through the box's other planes first, with the slider or the arrow keys.")

    def _turn(self) -> None:
        self._look_along(_TURNS[self._depth_axis][0])
        self._fill_view()

    def _look_along(self, axis: str) -> None:
        reference, dims = self._context.reference, self._context.viewer.dims
        if reference and len(reference.image.shape) == 3:
            letters = reference.axes.rjust(dims.ndim)
            last = [letters.index(letter) for letter in axis + "zyx".replace(axis, "")]
            dims.order = (*(n for n in range(dims.ndim) if n not in last), *last)
            # The arrow keys then step through the planes.
            dims.last_used = last[0]
        self._has_turned = axis != "z"

    def _show_box(self) -> None:
        self._context.viewer.dims.ndisplay = 2
        self._look_along("z")
        self._fill_view()
        self._draw_box()

    def _fill_view(self) -> None:
        viewer, reference, view = self._context.viewer, self._context.reference, self._box_here
        if reference and view:
            reference.go_to(viewer, view.box.centre, view.sample)
            lengths = np.multiply(view.box.shape, view.image.voxel_size) / view.image.voxel_size[-1]
            reference.zoom_to(viewer, _VIEW_WIDTH * lengths[reference.displayed(viewer)].max())

    def _draw_box(self) -> None:
        view = self._box_here
        self._guides.set(_GUIDE, BLUE, [box_figure(view.sample, view.box)] if view else [])

    def _follow_check(self) -> None:
        if not self._check.view:
            self._seen_planes = [set(), set(), set()]
        if self._has_turned and not self._check.view:
            self._look_along("z")
        self._draw_box()
        self._context.changed.emit()

    def _show_end(self, reason: str) -> None:
        # A stray click would start training, and so outdate the check.
        self._context.put_tools_down()
        self._context.message.emit(reason, False)

    def _describe_task(self) -> str:
        view, check = self._check.view, self._check.check
        if not (view and check):
            return "Stopping training..." if self._context.session.training.is_running else "Outlining a random box..."
        task = f"Box {len(check.tallies) + 1}: with the tools above, fix what is missed, extra, merged or split"
        if len(view.box.shape) == 3:
            axis = "zyx".index(self._depth_axis)
            task += f" on planes {view.box.start[axis]} to {view.box.stop[axis] - 1} (arrow keys)"
        return f"{task} in the blue box. Rough outlines will do."

    def _update(self) -> None:
        check = self._check
        self.start.setVisible(not check.is_active)
        self._active.setVisible(check.is_active)
        self.start.block(check.blocker)
        self.start.setText(_GO_ON if check.statement and check.can_go_on else _START)
        is_volume = self._box_here is not None and len(self._box_here.box.shape) == 3
        self.turn.setVisible(is_volume)
        self.turn.block(None if is_volume else "Only a volume has side views.")
        self.turn.setText(_TURNS[self._depth_axis][1] if is_volume else "")
        is_waiting = not check.view or (self._context.session.objects.job.is_running and not check.can_confirm)
        self.confirm.block("The next box is on its way." if is_waiting else None)
        self.confirm.setText(_CONFIRM if is_waiting or self._is_in_sight else _RETURN)
        self.hint.set_text(self._describe_task() if check.is_active else "")


class CountStatement(Label):
    """What the latest check has found, or the way to one. It stands by the verdict, which is always in sight."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._check = context.session.count_check
        self._shown: tuple[str, bool] | None = None
        context.changed.connect(self._update)

    def _update(self) -> None:
        controller = self._check
        statement, check = controller.statement, controller.check
        text = statement or ("" if controller.blocker or controller.is_active else _UNCHECKED)
        is_doubtful = controller.is_stale or bool(check and check.estimate.is_poor)
        if (text, is_doubtful) != self._shown:
            self._shown = text, is_doubtful
            self.set_text(text)
            set_tone(self, ("warning" if is_doubtful else "news") if statement else None)
            set_tooltip(self, check.describe_method() if check and statement else _PURPOSE)
