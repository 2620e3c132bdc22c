"""Opening images and labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from affseg.pipelines.open_pairs import reading_options
from affseg.store.image import Image, Labels
from affseg.store.opening import as_image, as_labels


def open_image(
    path: Any,
    *,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Image:
    """Open an image lazily. `image.read(box, sample)` gives (channels, *space)."""
    return as_image(path, reading_options(axes, voxel_size, channels))


def open_labels(path: Any, *, axes: str | None = None, voxel_size: Sequence[float] | None = None) -> Labels:
    """Open labels lazily. `labels.read(box, sample)` gives (*space)."""
    return as_labels(path, reading_options(axes, voxel_size, None))
