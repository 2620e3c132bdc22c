"""The controls for what a table measures inside each object, and around it."""

from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QLabel, QMenu, QPushButton, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import SpinBox, fill_column, row, set_tooltip
from affseg.pipelines.kinds import OtherKind

_MAX_RING = 500


class RelationChoice(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._kinds = context, context.session.kinds
        self.inside = QPushButton()
        set_tooltip(self.inside, "Count another kind in each object, and measure the intensities in and outside it.")
        self.menu = QMenu(self)
        self.menu.aboutToShow.connect(self._fill)
        self.inside.setMenu(self.menu)
        self.ring = SpinBox(
            "Measure a ring of this many pixels around each object, such as the cytoplasm around a nucleus.",
            maximum=_MAX_RING,
            suffix=" px",
            specialValueText="none",
            keyboardTracking=False,
        )
        self.ring.setButtonSymbols(SpinBox.ButtonSymbols.NoButtons)
        # napari's style sheet overrules a width that is set in any other way.
        self.ring.setStyleSheet("QSpinBox { padding: 1px; min-width: 56px; max-width: 56px; }")
        self.ring.valueChanged.connect(lambda _: self._relate(None))
        fill_column(self, row(self.inside, QLabel("Ring"), self.ring))
        self._kinds.relations_changed.connect(self._update)
        self._update()

    def _fill(self) -> None:
        self.menu.clear()
        for kind in self._kinds.others:
            action = self.menu.addAction(kind.name.replace("&", "&&"))
            action.setCheckable(True)
            action.setChecked(kind in self._kinds.relating.inside)
            action.triggered.connect(lambda _=False, kind=kind: self._relate(kind))
        if self.menu.isEmpty():
            self.menu.addAction("First add a kind of object, at the top of the panel").setEnabled(False)

    def _relate(self, toggled: OtherKind | None) -> None:
        inside = [kind for kind in self._kinds.others if (kind in self._kinds.relating.inside) != (kind is toggled)]
        with self._context.user_action():
            self._kinds.relate(inside, self.ring.value() or None)

    def _update(self) -> None:
        relating = self._kinds.relating
        names = [kind.name.replace("&", "&&") for kind in relating.inside]
        self.inside.setText(f"Inside: {names[0] if len(names) == 1 else len(names) or 'nothing'}")
        with QSignalBlocker(self.ring):
            self.ring.setValue(relating.ring or 0)
