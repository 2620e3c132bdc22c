"""The dock for all pictures at once: their contact sheet, a plot by condition, and saving one table."""

from dataclasses import replace

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QTabWidget, QVBoxLayout
from superqt import QElidingLabel

from affseg.analysis.measuring.columns import format_value, title_of
from affseg.analysis.measuring.experiment_tables import (
    ExperimentTables,
    intensity_ratios,
    measured_columns,
    with_ratio,
    without_repeated_channels,
)
from affseg.analysis.report.by_condition import by_condition
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import OBJECT_FORMATS, ask_where_to_save
from affseg.gui.controls.widgets import Button, ComboBox, Label, column, describe_progress, row, set_tone
from affseg.gui.measure.condition_plot import ConditionPlot
from affseg.gui.measure.contact_sheet import ContactSheet
from affseg.gui.measure.relations import RelationChoice
from affseg.gui.viewer.bottom_dock import BottomDock
from affseg.text import counted

#: Whether a column repeats a channel is told from so many rows.
_PROBED_ROWS = 1000


class ExperimentDock(BottomDock):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "All pictures", 310)
        self._experiment = experiment = context.session.experiment
        self.relations = RelationChoice(context)
        self.status = QElidingLabel()
        self.status.setTextFormat(Qt.TextFormat.PlainText)
        self.save = Button(
            "Save table...",
            "Save a table with a row for each object, and beside it a summary of the pictures and a report.",
            self._ask_where_to_save,
        )
        self.save_objects = Button(
            "Save objects...",
            "Save a folder with each picture's objects: as TIFF or OME-Zarr, or for Fiji or QuPath.",
            self._ask_where_to_save_objects,
        )
        self.warnings = Label()
        set_tone(self.warnings, "warning")
        self.sheet, self.plot = ContactSheet(context), ConditionPlot()
        self.column = ComboBox("The measurement that is plotted by condition. A ratio is added to the saved table.")
        self.column.setMaxVisibleItems(20)
        self.means = QElidingLabel(wordWrap=True)
        self.means.setTextFormat(Qt.TextFormat.PlainText)
        self.tabs = QTabWidget()
        self._lay_out()
        self.column.activated.connect(lambda _: self._draw())
        self.tabs.currentChanged.connect(lambda _: self._draw())
        experiment.changed.connect(self._show_tables)
        context.changed.connect(self._update)
        self.closed.connect(lambda: experiment.watch(False))

    def _lay_out(self) -> None:
        top = row(self.relations, self.status, self.save, self.save_objects)
        top.layout().setSpacing(8)
        top.layout().setStretchFactor(self.status, 1)
        choice = row(self.column, self.means)
        for part in (self.column, self.means):
            choice.layout().setStretchFactor(part, 1)
        self.tabs.addTab(self.sheet, "Contact sheet")
        self.tabs.addTab(column(choice, self.plot.in_scroll_area()), "Plot by condition")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 2, 4, 2)
        layout.addWidget(top)
        layout.addWidget(self.tabs, stretch=1)
        layout.addWidget(self.warnings)

    def open(self) -> None:
        self.show_dock()
        with self._context.user_action():
            self._experiment.watch(True)

    def _ask_where_to_save(self) -> None:
        name = f"{self._context.session.kinds.name}.csv"
        with self._context.user_action():
            if path := ask_where_to_save(self, "Save the table of all pictures", name, {"CSV (*.csv)": ".csv"}):
                self._experiment.save(path, self.column.value or "")

    def _ask_where_to_save_objects(self) -> None:
        session = self._context.session
        with self._context.user_action():
            if path := ask_where_to_save(self, "Name a new folder for the objects", session.kinds.name, OBJECT_FORMATS):
                session.all_pictures.save(path.with_suffix(""), path.suffix)

    def _show_tables(self) -> None:
        measured = self._experiment.measured
        self.warnings.set_text("\n".join(measured.warnings) if measured else "")
        self.column.offer_all(_plottable(measured.tables, measured.unit) if measured and measured.tables else [])
        self._draw()

    def _draw(self) -> None:
        # With many conditions, that would hold up each correction.
        if self.tabs.currentWidget() is self.sheet:
            return
        tables, name = self._experiment.measured and self._experiment.measured.tables, self.column.value
        conditions = by_condition(replace(tables, objects=with_ratio(tables.objects, name)), name) if tables else []
        self.plot.draw(conditions)
        means = (f"{each.condition or 'mean'}: {format_value(each.mean)}" for each in conditions if each.pictures)
        self.means.setText(";  ".join(means))

    def _update(self) -> None:
        experiment, busy = self._experiment, self._context.session.all_pictures.job.is_running
        measured, progress = experiment.measured, experiment.save_job.progress or experiment.job.progress
        tables = measured and measured.tables
        if tables and not progress:
            self.status.setText(counted(len(tables.objects), "object"))
        else:
            self.status.setText(describe_progress(progress) if progress and progress.total else "")
        is_writing = busy or experiment.save_job.is_running
        reason = "Wait for the work on all pictures to end." if is_writing else None
        for button in (self.save, self.save_objects):
            button.block(reason or (None if tables else "No picture has been measured yet."))


def _plottable(tables: ExperimentTables, unit: str) -> list[tuple[str, str]]:
    """The titles and names of the columns that can be plotted: ratios, those of objects, and those of pictures."""
    rows = tables.objects.head(_PROBED_ROWS)
    ratios = intensity_ratios(rows)
    names = without_repeated_channels(rows, measured_columns(rows))
    own = [*(ratio for ratio, parts in ratios.items() if parts[0] in names), *names]
    of_pictures = [name for name in tables.summary if name.startswith(("objects_per_", "class "))]
    return [*((title_of(name, unit), name) for name in (*own, *of_pictures)), ("objects in a picture", "objects")]
