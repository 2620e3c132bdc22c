"""Opening a path or an array as an image or as labels."""

import contextlib
import copyreg
import os
from pathlib import Path
from typing import Any

from affseg.errors import InputError
from affseg.store.formats.dispatch import open_files, open_stored
from affseg.store.formats.outlines import OutlineArray
from affseg.store.image import Image, ImageSpec, Labels, Raster, StoredArray, standard_axes
from affseg.store.paths import container_index, is_named_as_labels, is_url
from affseg.store.zarr_read import path_of

_AS_STORED = ImageSpec()


def as_image(data: Any, overrides: ImageSpec = _AS_STORED) -> Image:
    """Open `data`, which is a path, an address, an array-like, or an image that is open already."""
    return Image(*_locate(data, overrides))


def as_labels(data: Any, overrides: ImageSpec = _AS_STORED, *, like: Raster | None = None) -> Labels:
    """Open `data` as labels. Ambiguous axes are read so that they fit the raw image `like`, as are outlines."""
    stored, source = _locate(data, overrides, labels=True)
    stored = stored.unconverted or stored
    if like and isinstance(stored.array, OutlineArray) and not stored.array.source.grid:
        stored, source = stored.array.source.stored(like), source.model_copy(update={"axes": None})
    if like and not source.axes:
        source = source.model_copy(update={"axes": _axes_like(stored, like)})
    return Labels(stored, source)


def looks_like_labels(image: Raster) -> bool:
    """Whether an array that was opened as an image holds object ids, by its metadata, its name or its type."""
    if image.channels not in (1, 3) or image.stored.is_lossy:
        return False
    # Only the part within the container counts, since the folders above it are named for anything.
    parts = Path(image.name).parts
    last_container = container_index(parts)
    is_named = is_named_as_labels("/".join(parts[last_container + 1 :][-3:] or parts[-1:]))
    has_type = image.dtype in ("bool", "uint32", "uint64") and "raw" not in parts[-1].lower()
    if not ("image-label" in image.stored.attributes or is_named or has_type):
        return False
    # Three channels may be a palette's, or grey that was saved as RGB.
    with contextlib.suppress(InputError):
        return image.channels == 1 or bool(as_labels(image))
    return False


def _axes_like(stored: StoredArray, raw: Raster) -> str | None:
    shape = tuple(stored.array.shape)
    own = stored.axes or stored.known_axes or "?" * len(shape)
    as_raw = raw.axes.replace("c", "")
    # Programs often misname the planes of labels as time or channels, but never their rows and columns.
    possible = [
        axes
        for axes in (as_raw, standard_axes(raw), raw.axes)
        if len(axes) == len(own) and all(a == b or a not in "yx" for a, b in zip(own, axes, strict=True))
    ]
    sizes = {"s": raw.samples, "c": 1, "z": 1} | dict(zip(raw.space, raw.shape, strict=True))
    if fitting := [axes for axes in possible if shape == tuple(map(sizes.get, axes))]:
        return None if stored.axes in fitting else fitting[0]
    # Labels of another shape cover a part of the raw, and are stored as it is.
    return as_raw if as_raw in possible and stored.axes in (None, (raw.stored.axes or "").replace("c", "")) else None


def _locate(data: Any, overrides: ImageSpec, *, labels: bool = False) -> tuple[StoredArray, ImageSpec]:
    if isinstance(data, Raster):
        return data.stored, data.source.model_copy(update={key: value for key, value in overrides if value is not None})
    if isinstance(data, StoredArray):
        return data, overrides
    if isinstance(data, str) and not data.strip():
        raise InputError("The path is empty. Name a file or a folder.")
    if is_url(data):
        return open_stored(data, labels=labels), overrides.model_copy(update={"path": data})
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else path_of(data)
    if path is not None and overrides.files:
        first = path.resolve()
        return open_files(first, overrides.files), overrides.model_copy(update={"path": str(first)})
    if path is not None:
        return open_stored(path, labels=labels), overrides.model_copy(update={"path": str(path.resolve())})
    if not all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"Expected a path or a numpy, dask or zarr array, not {type(data).__name__}.")
    return StoredArray(data, "the array"), overrides


def _pickled(image: Raster) -> tuple[Any, ...]:
    """Pickle an image by its path, since open files cannot be sent to another process."""
    # Outlines hold no file open, and their path does not say which image they were fitted to.
    path = None if isinstance(image.stored.array, OutlineArray) else image.source.path
    return as_labels if isinstance(image, Labels) else as_image, (path or image.stored, image.source)


copyreg.pickle(Image, _pickled)
copyreg.pickle(Labels, _pickled)
