"""Images of which only some parts are stored. They keep their size and place, and read as 0 elsewhere."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import zarr

from affseg.geometry import Box, Shape
from affseg.progress import Monitor
from affseg.store.image import Image, ImageSpec, sample_index, standard_axes, standard_shape
from affseg.store.zarr_write import create_image

_SCALING_BOXES = "scaling_boxes"
_MAX_SCALING_BOXES, _MAX_SCALING_VOXELS = 64, 2**22


def write_excerpt(
    image: Image,
    parts: Iterable[tuple[int, Box]],
    scaling_boxes: Mapping[int, Sequence[Box]],
    path: Path,
    chunks: Shape,
    monitor: Monitor,
) -> ImageSpec:
    """Write at least these samples and boxes of `image` as OME-Zarr, and return how to open it as `image` is.

    Selected channels keep their indices, so that a model selects the same ones from either. The `scaling_boxes` of
    each sample are written and recorded too, since a search of the excerpt would find others.
    """
    selected = image.source.channels or range(image.channels)
    channels = max(selected) + 1
    recorded = {str(sample): [[box.start, box.stop] for box in boxes] for sample, boxes in scaling_boxes.items()}
    attributes: dict[str, Any] = {_SCALING_BOXES: recorded}
    if names := image.stored_channel_names:
        attributes["channel_names"] = list(names[:channels])
    axes = standard_axes(image, channels=True)
    array: Any = create_image(
        path, axes, standard_shape(image, channels), image.dtype, image.frame, chunks, **attributes
    )
    by_chunk: dict[tuple[int, Box], list[Box]] = defaultdict(list)
    for sample, box in [*parts, *((sample, box) for sample, boxes in scaling_boxes.items() for box in boxes)]:
        for chunk in (box & image.box).cells(chunks):
            by_chunk[sample, chunk].append(box & chunk & image.box)
    for done, ((sample, _), boxes) in enumerate(sorted(by_chunk.items()), 1):
        box = functools.reduce(operator.or_, boxes)
        for channel, values in zip(selected, image.read(box, sample), strict=True):
            array[*sample_index(image, sample), channel, *box.slices] = values
        monitor.progress(f"Copying {Path(image.name).name}", done, len(by_chunk))
    return ImageSpec(path=str(path), channels=image.source.channels)


def scaling_boxes_in(image: Image, sample: int) -> list[Box] | None:
    """The boxes by which the original of an excerpt is scaled. None for other images, and if they make no sense."""
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        recorded = image.stored.attributes[_SCALING_BOXES][str(sample)][:_MAX_SCALING_BOXES]
        boxes = [Box(tuple(map(int, start)), tuple(map(int, stop))) for start, stop in recorded]
        if all(box.size and box & image.box == box for box in boxes):
            return boxes if sum(box.size for box in boxes) <= _MAX_SCALING_VOXELS else None
    return None


def writing_empty_chunks(array: zarr.Array) -> zarr.Array:
    """`array`, set to write chunks that are all 0. They then count as annotated, where absent ones do not."""
    metadata: Any = array.metadata
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path, {"write_empty_chunks": True}))
