"""A widget that is docked below the image while it is open."""

import contextlib
from typing import Any

from qtpy.QtCore import QEvent, Qt, Signal
from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context


class BottomDock(QWidget):
    #: By the user.
    closed = Signal()

    def __init__(self, context: Context, title: str, height: int) -> None:
        """`height` is in pixels, until the user drags the dock's edge."""
        super().__init__()
        self._context, self._title, self._height = context, title, height
        self._dock: Any = None
        context.on_close(self._undock)

    @property
    def is_open(self) -> bool:
        return self._dock is not None

    def show_dock(self) -> None:
        if self.parent() is None:
            self._enter_window()
            self._dock.parent().resizeDocks([self._dock], [self._height], Qt.Orientation.Vertical)
        self._dock.show()
        self._dock.raise_()

    def _enter_window(self) -> None:
        """Dock it as a tab beside any other, in a window that keeps its size."""
        window = self._context.window.window()
        size = window.size()
        self._add_dock(tabify=True)
        self._dock.show()
        # Until its corners were set, it ran beneath the panel, and has made the window grow.
        window.layout().activate()
        window.resize(size)

    def _add_dock(self, *, tabify: bool) -> None:
        self._dock = self._context.viewer.window.add_dock_widget(
            self, name=self._title, area="bottom", add_vertical_stretch=False, tabify=tabify
        )
        # Otherwise it would run beneath the panel, which needs the full height of a small screen.
        self._dock.parent().setCorner(Qt.Corner.BottomRightCorner, Qt.DockWidgetArea.RightDockWidgetArea)
        self._dock.parent().setCorner(Qt.Corner.BottomLeftCorner, Qt.DockWidgetArea.LeftDockWidgetArea)

    def event(self, event: Any) -> bool:
        # This is all that napari does to a widget whose dock is closed.
        if event.type() == QEvent.Type.ParentChange and self.parent() is None and self._dock is not None:
            self._dock = None
            self.closed.emit()
        return super().event(event)

    def _undock(self) -> None:
        dock, self._dock = self._dock, None
        # The window may be gone already.
        with contextlib.suppress(RuntimeError, AttributeError):
            self.deleteLater()
            if dock is not None:
                self._context.viewer.window.remove_dock_widget(dock)
