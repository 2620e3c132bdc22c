"""Showing where the segmentation is doubtful, and where more labels would help."""

import numpy as np
from qtpy.QtGui import QColor

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Fold, Text, Tick, column, row
from affseg.gui.review.fragment_colours import ClearView, colour_fragments
from affseg.gui.review.section import ReviewSection
from affseg.gui.viewer.guides import Guides
from affseg.session.events import Segmented
from affseg.session.label_advice import Advised, LabelAdvice
from affseg.session.review_questions import Ranked

UNCERTAINTY = "uncertainty"
#: For each tenth of the chance of an error, from the second on: from a faint yellow to a full red.
_COLOURS = [QColor.fromHsvF(0.16 * (1 - n / 8), 1, 1).name() + f"{90 + 18 * n:02x}" for n in range(9)]
_HINT = "Colour the places that may be wrong, in the place of the objects. It follows your corrections."


class DoubtFold(Fold):
    def __init__(self, context: Context, review: ReviewSection, guides: Guides) -> None:
        self._context, self._review, self._guides = context, review, guides
        self._advice = LabelAdvice(context.session, review.questions)
        self._view = ClearView(context, UNCERTAINTY)
        self.shows, self.summary = Tick("Show uncertainty", _HINT), Text()
        self.where = Button(
            "Where to label next?",
            "Go to a place that has no labels yet, and in which the network is unsure.",
            self._ask,
        )
        body = column(row(self.shows, self.where), self.summary)
        super().__init__("Uncertainty", "See where errors are likely, and where more labels would help.", body)
        self.heading.toggled.connect(lambda _: guides.set("advised", []))
        self.shows.toggled.connect(self._switch)
        context.visibility.leaving.connect(lambda: self.shows.setChecked(False))
        context.happened.connect(self._follow)
        context.changed.connect(self._update)

    def _switch(self, is_on: bool) -> None:
        self._context.outputs.remove(UNCERTAINTY)
        self._view.switch(is_on=is_on)
        self.summary.say("Searching the objects..." if is_on else "")
        if is_on:
            self._review.questions.rank()
            self._draw()

    def _ask(self) -> None:
        with self._context.reporting():
            self.shows.setChecked(False)
            self._advice.ask()

    def _follow(self, kind: str, event: object) -> None:
        match event:
            case Segmented() if kind != "table":
                self.shows.setChecked(False)
                self.summary.say("")
                self._guides.set("advised", [])
            case Ranked() if self._context.outputs.is_dismissed(UNCERTAINTY):
                self.shows.setChecked(False)
            case Ranked() if self.shows.isChecked():
                self._draw()
            case Advised(None):
                self._guides.set("advised", [])
                self.summary.say("No other doubtful place is without labels.")
            case Advised((sample, box)) if (reference := self._context.reference) and self._review.shown():
                viewer = self._context.viewer
                reference.go_to(viewer, box.centre, sample)
                viewer.scene.camera.zoom = (
                    min(viewer.canvas.size) / (2 * max(box.shape)) / abs(reference.layer.scale[-1])
                )
                self._guides.draw(reserve=True)
                self._guides.set("advised", [(sample, box)])
                self.summary.say("Annotate about five objects in the green box, with any background around them.")

    def _draw(self) -> None:
        if (queue := self._review.questions.queue) is not None:
            tenths = np.minimum(10 * queue.uncertainty(), len(_COLOURS))
            colour_fragments(self._context, UNCERTAINTY, queue.corrected, tenths, _COLOURS, opacity=0.7)
            doubtful = np.count_nonzero(queue.confidence() <= 0.9)
            self.summary.say(f"Objects in doubt: {doubtful:,}. Yellow may be wrong, and red probably is.")

    def _update(self) -> None:
        self.where.block(reason := self._review.blocker())
        self.shows.block(None if self.shows.isChecked() else reason)
