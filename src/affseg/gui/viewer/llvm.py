"""Keeping napari from crashing when torch imports triton, as torch's CUDA builds for Linux do for any optimiser.

Mesa's OpenGL drivers may load their LLVM for the whole process. triton 3.7 and later then call into that one in the
place of their own, and end the process while they are imported.
"""

import contextlib
import ctypes
import importlib.util
import os
import sys
from pathlib import Path


def isolate_triton() -> None:
    """Load triton's library so that it prefers its own symbols. An import later finds it loaded."""
    if sys.platform != "linux" or "triton" in sys.modules or not hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        return
    if (spec := importlib.util.find_spec("triton")) and spec.origin:
        # Another package has the same name, and no such library.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(spec.origin).parent / "_C" / "libtriton.so"), os.RTLD_DEEPBIND)
