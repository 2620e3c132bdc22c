"""Measuring, comparing with the truth, and the report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QWidget

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.widgets import Button, fill_column, row
from affseg.gui.measure.sources import IntensityChoice, labels_layers, measured_layer
from affseg.gui.measure.truth import GroundTruthGroup
from affseg.gui.viewer.outputs import OBJECTS
from affseg.progress import Progress
from affseg.session.objects import Showing

if TYPE_CHECKING:
    from affseg.gui.measure.dock import MeasureDock
    from affseg.gui.measure.experiment_dock import ExperimentDock

_REPORT = "Report..."
_ONLY_DOTS = (
    "Dots have no outline to measure. To count them in cells, open that kind, and tick this one under 'Inside'."
)


class MeasureRow(QWidget):
    def __init__(self, context: Context, save: QWidget) -> None:
        """`save` stands beside the buttons. The page places `truth`."""
        super().__init__()
        self._context = context
        self._job = context.session.measurements.report_job
        #: Each is made when it is first asked for.
        self.dock: MeasureDock | None = None
        self.experiment: ExperimentDock | None = None
        self._intensities = IntensityChoice(context)
        # It has no parent until there is a dock.
        context.on_close(self._intensities.deleteLater)
        self.measure = Button(
            "Measure", "Show a table of the sizes, shapes and intensities in this picture.", self._measure
        )
        tooltip = "Check all pictures on a contact sheet, plot them by condition, and save one table."
        self.measure_all = Button("Measure all", tooltip, self._measure_all)
        tooltip = "Save one page on this picture for your lab book, with methods, scores and settings."
        self.report = Button(_REPORT, tooltip, self._ask_to_report)
        self.truth = GroundTruthGroup(context)
        fill_column(self, row(self.measure, self.measure_all, save, self.report))
        context.session.objects.result_changed.connect(self._on_objects_changed)
        self._job.on(Progress, self._show_progress)
        context.changed.connect(self._update)
        context.listen_to_layers(self._update)

    def report_to(self, path: Path) -> None:
        """Write a report on the objects in the table or, while that is closed, on those that Measure would show."""
        context = self._context
        with context.user_action():
            if (layer := self._layer()) is None:
                raise InputError("There are no objects to report on. Segment an image first.")
            objects = measured_layer(context, layer).objects
            context.session.measurements.report(objects, self._intensities.images(), self.truth.truth_of(layer), path)

    def _layer(self) -> Any:
        if self.dock and self.dock.subject:
            return self.dock.subject.layer
        context, active = self._context, self._context.viewer.layers.selection.active
        layers = labels_layers(context)
        return active if active in layers and context.outputs.get(OBJECTS) not in layers else next(iter(layers), None)

    def _measure(self) -> None:
        self._context.session.objects.show(Showing.RESULT)
        layer = self._layer()
        # Imported late, since its libraries would double the time that the panel takes to open.
        from affseg.gui.measure.dock import MeasureDock

        self.dock = self.dock or MeasureDock(self._context, self._intensities)
        self.dock.open(layer)

    def _measure_all(self) -> None:
        from affseg.gui.measure.experiment_dock import ExperimentDock

        self._context.session.objects.show(Showing.RESULT)
        self.experiment = self.experiment or ExperimentDock(self._context)
        self.experiment.open()

    def _ask_to_report(self) -> None:
        if self._job.is_running:
            self._job.cancel()
            return
        with self._context.user_action():
            if path := ask_where_to_save(self, "Save the report", "report.html", {"HTML (*.html)": ".html"}):
                self.report_to(path)

    def _on_objects_changed(self) -> None:
        self.truth.sync_with_corrections()
        if self.dock:
            self.dock.sync_with_corrections()

    def _show_progress(self, event: Progress) -> None:
        if event.total:
            self.report.setText(f"Cancel report ({event.done / event.total:.0%})")

    def _update(self) -> None:
        reason = "Segment this picture first, or open its labels." if self._layer() is None else None
        self.measure.block(reason)
        is_counted = any(picture.count is not None for picture in self._context.session.data.pictures)
        only_dots = _ONLY_DOTS if self._context.session.dots.is_alone else None
        self.measure_all.block(only_dots or (None if is_counted else "Press 'All pictures' first."))
        is_reporting = self._job.is_running
        self.report.block(None if is_reporting else reason)
        if not is_reporting:
            self.report.setText(_REPORT)
        elif self.report.text() == _REPORT:
            self.report.setText("Cancel report")
