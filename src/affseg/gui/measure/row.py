"""The end of the Review step: measuring, comparing with the truth, and the report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QVBoxLayout, QWidget

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.widgets import Button, row
from affseg.gui.measure.sources import IntensityChoice, labels_layers, subject_of
from affseg.gui.measure.truth import TruthFold
from affseg.gui.viewer.outputs import OBJECTS
from affseg.progress import Progress
from affseg.session.events import Segmented
from affseg.session.measurer import REPORTING, Measurer
from affseg.session.review import Edited, Review

if TYPE_CHECKING:
    from affseg.gui.measure.dock import MeasureDock

_REPORT = "Report..."


class MeasureRow(QWidget):
    def __init__(self, context: Context, review: Review) -> None:
        super().__init__()
        self._context, self._review = context, review
        self.measurer = Measurer(context.session)
        #: Made when it is first asked for.
        self.dock: MeasureDock | None = None
        self._intensities = IntensityChoice(context)
        # It has no parent until there is a dock.
        context.on_close(self._intensities.deleteLater)
        self.measure = Button("Measure", "Show a table of the objects' sizes, shapes and intensities.", self._measure)
        self.report = Button(
            _REPORT,
            "Save one page for your lab book, with methods, pictures, scores and settings.",
            self._ask_to_report,
        )
        self.truth = TruthFold(context, review)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        layout.addWidget(row(self.measure, self.report))
        layout.addWidget(self.truth)
        context.happened.connect(self._follow)
        context.changed.connect(self._update)
        context.listen_to_layers(self._update)

    def report_to(self, path: Path) -> None:
        """Of the objects in the table; or, while that is closed, of those that Measure would show."""
        context, compared = self._context, self.truth.compared
        with context.reporting():
            if (layer := self._layer()) is None:
                raise InputError("There are no objects to report on. Segment an image first.")
            subject = subject_of(context, layer, self._review.current)
            truth = compared.truth if compared and compared.subject.layer is layer else None
            self.measurer.report(subject.objects, self._intensities.images(), truth, path)

    def _layer(self) -> Any:
        if self.dock and self.dock.subject:
            return self.dock.subject.layer
        context, active = self._context, self._context.viewer.layers.selection.active
        layers = [layer for layer in labels_layers(context) if not context.visibility.is_elsewhere(layer)]
        return active if active in layers and context.outputs.get(OBJECTS) not in layers else next(iter(layers), None)

    def _measure(self) -> None:
        layer = self._layer()
        # Not sooner, since its libraries would double the time that the panel takes to open.
        from affseg.gui.measure.dock import MeasureDock

        self.dock = self.dock or MeasureDock(self._context, self.measurer, self._review, self._intensities)
        self.dock.open(layer)

    def _ask_to_report(self) -> None:
        if (jobs := self._context.session.jobs).is_running(REPORTING):
            jobs.cancel(REPORTING)
            return
        with self._context.reporting():
            if path := ask_where_to_save(self, "Save the report", "report.html", {"HTML (*.html)": ".html"}):
                self.report_to(path)

    def _follow(self, kind: str, event: object) -> None:
        match event:
            case Edited() | Segmented(folder=None):
                self.truth.follow_corrections()
                if self.dock:
                    self.dock.follow_corrections()
            case Progress(_, done, total) if kind == REPORTING and total:
                self.report.setText(f"Cancel report ({done / total:.0%})")

    def _update(self) -> None:
        reason = "Segment this image first, or choose its labels under Data." if self._layer() is None else None
        self.measure.block(reason)
        is_reporting = self._context.session.jobs.is_running(REPORTING)
        self.report.block(None if is_reporting else reason)
        if not is_reporting:
            self.report.setText(_REPORT)
        elif self.report.text() == _REPORT:
            self.report.setText("Cancel report")
