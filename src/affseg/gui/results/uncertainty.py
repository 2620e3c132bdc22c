"""Showing where the segmentation is doubtful."""

import numpy as np
from qtpy.QtGui import QColor

from affseg.gui.context import Context
from affseg.gui.controls.widgets import CheckBox, Collapsible, Label, column
from affseg.gui.results.fragment_colours import ClearView, colour_fragments
from affseg.session.objects import Showing

UNCERTAINTY = "uncertainty"
#: For each tenth of the chance of an error, from the second on: from a faint yellow to a full red.
_COLOURS = [QColor.fromHsvF(0.16 * (1 - n / 8), 1, 1).name() + f"{90 + 18 * n:02x}" for n in range(9)]
_HINT = "Colour the places that may be wrong, in the place of the objects. It follows your corrections."


class UncertaintyGroup(Collapsible):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._questions = context.session.questions
        self._view = ClearView(context, UNCERTAINTY)
        self.shows, self.summary = CheckBox("Show uncertainty", _HINT), Label()
        super().__init__("Uncertainty", "See where errors are likely.", column(self.shows, self.summary))
        self.shows.toggled.connect(self._switch)
        for signal in (context.picture_leaving, context.session.results.replaced):
            signal.connect(lambda: self.shows.setChecked(False))
        self._questions.ranked.connect(self._redraw)
        context.changed.connect(self._update)

    def _switch(self, is_on: bool) -> None:
        self._context.outputs.remove(UNCERTAINTY)
        self._view.switch(is_on=is_on)
        self.summary.set_text("Searching the objects..." if is_on else "")
        if is_on:
            self._context.session.objects.show(Showing.RESULT)
            self._questions.rank()
            self._draw()

    def _redraw(self) -> None:
        if self._context.outputs.is_dismissed(UNCERTAINTY):
            self.shows.setChecked(False)
        elif self.shows.isChecked():
            self._draw()

    def _draw(self) -> None:
        if (queue := self._questions.queue) is not None:
            tenths = np.minimum(10 * queue.uncertainty(), len(_COLOURS))
            colour_fragments(self._context, UNCERTAINTY, queue.corrected, tenths, _COLOURS, opacity=0.7)
            doubtful = np.count_nonzero(queue.confidence() <= 0.9)
            self.summary.set_text(f"Objects in doubt: {doubtful:,}. Yellow may be wrong, and red probably is.")

    def _update(self) -> None:
        self.shows.block(None if self.shows.isChecked() else self._context.result_blocker)
