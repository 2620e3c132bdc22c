"""Going through the likeliest errors of a finished result, with one key for each."""

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QWidget

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.reviewing.proposals import Proposal
from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, fill_column, row
from affseg.gui.viewer.guides import CYAN, YELLOW, Figure, outline_figure
from affseg.gui.viewer.pointer import Pointer
from affseg.session.objects import Showing
from affseg.session.review_questions import Question

_MARKS = {"first in question": YELLOW, "second in question": CYAN}
#: In the image's pixels: the least and the most that is shown around a place in question.
_VIEW_WIDTHS = (96, 512)
#: An object is marked only this far around the place in question.
_MAX_MARKED = {2: (1024, 1024), 3: (64, 512, 512)}


class Doubts(QWidget):
    def __init__(self, context: Context, pointer: Pointer) -> None:
        super().__init__()
        self._context, self._pointer = context, pointer
        self._questions = context.session.questions
        self.next = Button("Next doubt", "Go to the likeliest error, and see the fix for it. Key: J", self._next)
        self.yes = Button("Yes", "Make this fix, and show the next. Key: Y", lambda: self._answer(yes=True))
        self.no = Button("No", "Leave it as it is, and show the next. Key: N", lambda: self._answer(yes=False))
        self.question = Label()
        for key, button in {"J": self.next, "Y": self.yes, "N": self.no}.items():
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            context.bind_key(key, button.click)
        fill_column(self, row(self.next, self.yes, self.no), self.question)
        for signal in (pointer.changed, context.mouse_freed, context.picture_leaving):
            signal.connect(self._put_aside)
        self._questions.asked.connect(self._show_question)
        context.changed.connect(self._update)

    def _next(self) -> None:
        with self._context.user_action():
            self._pointer.take_up(None)
            self._context.session.objects.show(Showing.RESULT)
            self._questions.next()

    def _answer(self, *, yes: bool) -> None:
        with self._context.user_action():
            self._questions.answer(yes=yes)

    def _put_aside(self) -> None:
        self._questions.put_aside()
        self._update()

    def _show_question(self, asked: Question) -> None:
        context, corrected, proposal = self._context, asked.queue.corrected, asked.proposal
        self._pointer.guides.clear(*_MARKS)
        if not (proposal and (reference := context.reference)):
            return
        segmentation = corrected.segmentation
        sample = proposal.sample + (segmentation.sample or 0)
        reference.go_to(context.viewer, np.add(proposal.point, segmentation.box.start).tolist(), sample)
        reference.zoom_to(context.viewer, float(np.clip(1.5 * max(proposal.box.shape[-2:]), *_VIEW_WIDTHS)))
        for (kind, colour), figure in zip(_MARKS.items(), _figures(corrected, proposal, sample), strict=False):
            self._pointer.guides.set(kind, colour, [figure])

    def _update(self) -> None:
        asked, is_searching = self._questions.question, self._questions.is_finding_next
        proposal = asked.proposal if asked else None
        reason = self._context.result_blocker
        self.next.block(reason or ("The next doubt is being looked for." if is_searching else None))
        for button in (self.yes, self.no):
            button.block(reason or (None if proposal else "Press 'Next doubt' first."))
        if not proposal:
            self._pointer.guides.clear(*_MARKS)
        # The last question stays until the next is there, so that no button moves from under the mouse.
        if not is_searching:
            self.question.set_text(proposal.sentence if proposal else "No more doubts." if asked else "")


def _figures(corrected: Corrected, proposal: Proposal, sample: int) -> list[Figure]:
    """The outline of each object or part in question."""
    origin = corrected.segmentation.box.start
    if (mask := proposal.outline) is not None:
        box = proposal.box.shift(origin)
        return [outline_figure(sample, box, lambda part: mask[part.within(box)])]

    def figure(fragments: np.ndarray) -> Figure:
        def read_mask(part: Box) -> np.ndarray:
            return np.isin(corrected.fragments.read(part.shift(-a for a in origin), proposal.sample), fragments)

        around = corrected.locate_fragments(fragments)[1] & Box.around(proposal.point, _MAX_MARKED[corrected.ndim])
        return outline_figure(sample, around.shift(origin), read_mask)

    return list(map(figure, proposal.parts))
