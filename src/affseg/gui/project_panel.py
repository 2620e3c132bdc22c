"""The panel of one project: the rows that are always in sight, above and below four pages."""

from typing import Any

from qtpy.QtWidgets import QTabWidget, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import fill_column, scrolling
from affseg.gui.images.page import ImagesPage
from affseg.gui.images.picture_bar import PictureBar
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.model_menu import ModelMenu
from affseg.gui.objects_bar import ObjectsBar
from affseg.gui.results.page import ResultsPage
from affseg.gui.server_menu import ServerMenu
from affseg.gui.teach.page import TeachPage
from affseg.gui.train.page import TrainPage
from affseg.gui.training_bar import TrainingBar
from affseg.gui.viewer.dot_layers import DotLayers
from affseg.gui.viewer.object_layers import ObjectLayers
from affseg.gui.viewer.outputs import OBJECTS
from affseg.gui.viewer.pointer import Pointer
from affseg.pipelines.models import ModelWord
from affseg.session.session import Session
from affseg.settings.choices import Choices

#: The delay that lets the panel be drawn before torch is loaded.
_DRAWING_MILLISECONDS = 120
DEFAULT_FIRST_GUESS = ModelWord.GENERAL


class ProjectPanel(QWidget):
    def __init__(self, viewer: Any, session: Session) -> None:
        super().__init__()
        self.session = session
        self.context = context = Context(viewer, session, self)
        self.layers = layers = PictureLayers(context)
        self.pointer = pointer = Pointer(context)
        ObjectLayers(context, pointer.guides)
        DotLayers(context, pointer.guides)
        self.pictures = PictureBar(context, layers)
        self.training = TrainingBar(context)
        self.objects = ObjectsBar(context)
        self.images = ImagesPage(context, layers)
        self.teach = TeachPage(context, layers, pointer)
        self.train = TrainPage(context)
        self.results = ResultsPage(context, layers, pointer)
        self.sharing = ModelMenu(context)
        self.server = ServerMenu(context)
        self.pages = QTabWidget()
        for title, page in {
            "Images": self.images,
            "Teach": self.teach,
            "Train": self.train,
            "Results": self.results,
        }.items():
            self.pages.addTab(scrolling(page), title)
        self.pages.setCurrentIndex(1)
        # Text that comes and goes lies below the pages, so that no button moves from under the mouse.
        fill_column(
            self, self.pictures, self.objects, self.training, self.pages, self.training.news, self.server.running
        )
        self.layout().setStretchFactor(self.pages, 1)
        context.soon(lambda: session.warm_up(DEFAULT_FIRST_GUESS), _DRAWING_MILLISECONDS)

    def start(self) -> None:
        """Show the project's pictures. This may have something to tell the user, so listen to messages first."""
        self.layers.start()
        self.context.changed.emit()

    def configure(self, choices: Choices, device: str | None) -> None:
        settings = self.session.settings
        settings.set_device(device)
        settings.choose(settings.choices | choices)

    def dismiss(self, *, keeps_result: bool = False) -> None:
        """End the jobs in the background, and remove the layers that would no longer follow the project."""
        is_kept = keeps_result and not self.session.objects.is_live
        self.context.close(waits=False)
        self.context.outputs.clear(but=OBJECTS if is_kept else None)
        self.layers.release()

    def start_over(self) -> None:
        with self.context.user_action():
            self.session.training.start_over()
