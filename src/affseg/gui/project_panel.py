"""The steps of the panel for one project, from top to bottom."""

from typing import Any

from qtpy.QtWidgets import QWidget

from affseg.gui.annotate.section import AnnotateSection
from affseg.gui.annotate.voxel_classes import VoxelClassesGroup
from affseg.gui.context import Context
from affseg.gui.data.section import DataSection
from affseg.gui.measure.row import MeasureRow
from affseg.gui.model_menu import ModelMenu
from affseg.gui.review.object_classes import ObjectClassesGroup
from affseg.gui.review.section import ReviewSection
from affseg.gui.review.uncertainty import UncertaintyGroup
from affseg.gui.segment.precomputed import PrecomputedGroup
from affseg.gui.segment.section import SegmentSection
from affseg.gui.server_menu import ServerMenu
from affseg.gui.steps import Steps
from affseg.gui.train.section import TrainSection
from affseg.gui.viewer.guides import Guides
from affseg.gui.viewer.live_view import LiveView
from affseg.gui.viewer.outputs import OBJECTS
from affseg.pipelines.models import ModelWord
from affseg.session.session import Session
from affseg.settings.choices import Choices
from affseg.training.events import Finished

#: The delay that lets the panel be drawn before torch is loaded.
_DRAWING_MILLISECONDS = 120
DEFAULT_FIRST_GUESS = ModelWord.GENERAL


class ProjectPanel(QWidget):
    def __init__(self, viewer: Any, session: Session) -> None:
        super().__init__()
        self.session = session
        self.context = context = Context(viewer, session, self)
        self._guides = guides = Guides(context)
        self.live = LiveView(context, guides)
        self.data = DataSection(context)
        self.annotate = AnnotateSection(context, self.data, guides)
        self.voxel_classes = VoxelClassesGroup(context, self.data)
        self.annotate.add(self.voxel_classes)
        self.train = TrainSection(context, self.data, self.live)
        self.segment = SegmentSection(context, self.data, self.live, guides)
        self.sharing = ModelMenu(context)
        self.affinities = PrecomputedGroup(context, self.data, self.segment.large.options)
        self.segment.add(self.affinities)
        self.review = ReviewSection(context, self.segment.objects, self.live)
        self.measure = MeasureRow(context)
        self.uncertainty = UncertaintyGroup(context, self.review)
        self.object_classes = ObjectClassesGroup(context, self.review)
        for part in (self.uncertainty, self.object_classes, self.measure):
            self.review.add(part)
        self.server = ServerMenu(context, self.train)
        self.steps = Steps(self, self.data, self.annotate, self.train, self.segment, self.review)
        _connect_steps(self)
        context.changed.emit()
        context.soon(lambda: session.warm_up(DEFAULT_FIRST_GUESS), _DRAWING_MILLISECONDS)

    def configure(self, choices: Choices, device: str | None) -> None:
        settings = self.session.settings
        settings.set_device(device)
        settings.choose(settings.choices | choices)

    def dismiss(self) -> None:
        """End the jobs, and remove the layers that would no longer follow the view, or save their strokes."""
        self.context.close()
        self.live.forget()
        self._guides.remove()
        self.voxel_classes.dismiss()
        for layers in self.data.painted:
            layers.remove()
        self.context.visibility.release()

    def start_over(self) -> None:
        with self.context.user_action():
            self.session.training.start_over()
            self.data.read_layers()


def _connect_steps(ui: ProjectPanel) -> None:
    """Unfold the step that is needed next, and close the groups and tools that are finished with."""
    steps, session = ui.steps, ui.session

    def after_teach(is_on: bool) -> None:
        if is_on:
            if not ui.annotate.question.isHidden():
                steps.bring_forward(ui.annotate)
            steps.bring_forward(ui.train)

    def after_whole_image() -> None:
        # While it trains, the user is likely to keep painting.
        if not session.training.is_running:
            ui.annotate.put_brush_down()

    def after_start_annotating() -> None:
        # Reviewing a first guess may have folded these up.
        steps.bring_forward(ui.train)
        steps.bring_forward(ui.annotate)
        # Filled objects would look painted already.
        if session.results.is_guess:
            ui.context.outputs.set_visible(OBJECTS, False)

    ui.annotate.start.clicked.connect(after_start_annotating)
    for button in (ui.annotate.start, ui.train.train):
        button.clicked.connect(lambda: ui.data.fold.heading.setChecked(False))
    ui.annotate.question.appeared.connect(lambda: steps.bring_forward(ui.annotate))
    ui.review.teach.clicked.connect(after_teach)
    session.training.job.on(Finished, lambda _: steps.bring_forward(ui.segment))
    ui.segment.whole.clicked.connect(after_whole_image)
