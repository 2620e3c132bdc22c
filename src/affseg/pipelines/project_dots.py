"""Bringing dots from files into a project, where they lie beside a painting of their image. Does not load torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from affseg.annotation.dot_import import ImportedDots, import_dots
from affseg.annotation.dots import DotLabels, DottedImage
from affseg.annotation.pair import Pair
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.inputs import open_raw
from affseg.pipelines.project import new_painting
from affseg.progress import Monitor
from affseg.store.atomic import write_bytes
from affseg.store.image import Image, ImageSpec
from affseg.store.locking import holder_of
from affseg.store.opening import as_labels
from affseg.store.paths import expand_glob
from affseg.store.project import Project, unused_path
from affseg.store.saving import blocks_of


def open_dots(
    raws: Sequence[Any], tables: Sequence[Any], masks: Sequence[Any], spec: ImageSpec, monitor: Monitor
) -> list[ImportedDots]:
    """Each raw image with its table of dots, and its mask if there are any."""
    if len(raws) != len(tables) or len(masks) not in (0, len(raws)):
        raise InputError(
            f"The numbers of raw images ({len(raws)}), tables of dots ({len(tables)}) and masks ({len(masks)}) differ. "
            "Give dots for each raw image, and a mask for each or for none."
        )
    imported: list[ImportedDots] = []
    for path, table, mask in zip(raws, tables, masks or [None] * len(raws), strict=True):
        if expand_glob(path):
            raise InputError(f"{path} is a pattern, but dots belong to one image. Repeat --raw and --dots for each.")
        raw = open_raw(path, spec, monitor)
        if any(_is_same_image(raw, earlier.raw) for earlier in imported):
            raise InputError(f"{raw.name} is given twice. Put all its dots in one table.")
        placed = None if mask is None else PlacedLabels(as_labels(mask, like=raw), raw)
        imported.append(import_dots(table, raw, placed, monitor))
    return imported


def store_dots(project: Project, labels: DotLabels, data: TrainingData, monitor: Monitor) -> TrainingData:
    """Write the `new_dots` of `data` into the project, and return the data with a painting of each of their images.

    They replace the dots that an image has, of which a copy is kept if they differ.
    """
    pairs = list(data.training)
    for new in data.new_dots:
        pair = _painted_pair(pairs, labels, new.raw)
        if pair is None:
            pair = new_painting(project, new.raw, None, monitor).pair
            pairs.append(pair)
        dotted = labels.on(pair)
        assert dotted
        if dotted.pictures and dotted.pictures != new.pictures:
            _set_aside(project, dotted, new.raw, monitor)
        dotted.replace_all(new.pictures, new.mask, monitor)
    return replace(data, training=pairs, new_dots=())


def _painted_pair(pairs: Sequence[Pair], labels: DotLabels, raw: Image) -> Pair | None:
    return next((pair for pair in pairs if labels.on(pair) and _is_same_image(pair.raw, raw)), None)


def _is_same_image(one: Image, other: Image) -> bool:
    """By their files, or for an array, of which the project has a copy, by their voxels."""
    if (one.samples, one.channels, one.shape) != (other.samples, other.channels, other.shape):
        return False
    if one.source.path and other.source.path:
        return one.source.path == other.source.path
    blocks = blocks_of(one)
    return all(np.array_equal(one.read(box, n), other.read(box, n), equal_nan=True) for n, box in blocks)


def _set_aside(project: Project, dotted: DottedImage, raw: Image, monitor: Monitor) -> None:
    if holder := holder_of(project.window_lock):
        raise InputError(f"{project.folder} is open in a window ({holder}) with other dots. Close that one first.")
    copy = unused_path(project.folder / "earlier", f"dots-{dotted.path.stem}", ".json")
    write_bytes(copy, dotted.path.read_bytes())
    monitor.notice(f"The project had other dots on {raw.name}. They are replaced, and kept in {copy}")
