"""The question that leads the user to mark background, while objects are taken to fill the image."""

from collections.abc import Callable

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QVBoxLayout, QWidget

from affseg.gui.controls.widgets import Button, Label, row, set_tone

_QUESTION = "Is there background between the objects?"
_ADVICE = "Brush background, close to the objects and far from them, until this line goes."


class BackgroundQuestion(QWidget):
    """Shown while too little background is marked, unless the user has said that there is none."""

    appeared = Signal()

    def __init__(self, brush: Callable[[], object]) -> None:
        super().__init__()
        self.is_dropped = False
        self.text = Label(_QUESTION)
        set_tone(self.text, "warning")
        self.yes = Button("Yes: brush some", "As around nuclei. The network must be shown what it looks like.", brush)
        self.no = Button("No: they fill the image", "As cells in a tissue, with only membranes between.", self.drop)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        layout.addWidget(self.text)
        layout.addWidget(row(self.yes, self.no))
        self.hide()

    def consider(self, *, lacks_background: bool) -> None:
        was_hidden = self.isHidden()
        self.setVisible(lacks_background and not self.is_dropped)
        if was_hidden and not self.isHidden():
            self.appeared.emit()

    def advise(self) -> None:
        """The user has taken up the brush, so the answer is yes."""
        self.text.set_text(_ADVICE)

    def drop(self) -> None:
        self.is_dropped = True
        self.hide()
