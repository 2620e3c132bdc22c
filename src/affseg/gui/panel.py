"""The dock panel: a project's pages, the menu that changes project, and the message line."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

import napari
from packaging.version import Version
from qtpy.QtCore import QEvent, QSize, Qt
from qtpy.QtWidgets import (
    QApplication,
    QFileDialog,
    QLabel,
    QMenu,
    QPushButton,
    QVBoxLayout,
    QWidget,
)
from superqt import QElidingLabel

from affseg.errors import UserError, explain
from affseg.gui.context import MenuEntry, MenuGroup
from affseg.gui.controls.widgets import Button, Label, column, row, set_tone, set_tooltip
from affseg.gui.project_panel import ProjectPanel
from affseg.gui.viewer.crash_guards import guard_removals, isolate_triton
from affseg.pipelines.image_names import title_of, with_image
from affseg.pipelines.project import MissingImage, relocate
from affseg.session.jobs import Ended
from affseg.session.session import Session
from affseg.store.paths import FILE_SUFFIXES, FOLDER_SUFFIXES, is_present
from affseg.store.project import Project, is_project
from affseg.store.recent import recent_projects

MIN_NAPARI = "0.9.2"
_WIDTH = 364


def napari_problem() -> str | None:
    """Why this napari cannot show the panel. napari's plugin manager installs no extras, and so checks no version."""
    if Version(napari.__version__).release >= Version(MIN_NAPARI).release:
        return None
    return (
        f"AffSeg needs napari {MIN_NAPARI} or newer, and this is {napari.__version__}. "
        "Update napari, and start it again."
    )


