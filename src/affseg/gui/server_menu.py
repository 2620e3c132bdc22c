"""The entries of the Project menu for training on another computer."""

from html import escape
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QMessageBox, QProgressBar

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, row
from affseg.progress import Progress

CONTINUE, AFRESH = "Continue this network", "Start a new network"


class ServerMenu:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._transfer = context.session.transfer
        self.progress = QProgressBar()
        self.cancel = Button("Cancel", "Stop copying. Nothing is changed.", self._cancel)
        self.running = row(self.progress, self.cancel)
        for text, tooltip, action in (
            (
                "Pack project...",
                "Make a small copy to train on a server: your labels, and the parts of the images around them.",
                self._ask_where_to_pack,
            ),
            (
                "Bring the model back...",
                "Take the model from a packed copy that has been trained. What you have painted since is kept.",
                self._ask_for_copy,
            ),
        ):
            context.add_to_menu(text, tooltip, action, blocked=lambda: self._transfer.blocker, group="server")
        self._transfer.pack_job.on(Progress, self._show_progress)
        context.changed.connect(self._update)

    def _ask_where_to_pack(self) -> None:
        self._transfer.refuse_if_blocked()
        window, project = self._context.window, self._context.session.project
        imported = self._context.session.model.imported_name
        has_choice = project.model_path.exists() or self._transfer.starting_point or imported
        answer = self._ask_about_network() if has_choice else AFRESH
        suggested = f"{project.folder.name}-packed"
        if answer and (name := QFileDialog.getSaveFileName(window, "Name a folder for the packed copy", suggested)[0]):
            self._transfer.pack(Path(name), network=answer == CONTINUE)
            self._show_start("Packing")

    def _ask_about_network(self) -> str | None:
        box = QMessageBox(self._context.window)
        box.setWindowTitle("Pack project")
        box.setText("What should the server train?")
        session, start = self._context.session, self._transfer.starting_point
        network = "this project's own" if session.project.model_path.exists() else start and start.name
        lines = ["A new network is sized for the server: with a graphics card it is larger, and usually better."]
        if network:
            lines.append(f"Continuing {network} keeps its size and what it has learned.")
        if session.model.imported_name not in (None, network):
            lines.append(f"The loaded model, {session.model.imported_name}, is left out.")
        # The box would take a name that looks like HTML for that.
        box.setInformativeText(f"<p>{escape(' '.join(lines))}</p>")
        offered = (AFRESH, CONTINUE) if network else (AFRESH,)
        answers = {box.addButton(text, QMessageBox.ButtonRole.AcceptRole): text for text in offered}
        box.addButton(QMessageBox.StandardButton.Cancel)
        box.exec()
        box.deleteLater()
        return answers.get(box.clickedButton())

    def _ask_for_copy(self) -> None:
        self._transfer.refuse_if_blocked()
        if name := QFileDialog.getExistingDirectory(self._context.window, "Choose the packed copy that was trained"):
            self._transfer.bring_back(Path(name))
            self._show_start("Bringing the model back")

    def _show_start(self, task: str) -> None:
        self.progress.setRange(0, 0)
        self._context.message.emit(f"{task}...", False)

    def _cancel(self) -> None:
        self._transfer.cancel()
        self._context.message.emit("", False)

    def _show_progress(self, event: Progress) -> None:
        self.progress.setRange(0, event.total)
        self.progress.setValue(event.done)

    def _update(self) -> None:
        self.running.setVisible(self._transfer.is_running)
