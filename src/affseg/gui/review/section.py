"""The Review step: going through the likely errors, and correcting objects by click."""

from collections.abc import Callable
from typing import Any

import numpy as np
from qtpy.QtCore import Qt

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrected import Corrected
from affseg.geometry import Box, Shape
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, CheckBox, Label, Section, describe_progress, row
from affseg.gui.review.bulk_edits import FiltersGroup
from affseg.gui.review.marks import ReviewMarks
from affseg.gui.review.tools import ReviewTools
from affseg.gui.segment.objects_layer import ObjectsLayer
from affseg.gui.viewer.live_view import LiveView
from affseg.gui.viewer.outputs import set_visible
from affseg.session.review_questions import Question

_TEACH = "Teach the network"
_TEACH_TOOLTIP = (
    "Corrected and confirmed objects become annotation, and deleted ones background. Training picks them up as it "
    "runs. Objects that you have annotated already stay as you painted them."
)
_ONLY_A_VIEW = "A result of 'This view' is only a trial, and is not kept. To correct objects, press 'Whole image'."
_NOT_OPEN, _TRY_AGAIN = "The objects are without your corrections.", "Press 'Whole image' to try again."
#: In the image's pixels: the least and the most that is shown around a place in question.
_VIEW_WIDTHS = (96, 512)


