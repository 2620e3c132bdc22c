"""Learn affinities from a few labelled objects, and segment the rest. Only the names below are public."""

from typing import TYPE_CHECKING, Any

from affseg.errors import InputError

if TYPE_CHECKING:
    from affseg.api import evaluate, open_image, open_labels, predict, segment, train

__all__ = ["InputError", "evaluate", "open_image", "open_labels", "predict", "segment", "train"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `affseg --help` and napari's plugin discovery stay quick.
    if name not in __all__:
        raise AttributeError(f"module 'affseg' has no attribute {name!r}")
    from affseg import api

    return getattr(api, name)
