"""The steps of the panel for one project, from top to bottom."""

from typing import Any

from qtpy.QtWidgets import QWidget

from affseg.gui.annotate.section import AnnotateSection
from affseg.gui.annotate.voxel_classes_fold import VoxelClassesFold
from affseg.gui.context import Context
from affseg.gui.data.section import DataSection
from affseg.gui.measure.row import MeasureRow
from affseg.gui.review.doubt_fold import DoubtFold
from affseg.gui.review.object_classes_fold import ObjectClassesFold
from affseg.gui.review.section import ReviewSection
from affseg.gui.segment.affinities_fold import AffinitiesFold
from affseg.gui.segment.section import SegmentSection
from affseg.gui.server_menu import ServerMenu
from affseg.gui.sharing_menu import SharingMenu
from affseg.gui.steps import Steps
from affseg.gui.train.section import TrainSection
from affseg.gui.viewer.guides import Guides
from affseg.gui.viewer.live_view import LiveView
from affseg.session.session import Session
from affseg.settings.choices import Choices
from affseg.training.events import Finished

#: The panel is given this long to be drawn before torch is loaded.
_DRAWING_MILLISECONDS = 120


class ProjectPanel(QWidget):
    def __init__(self, viewer: Any, session: Session) -> None:
        super().__init__()
        self.session = session
        self.context = context = Context(viewer, session, self)
        self._guides = guides = Guides(context)
        self.live = LiveView(context, guides)
        self.data = DataSection(context)
        self.annotate = AnnotateSection(context, self.data, guides)
        self.voxel_classes = VoxelClassesFold(context, self.data)
        self.annotate.add(self.voxel_classes)
        self.train = TrainSection(context, self.data, self.live)
        self.segment = SegmentSection(context, self.data, self.live)
        self.sharing = SharingMenu(context)
        self.affinities = AffinitiesFold(context, self.data, self.sharing.sharing, self.segment.large.options)
        self.segment.add(self.affinities)
        self.review = ReviewSection(context, self.segment.objects, self.live)
        self.measure = MeasureRow(context, self.review.review)
        self.doubt = DoubtFold(context, self.review, guides)
        self.object_classes = ObjectClassesFold(context, self.review, self.measure.measurer)
        for part in (self.doubt, self.object_classes, self.measure):
            self.review.add(part)
        self.server = ServerMenu(context, self.data, self.train)
        self.steps = Steps(self, self.data, self.annotate, self.train, self.segment, self.review)
        _lead_from_step_to_step(self)
        context.changed.emit()
        context.soon(session.warm_up, _DRAWING_MILLISECONDS)

    def configure(self, choices: Choices, device: str | None) -> None:
        self.session.device = device
        self.session.choose(self.session.choices | choices)
        self.context.choices_changed.emit()

    def dismiss(self) -> None:
        """End the jobs, and take away the layers that would no longer follow the view, or save their strokes."""
        self.context.close()
        self.live.forget()
        self._guides.remove()
        self.voxel_classes.dismiss()
        for layers in self.data.painted:
            layers.remove()
        self.context.visibility.release()

    def start_over(self) -> None:
        with self.context.reporting():
            self.session.start_over()
            self.train.forget()
            self.live.forget()
            self.data.read_layers()
            self.sharing.sharing.return_to_loaded()


def _lead_from_step_to_step(ui: ProjectPanel) -> None:
    """Have what is needed next in sight, and put away what is done with."""
    steps, session = ui.steps, ui.session

    def after_teach(is_on: bool) -> None:
        if is_on:
            if not ui.annotate.question.isHidden():
                steps.bring_forward(ui.annotate)
            steps.bring_forward(ui.train)

    def after_event(kind: str, event: object) -> None:
        if kind == "train" and isinstance(event, Finished):
            steps.bring_forward(ui.segment)

    def after_whole_image() -> None:
        # While it trains, the user is likely to go on painting.
        if not session.is_training:
            ui.annotate.put_brush_down()

    for button in (ui.annotate.start, ui.train.train):
        button.clicked.connect(lambda: ui.data.fold.heading.setChecked(False))
    ui.annotate.question.appeared.connect(lambda: steps.bring_forward(ui.annotate))
    ui.review.teach.clicked.connect(after_teach)
    ui.context.happened.connect(after_event)
    ui.segment.whole.clicked.connect(after_whole_image)
