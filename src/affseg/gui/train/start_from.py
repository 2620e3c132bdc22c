"""What a new network starts from: nothing, or an earlier model."""

from pathlib import Path

from qtpy.QtWidgets import QFileDialog

from affseg.gui.context import Context
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.widgets import Button, Collapsible, Label, column, row


class StartFromGroup:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._model = context.session.model
        self.origin = Label()
        self.model = Button(
            "Earlier model...",
            "Start from what another project has learned, and fine-tune it: choose its best.safetensors.",
            self._ask_for_model,
        )
        self.nothing = Button("Nothing", "Start from random weights. Any pretraining is set aside.", self._forget)
        self.freeze = SettingsForm(context, "training.freeze_encoder")
        self.freeze.reset.hide()
        self.freeze.widget.setContentsMargins(0, 0, 0, 0)
        body = column(self.origin, row(self.model, self.nothing), self.freeze.widget)
        body.setContentsMargins(10, 0, 0, 0)
        self.widget = Collapsible("Start from", "A network that has learned similar images needs fewer labels.", body)
        context.changed.connect(self._update)

    def _ask_for_model(self) -> None:
        kinds = "Models (*.safetensors *.zip)"
        if name := QFileDialog.getOpenFileName(self._context.window, "Start from a model", "", kinds)[0]:
            with self._context.reporting():
                self._model.start_from(Path(name))

    def _forget(self) -> None:
        with self._context.reporting():
            self._model.start_from_scratch()

    def _update(self) -> None:
        start, reason = None, self._context.session.training.blocker
        if self._model.trained:
            self.origin.set_text("Training goes on from where it stopped.")
            reason = reason or "The network has begun to learn. To start it anew: Project > Start training over."
        else:
            start = self._model.starting_point
            self.origin.set_text(f"Train will start from {start.name if start else 'nothing'}.")
        self.model.block(reason)
        self.nothing.block(reason or (None if start else "It starts from nothing already."))
