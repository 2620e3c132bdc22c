"""Choosing which of the project's kinds of object is open, and adding or naming one."""

from collections.abc import Callable, Sequence
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QDialogButtonBox, QVBoxLayout, QWidget

from affseg.errors import InputError, UserError, explain
from affseg.gui.context import Context
from affseg.gui.controls.widgets import CheckBox, ComboBox, Label, LineEdit, column, form, grid, set_tone
from affseg.pipelines.kinds import DEFAULT_KIND
from affseg.pipelines.pictures import with_all_channels
from affseg.session.kinds import Channels

_ADD, _CHANGE = "Add a kind of object...", "Name and channels..."
_PURPOSE = (
    "Each kind, such as nuclei and cells, has its own channels, labels and model. "
    "They share the pictures, and one can be measured inside another."
)


class KindChoice(ComboBox):
    """It outlives the panel of each kind, which `open_kind` replaces."""

    def __init__(self, open_kind: Callable[[Path], None]) -> None:
        super().__init__(f"The kind of object that you outline and measure now. {_PURPOSE}")
        self._open_kind = open_kind
        self.setFixedWidth(110)
        self.view().setMinimumWidth(190)
        self.activated.connect(lambda _: self._choose())

    def follow(self, context: Context) -> None:
        self._context = context
        self._offer()

    def _offer(self) -> None:
        session = self._context.session
        kinds = {kind.project.folder: kind.name for kind in session.kinds.others}
        kinds[session.project.folder] = session.kinds.name
        self.offer_all([*((kinds[folder], folder) for folder in sorted(kinds)), (_ADD, _ADD), (_CHANGE, _CHANGE)])
        self.set_silently(session.project.folder)

    def _choose(self) -> None:
        chosen, context = self.value, self._context
        self._offer()
        if isinstance(chosen, Path):
            self._open_kind(chosen)
            return
        with context.user_action():
            dialog = KindDialog(context, adds=chosen == _ADD)
            dialog.accepted.connect(lambda: self._open_kind(dialog.added) if dialog.added else None)
            dialog.finished.connect(lambda _: self._offer())
            dialog.open()


class KindFields(QWidget):
    """A kind's name, and a tick for each channel."""

    def __init__(self, name: str, example: str, titles: Sequence[str], channels: Channels) -> None:
        super().__init__()
        self.name = LineEdit("It heads this kind's columns in the table.", f"such as {example}")
        self.name.setText(name)
        tooltip = "Whether the network sees this channel. All channels are measured."
        self.ticks = [CheckBox(title.replace("&", "&&"), tooltip) for title in titles]
        for number, tick in enumerate(self.ticks):
            tick.setChecked(channels is None or number in channels)
        QVBoxLayout(self).addWidget(form({"Name": self.name, "Seen in": grid(3, *self.ticks)}))

    def read(self) -> tuple[str, Channels]:
        if not (ticked := tuple(number for number, tick in enumerate(self.ticks) if tick.isChecked())):
            raise InputError("Tick at least one channel for each kind.")
        return self.name.text().strip(), None if len(ticked) == len(self.ticks) else ticked


class KindDialog(QDialog):
    def __init__(self, context: Context, *, adds: bool) -> None:
        data, self._kinds = context.session.data, context.session.kinds
        if not data.image:
            raise InputError("Open an image first.")
        super().__init__(context.window)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setWindowTitle("Kinds of object")
        self._context = context
        #: The folder of the new kind, once it is made.
        self.added: Path | None = None
        whole = with_all_channels(data.image)
        titles = whole.channel_names or [f"channel {number}" for number in range(whole.channels)]
        name = "" if self._kinds.name == DEFAULT_KIND else self._kinds.name
        self.current = KindFields(name, "cells", titles, data.channels)
        self.new = KindFields("", "nuclei", titles, None) if adds else None
        self.fault = Label()
        set_tone(self.fault, "error")
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Ok | QDialogButtonBox.StandardButton.Cancel)
        self.ok = buttons.button(QDialogButtonBox.StandardButton.Ok)
        buttons.accepted.connect(self._apply)
        buttons.rejected.connect(self.reject)
        parts = [Label("What you outline now"), self.current]
        if self.new:
            parts += [Label("The new kind, which opens next"), self.new]
        layout = QVBoxLayout(self)
        for part in (Label(_PURPOSE), column(*parts), self.fault, buttons):
            layout.addWidget(part)
        self.setMinimumWidth(420)

    def _apply(self) -> None:
        try:
            name, channels = self.current.read()
            name = name or DEFAULT_KIND
            if self.new:
                self._context.session.check_can_leave()
                self._kinds.check_names(name, self.new.read()[0])
            self._kinds.change(name, channels)
            self.added = self._kinds.add(*self.new.read()) if self.new else None
        except (UserError, OSError) as error:
            self.fault.set_text(explain(error))
        else:
            self.accept()
