"""The Project menu's entries that load and export models, and the questions that a package may raise."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qtpy.QtWidgets import QDialog, QDialogButtonBox, QFileDialog, QVBoxLayout, QWidget

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.layout_form import LayoutForm
from affseg.gui.controls.widgets import Label, set_tone
from affseg.inference.affinity_format import NeedsOffsets
from affseg.session.model import ModelFile

_FORMATS = {"For AffSeg (*.safetensors)": ".safetensors", "For bioimage.io programs, and AffSeg (*.zip)": ".zip"}
_MODELS = "Models (*.safetensors *.zip *.yaml)"


class QuestionDialog(QDialog):
    """Stays open until `agreed` has run without an `InputError`, which it shows."""

    def __init__(self, parent: QWidget, text: str, yes: str, agreed: Callable[[], object], *fields: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Load a model")
        self._agreed, self.text, self.fault = agreed, Label(text), Label()
        set_tone(self.fault, "error")
        buttons = QDialogButtonBox()
        self.yes = buttons.addButton(yes, QDialogButtonBox.ButtonRole.AcceptRole)
        self.no = buttons.addButton(QDialogButtonBox.StandardButton.Cancel)
        buttons.accepted.connect(self._agree)
        buttons.rejected.connect(self.reject)
        layout = QVBoxLayout(self)
        for part in (self.text, *fields, self.fault, buttons):
            layout.addWidget(part)
        self.setMinimumWidth(440)
        self.finished.connect(self.deleteLater)

    def _agree(self) -> None:
        try:
            self._agreed()
        except InputError as error:
            self.fault.set_text(str(error))
        else:
            self.accept()


class ModelMenu:
    def __init__(self, context: Context) -> None:
        self._context, session = context, context.session
        self._model = session.model
        context.add_to_menu(
            "Load a model...",
            "Segment with another project's best.safetensors, an exported model, or a bioimage.io affinity model.",
            self._ask_for_model,
            blocked=lambda: session.network_blocker,
        )
        context.add_to_menu(
            "Export the model...",
            "Write the model, with its watershed settings and none of your images, to a file that you can share.",
            self._ask_where_to_export,
            blocked=lambda: None if session.model.is_ready else "Train a model first.",
        )
        session.model.question_raised.connect(self._ask)

    def _ask_for_model(self) -> None:
        if name := QFileDialog.getOpenFileName(self._context.window, "Load a model", "", _MODELS)[0]:
            self._model.load(ModelFile(Path(name)))

    def _ask_where_to_export(self) -> None:
        window, suggested = self._context.window, self._context.session.project.folder.name
        if path := ask_where_to_save(window, "Export the model", suggested, _FORMATS):
            self._model.export(path)

    def _ask(self, file: ModelFile, question: InputError) -> None:
        if isinstance(question, NeedsOffsets):
            self._ask_for_offsets(file, question.reason)
        else:
            self._ask_for_trust(file)

    def _ask_for_trust(self, file: ModelFile) -> None:
        text = (
            f"{file.path.name} holds program code, which must be run to use the model. Like any program, it could "
            "read, change or send your files.\n\nRun it only if you trust whoever it came from."
        )
        question = QuestionDialog(
            self._context.window, text, "Run its code", lambda: self._model.load(replace(file, trust=True))
        )
        # A stray Enter must not agree.
        question.yes.setAutoDefault(False)
        question.no.setDefault(True)
        question.no.setFocus()
        question.open()

    def _ask_for_offsets(self, file: ModelFile, reason: str) -> None:
        fields = LayoutForm()
        fields.show(file.hints)

        def agreed() -> None:
            self._model.load(replace(file, hints=fields.read()))

        text = f"{reason}\n\nThe model's documentation, or its makers, will tell you."
        QuestionDialog(self._context.window, text, "Load", agreed, fields.widget).open()
