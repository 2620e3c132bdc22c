"""Learn affinities from a few labelled objects, and segment the rest. Only the names below are public."""

import importlib
from typing import TYPE_CHECKING

from affseg.errors import InputError

if TYPE_CHECKING:
    from affseg.api import count, evaluate, measure, open_image, open_labels, outline, predict, segment, train

__all__ = [
    "InputError",
    "count",
    "evaluate",
    "measure",
    "open_image",
    "open_labels",
    "outline",
    "predict",
    "segment",
    "train",
]


def __dir__() -> list[str]:
    return __all__


# A type checker that saw this would accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loads a function on first use, so that `affseg --help` and napari's plugin discovery stay quick."""
        if name not in __all__:
            raise AttributeError(f"module 'affseg' has no attribute {name!r}")
        return getattr(importlib.import_module("affseg.api"), name)
