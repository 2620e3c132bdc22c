"""Guards against two ways in which OpenGL can crash napari."""

import contextlib
import ctypes
import importlib.util
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from affseg.gui.viewer.sketch import canvas_of

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def guard_removals(viewer: Any) -> None:
    """Make the canvas current before any layer is removed, for as long as the viewer lives.

    napari 0.9 frees a removed layer's buffers in whichever OpenGL context is current, which after a button has been
    drawn is the window's. The canvas's context then keeps a freed buffer, and a later frame ends the process.
    """
    canvas = canvas_of(viewer)

    def make_current() -> None:
        with contextlib.suppress(RuntimeError):
            canvas.makeCurrent()

    if canvas is not None and canvas not in _guarded:
        _guarded.add(canvas)
        # napari's own listeners are always called first, so these are the events before its work.
        viewer.layers.events.removing.connect(make_current)
        viewer.layers.events.begin_batch.connect(make_current)


def isolate_triton() -> None:
    """Load triton's library so that it prefers its own symbols. An import later finds it loaded.

    torch's CUDA builds for Linux import triton for their own optimisers. Mesa's drivers may load their LLVM for the
    whole process, and triton 3.7 and later then call into that one in the place of theirs, and crash on import.
    """
    if sys.platform != "linux" or "triton" in sys.modules or not hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        return
    if (spec := importlib.util.find_spec("triton")) and spec.origin:
        # Another package has the same name, and no such library.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(spec.origin).parent / "_C" / "libtriton.so"), os.RTLD_DEEPBIND)
