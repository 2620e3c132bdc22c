"""The steps of the panel for one project, from top to bottom."""

from typing import Any

from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QVBoxLayout, QWidget

from affseg.gui.annotate_section import AnnotateSection
from affseg.gui.context import Context
from affseg.gui.data_section import DataSection
from affseg.gui.guides import Guides
from affseg.gui.live_view import LiveView
from affseg.gui.segment_section import SegmentSection
from affseg.gui.train_section import TrainSection
from affseg.settings.choices import Choices
from affseg.workbench.workbench import Workbench

_DRAWING_MILLISECONDS = 120


class Desk(QWidget):
    def __init__(self, viewer: Any, bench: Workbench) -> None:
        super().__init__()
        self.bench = bench
        self.context = context = Context(viewer, bench, self)
        guides = Guides(context)
        self.live = LiveView(context, guides)
        self.data = DataSection(context)
        self.annotate = AnnotateSection(context, self.data, guides)
        self.train = TrainSection(context, self.data, self.live)
        self.segment = SegmentSection(context, self.data, self.live)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 0, 6, 0)
        layout.setSpacing(7)
        for section in (self.data, self.annotate, self.train, self.segment):
            layout.addWidget(section)
        layout.addStretch()
        context.changed.emit()
        QTimer.singleShot(_DRAWING_MILLISECONDS, bench.warm_up)

    def configure(self, choices: Choices, device: str | None) -> None:
        self.bench.device = device
        self.bench.choose(self.bench.choices | choices)
        self.context.choices_changed.emit()

    def dismiss(self) -> None:
        """End the jobs, and take away the layers on which strokes would no longer be saved."""
        self.context.close()
        for layers in self.data.painted:
            layers.remove()

    def start_over(self) -> None:
        with self.context.reporting():
            self.bench.start_over()
            self.train.forget()
            self.live.forget()
            self.data.read_layers()
