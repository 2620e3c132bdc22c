"""Turning whatever the user has, a path or an array, into an image or labels."""

import os
import re
from pathlib import Path
from typing import Any

from affseg.errors import InputError
from affseg.store import tiff
from affseg.store.image import Image, Labels, Raster, Source, StoredArray
from affseg.store.zarr_read import open_zarr, path_of

_AS_STORED = Source()
_LABEL_WORDS = {"label", "seg", "segmentation", "mask", "gt", "truth", "instance", "id", "object", "fragment"}


def as_image(data: Any, overrides: Source = _AS_STORED) -> Image:
    """`data` is a path, an array-like, or an image that is open already."""
    return Image(*_locate(data, overrides))


def as_labels(data: Any, overrides: Source = _AS_STORED, *, like: Raster | None = None) -> Labels:
    """Labels; where they do not name their axes, or name them as the raw's file did, they take the raw's."""
    stored, source = _locate(data, overrides)
    if like and not source.axes and (stored.axes is None or _without_channels(like.stored.axes) == stored.axes):
        axes = _without_channels(like.axes)
        if len(axes) == len(stored.array.shape):
            source = source.model_copy(update={"axes": axes})
    return Labels(stored, source)


def open_stored(path: Path) -> StoredArray:
    if path.is_file() and tiff.is_tiff(path):
        return tiff.open_tiff(path)
    if path.is_file():
        raise InputError(
            f"{path} is neither zarr nor TIFF. Convert it, or open it in napari with another reader and use the layer."
        )
    return open_zarr(path)


def _without_channels(axes: str | None) -> str:
    return (axes or "").replace("c", "")


def _locate(data: Any, overrides: Source) -> tuple[StoredArray, Source]:
    if isinstance(data, Raster):
        return data.stored, data.source.model_copy(update=overrides.model_dump(exclude_none=True))
    if isinstance(data, StoredArray):
        return data, overrides
    if isinstance(data, str) and not data.strip():
        raise InputError("The path is empty. Name a file or a folder.")
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else path_of(data)
    if path is not None:
        return open_stored(path), overrides.model_copy(update={"path": str(path.resolve())})
    if not all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"Expected a path or a numpy, dask or zarr array, not {type(data).__name__}.")
    return StoredArray(data, "the array"), overrides


def looks_like_labels(image: Image) -> bool:
    """Whether an array that was opened as an image holds object ids, by its metadata, its name or its type."""
    if image.channels > 1:
        return False
    words = re.split(r"[^a-z]+", "/".join(Path(image.name).parts[-2:]).lower().rpartition(".zarr/")[2])
    is_named = any(word.removesuffix("s") in _LABEL_WORDS for word in words) and "raw" not in words
    return "image-label" in image.stored.attributes or is_named or image.dtype in ("bool", "uint32", "uint64")
