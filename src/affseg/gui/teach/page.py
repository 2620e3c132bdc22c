"""The Teach page: look, click what is wrong, and see it learn."""

from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, column, describe_progress, fill_column, fill_page, row, set_tone
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.teach.count_check import CountCheckGroup
from affseg.gui.teach.doubts import Doubts
from affseg.gui.teach.first_guess import FirstGuessGroup
from affseg.gui.teach.label_checks import LabelChecks
from affseg.gui.teach.tools import ToolBox
from affseg.gui.teach.voxel_classes import VoxelClassesGroup
from affseg.gui.viewer.pointer import Pointer
from affseg.pipelines.outline import is_sam_installed
from affseg.progress import Progress


class TeachPage(QWidget):
    def __init__(self, context: Context, layers: PictureLayers, pointer: Pointer) -> None:
        super().__init__()
        self.tools = ToolBox(context, pointer)
        self.sam = SamOffer(context, self.tools)
        self.first_guess = FirstGuessGroup(context, layers, pointer)
        self.doubts = Doubts(context, pointer)
        self.count_check = CountCheckGroup(context, pointer.guides)
        self.checks = LabelChecks(context, lambda: self.tools.take_up("Background"))
        self.voxel_classes = VoxelClassesGroup(context)
        groups = self.doubts, self.count_check, self.first_guess, self.sam, self.checks, self.voxel_classes
        fill_page(self, self.tools, *groups)


class SamOffer(QWidget):
    """Asks once, when Outline is first used, whether to fetch Segment Anything. The tool works meanwhile."""

    def __init__(self, context: Context, tools: ToolBox) -> None:
        super().__init__()
        self._context, self._tools = context, tools
        self._outlining = outlining = context.session.outlining
        text = Label("Segment Anything helps Outline a little. Download it from Hugging Face (156 MB)?")
        set_tone(text, "news")
        self.download = Button(
            "Download", "Fetch it once, for all your projects. No image leaves this computer.", self._download
        )
        self.folder = Button("From a folder...", "Use a copy of facebook/sam2.1-hiera-tiny.", self._ask_for_folder)
        self.decline = Button("No", "Do not ask again. The Project menu still offers it.", self._decline)
        self.question = column(text, row(self.download, self.folder, self.decline))
        self.progress = Label()
        self.cancel = Button("Cancel", "Stop downloading. Outline works without it.", outlining.download_job.cancel)
        self._running = row(self.progress, self.cancel)
        fill_column(self, self.question, self._running)
        for text_of_entry, button in (
            ("Download Segment Anything", self.download),
            ("Segment Anything from a folder...", self.folder),
        ):
            context.add_to_menu(text_of_entry, button.explanation, button.click, blocked=self._blocker)
        outlining.download_job.on(Progress, lambda event: self.progress.set_text(describe_progress(event)))
        context.changed.connect(self._update)

    def _blocker(self) -> str | None:
        if not is_sam_installed():
            return 'It needs an extra: pip install "napari-affseg[pretrained]"'
        return "It is being downloaded." if self._outlining.download_job.is_running else None

    def _download(self) -> None:
        with self._context.user_action():
            self.progress.set_text("Downloading...")
            self._outlining.download_sam()

    def _ask_for_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "A folder with config.json and model.safetensors"):
            with self._context.user_action():
                self._outlining.use_sam_folder(Path(name))

    def _decline(self) -> None:
        with self._context.user_action():
            self._outlining.decline_sam()

    def _update(self) -> None:
        self.question.setVisible(self._outlining.offers_sam and self._tools.tool == "Outline")
        self._running.setVisible(self._outlining.download_job.is_running)