class Panel(QWidget):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """In a napari that is too old, a sentence takes the panel's place."""
        if problem := napari_problem():
            return QLabel(problem, wordWrap=True, alignment=Qt.AlignmentFlag.AlignTop, margin=8)
        return super().__new__(cls)

    def __init__(self, napari_viewer: "napari.viewer.Viewer") -> None:
        super().__init__()
        # napari hands plugins a proxy, whose layers would compare unequal to the real ones.
        self._viewer: Any = getattr(napari_viewer, "__wrapped__", napari_viewer)
        guard_removals(self._viewer)
        isolate_triton()
        self._missing: tuple[Path, MissingImage] | None = None
        self._locked_window: QWidget | None = None
        self.menu = QMenu(self)
        self.menu.setToolTipsVisible(True)
        self.menu.aboutToShow.connect(self._fill_menu)
        button = QPushButton("Project")
        button.setMenu(self.menu)
        button.setFixedWidth(80)
        set_tooltip(button, "A project holds your annotation, settings and model, and is saved as you work.")
        self.title = QElidingLabel()
        self.title.setTextFormat(Qt.TextFormat.PlainText)
        self.message = Label()
        self.locate = Button("Find it...", "Say where the image is now.", self._ask_for_missing)
        self._holder = column()
        self._holder.setMinimumWidth(_WIDTH)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(2, 8, 2, 2)
        layout.setSpacing(4)
        # Messages come last, so that no button moves from under the mouse when one appears.
        for part in (row(button, self.title), self._holder, self.message, self.locate):
            layout.addWidget(part, stretch=int(part is self._holder))
        self.locate.hide()
        self.setAcceptDrops(True)
        self._current: list[ProjectPanel] = []
        self._show(Session())

        # A dock widget gets no close event, so the jobs end when it is deleted or when the last window closes.
        current = self._current

        def shut_down() -> None:
            current[-1].context.close()

        application = QApplication.instance()
        application.lastWindowClosed.connect(shut_down)
        self.destroyed.connect(lambda: application.lastWindowClosed.disconnect(shut_down))
        self.destroyed.connect(lambda: shut_down())

    @property
    def ui(self) -> ProjectPanel:
        return self._current[-1]

    def sizeHint(self) -> QSize:
        return QSize(_WIDTH + 10, 2000)

    def closeEvent(self, event: Any) -> None:
        self.ui.context.close()
        super().closeEvent(event)

    def dragEnterEvent(self, event: Any) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: Any) -> None:
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
        event.acceptProposedAction()
        # A dialog that opened during the drop would freeze the file manager that it came from.
        self.ui.context.soon(lambda: self._open_dropped(paths))

    def event(self, event: Any) -> bool:
        # This is all that napari does to a panel whose dock the user closes.
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self._unlock_window()
            self.ui.dismiss(keeps_result=True)
            # Left to Python, it would be kept alive by its own connection to the application.
            self.deleteLater()
        return super().event(event)

    def open_project(self, folder: Path | None) -> None:
        """Leave the current project, which is saved, for the one in `folder` or for a new one."""
        self._attempt(lambda: self._open(folder))

    def save_as(self, folder: Path) -> None:
        """Copy the project in the background, and continue in the copy."""
        with self.ui.context.user_action():
            self.ui.session.data.save_as(folder, self.ui.session.settings.choices)
            self._show_message("Copying the project...", False)
            # A stroke from now on would not reach the copy.
            self._locked_window = self.window()
            self._locked_window.setEnabled(False)

    def find_missing(self, path: Path) -> None:
        """Open the project that lacked an image, which is now at `path`."""

        def reopen(folder: Path, missing: MissingImage) -> None:
            relocate(Project(folder), missing.reference, path)
            self._open(folder)

        if missing := self._missing:
            self._attempt(lambda: reopen(*missing))

    def _end_save_as(self, event: Ended) -> None:
        self._unlock_window()
        if event.result:
            self.open_project(event.result)

    def _unlock_window(self) -> None:
        if self._locked_window:
            self._locked_window.setEnabled(True)
            self._locked_window = None

    def _open_dropped(self, paths: list[Path]) -> None:
        if len(paths) == 1 and is_project(paths[0]):
            self.open_project(paths[0])
        else:
            self.ui.pictures.opener.open(paths)

    def _open(self, folder: Path | None) -> None:
        if folder and folder.resolve() == self.ui.session.project.folder:
            if picture := self.ui.session.data.current:
                self.ui.layers.turn_to(picture)
            return
        self.ui.session.check_can_leave()
        try:
            session = Session(folder)
        except MissingImage as error:
            self._missing = (folder, error) if folder else None
            self.locate.show()
            raise
        old = self.ui
        old.dismiss()
        session.settings.set_device(old.session.settings.device)
        # An image that was only looked at stays, to be segmented with the project that is opened for it.
        if folder is None or old.session.project.exists:
            old.layers.leave_behind()
        self._missing = None
        self.locate.hide()
        self._show(session)
        if folder is None and self._viewer.layers:
            self._show_message(
                "The layers that are left are hidden. To use one again, click its eye in the list.", False
            )

    def _show(self, session: Session) -> None:
        try:
            ui = ProjectPanel(self._viewer, session)
        except BaseException:
            session.close()
            raise
        # A slot of the old one may be running.
        for old in self._current:
            old.hide()
            old.deleteLater()
        self._current[:] = [ui]
        self._holder.layout().addWidget(ui)
        ui.context.message.connect(self._show_message)
        session.data.save_as_job.ended.connect(self._end_save_as)
        ui.context.changed.connect(self._show_title)
        ui.start()
        set_tooltip(self.title, f"The project is saved as you work, in {session.project.folder}")

    def _show_title(self) -> None:
        session = self.ui.session
        title = with_image(session.data.pictures[0].name if session.data.pictures else None, session.project.folder)
        if title != self.title.text():
            self.title.setText(title)

    def _attempt(self, action: Callable[[], object]) -> None:
        self._show_message("", False)
        try:
            action()
        except (UserError, OSError) as error:
            self._show_message(explain(error), True)

    def _show_message(self, text: str, is_error: bool) -> None:
        self.message.set_text(text)
        set_tone(self.message, "error" if is_error else "news")

    def _fill_menu(self) -> None:
        self.menu.clear()

        def add(text: str, tooltip: str, action: Callable[[], object], blocked: str | None = None) -> None:
            item = self.menu.addAction(text.replace("&", "&&"))
            item.setEnabled(not blocked)
            set_tooltip(item, blocked or tooltip)
            item.triggered.connect(lambda: action())

        entries = [*self._own_entries(), *self.ui.context.menu_entries]
        for group in get_args(MenuGroup):
            for entry in (entry for entry in entries if entry.group == group):
                add(entry.text, entry.tooltip, entry.action, entry.blocked() if entry.blocked else None)
            self.menu.addSeparator()
        for folder in recent_projects():
            add(title_of(folder), str(folder), partial(self.open_project, folder))

    def _own_entries(self) -> Iterator[MenuEntry]:
        def busy() -> str | None:
            return self.ui.session.network_blocker

        new = partial(self.open_project, None)
        yield MenuEntry("New", "Leave this project, which is saved, and start another.", new, None, "project")
        yield MenuEntry("Open...", "Open an existing project.", self._ask_to_open, None, "project")
        tooltip = "Continue in a copy of this project, in a folder that you choose."
        yield MenuEntry("Save as...", tooltip, self._ask_to_save_as, busy, "project")
        tooltip = "Keep the labels, and set the trained network aside. A model that you loaded is used again."
        yield MenuEntry("Start training over", tooltip, self.ui.start_over, busy, "model")

    def _ask_to_open(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Open a project"):
            if is_project(Path(name)):
                self.open_project(Path(name))
            else:
                self._show_message(f"{name} is not a project. Choose a folder that holds project.json.", True)

    def _ask_to_save_as(self) -> None:
        if name := QFileDialog.getSaveFileName(self, "Name a folder for the project", "my project")[0]:
            self.save_as(Path(name))

    def _ask_for_missing(self) -> None:
        """Ask where a missing image is. For an array in a container, ask for the container, which a dialog can pick."""
        old = Path((self._missing and self._missing[1].reference.source.path) or "the image")
        suffixes = FILE_SUFFIXES + FOLDER_SUFFIXES
        outer = next((part for part in (old, *old.parents) if part.suffix.lower() in suffixes), old)
        if outer.name.lower().endswith(FILE_SUFFIXES):
            name = QFileDialog.getOpenFileName(self, f"Where is {outer.name} now?")[0]
        else:
            name = QFileDialog.getExistingDirectory(self, f"Where is {outer.name} now?")
        if name:
            inner = Path(name) / old.relative_to(outer)
            self.find_missing(inner if is_present(inner) else Path(name))
