"""The coarser levels of an OME-Zarr image of ours, with which a viewer can show all of it at once."""

import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from affseg.geometry import Box, Shape
from affseg.progress import Monitor
from affseg.store.zarr_write import add_level, open_for_writing, read_attributes

#: Levels are added until a plane is no wider than this.
_MIN_SIDE = 256


def level_factors(shape: Shape, voxel_size: Sequence[float]) -> list[Shape]:
    """For each level, from the full size on, how much coarser it is along each spatial axis."""
    levels = [np.ones(len(shape), int)]
    lengths = np.array(shape)
    while lengths[-2:].max() > _MIN_SIDE:
        # Thick planes are left alone until the pixels have grown as large.
        sizes = levels[-1] * voxel_size
        levels.append(levels[-1] * np.where((sizes < 1.5 * sizes[-2:].max()) & (lengths > 1), 2, 1))
        lengths = np.ceil(np.divide(shape, levels[-1]))
    return [tuple(factors.tolist()) for factors in levels]


def add_pyramid(path: Path, monitor: Monitor) -> None:
    attributes = read_attributes(path)
    finer = open_for_writing(path)
    multiscale = attributes["multiscales"][0]
    ndim = sum(axis["type"] == "space" for axis in multiscale["axes"])
    voxel_size = multiscale["datasets"][0]["coordinateTransformations"][0]["scale"][-ndim:]
    levels = level_factors(finer.shape[-ndim:], voxel_size)
    for step, factors in zip(steps_between(levels), levels[1:], strict=True):
        coarser = add_level(path, factors)
        fill_level(coarser, finer, step, monitor, labels="image-label" in attributes or finer.dtype == bool)
        finer = coarser


def steps_between(levels: Sequence[Shape]) -> list[Shape]:
    return [tuple(map(operator.floordiv, coarser, finer)) for finer, coarser in itertools.pairwise(levels)]


def fill_level(coarser: Any, finer: Any, step: Shape, monitor: Monitor, *, labels: bool) -> None:
    blocks = Box.of_shape(coarser.shape).tiles((*coarser.chunks[:-2], *(2 * n for n in coarser.chunks[-2:])))
    step = (1,) * (finer.ndim - len(step)) + step
    for done, block in enumerate(blocks, 1):
        source = Box.at(np.multiply(block.start, step), np.multiply(block.shape, step))
        coarser[block.slices] = downsample(np.asarray(finer[source.slices]), step, labels=labels)
        monitor.progress("Making the pyramid", done, len(blocks))


def downsample(data: np.ndarray, step: Shape, *, labels: bool) -> np.ndarray:
    """Halve `data` along each of the last axes whose `step` is 2.

    Intensities are averaged. Labels keep one voxel of each pair, so that no id is made up.
    """
    if labels:
        return data[tuple(slice(None, None, n) for n in (1,) * (data.ndim - len(step)) + step)]
    if data.ndim > 2 and set(step[:-2]) <= {1}:
        # A plane at a time stays in the processor's cache.
        return np.stack([downsample(part, step[-(data.ndim - 1) :], labels=False) for part in data])
    mean = data if data.dtype == np.uint8 else data.astype(np.result_type(data.dtype, np.float32), copy=False)
    for axis in np.flatnonzero(np.greater(step, 1)) - len(step):
        if mean.shape[axis] % 2:
            # A last voxel without a partner stays as it is.
            mean = np.concatenate([mean, mean.take([-1], axis)], axis)
        mean = _halved(mean, int(axis))
    return (mean.round() if mean.dtype.kind != data.dtype.kind else mean).astype(data.dtype, copy=False)


def _halved(data: np.ndarray, axis: int) -> np.ndarray:
    first, second = (data.swapaxes(0, axis)[start::2].swapaxes(0, axis) for start in (0, 1))
    if data.dtype != np.uint8:
        return (first + second) / 2
    # Bytes are averaged without widening them, which is ten times as fast: down across rows, and up along them.
    if axis < -1:
        return (first & second) + (first ^ second) // 2
    pairs = np.ascontiguousarray(data).view(np.uint16)
    return (((pairs & 255) + (pairs >> 8) + 1) >> 1).astype(np.uint8)
