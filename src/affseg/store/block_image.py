"""An image that many threads or processes fill in, each with blocks of its own."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from zlib import crc32

import numpy as np
from numpy.typing import DTypeLike

from affseg.geometry import Box, Shape
from affseg.progress import Monitor
from affseg.store.atomic import flush, replacing, write_part
from affseg.store.image import Raster, origin_attributes, standard_axes, standard_shape
from affseg.store.pyramid import downsample, fill_level, level_factors, steps_between
from affseg.store.zarr_write import add_level, create_image, default_chunks, open_for_writing

_MULTICHANNEL_CHUNKS = (8, 256, 256)


class BlockImage(Protocol):
    """A pyramid: `levels` are array-likes of the standard axes, finest first, downsampled by their `factors`."""

    @property
    def levels(self) -> list[Any]: ...

    @property
    def factors(self) -> list[Shape]: ...

    def write(self, sample: int, box: Box, values: np.ndarray) -> int:
        """Store one whole block, ([channels,] *space), in place of any earlier, and return its `checksum`."""

    def checksum(self, sample: int, box: Box) -> int:
        """The CRC of a block's chunk files. `write` does not fsync, so a power cut may lose some."""

    def finish(self, monitor: Monitor) -> None:
        """Fill the remaining pyramid levels, once all blocks are written."""


def block_image(
    path: Path | None,
    like: Raster,
    block: Shape,
    dtype: DTypeLike,
    attributes: Mapping[str, Any],
    *,
    channels: int = 0,
    smallest_chunk: int = 64,
) -> BlockImage:
    """An OME-Zarr at `path`, with whatever an earlier run has written there; without a path, an array in memory.

    A block makes its own part of each coarser level, for as long as that is `smallest_chunk` voxels wide. No two
    blocks then share a chunk, and only the last, small levels are left to be made by reading.
    """
    shape = standard_shape(like, channels)
    if path is None:
        return _InMemory([np.zeros(shape, dtype)], [(1,) * len(block)], like.samples > 1)
    factors = level_factors(like.shape, like.voxel_size)
    # A chunk holds every channel, since making a file costs as much as filling it. It is thinner to make up for that.
    leading = (channels,) if channels else ()
    usual = _MULTICHANNEL_CHUNKS if channels and len(block) == 3 else default_chunks(len(block))
    chunks: list[Shape] = []
    for level in factors:
        part, rest = np.divmod(block, level)
        if chunks and (rest.any() or part[-2:].min() < smallest_chunk):
            break
        chunks.append(tuple(np.where(part % usual, part, usual).tolist()))
    if not path.exists():
        with replacing(path) as scratch:
            axes = standard_axes(like, channels=channels > 0)
            attributes = {**attributes, **origin_attributes(like)}
            create_image(scratch, axes, shape, dtype, like.frame, leading + chunks[0], **attributes)
            for number, level in enumerate(factors[1:], 1):
                add_level(scratch, level, chunks[number] if number < len(chunks) else usual)
            flush(scratch)
    return _InZarr(path.absolute(), factors, len(chunks), like.samples > 1, "image-label" in attributes)


@dataclass(frozen=True)
class _InMemory:
    levels: list[Any]
    factors: list[Shape]
    has_samples: bool

    def write(self, sample: int, box: Box, values: np.ndarray) -> int:
        array = self.levels[0][sample] if self.has_samples else self.levels[0]
        array[..., *box.slices] = values
        return 0

    def checksum(self, sample: int, box: Box) -> int:
        return 0

    def finish(self, monitor: Monitor) -> None:
        pass


@dataclass(frozen=True)
class _InZarr:
    path: Path
    factors: list[Shape]
    #: How many of the levels the blocks write themselves.
    own_levels: int
    has_samples: bool
    is_labels: bool

    @cached_property
    def levels(self) -> list[Any]:
        return [open_for_writing(self.path, level) for level in range(len(self.factors))]

    def write(self, sample: int, box: Box, values: np.ndarray) -> int:
        values = values.astype(self.levels[0].dtype, copy=False)
        steps = steps_between(self.factors)
        total = 0
        for level in range(self.own_levels):
            values = downsample(values, steps[level - 1], labels=self.is_labels) if level else values
            total += sum(self._write_chunk(level, file, values[part]) for file, part in self._files(level, sample, box))
        return total

    def checksum(self, sample: int, box: Box) -> int:
        total = 0
        for file, _ in (chunk for level in range(self.own_levels) for chunk in self._files(level, sample, box)):
            with contextlib.suppress(FileNotFoundError):
                total += crc32(file.read_bytes())
        return total

    def finish(self, monitor: Monitor) -> None:
        for level, step in list(enumerate(steps_between(self.factors), 1))[self.own_levels - 1 :]:
            fill_level(self.levels[level], self.levels[level - 1], step, monitor, labels=self.is_labels)

    def _files(self, level: int, sample: int, box: Box) -> Iterator[tuple[Path, tuple[Any, ...]]]:
        """The file of each chunk that a block has in a level, and the index of that chunk in the block's values."""
        array, factors = self.levels[level], self.factors[level]
        grid = array.chunks[-len(factors) :]
        leading = [0] * (array.ndim - len(factors))
        if self.has_samples:
            leading[0] = sample
        own = Box.at(np.floor_divide(box.start, factors), np.ceil(np.divide(box.shape, factors)))
        for cell in own.cells(grid):
            key = array.metadata.encode_chunk_key((*leading, *np.floor_divide(cell.start, grid).tolist()))
            yield self.path / str(level) / key, (..., *(cell & own).within(own))

    def _write_chunk(self, level: int, file: Path, values: np.ndarray) -> int:
        """Encode a chunk straight to its file: zarr, with its copies and event loop, takes several times as long."""
        array = self.levels[level]
        grid = array.chunks[-values.ndim :]
        if values.size < math.prod(grid):
            values = np.pad(values, [(0, want - have) for want, have in zip(grid, values.shape, strict=True)])
        values = np.ascontiguousarray(values)
        if not (values.flat[0] or values.any()):
            file.unlink(missing_ok=True)
            return 0
        content = array.metadata.compressor.encode(values)
        write_part(file, content)
        return crc32(content)
