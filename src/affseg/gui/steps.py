"""The column of steps, in which those that are not in use fold up when the screen is too short for all."""

from typing import Any

from qtpy.QtCore import QEvent, QObject, QTimer
from qtpy.QtWidgets import QAbstractButton, QApplication, QScrollArea, QVBoxLayout, QWidget

from affseg.gui.controls.widgets import Collapsible, Section

_SPACING = 5


class Steps(QObject):
    """Lays `sections` out in `holder`, which lies in a scroll area. On a screen that has room, nothing is folded."""

    def __init__(self, holder: QWidget, *sections: Section) -> None:
        super().__init__(holder)
        self._holder, self.sections = holder, sections
        #: The steps that were opened or used, the latest last.
        self._used: list[Section] = []
        self._is_new_step = False
        self._to_reveal: Collapsible | None = None
        layout = QVBoxLayout(holder)
        layout.setContentsMargins(4, 0, 6, 0)
        layout.setSpacing(_SPACING)
        for section in sections:
            layout.addWidget(section)
            section.whole_step.opened.connect(lambda section=section: self._note_opening(section))
        layout.addStretch()
        self._settle = QTimer(self, singleShot=True, interval=30)
        self._settle.timeout.connect(self._fit)
        self._settle.timeout.connect(self._reveal)
        holder.installEventFilter(self)
        QTimer.singleShot(0, self._watch_controls)

    def bring_forward(self, section: Section) -> None:
        """Unfold `section`, and let the steps that were used before make room for it."""
        section.unfold()
        self._note_opening(section)
        self._settle.start()

    def eventFilter(self, watched: Any, event: Any) -> bool:
        if event.type() in (QEvent.Type.LayoutRequest, QEvent.Type.Resize):
            self._settle.start()
        return False

    def _watch_controls(self) -> None:
        for section in self.sections:
            for button in section.whole_step.body.findChildren(QAbstractButton):
                button.pressed.connect(lambda section=section: self._note_use(section))
            for fold in section.whole_step.body.findChildren(Collapsible):
                fold.opened.connect(lambda fold=fold: self._note_group_opened(fold))

    def _note_group_opened(self, fold: Collapsible) -> None:
        self._to_reveal = fold
        self._settle.start()

    def _note_opening(self, section: Section) -> None:
        self._is_new_step = True
        self._note_use(section)

    def _note_use(self, section: Section) -> None:
        self._used = [*(other for other in self._used if other is not section), section]

    def _fit(self) -> None:
        """Fold as few steps as makes the rest fit: first those that were never used, and never the last that was."""
        holder, room = self._holder, self._holder.parentWidget()
        if QApplication.mouseButtons():
            self._settle.start()
            return
        is_new_step, self._is_new_step = self._is_new_step, False
        # Whoever opens a fold within a step expects to scroll, and not that it jumps from under the mouse.
        if not (room and holder.isVisible() and self._used) or (self._has_open_group() and not is_new_step):
            return
        for section in (*(section for section in self.sections if section not in self._used), *self._used[:-1]):
            if self._height() > room.height():
                section.fold_up()

    def _height(self) -> int:
        """The height of all steps. It comes from their layouts, since the widgets resize only some events later."""
        layouts = [(section.whole_step.layout(), section.width()) for section in self.sections]
        heights = (max(layout.heightForWidth(width), layout.minimumSize().height()) for layout, width in layouts)
        return sum(heights) + _SPACING * (len(layouts) - 1)

    def _reveal(self) -> None:
        """Scroll to what a fold has just shown, if all of that fits."""
        fold, room, self._to_reveal = self._to_reveal, self._holder.parentWidget(), None
        if fold and room and isinstance(area := room.parentWidget(), QScrollArea) and fold.height() < room.height():
            area.ensureWidgetVisible(fold.body, 0, 4)

    def _has_open_group(self) -> bool:
        folds = (fold for section in self.sections for fold in section.whole_step.body.findChildren(Collapsible))
        return any(fold.body.isVisible() for fold in folds)
