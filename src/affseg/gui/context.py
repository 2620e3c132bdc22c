"""The state that the sections of the panel share, and the timer that polls the session in Qt's thread."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QWidget

from affseg.errors import UserError, explain
from affseg.gui.viewer.layer_visibility import LayerVisibility
from affseg.gui.viewer.outputs import OutputLayers
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.datatypes import View
from affseg.progress import Event, Notice
from affseg.session.autosave import NotSaved
from affseg.session.jobs import Ended, Job
from affseg.session.session import Session
from affseg.settings.choices import Choices
from affseg.store.image import Image

_POLL_MILLISECONDS = 40

MenuGroup = Literal["project", "model", "server"]


@dataclass(frozen=True)
class MenuEntry:
    """An entry of the Project menu. `blocked` gives the reason, if there is one, why it cannot be chosen now."""

    text: str
    tooltip: str
    action: Callable[[], object]
    blocked: Callable[[], str | None] | None
    group: MenuGroup


class Context(QObject):
    #: A user's action is about to use the session, so pending changes to the data must be applied.
    before_action = Signal()
    #: The state changed, so controls must update their text and whether they are enabled.
    changed = Signal()
    view_changed = Signal()
    #: The active mouse tool of the panel must be deactivated.
    mouse_freed = Signal()
    #: A message for the user, and whether it is an error.
    message = Signal(str, bool)

    def __init__(self, viewer: Any, session: Session, window: QWidget) -> None:
        """`window` owns this, and is the parent of dialogs."""
        super().__init__(window)
        self.viewer, self.session, self.window = viewer, session, window
        self.menu_entries: list[MenuEntry] = []
        self.visibility = LayerVisibility(viewer, self)
        self.visibility.image_leaving.connect(self.put_tools_down)
        self.outputs = OutputLayers(viewer, self.visibility.attach)
        self.reference: ReferenceLayer | None = None
        self.view: View | None = None
        self.wants_preview = True
        self._cleanups: list[Callable[[], object]] = []
        session.jobs.delivered.connect(self._show_message)
        timer = QTimer(self)
        timer.timeout.connect(self._poll)
        timer.start(_POLL_MILLISECONDS)

    @property
    def raw(self) -> Image | None:
        """The chosen raw image."""
        return self.reference.image if self.reference else None

    @contextlib.contextmanager
    def user_action(self) -> Iterator[None]:
        """Wrap a user's action, so that an error becomes a message in the panel, which stays usable."""
        self.message.emit("", False)
        self.before_action.emit()
        try:
            yield
        except (UserError, OSError, MemoryError) as error:
            self.message.emit(explain(error), True)
        self.changed.emit()

    def choose(self, choices: Choices) -> None:
        with self.user_action():
            self.session.settings.choose(choices)

    def put_tools_down(self) -> None:
        """Deactivate the panel's mouse tools and napari's, so that the next click in the image changes nothing."""
        self.mouse_freed.emit()
        if (active := self.viewer.layers.selection.active) is not None:
            active.mode = "pan_zoom"

    def add_to_menu(
        self,
        text: str,
        tooltip: str,
        action: Callable[[], object],
        *,
        blocked: Callable[[], str | None] | None = None,
        group: MenuGroup = "model",
    ) -> None:
        def run() -> None:
            with self.user_action():
                action()

        self.menu_entries.append(MenuEntry(text, tooltip, run, blocked, group))

    def listen(self, emitter: Any, callback: Callable[..., object]) -> None:
        """Connect to one of napari's events until the panel closes."""
        emitter.connect(callback)
        self.on_close(lambda: emitter.disconnect(callback))

    def listen_to_layers(self, callback: Callable[..., object]) -> None:
        """Call `callback` whenever a layer is added, removed or renamed."""
        events = self.viewer.layers.events
        for emitter in (events.inserted, events.removed, events.renamed):
            self.listen(emitter, callback)

    def bind_key(self, owner: Any, key: str, action: Callable[[], object]) -> None:
        """Bind `key` until the panel closes. `owner` is the viewer, or a layer, whose keys win while it is selected."""
        owner.bind_key(key, lambda _: action(), overwrite=True)
        self.on_close(lambda: owner.bind_key(key, None, overwrite=True))

    def listen_to_drags(self, callback: Callable[..., object]) -> None:
        """Add a mouse drag callback to the viewer until the panel closes."""
        self.viewer.mouse_drag_callbacks.append(callback)
        self.on_close(lambda: self.viewer.mouse_drag_callbacks.remove(callback))

    def soon(self, action: Callable[[], object], milliseconds: int = 0) -> None:
        """Call `action` after the current event, unless the panel has closed by then."""
        timer = QTimer(self, singleShot=True)
        timer.timeout.connect(lambda: action())
        timer.timeout.connect(timer.deleteLater)
        timer.start(milliseconds)

    def on_close(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def close(self) -> None:
        """Safe to call twice, and after Qt has deleted the widgets."""
        with contextlib.suppress(RuntimeError):
            # The widgets live a little longer, and a timer of theirs could start a job that nothing would end.
            for timer in self.window.findChildren(QTimer):
                timer.blockSignals(True)
        try:
            while self._cleanups:
                self._cleanups.pop()()
        finally:
            self.session.close()

    def _poll(self) -> None:
        if self.reference and self.reference.layer not in self.viewer.layers:
            self.reference = None
        # Reading the view here catches every way of changing it, and at no more than this pace.
        view = self.reference.view(self.viewer) if self.reference else None
        self.session.look_at(view, preview=self.wants_preview)
        if view != self.view:
            self.view = view
            self.view_changed.emit()
        if self.session.poll():
            self.changed.emit()

    def _show_message(self, job: Job, event: Event) -> None:
        if isinstance(event, Notice):
            self.message.emit(event.text, isinstance(event, NotSaved))
        # The Annotate step shows what is wrong with the labels.
        elif isinstance(event, Ended) and event.error and job is not self.session.checks.labels_job:
            self.message.emit(event.error, True)
