"""Comparing objects with the ground truth: a layer that colours each true object by its match, and its legend."""

from typing import Any

from qtpy.QtWidgets import QGridLayout, QLabel, QWidget

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.object_matches import COLOURS, MEANINGS, ObjectMatches
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Collapsible, Label, column, describe_progress, row, set_tooltip
from affseg.gui.measure.overlays import show_overlay
from affseg.gui.measure.sources import LabelsChoice, MeasuredLayer, labels_layers, measured_layer
from affseg.gui.viewer.layers import labels_of
from affseg.gui.viewer.outputs import OBJECTS, set_visible
from affseg.ops.metrics import MatchStatus
from affseg.progress import Progress
from affseg.session.jobs import Ended
from affseg.session.measurements import TruthComparison
from affseg.store.image import Labels

LAYER = "compared with truth"


class GroundTruthGroup(Collapsible):
    def __init__(self, context: Context) -> None:
        self.objects = LabelsChoice(context, "The objects that are judged.")
        self.truth = LabelsChoice(context, "The labels that are known to be right. Every object must be in them.")
        self.compare = Button("Compare", "Colour each true object by what became of it.", self._compare_or_cancel)
        self.legend, self.summary, key = {status: QLabel() for status in MatchStatus}, Label(), QWidget()
        set_tooltip(self.summary, "The score is best at 1, and the error at 0.")
        grid = QGridLayout(key)
        grid.setSpacing(3)
        grid.addWidget(self.compare, 1, 2)
        grid.setContentsMargins(0, 0, 0, 0)
        for place, (status, label) in enumerate(self.legend.items()):
            set_tooltip(label, MEANINGS[status])
            grid.addWidget(label, *divmod(place, 3))
        body = column(row(self.objects, QLabel("with"), self.truth), key, self.summary)
        super().__init__("Compare with truth", "See which objects are right, and how the others are wrong.", body)
        self._context = context
        self._job = context.session.measurements.compare_job
        #: The objects that are being compared, or were last.
        self._subject: MeasuredLayer | None = None
        self.compared: TruthComparison | None = None
        self._show_counts(None)
        self.opened.connect(self._suggest_layers)
        for choice in (self.objects, self.truth):
            choice.currentIndexChanged.connect(lambda: self._update())
        context.picture_leaving.connect(self._leave_image)
        self._job.on(Progress, self._show_progress)
        self._job.ended.connect(self._show_comparison)
        context.changed.connect(self._update)

    def truth_of(self, layer: Any) -> Labels | None:
        """The ground truth that the objects of `layer` have been compared with."""
        return self.compared.truth if self.compared and self._subject and self._subject.layer is layer else None

    def sync_with_corrections(self) -> None:
        outputs, subject = self._context.outputs, self._subject
        if self.compared and subject and isinstance(subject.objects, Corrected) and outputs.get(LAYER) is not None:
            self.summary.set_text("The objects have changed since. Press Compare.")
            layer = self.objects.value
            if layer is outputs.get(OBJECTS) and measured_layer(self._context, layer).is_small:
                self._start()

    def _suggest_layers(self) -> None:
        if not self.compared and (layers := labels_layers(self._context)):
            self.objects.choose(layers[0])
            self.truth.choose(layers[-1])
        self._update()

    def _compare_or_cancel(self) -> None:
        if self._job.is_running:
            self._job.cancel()
            return
        # Their random colours would show through, and be taken for those of the legend.
        for choice in (self.objects, self.truth):
            set_visible(choice.value, False)
        self._start()

    def _start(self) -> None:
        with self._context.user_action():
            subject = measured_layer(self._context, self.objects.value)
            self._context.session.measurements.compare(subject.labels, labels_of(self.truth.value, subject.labels))
            self._subject = subject

    def _show_progress(self, event: Progress) -> None:
        if event.done < event.total:
            self.summary.set_text(describe_progress(event))

    def _show_comparison(self, event: Ended) -> None:
        if event.result and self._subject:
            self.compared = compared = event.result
            show_overlay(self._context, LAYER, self._subject, compared.levels, list(COLOURS.values()), opacity=0.6)
            self._context.outputs.set_visible(LAYER, True)
            self._show_counts(compared.matches)
        else:
            self._forget()

    def _leave_image(self) -> None:
        if self._subject:
            self._job.discard()
            self._forget()

    def _forget(self) -> None:
        self.compared = self._subject = None
        self._show_counts(None)
        if self.objects.value is not None:
            set_visible(self.objects.value, True)
        self._context.outputs.remove(LAYER)

    def _show_counts(self, matches: ObjectMatches | None) -> None:
        for status, label in self.legend.items():
            count = f"{matches.counts[status]:,} " if matches else ""
            label.setText(f"<font color={COLOURS[status]}>■</font> {count}{status.name.lower()}")
        scores = matches and matches.scores
        summary = f"Score (AP) {scores.ap50:.2f}, error (VOI) {scores.voi:.2f}" if scores else "Press Compare."
        self.summary.set_text(summary)

    def _update(self) -> None:
        is_running = self._job.is_running
        is_same_layer = self.objects.value is self.truth.value
        self.compare.setText("Cancel" if is_running else "Compare")
        self.compare.block("Open two labels layers, and choose both." if is_same_layer and not is_running else None)
