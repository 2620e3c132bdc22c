"""The dialog that compares the runs of a project: what differed, their scores and curves, and going back to one."""

import contextlib
import datetime
import itertools
from collections.abc import Sequence
from typing import Any

from qtpy.QtGui import QColor
from qtpy.QtWidgets import (
    QAbstractItemView,
    QDialog,
    QMessageBox,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
)

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, row, swatch
from affseg.gui.train.curve_plot import CurvePlot
from affseg.pipelines.datatypes import Run
from affseg.pipelines.messages import describe_scores
from affseg.session.jobs import Ended
from affseg.session.runs import RunsCompared
from affseg.settings.choices import FIELDS, affects_learning, describe_value, title_of, value_of
from affseg.text import format_duration

_COLOURS = ("#2f9be8", "#e8821e", "#3fae6a", "#e15759", "#b07cd8", "#c9a800", "#17becf", "#8a8f98")
_COLUMN_WIDTH = 150
_HOW = "To make another, change a setting and press Train, or press 'New run'."


def table_of(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The rows of the table, by their titles: scores, the training, and each setting that differs among the runs."""
    rows = {
        "Objects right": [f"{run.scores.ap50:.0%}{'' if run.is_fair else ' *'}" if run.scores else "" for run in runs],
        "Held-back objects": [describe_scores(run.scores) if run.scores else "" for run in runs],
    }
    if any(run.settings.data.objects_fill for run in runs):
        rows["Pixels grouped right"] = [f"{2**-run.scores.voi:.0%}" if run.scores else "" for run in runs]
    rows["Trained for"] = [_describe_training(run) for run in runs]
    rows["Saved"] = [f"{datetime.datetime.fromtimestamp(run.saved_at):%d %b, %H:%M}" for run in runs]
    differing = {"Started from": [run.start for run in runs]}
    for key in filter(affects_learning, FIELDS):
        differing[title_of(key)] = [describe_value(key, value_of(run.settings, key)) for run in runs]
    return rows | {title: values for title, values in differing.items() if len(set(values)) > 1}


def ranking(runs: Sequence[Run]) -> list[tuple[float, int]]:
    """The metric and the index of each fairly scored run, the best first."""
    return sorted(((run.metric, index) for index, run in enumerate(runs) if run.scores and run.is_fair), reverse=True)


def describe_comparison(runs: Sequence[Run]) -> str:
    if len(runs) < 2:
        return f"There is only one run so far. {_HOW}" if runs else "Nothing has been trained yet."
    if not any(run.scores for run in runs):
        return "No labels are held back, so the runs have no scores. Label about 20 objects, and train again."
    sentences = []
    if len(ranked := ranking(runs)) > 1:
        (best, index), (second, other), *_ = ranked
        doubt = (
            f", but Run {other + 1} is so close that this may be chance" if best - second < runs[index].noise else ""
        )
        sentences.append(f"On the same held-back objects, Run {index + 1} is best{doubt}.")
    if any(run.scores and not run.is_fair for run in runs):
        sentences.append("* This run may have learned from those objects, which flatters its score.")
    return " ".join(sentences)


def _describe_training(run: Run) -> str:
    seconds = max((point.seconds for point in run.points if point.step <= run.step), default=0)
    return f"{run.step:,} steps" + (f", {format_duration(seconds)}" if seconds else "")


class RunsDialog(QDialog):
    """It does not block the window. Each run is a column, and the best one is selected."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.window)
        self._context, self._controller = context, context.session.runs
        self.runs: Sequence[Run] = ()
        self._has_picked = False
        self.table = QTableWidget()
        self.table.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectColumns)
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.table.horizontalHeader().setDefaultSectionSize(_COLUMN_WIDTH)
        self.plot, self.summary = CurvePlot(), Label()
        self.go_back = Button(
            "Go back", "Use this run's model and settings. The current run is kept too.", self._go_back
        )
        self.delete = Button("Delete...", "Delete this run for good.", self._ask_to_delete)
        self._lay_out()
        self.table.itemSelectionChanged.connect(self._update)
        self.table.cellPressed.connect(self._note_pick)
        self.table.horizontalHeader().sectionPressed.connect(self._note_pick)
        self._controller.compare_job.on(RunsCompared, self._show)
        self._controller.compare_job.ended.connect(self._conclude)
        self._controller.replaced.connect(self._compare)
        context.session.training.job.ended.connect(self._compare)
        context.changed.connect(self._update)
        context.on_close(self._close_with_panel)

    def _lay_out(self) -> None:
        self.setWindowTitle("Runs of training")
        self.resize(1000, 480)
        self.plot.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Ignored)
        self.plot.setFixedWidth(380)
        buttons = row(self.summary, self.go_back, self.delete, Button("Close", "Close this list.", self.close))
        buttons.layout().setStretchFactor(self.summary, 1)
        layout = QVBoxLayout(self)
        layout.addWidget(row(self.table, self.plot), stretch=1)
        layout.addWidget(buttons)
        for button in buttons.findChildren(Button):
            button.setAutoDefault(False)

    def showEvent(self, event: Any) -> None:
        self._compare()

    def hideEvent(self, event: Any) -> None:
        self._controller.compare_job.discard()

    @property
    def _selected(self) -> Run | None:
        index = self.table.currentColumn()
        return self.runs[index] if 0 <= index < len(self.runs) else None

    def _close_with_panel(self) -> None:
        # The window may be gone already.
        with contextlib.suppress(RuntimeError):
            self.close()

    def _note_pick(self) -> None:
        self._has_picked = True

    def _compare(self) -> None:
        if self.isVisible():
            self._has_picked = False
            self.summary.set_text("Scoring the runs on the same held-back objects...")
            self._controller.compare()

    def _show(self, event: RunsCompared) -> None:
        self.runs = runs = event.runs
        rows, table = table_of(runs), self.table
        table.setRowCount(len(rows))
        table.setColumnCount(len(runs))
        table.setVerticalHeaderLabels(list(rows))
        colours = list(itertools.islice(itertools.cycle(_COLOURS), len(runs)))
        for column, run in enumerate(runs):
            title = f"Run {column + 1}{', current' if run.is_current else ''}"
            table.setHorizontalHeaderItem(column, QTableWidgetItem(swatch(QColor(colours[column]), 10), title))
            for index, values in enumerate(rows.values()):
                table.setItem(index, column, QTableWidgetItem(values[column]))
        table.resizeRowsToContents()
        self.plot.overlay([(run.points, colour) for run, colour in zip(runs, colours, strict=True)])

    def _conclude(self, event: Ended) -> None:
        self.summary.set_text(event.error or describe_comparison(self.runs))
        if not self._has_picked and (ranked := ranking(self.runs)):
            self.table.selectColumn(ranked[0][1])

    def _go_back(self) -> None:
        with self._context.user_action():
            if run := self._selected:
                self._controller.go_back(run)
                self._context.message.emit(f"Back to Run {self.runs.index(run) + 1}, and its settings.", False)

    def _ask_to_delete(self) -> None:
        run, question = self._selected, f"Delete Run {self.table.currentColumn() + 1}? That cannot be undone."
        if run and QMessageBox.question(self, "Delete a run", question) == QMessageBox.StandardButton.Yes:
            with self._context.user_action():
                self._controller.delete(run)
            self._compare()

    def _update(self) -> None:
        run = self._selected
        reason = "Click a run first." if run is None else "This is the current run." if run.is_current else None
        self.go_back.setText("Go back" if reason else f"Go back to Run {self.table.currentColumn() + 1}")
        self.go_back.block(reason or self._context.session.network_blocker)
        self.delete.block(reason)
