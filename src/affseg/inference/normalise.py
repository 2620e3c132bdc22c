"""Reading raw as the network sees it: scaled per image and channel, never per block, and without hot pixels."""

import itertools
from collections.abc import Iterator

import numpy as np

from affseg.geometry import Box
from affseg.ops.outliers import mended, suspects_in
from affseg.ops.scaling import scale_of
from affseg.settings.layout import RAW_LIMITS
from affseg.store.image import Image, Raster
from affseg.store.zarr_read import stored_boxes

_MOST_VOXELS = 2**22
_PROBES, _PROBE = 32, (2, 128, 128)
#: Where fewer probes than this meet anything but one value, more are looked for, among at most that many voxels.
_FEWEST_USEFUL, _MOST_SEARCHED = 4, 2**28


class NormalisedImage:
    """An image whose `percentiles` become 0 and 1, in each sample and channel. No value depends on the box."""

    def __init__(self, image: Image, percentiles: tuple[float, float]) -> None:
        self.image, self._percentiles = image, percentiles
        self._scales: dict[int, np.ndarray] = {}

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """Float32 (channels, *space), and a mask (*space) of the voxels that hold numbers; the others are 0."""
        stored = self.image.read(box, sample)
        if sample not in self._scales:
            self._scales[sample] = self._measure(sample, {box: stored})
        data, valid = self._scaled(stored, sample), np.ones(box.shape, bool)
        if (suspects := suspects_in(data)) is None:
            return data, valid
        around = box.grow((0, 1, 1)[-len(box.shape) :]) & self.image.box
        if around != box and (suspects[..., [0, -1]].any() or suspects[..., [0, -1], :].any()):
            data = self._scaled(self.image.read(around, sample), sample)
            data = mended(data, _within(suspects, box, around))[:, *box.within(around)].copy()
        else:
            data = mended(data, suspects)
        if (gaps := np.isnan(data)).any():
            data[gaps], valid = 0, ~gaps.any(0)
        return np.clip(data, *RAW_LIMITS, out=data), valid

    def _scaled(self, stored: np.ndarray, sample: int) -> np.ndarray:
        black, span, is_padded = self._scales[sample].reshape(3, -1, *(1,) * (stored.ndim - 1))
        # What is too large for float32 becomes infinite, and so is a gap.
        with np.errstate(over="ignore"):
            shifted = stored - black
            data = np.divide(shifted, span, out=shifted).astype(np.float32, copy=False)
        if is_padded.any():
            data[(stored == 0) & (is_padded > 0)] = 0
        return data

    def _measure(self, sample: int, known: dict[Box, np.ndarray]) -> np.ndarray:
        """(3, channels): each channel's `Scale`."""
        image, dtype = self.image, np.result_type(self.image.dtype, np.float32)
        parts = [known[box] if box in known else image.read(box, sample) for box in measured_boxes(image)]
        if len(parts) > 1 and sum(map(varies, parts)) < _FEWEST_USEFUL:
            parts += itertools.islice(_varying_parts(image, sample), _PROBES)
        channels = ([part[channel].astype(dtype) for part in parts] for channel in range(image.channels))
        with np.errstate(over="ignore"):
            return np.array([scale_of(channel, self._percentiles) for channel in channels], dtype).T


def measured_boxes(image: Raster) -> list[Box]:
    """The parts of each sample whose percentiles stand for all of it."""
    whole = image.box
    if whole.size <= _MOST_VOXELS:
        return [whole]
    # Many small boxes stand for the image better than a few large ones, and each costs only a chunk or two.
    tiles, rng = _PROBE[-len(whole.shape) :], np.random.default_rng(0)
    strata = (np.array([rng.permutation(_PROBES) for _ in tiles]).T + 0.5) / _PROBES
    return [next(Box.at(p * whole.shape, (1,) * len(p)).cells(tiles)) & whole for p in strata]


def varies(values: np.ndarray) -> bool:
    """Whether any channel of (channels, *space) holds two different numbers."""
    space = tuple(range(1, values.ndim))
    return bool((np.fmin.reduce(values, space) < np.fmax.reduce(values, space)).any())


def _varying_parts(image: Image, sample: int) -> Iterator[np.ndarray]:
    """Probes that hold something, of an image that is nearly all blank: at most four from each piece that is read."""
    ndim, searched = len(image.shape), 0
    chunks = stored_boxes(image.stored.array)
    places = [(range(image.samples), image.box)] if chunks is None else map(image.split_box, chunks)
    grid = (1024, 1024) if ndim == 2 else (16, 256, 256)
    pieces = sorted({cell for samples, box in places if sample in samples for cell in (box & image.box).tiles(grid)})
    rng = np.random.default_rng(0)
    for piece in (pieces[n] for n in rng.permutation(len(pieces))):
        if varies(values := image.read(piece, sample)):
            probes = (values[:, *tile.within(piece)] for tile in piece.tiles(_PROBE[-ndim:]))
            found = list(filter(varies, probes))
            yield from (found[n] for n in rng.permutation(len(found))[:4])
        if (searched := searched + piece.size) > _MOST_SEARCHED:
            return


def _within(mask: np.ndarray, box: Box, outer: Box) -> np.ndarray:
    """A mask (channels, *space) of `box`, as one of `outer`."""
    larger = np.zeros((len(mask), *outer.shape), bool)
    larger[:, *box.within(outer)] = mask
    return larger
