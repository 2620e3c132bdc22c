"""The libraries of the extra `bioimageio`, which are loaded when they are needed."""

import importlib
from typing import Any

from affseg.errors import InputError


def library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"bioimage.io models need a library that is missing ({error}). "
            'Install it with: pip install "napari-affseg[bioimageio]"'
        ) from error
