"""The state that the parts of the panel share, and the timer that polls the session in Qt's thread."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from napari.layers import Image as ImageLayer
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QWidget

from affseg.errors import UserError, explain
from affseg.gui.viewer.outputs import GUIDES, OutputLayers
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
    #: Another picture is about to be shown.
    picture_leaving = Signal()
    #: `reference` has changed.
    picture_shown = Signal()
    #: The active mouse tool of the panel must be deactivated.
    mouse_freed = Signal()
    #: A message for the user, and whether it is an error.
    message = Signal(str, bool)

    def __init__(self, viewer: Any, session: Session, window: QWidget) -> None:
        """`window` owns this, and is the parent of dialogs."""
        super().__init__(window)
        self.viewer, self.session, self.window = viewer, session, window
        self._cleanups: list[Callable[[], object]] = []
        self.menu_entries: list[MenuEntry] = []
        self.outputs = OutputLayers(viewer)
        #: The user's layers that are hidden because they belong to another picture or project.
        self.elsewhere: set[Any] = set()
        self.reference: ReferenceLayer | None = None
        self.view: View | None = None
        self._keys: dict[str, Callable[[], object]] = {}
        self._keyed_layer: Any = None
        self.listen(viewer.layers.selection.events.active, self._bind_keys_to_layer)
        self.on_close(self._unbind_keys_from_layer)
        session.jobs.delivered.connect(self._show_message)
        timer = QTimer(self)
        timer.timeout.connect(self._poll)
        timer.start(_POLL_MILLISECONDS)

    @property
    def raw(self) -> Image | None:
        """The image of the current picture, while it has a layer."""
        return self.reference.image if self.reference else None

    @property
    def result_blocker(self) -> str | None:
        """Why nothing can be done with the current picture's finished result."""
        objects, results = self.session.objects, self.session.results
        if objects.result_here and self.reference and results.folder:
            return None
        is_coming = results.is_replacing or objects.is_busy
        return "The result is on its way." if is_coming else "Press 'This picture' on the Results page first."

    def go_to(self, image: Image, sample: int, voxel: Sequence[int], *, width: float | None = None) -> None:
        """Show a voxel of one of the project's pictures, with at most `width` pixels around it."""
        if picture := self.session.data.picture_of(image):
            self.session.data.show(picture)
        if (reference := self.reference) and reference.shows(image):
            zoom = self.viewer.scene.camera.zoom
            reference.go_to(self.viewer, voxel, sample)
            if width:
                reference.zoom_to(self.viewer, width)
                self.viewer.scene.camera.zoom = max(zoom, self.viewer.scene.camera.zoom)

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

    def listen_to_each_layer(self, callback: Callable[..., object]) -> None:
        """Connect to all events of the layers, also of later ones.

        napari's list passes those on only at times: it takes a copy of itself, if one is still alive, for itself.
        """
        layers = self.viewer.layers
        for layer in layers:
            layer.events.connect(callback)
        self.listen(layers.events.inserted, lambda event: event.value.events.connect(callback))
        self.listen(layers.events.removed, lambda event: event.value.events.disconnect(callback))
        self.on_close(lambda: [layer.events.disconnect(callback) for layer in layers])

    def bind_key(self, key: str, action: Callable[[], object]) -> None:
        """Bind `key` until the panel closes, whichever image or layer of ours is selected."""
        self._keys[key] = action
        self.viewer.bind_key(key, lambda _: action(), overwrite=True)
        self.on_close(lambda: self.viewer.bind_key(key, None, overwrite=True))
        self._bind_keys_to_layer()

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

    def close(self, *, waits: bool = True) -> None:
        """Safe to call twice, and after Qt has deleted the widgets. `waits` is as for `Session.close`."""
        with contextlib.suppress(RuntimeError):
            # The widgets live a little longer, and a timer of theirs could start a job that nothing would end.
            for timer in self.window.findChildren(QTimer):
                timer.blockSignals(True)
        try:
            while self._cleanups:
                self._cleanups.pop()()
        finally:
            self.session.close(waits=waits)

    def _bind_keys_to_layer(self, event: Any = None) -> None:
        """The selected layer's keys come before the viewer's. One that the user can draw on keeps napari's own."""
        self._unbind_keys_from_layer()
        layer = self.viewer.layers.selection.active
        if layer is not None and (
            isinstance(layer, ImageLayer) or not layer.editable or layer is self.outputs.get(GUIDES)
        ):
            self._keyed_layer = layer
            for key, action in self._keys.items():
                layer.bind_key(key, lambda _, action=action: action(), overwrite=True)

    def _unbind_keys_from_layer(self) -> None:
        layer, self._keyed_layer = self._keyed_layer, None
        for key in self._keys if layer is not None else ():
            layer.bind_key(key, None, overwrite=True)

    def _poll(self) -> None:
        if self.reference and self.reference.layer not in self.viewer.layers:
            self.reference = None
        # Reading the view here catches every way of changing it, and at no more than this pace.
        view = self.reference.view(self.viewer) if self.reference else None
        self.session.look_at(view)
        if view != self.view:
            self.view = view
            self.view_changed.emit()
        if self.session.poll():
            self.changed.emit()

    def _show_message(self, job: Job, event: Event) -> None:
        if isinstance(event, Notice):
            self.message.emit(event.text, isinstance(event, NotSaved))
        # The Teach page shows what is wrong with the labels.
        elif isinstance(event, Ended) and event.error and job is not self.session.checks.labels_job:
            self.message.emit(event.error, True)
