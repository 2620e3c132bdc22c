"""Comparing objects with the truth: a layer that shows what became of each true object, and its legend."""

from __future__ import annotations

from dataclasses import dataclass

from qtpy.QtWidgets import QGridLayout, QLabel, QWidget

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.colouring import overviews
from affseg.analysis.measuring.object_matches import COLOURS, MEANINGS, ObjectMatches, compare_objects
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Fold, Text, column, row, set_tooltip
from affseg.gui.measure.overlays import show_overlay
from affseg.gui.measure.sources import LabelsChoice, Subject, labels_layers, subject_of
from affseg.gui.viewer.layers import labels_of
from affseg.gui.viewer.outputs import OBJECTS, set_visible
from affseg.ops.metrics import MatchStatus
from affseg.progress import Event, Monitor, Progress
from affseg.session.jobs import Ended
from affseg.session.review import Review
from affseg.store.image import Labels

LAYER, _JOB = "compared with truth", "compare"


@dataclass(frozen=True)
class Compared(Event):
    subject: Subject
    truth: Labels
    judgement: ObjectMatches
    #: The pyramid of its picture.
    levels: list[Labels]


class TruthFold(Fold):
    def __init__(self, context: Context, review: Review) -> None:
        self.objects = LabelsChoice(context, "The objects that are judged.")
        self.truth = LabelsChoice(context, "The labels that are known to be right. Every object must be in them.")
        self.compare = Button("Compare", "Colour each true object by what became of it.", self._compare_or_cancel)
        self.legend, self.summary, key = {fate: QLabel() for fate in MatchStatus}, Text(), QWidget()
        set_tooltip(self.summary, "The score is best at 1, and the error at 0.")
        grid = QGridLayout(key)
        grid.setSpacing(3)
        grid.addWidget(self.compare, 1, 2)
        grid.setContentsMargins(0, 0, 0, 0)
        for place, (fate, label) in enumerate(self.legend.items()):
            set_tooltip(label, MEANINGS[fate])
            grid.addWidget(label, *divmod(place, 3))
        body = column(row(self.objects, QLabel("with"), self.truth), key, self.summary)
        super().__init__("Compare with truth", "See which objects are right, and how the others are wrong.", body)
        self._context, self._review = context, review
        self.compared: Compared | None = None
        #: Whether a comparison has been asked for since the raw image was chosen.
        self._is_wanted = False
        self._show_counts(None)
        self.opened.connect(self._suggest_layers)
        for choice in (self.objects, self.truth):
            choice.currentIndexChanged.connect(lambda: self._update())
        context.visibility.leaving.connect(self._leave_image)
        context.happened.connect(self._follow)
        context.changed.connect(self._update)

    def follow_corrections(self) -> None:
        outputs = self._context.outputs
        if self.compared and isinstance(self.compared.subject.objects, Corrected) and outputs.get(LAYER) is not None:
            self.summary.say("The objects have changed since. Press Compare.")
            if self.objects.value is outputs.get(OBJECTS) and self._subject().is_small:
                self._start()

    def _suggest_layers(self) -> None:
        if not self.compared and (layers := labels_layers(self._context)):
            self.objects.choose(layers[0])
            self.truth.choose(layers[-1])
        self._update()

    def _subject(self) -> Subject:
        return subject_of(self._context, self.objects.value, self._review.current)

    def _compare_or_cancel(self) -> None:
        jobs = self._context.session.jobs
        if jobs.is_running(_JOB):
            jobs.cancel(_JOB)
            return
        # Their random colours would show through, and be taken for those of the legend.
        for choice in (self.objects, self.truth):
            set_visible(choice.value, False)
        self._start()

    def _start(self) -> None:
        with self._context.reporting():
            subject = self._subject()
            truth = labels_of(self.truth.value, subject.labels)

            def work(monitor: Monitor) -> None:
                judgement = compare_objects(subject.labels, truth, monitor)
                levels = [judgement.picture, *overviews(judgement.picture, monitor)]
                monitor.report(Compared(subject, truth, judgement, levels))

            self._is_wanted = True
            self._context.session.jobs.start(_JOB, work)

    def _follow(self, kind: str, event: object) -> None:
        match event:
            case Progress(task, done, total) if kind == _JOB and done < total:
                self.summary.say(f"{task}: {done / total:.0%}")
            case Compared(subject, _, judgement, levels) if self._is_wanted:
                self.compared = event
                show_overlay(self._context, LAYER, subject, levels, list(COLOURS.values()), opacity=0.6)
                self._context.outputs.set_visible(LAYER, True)
                self._show_counts(judgement)
            case Ended() if kind == _JOB and event != Ended() and self._is_wanted:
                self._forget()

    def _leave_image(self) -> None:
        if self._is_wanted:
            self._context.session.jobs.cancel(_JOB)
            self._forget()

    def _forget(self) -> None:
        self.compared, self._is_wanted = None, False
        self._show_counts(None)
        if self.objects.value is not None:
            set_visible(self.objects.value, True)
        self._context.outputs.remove(LAYER)

    def _show_counts(self, judgement: ObjectMatches | None) -> None:
        for fate, label in self.legend.items():
            count = f"{judgement.counts[fate]:,} " if judgement else ""
            label.setText(f"<font color={COLOURS[fate]}>■</font> {count}{fate.name.lower()}")
        scores = judgement and judgement.scores
        self.summary.say(f"Score (AP) {scores.ap50:.2f}, error (VOI) {scores.voi:.2f}" if scores else "Press Compare.")

    def _update(self) -> None:
        is_running = self._context.session.jobs.is_running(_JOB)
        is_one = self.objects.value is self.truth.value
        self.compare.setText("Cancel" if is_running else "Compare")
        self.compare.block("Open two labels layers, and choose both." if is_one and not is_running else None)
