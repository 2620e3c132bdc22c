"""A mouse tool that picks a voxel by a click, or a box by a drag."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, Signal

from affseg.gui.context import Context
from affseg.gui.viewer.guides import Guides
from affseg.pipelines.datatypes import View

#: A drag shorter than this many screen pixels is a click.
_CLICK_RADIUS = 5


class BoxTool(QObject):
    #: The tool was deactivated, by the panel or because the user chose one of napari's.
    released = Signal()

    def __init__(self, context: Context, guides: Guides) -> None:
        super().__init__(context)
        self._context, self._guides = context, guides
        self._layer: Any = None
        self._action: Callable[[View], None] | None = None
        self._guide = ""
        context.listen_to_drags(self._drag)
        context.on_close(self._detach)
        context.mouse_freed.connect(self.release)
        context.listen(context.viewer.layers.selection.events.active, self.release)

    def take_up(self, layer: Any, action: Callable[[View], None], guide: str = "dragged") -> None:
        """Select `layer`, so that undo applies to it, and give each click or box to `action`. `guide` shows it."""
        self.release()
        self._guides.draw(reserve=True)
        self._context.viewer.layers.selection.active = layer
        layer.mode, layer.mouse_pan = "pan_zoom", False
        layer.events.mode.connect(self.release)
        self._layer, self._action, self._guide = layer, action, guide

    def release(self, event: Any = None) -> None:
        if self._action:
            self._detach()
            self.released.emit()

    def _detach(self) -> None:
        if self._layer is not None:
            self._layer.events.mode.disconnect(self.release)
            self._layer.mouse_pan = self._layer.mode == "pan_zoom"
        self._layer = self._action = None

    def _drag(self, viewer: Any, event: Any) -> Iterator[None]:
        action, reference = self._action, self._context.reference
        if not (action and reference) or event.button != 1 or viewer.dims.ndisplay != 2:
            return
        start, pressed = event.position, np.array(event.pos)
        yield
        while event.type == "mouse_move":
            dragged = reference.spanned([start, event.position])
            self._guides.set(self._guide, [(dragged.sample, dragged.box)] if dragged else [])
            yield
        self._guides.set(self._guide, [])
        is_click = np.abs(event.pos - pressed).max() < _CLICK_RADIUS
        if chosen := reference.spanned([start] if is_click else [start, event.position]):
            action(chosen)
