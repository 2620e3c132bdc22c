"""Segmenting a folder from the panel: asking for it, and showing the outcome."""

from pathlib import Path

from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QFileDialog, QPlainTextEdit, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.dialogs import folder_of
from affseg.gui.controls.widgets import Button, Collapsible, Label, fill_column, row, set_tone, set_tooltip
from affseg.pipelines.inputs import RunOptions
from affseg.session.results import SegmentedFolder
from affseg.store.image import ImageSpec
from affseg.store.paths import listing
from affseg.text import counted


class FolderRun(QWidget):
    """The summary of a folder's run, hidden until there has been one."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._place = self._counts = Path()
        self.summary, self.left_out = Label(), Label()
        set_tone(self.left_out, "warning")
        self.counts = Button(
            "Open the counts", "Open the spreadsheet with a row for each image.", lambda: self._open(self._counts)
        )
        self.place = Button(
            "Show the folder",
            "It holds the objects of each image, the counts, and a table with a row for each object.",
            lambda: self._open(self._place),
        )
        self._reasons = QPlainTextEdit(readOnly=True)
        self._reasons.setFixedHeight(90)
        tooltip = "Fix these, and segment the folder again: only they are done."
        set_tooltip(self._reasons, tooltip)
        self.failures = Collapsible("", tooltip, self._reasons)
        set_tone(self.failures.heading, "warning")
        fill_column(self, self.summary, self.left_out, row(self.counts, self.place), self.failures)
        self.hide()
        context.session.results.folder_job.succeeded.connect(self._show_result)

    def ask_and_start(self, options: RunOptions) -> bool:
        """Ask for a folder, and segment its files with the chosen image's axes and channels. False if cancelled."""
        reference = self._context.reference
        name = QFileDialog.getExistingDirectory(self, "Segment every image in a folder", folder_of(reference))
        if not name:
            return False
        axes = (reference.image.source.axes or "") if reference else ""
        # The first axis of a folder that was opened as a stack runs over its files.
        own_axes = axes[1:] if reference and reference.image.stored.files else axes
        reading = ImageSpec(axes=own_axes or None, channels=reference.image.source.channels if reference else None)
        self._context.session.results.segment_folder(Path(name), reading, options)
        return True

    def _show_result(self, folder: SegmentedFolder) -> None:
        result = folder.result
        self.left_out.set_text("")
        if folder.corrected_images:
            self.left_out.set_text(
                "⚠ These files and counts are the model's own, without your corrections of "
                f"{listing(folder.corrected_images, 3)}. "
                "'Save...' writes the corrected objects, and 'Measure' counts them."
            )
        self._place = result.place
        self._counts = result.tables[-1] if result.tables else result.place
        objects = counted(sum(output.count for output in result.written), "object")
        self.summary.set_text(f"{objects} in {counted(len(result.written), 'image')}, saved in {result.place}")
        self.counts.block(None if result.tables else "No image was measured.")
        self.place.block(None if result.written else "No image was segmented.")
        self._reasons.setPlainText("\n".join(f"{name}: {failure.reason}" for name, failure in result.failures.items()))
        self.failures.retitle(f"⚠ {counted(len(result.failures), 'file')} could not be segmented")
        self.failures.setVisible(bool(result.failures))
        self.failures.heading.setChecked(bool(result.failures))
        self.show()

    def _open(self, path: Path) -> None:
        if not QDesktopServices.openUrl(QUrl.fromLocalFile(str(path))):
            self._context.message.emit(f"No program offered to open {path}. Open it from your file manager.", True)
