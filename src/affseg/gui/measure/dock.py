"""The dock that holds the table of measurements, with its histogram."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QLabel, QSplitter, QVBoxLayout
from superqt import QElidingLabel

from affseg.analysis.correcting.corrected import Corrected
from affseg.geometry import Frame
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.widgets import Button, CheckBox, ComboBox, column, describe_progress, row
from affseg.gui.measure.histogram import Histogram
from affseg.gui.measure.link import TableLink
from affseg.gui.measure.relations import RelationChoice
from affseg.gui.measure.sources import IntensityChoice, LabelsChoice, MeasuredLayer, labels_layers, measured_layer
from affseg.gui.measure.table import ObjectTable
from affseg.gui.viewer.bottom_dock import BottomDock
from affseg.gui.viewer.outputs import OBJECTS
from affseg.text import counted

_AFTER_A_STROKE_MILLISECONDS = 500


class MeasureDock(BottomDock):
    """The table and its controls. It chooses the layer to measure, and measures it again after edits."""

    def __init__(self, context: Context, intensities: IntensityChoice) -> None:
        super().__init__(context, "Measurements", 250)
        self._measurements = context.session.measurements
        self.subject: MeasuredLayer | None = None
        self._is_edited = False
        #: Whether the table showed our objects when the raw image changed, and so waits for the new image's.
        self._awaits_objects = False
        self._raw_frame: Frame | None = None
        self.layer = LabelsChoice(context, "The labels whose objects are measured.")
        self.intensities = intensities
        self.relations = RelationChoice(context)
        self.status = QElidingLabel()
        self.status.setTextFormat(Qt.TextFormat.PlainText)
        self.cancel = Button("Cancel", "Stop measuring.", self._cancel)
        self.save = Button("Save CSV...", "Save the whole table for a spreadsheet.", self._ask_where_to_save)
        self.table, self.histogram = ObjectTable(), Histogram()
        self.column = ComboBox("The measurement that the histogram shows, and that the objects can be coloured by.")
        self.colour = CheckBox("Colour", "In the viewer, give each object the colour of its bar in the histogram.")
        self._lay_out()

        self._link = TableLink(context, self.table, self.histogram, self.column, self.colour)
        self._after_stroke = QTimer(self, singleShot=True, interval=_AFTER_A_STROKE_MILLISECONDS)
        self._after_stroke.timeout.connect(self._remeasure)
        self.layer.currentIndexChanged.connect(lambda: self.measure())
        self.intensities.changed.connect(self._remeasure)
        context.picture_leaving.connect(self._leave_image)
        self._measurements.job.succeeded.connect(self._link.show)
        context.changed.connect(self._check_calibration)
        context.changed.connect(self._update)
        context.listen(context.viewer.layers.events.removed, self._on_layer_removed)
        context.on_close(self._stop_watching)
        self.closed.connect(self._clear)

    def _lay_out(self) -> None:
        top = row(QLabel("Objects of"), self.layer, self.intensities, self.status, self.cancel, self.save)
        top.layout().setSpacing(8)
        for part in (self.layer, self.status):
            top.layout().setStretchFactor(part, 1)
        self.layer.setMaximumWidth(170)
        self.column.view().setMinimumWidth(220)
        halves = QSplitter(childrenCollapsible=False)
        halves.addWidget(self.table)
        halves.addWidget(column(row(self.column, self.colour), self.histogram, self.relations))
        halves.setStretchFactor(0, 1)
        halves.setSizes([700, 220])
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 2, 4, 2)
        layout.addWidget(top)
        layout.addWidget(halves, stretch=1)

    def open(self, layer: Any) -> None:
        self.show_dock()
        self._context.put_tools_down()
        self.layer.choose(layer)
        self.measure()

    def measure(self) -> None:
        context, layer = self._context, self.layer.value
        self._is_edited = self._awaits_objects = False
        self._raw_frame = context.raw.frame if context.raw else None
        with context.user_action():
            if layer is None or not self.subject or layer is not self.subject.layer:
                self._clear()
            if layer is not None:
                subject = measured_layer(context, layer)
                self._measurements.measure(subject.objects, self.intensities.images())
                self._watch(subject)

    def sync_with_corrections(self) -> None:
        ours = self._context.outputs.get(OBJECTS)
        if self._awaits_objects and self.is_open and ours in labels_layers(self._context):
            self.layer.choose(ours)
            self.measure()
            return
        if not self.subject or self.subject.layer is not ours:
            return
        corrected, before = self._context.session.objects.result_here, self.subject.objects
        if corrected and isinstance(before, Corrected) and corrected.patched_since(before) is not None:
            self._watch(replace(self.subject, objects=corrected))
            self._measurements.follow(corrected)
            self._update()
        else:
            # Another result, which may be of another image.
            self.measure()

    def save_to(self, path: Path) -> None:
        with self._context.user_action():
            # napari emits no event for an undo, so labels that can be painted on may have changed unnoticed.
            self._measurements.save(path, afresh=bool(self.subject and self.subject.can_be_painted))

    def _stop_watching(self) -> None:
        # The window may be gone already.
        with contextlib.suppress(RuntimeError, AttributeError):
            self._after_stroke.stop()
            self._watch(None)

    def _watch(self, subject: MeasuredLayer | None) -> None:
        for event in self.subject.edit_events if self.subject else ():
            event.disconnect(self._note_edit)
        for event in subject.edit_events if subject else ():
            event.connect(self._note_edit)
        self.subject = subject
        self._link.watch(subject)

    def _clear(self) -> None:
        self._after_stroke.stop()
        self._watch(None)
        self._measurements.forget()
        self._link.show(None)

    def _remeasure(self) -> None:
        """Measure again, unless the layer was replaced in the list by one that belongs to another image."""
        if not self.subject and self.layer.value not in labels_layers(self._context):
            self._clear()
            self._update()
        else:
            self.measure()

    def _leave_image(self) -> None:
        if self.subject:
            self._awaits_objects = self.subject.layer is self._context.outputs.get(OBJECTS)
        self._clear()

    def _on_layer_removed(self, event: Any) -> None:
        if self.subject and event.value is self.subject.layer:
            # napari cannot remove other layers during this event.
            self._watch(None)
            self._after_stroke.start(0)

    def _check_calibration(self) -> None:
        if self.subject and (reference := self._context.reference) and reference.image.frame != self._raw_frame:
            self._raw_frame = reference.image.frame
            self._note_edit()

    def _note_edit(self, _: object = None) -> None:
        self._is_edited = True
        if self.subject and self.subject.is_small:
            self._after_stroke.start(_AFTER_A_STROKE_MILLISECONDS)
        self._update()

    def _cancel(self) -> None:
        self._measurements.job.cancel()
        self._measurements.csv_job.cancel()

    def _ask_where_to_save(self) -> None:
        with self._context.user_action():
            if path := ask_where_to_save(self, "Save the table", "measurements.csv", {"CSV (*.csv)": ".csv"}):
                self.save_to(path)

    def _update(self) -> None:
        measurements, table = self._measurements, self._measurements.table
        is_busy = measurements.job.is_running or measurements.csv_job.is_running
        latest = measurements.csv_job.progress or measurements.job.progress
        progress = describe_progress(latest) if latest and latest.total > 1 else ""
        # One takes the place of the other, since there is no room for both on a small screen.
        self.save.setVisible(not progress)
        self.cancel.setVisible(bool(progress))
        outdated = None
        if not is_busy and (self._is_edited or not measurements.is_current):
            outdated = "Out of date: press Measure." if table else "Press Measure."
        count = counted(len(table.rows), "object") if table else "Measuring..."
        self.status.setText(outdated or progress or count)
        self.save.block("Wait for it to finish." if is_busy else outdated)
