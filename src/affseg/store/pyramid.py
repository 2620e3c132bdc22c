"""Adding coarser levels to an OME-Zarr image of ours, so that a viewer can show all of it at once."""

from pathlib import Path
from typing import Any

import numpy as np

from affseg.geometry import Box, Shape
from affseg.progress import Watcher
from affseg.store.zarr_write import add_level, open_for_writing, read_attributes

#: Levels are added until a plane is no wider than this.
_SMALLEST_SIDE = 256


def add_pyramid(path: Path, watcher: Watcher) -> None:
    """Intensities are averaged. Labels keep one voxel of each block, so that no id is made up."""
    attributes, finer = read_attributes(path), open_for_writing(path)
    multiscale = attributes["multiscales"][0]
    is_spatial = np.array([axis["type"] == "space" for axis in multiscale["axes"]])
    voxel_size = np.array(multiscale["datasets"][0]["coordinateTransformations"][0]["scale"])
    shrink = _pick if "image-label" in attributes or finer.dtype == bool else _average
    total = np.ones(finer.ndim, int)
    while max(finer.shape[-2:]) > _SMALLEST_SIDE:
        # Thick planes are left alone until the pixels have grown as large.
        is_fine = voxel_size * total < 1.5 * (voxel_size * total)[-2:].max()
        step = tuple(np.where(is_spatial & is_fine & np.greater(finer.shape, 1), 2, 1).tolist())
        total = total * step
        coarser = add_level(path, tuple(total.tolist()))
        blocks = Box.of_shape(coarser.shape).tiles((*coarser.chunks[:-2], *(2 * n for n in coarser.chunks[-2:])))
        for done, block in enumerate(blocks, 1):
            source = Box.at(np.multiply(block.start, step), np.multiply(block.shape, step))
            coarser[block.slices] = shrink(np.asarray(finer[source.slices]), step)
            watcher.progress("Making the pyramid", done, len(blocks))
        finer = coarser


def _pick(data: np.ndarray, step: Shape) -> Any:
    return data[tuple(slice(None, None, n) for n in step)]


def _average(data: np.ndarray, step: Shape) -> Any:
    mean = data.astype(np.result_type(data.dtype, np.float32), copy=False)
    for axis in np.flatnonzero(np.greater(step, 1)):
        along = np.moveaxis(mean, axis, 0)
        halved = along[::2].copy()
        # A last voxel without a partner stays as it is.
        halved[: len(along) // 2] = (halved[: len(along) // 2] + along[1::2]) / 2
        mean = np.moveaxis(halved, 0, axis)
    return (mean if data.dtype.kind == "f" else mean.round()).astype(data.dtype, copy=False)