class ReviewSection(Section):
    def __init__(self, context: Context, objects: ObjectsLayer, live: LiveView) -> None:
        super().__init__()
        self._context, self._objects, self._live = context, objects, live
        self._review = review = context.session.review
        self._questions = context.session.questions
        self._marks = ReviewMarks(context)
        self.tools = tools = ReviewTools(context, self._marks, self.shown)
        self._bound: Any = None
        self.status, self.question = Label(), Label()
        self.next = Button("Next doubt", "Go to the likeliest error, and see the fix for it. Key: J", self._next)
        self.yes = Button("Yes", "Make this fix, and show the next. Key: Y", lambda: self._answer(yes=True))
        self.no = Button("No", "Leave it as it is, and show the next. Key: U", lambda: self._answer(yes=False))
        self.undo = Button("Undo", "Take back the last correction. Key: Ctrl-Z", self._undo)
        self.redo = Button("Redo", "Make the correction that was taken back. Key: Ctrl-Y", review.redo)
        self.cancel = Button("Cancel", "Stop, and change nothing.", self._cancel)
        for button in (self.next, self.yes, self.no, self.undo, self.redo):
            # One that had the focus would, on being disabled, pass it to a field that swallows the keys.
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.setMinimumWidth(48)
        self.teach = CheckBox(_TEACH, _TEACH_TOOLTIP)
        self.teach.clicked.connect(self._teach)
        self.filters = FiltersGroup(review)
        buttons = list(tools.buttons.values())
        hint = row(tools.hint, tools.width)
        hint.layout().setStretchFactor(tools.hint, 1)
        self.fill(
            "Review",
            row(self.status, self.cancel),
            row(self.next, self.yes, self.no),
            self.question,
            row(*buttons[:4]),
            row(*buttons[4:]),
            hint,
            row(self.undo, self.redo, self.teach),
            self.filters,
        )
        self.fold_up()

        self._keys: dict[str, Callable[[], object]] = {
            "J": self.next.click,
            "Y": self.yes.click,
            "U": self.no.click,
            "Escape": self._leave,
            "Control-Z": self._undo,
            "Control-Shift-Z": review.redo,
            "Control-Y": review.redo,
        }
        for key, action in self._keys.items():
            context.bind_key(context.viewer, key, action)
        for signal in (tools.taken_up, tools.put_down, tools.left, context.visibility.image_leaving):
            signal.connect(self._put_question_aside)
        context.session.results.replaced.connect(self._begin_result)
        review.edited.connect(self._show_objects)
        review.teach_job.succeeded.connect(self._count_taught)
        review.job.ended.connect(self._end_gesture)
        self._questions.job.ended.connect(tools.end_stroke)
        self._questions.asked.connect(self._show_question)
        context.changed.connect(self._update)

    def shown(self) -> Corrected | None:
        """The corrected objects, if they are of the chosen raw image."""
        reference = self._context.reference
        return self._review.current if reference and self._context.session.results.is_of(reference.image) else None

    def blocker(self) -> str | None:
        """Why nothing can be corrected now."""
        results = self._context.session.results
        if self.shown():
            return None
        if results.folder is None:
            return _ONLY_A_VIEW if results.current else "Press 'Whole image' first."
        if self._review.state:
            return "Press 'Whole image', or choose the image that was segmented as Raw."
        if self._review.is_busy:
            return "The corrections are being opened."
        return f"{_NOT_OPEN} {self._review.fault or _TRY_AGAIN}"

    def _next(self) -> None:
        with self._context.user_action():
            self.tools.take_up(None)
            self._questions.next()

    def _answer(self, *, yes: bool) -> None:
        with self._context.user_action():
            self._questions.answer(yes=yes)

    def _undo(self) -> None:
        if not self.tools.forget_clicks():
            self._review.undo()

    def _leave(self) -> None:
        if not self.tools.forget_clicks():
            self.tools.take_up(None)
            self._put_question_aside()

    def _cancel(self) -> None:
        self._review.job.cancel()
        self._questions.job.cancel()

    def _teach(self, is_on: bool) -> None:
        with self._context.user_action():
            if (corrected := self._review.current) and corrected.teaches != is_on:
                self._review.do(lambda *_: edits.set_teaching(is_on))
            if is_on:
                self._review.start_annotation()

    def _put_question_aside(self) -> None:
        self._questions.put_aside()
        self._marks.clear()
        self._update()

    def _begin_result(self) -> None:
        self.tools.take_up(None)
        self._marks.remove()
        if self._context.session.results.folder:
            self.unfold()

    def _count_taught(self, count: int) -> None:
        self.teach.setText(f"{_TEACH} ({count:,})" if count else _TEACH)

    def _end_gesture(self) -> None:
        self.tools.end_stroke()
        if self._review.current and not self._review.is_busy:
            self.filters.show_state(self._review.current)

    def _show_objects(self) -> None:
        self._objects.redraw()
        self.tools.refresh()
        if (layer := self._objects.layer) is not None and layer is not self._bound:
            self._bound = layer
            # A layer's keys come before the viewer's, and napari's own undo knows nothing of the corrections.
            for key, action in self._keys.items():
                self._context.bind_key(layer, key, action)

    def _show_question(self, asked: Question) -> None:
        corrected, proposal, layer = asked.queue.corrected, asked.proposal, self._objects.layer
        if not proposal:
            self._marks.clear()
            return
        self._go_to(corrected, proposal.sample, proposal.point, proposal.box)
        if proposal.outline is None:
            self._marks.outline(corrected, proposal.sample, proposal.parts, proposal.point)
        else:
            self._marks.outline_mask(corrected, proposal.sample, proposal.outline, proposal.box)
        if layer is not None:
            set_visible(layer, True)
            self._context.visibility.uncover()
            self._context.viewer.layers.selection.active = layer

    def _go_to(self, corrected: Corrected, sample: int, point: Shape, box: Box) -> None:
        if reference := self._context.reference:
            viewer, width = self._context.viewer, np.clip(1.5 * max(box.shape[-2:]), *_VIEW_WIDTHS)
            reference.go_to(viewer, np.add(point, corrected.segmentation.box.start).tolist(), sample)
            viewer.scene.camera.zoom = min(viewer.canvas.size) / width / abs(reference.layer.scale[-1])

    def _update(self) -> None:
        state, corrected, reason = self._review.state, self.shown(), self.blocker()
        if reason and self.tools.tool:
            self.tools.take_up(None)
        for button in self.tools.buttons.values():
            button.block(reason)
        self.teach.block(reason)
        self.filters.block(reason)
        is_starting = self._context.session.data.painting_job.is_running
        if not self._review.is_busy:
            self.teach.setChecked(bool(corrected and corrected.teaches and (self._review.painting or is_starting)))
        self.next.block(reason or ("The next doubt is being looked for." if self._questions.is_finding_next else None))
        asked = self._questions.question
        proposal = asked.proposal if asked else None
        is_asking = bool(proposal or self._questions.is_finding_next)
        self._marks.make_way(for_question=is_asking)
        # While corrections are being opened it is not known whether there are any, and the outlines would flash.
        if corrected or not self._review.is_busy:
            work = proposal or self.tools.tool or self._questions.is_finding_next
            self._live.hide_for_review(active_tool=work, has_corrections=bool(corrected and corrected.has_corrections))
        for button in (self.yes, self.no):
            button.block(reason or (None if proposal else "Press 'Next doubt' first."))
        # The last question stays until the next is there, so that no button moves from under the mouse.
        if reason:
            self.question.set_text("" if self._review.is_busy else reason)
        elif not self._questions.is_finding_next:
            idle = "No more doubts." if asked else ""
            self.question.set_text(proposal.sentence if proposal else idle)
        for button, edit, key in ((self.undo, state and state.to_undo, "Z"), (self.redo, state and state.to_redo, "Y")):
            if edit:
                button.explanation = f"{button.text()}: {edit.name}. Key: Ctrl-{key}"
            button.block(reason or (None if edit else f"There is nothing to {button.text().lower()}."))
        progress = self._review.job.progress or self._questions.job.progress
        self.cancel.setVisible(bool(progress and progress.done))
        if progress and progress.done:
            self.status.set_text(describe_progress(progress))
        else:
            self.status.set_text(_summary(corrected) if corrected else "")


def _summary(corrected: Corrected) -> str:
    count = corrected.approved
    return f"{count:,} of {corrected.count:,} corrected or confirmed" if count else "find and fix errors"
