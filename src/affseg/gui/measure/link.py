"""Keeping the table, its histogram and the viewer on the same object and the same column."""

from typing import Any

from qtpy.QtCore import QObject
from qtpy.QtWidgets import QCheckBox

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.colouring import Bins
from affseg.analysis.measuring.columns import KEY_COLUMNS, title_of
from affseg.analysis.measuring.tables import MeasurementTable
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox
from affseg.gui.measure import overlays
from affseg.gui.measure.histogram import Histogram, colours_of
from affseg.gui.measure.sources import MeasuredLayer
from affseg.gui.measure.table import ObjectTable


class TableLink(QObject):
    def __init__(
        self, context: Context, rows: ObjectTable, histogram: Histogram, column: ComboBox, colour: QCheckBox
    ) -> None:
        super().__init__(context)
        self._context, self._rows, self._histogram = context, rows, histogram
        self._column, self._colour = column, colour
        self._subject: MeasuredLayer | None = None
        self._table: MeasurementTable | None = None
        #: The sample and the id of the object that is marked.
        self._chosen: tuple[int, int] | None = None
        self._clicks = overlays.Clicks(context)
        self._clicks.pointed.connect(self._select_object)
        rows.picked.connect(self._go_to)
        column.currentIndexChanged.connect(lambda: self._show_column())
        colour.toggled.connect(lambda: self._show_column())
        context.listen(context.viewer.layers.events.removed, self._note_removal)

    def watch(self, subject: MeasuredLayer | None) -> None:
        self._subject = subject
        self._clicks.watch(subject)

    def show(self, table: MeasurementTable | None) -> None:
        """Show `table`, with the same object marked as before."""
        self._table = table
        self._rows.show_table(table)
        if table:
            names = [name for name in self._rows.names if name not in KEY_COLUMNS]
            self._column.offer({title_of(name, table.unit): name for name in names})
        else:
            self._chosen = None
        self._show_column()
        self._mark(scroll=False)

    def _note_removal(self, _: Any) -> None:
        # napari cannot remove other layers during this event.
        self._context.soon(self._untick_if_dismissed)

    def _untick_if_dismissed(self) -> None:
        if self._context.outputs.is_dismissed(overlays.COLOURS):
            self._colour.setChecked(False)

    def _show_column(self) -> None:
        table, histogram = self._table, self._histogram
        histogram.draw(Bins.of(table.rows[self._column.value]) if table else None)
        histogram.mark(self._chosen_row())
        if table and self._subject and (bins := histogram.bins) and self._colour.isChecked():
            layer = overlays.show_colours(self._context, self._subject, table, bins.number, colours_of(bins))
            layer.name = f"colours: {self._column.currentText()}"
        else:
            self._context.outputs.remove(overlays.COLOURS)

    def _chosen_row(self) -> int | None:
        return self._table.find(*self._chosen) if self._table and self._chosen else None

    def _select_object(self, sample: int, label: int) -> None:
        if (sample, label) != self._chosen:
            self._chosen = sample, label
            self._mark(scroll=True)

    def _go_to(self, row: int) -> None:
        table, subject = self._table, self._subject
        if table and subject:
            overlays.go_to(self._context.viewer, subject, table, row)
            sample, label = (int(table.rows[key].iat[row]) for key in ("sample", "id"))
            self._select_object(sample, label)
            if isinstance(subject.objects, Corrected):
                subject.layer.selected_label = label

    def _mark(self, *, scroll: bool) -> None:
        table, subject, row = self._table, self._subject, self._chosen_row()
        self._rows.mark(row, scroll=scroll)
        self._histogram.mark(row)
        if table and subject and row is not None:
            overlays.show_chosen(self._context, subject, table, row)
        if subject:
            self._context.outputs.set_visible(overlays.CHOSEN, row is not None)
        else:
            self._context.outputs.remove(overlays.CHOSEN)
