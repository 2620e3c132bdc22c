"""Keeping napari from crashing after a layer is removed.

napari 0.9 frees a removed layer's buffers in whichever OpenGL context is current, which after a button has been drawn
is the window's. The canvas's context then keeps a freed buffer, and a later frame ends the process.
"""

import contextlib
import weakref
from typing import Any

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def guard_removals(viewer: Any) -> None:
    """For as long as the viewer lives, since a panel that closes removes layers too."""
    # There is no public way to the canvas, so a later napari may have none by this name.
    with contextlib.suppress(AttributeError):
        canvas = viewer.window._qt_viewer.canvas.native

        def make_current() -> None:
            with contextlib.suppress(RuntimeError):
                canvas.makeCurrent()

        if canvas not in _guarded:
            _guarded.add(canvas)
            # napari's own listeners are always called first, so these are the events before its work.
            viewer.layers.events.removing.connect(make_current)
            viewer.layers.events.begin_batch.connect(make_current)
