"""What training makes of the labels: how many objects they hold, whether they need background, and their flaws."""

import itertools
from collections.abc import Callable

from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QWidget

from affseg.annotation.checks import Finding
from affseg.errors import NoObjectsError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Collapsible, Label, column, fill_column, row, set_tone
from affseg.session.jobs import Ended
from affseg.text import counted
from affseg.training.events import LabelsRead

_RECHECK_MILLISECONDS = 700
#: The width in pixels that is shown around a flaw, at most.
_CLOSE_UP = 150


class LabelChecks(QWidget):
    def __init__(self, context: Context, take_up_background: Callable[[], object]) -> None:
        super().__init__()
        self._context = context
        # Whoever has trained this project before has been asked.
        self._is_answered = context.session.project.model_path.exists()
        self.counts = Label()
        question = Label("Is there background between the objects?")
        set_tone(question, "warning")
        self.yes = Button("Yes: brush some", "As around nuclei. Brush until this question goes.", take_up_background)
        self.no = Button(
            "No: they fill the image", "As cells in a tissue, with only membranes between.", self._drop_question
        )
        self.question = column(question, row(self.yes, self.no))
        self.findings: list[tuple[Finding, Button]] = []
        self._advice = column()
        self.fold = Collapsible("", "Faults in the labels that would mislead the network.", self._advice)
        set_tone(self.fold.heading, "warning")
        fill_column(self, self.counts, self.question, self.fold)
        self.question.hide()
        self.fold.hide()

        session = context.session
        self._recheck = QTimer(self, singleShot=True, interval=_RECHECK_MILLISECONDS)
        self._recheck.timeout.connect(self._check)
        session.checks.labels_job.ended.connect(self._show_check)
        session.training.job.on(LabelsRead, self._show_labels_read)
        session.settings.changed.connect(self._check)
        session.data.pairs_changed.connect(self._check)
        session.gestures.stepped.connect(self._note_gesture)
        session.training.job.ended.connect(self._check_soon)
        self._check()

    def _drop_question(self) -> None:
        self._is_answered = True
        self.question.hide()

    def _note_gesture(self) -> None:
        self._list_findings(())
        self._check_soon()

    def _check_soon(self) -> None:
        self._recheck.start()

    def _check(self) -> None:
        session = self._context.session
        if not session.data.training or session.dots.is_alone:
            self._show_counts("", asks=False)
            self._list_findings(())
        elif not session.training.is_running:
            session.checks.check_labels()

    def _show_counts(self, text: str, *, asks: bool) -> None:
        session = self._context.session
        self.counts.set_text(text)
        may_ask = session.data.paintings and "data.objects_fill" not in session.settings.choices
        self.question.setVisible(bool(asks and may_ask and not self._is_answered))

    def _show_check(self, event: Ended) -> None:
        session = self._context.session
        if not session.data.training or session.dots.is_alone:
            return
        if event.error:
            is_just_begun = isinstance(event.exception, NoObjectsError) and session.data.paintings
            self._show_counts(
                "To learn, it needs an object: use Outline or Right." if is_just_begun else event.error, asks=False
            )
            self._list_findings(())
        elif check := event.result:
            facts = check.facts
            text = f"It learns from {counted(facts.objects, 'object')}, about {facts.diameter:.0f} px wide."
            self._show_counts(text, asks=facts.objects_fill and facts.sparse)
            is_asked = session.data.paintings and facts.objects_fill
            self._list_findings(
                tuple(found for found in check.findings if not (is_asked and found.kind == "no background"))
            )

    def _show_labels_read(self, event: LabelsRead) -> None:
        scoring = " Yellow boxes are for scoring." if event.held_back else ""
        text = f"It learns from {counted(event.objects, 'object')}.{scoring}"
        self._show_counts(text, asks=event.objects_fill and event.objects > 0)

    def _list_findings(self, findings: tuple[Finding, ...]) -> None:
        if findings == tuple(finding for finding, _ in self.findings):
            return
        for old in [child for child in self._advice.children() if isinstance(child, QWidget)]:
            old.hide()
            old.deleteLater()
        self.findings = [(finding, self._show_button(finding)) for finding in findings]
        for finding, button in self.findings:
            self._advice.layout().addWidget(row(Label(finding.text), button))
        self.fold.retitle(f"⚠ {counted(len(findings), 'thing')} to check in the labels")
        self.fold.setVisible(bool(findings))

    def _show_button(self, finding: Finding) -> Button:
        context, places = self._context, itertools.cycle(finding.places)
        raws = [pair.raw for pair in context.session.data.training]

        def show() -> None:
            number, sample, voxel = next(places)
            with context.user_action():
                context.go_to(raws[number], sample, voxel, width=_CLOSE_UP)

        button = Button("Show", "Go to the place. Press again for the next one.", show)
        button.setFixedWidth(52)
        return button
