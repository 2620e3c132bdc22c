"""Reading raw as the network sees it: scaled per image and channel, never per block, and without hot pixels."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from affseg.geometry import Box, with_z
from affseg.ops.background import FILL_REACH, fill_mask
from affseg.ops.contrast import Contrast, specimen_scale
from affseg.ops.hot_pixels import outlier_candidates, repair_outliers
from affseg.ops.noise import has_signal
from affseg.ops.scaling import Scale, scale_of
from affseg.settings.layout import RAW_LIMITS
from affseg.store.excerpt import scaling_boxes_in
from affseg.store.image import Image, Raster
from affseg.store.zarr_read import stored_boxes

_MAX_VOXELS = 2**22
_PROBES, _PROBE = 32, (2, 128, 128)
#: Where fewer probes than this meet the specimen, more are looked for, among at most that many voxels.
_MIN_USEFUL, _MAX_SEARCHED = 4, 2**28
#: At its full brightness a speck would be ringed by false objects. `outlier_candidates` passes what is within these.
_LIMITS_WITH_SPECKS = (-0.5, 1.5)

#: For each channel, that of the training data; or None for a channel whose contrast is being measured.
Contrasts = Sequence[Contrast | None]


class NormalisedImage:
    """An image whose specimen lies in about 0-1, in each sample and channel. No value depends on the box.

    Without `contrast`, which a model of format 1 lacks, it is scaled by its `percentiles` alone.
    """

    def __init__(self, image: Image, percentiles: tuple[float, float], contrast: Contrasts | None = None) -> None:
        self.image, self._percentiles, self._contrast = image, percentiles, contrast
        self._measured: dict[int, tuple[list[Box], list[Scale]]] = {}

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """Float32 (channels, *space), and a mask (*space) of the voxels that hold numbers; the others are 0."""
        data = self._scaled(box, sample)
        valid = np.ones(box.shape, bool)
        if (outliers := outlier_candidates(data)) is None:
            return data, valid
        around = self._around(box, 1)
        if around != box and (outliers[..., [0, -1]].any() or outliers[..., [0, -1], :].any()):
            wider = repair_outliers(self._scaled(around, sample), _within(outliers, box, around))
            data = wider[:, *box.within(around)].copy()
        else:
            data = repair_outliers(data, outliers)
        gaps = np.isnan(data)
        if gaps.any():
            data[gaps] = 0
            valid = ~gaps.any(0)
        for values, scale in zip(data, self.scales(sample), strict=True):
            np.clip(values, *(_LIMITS_WITH_SPECKS if scale.has_specks else RAW_LIMITS), out=values)
        return data, valid

    def scales(self, sample: int) -> list[Scale]:
        """The intensity scale of each channel."""
        return self._measure(sample, {})[1]

    def scaling_boxes(self, sample: int) -> list[Box]:
        """The boxes from which the `scales` are measured."""
        return self._measure(sample, {})[0]

    @property
    def _dtype(self) -> np.dtype:
        return np.result_type(self.image.dtype, np.float32)

    def _around(self, box: Box, pixels: int) -> Box:
        return box.grow(with_z((pixels, pixels), len(box.shape), 0)) & self.image.box

    def _scaled(self, box: Box, sample: int) -> np.ndarray:
        stored = self.image.read(box, sample)
        scales = self._measure(sample, {box: stored})[1]
        data = np.empty(stored.shape, np.float32)
        around = self._around(box, FILL_REACH)
        wider = None
        for channel, (values, scale) in enumerate(zip(stored, scales, strict=True)):
            # What is too large for float32 becomes infinite, and so is a gap.
            with np.errstate(over="ignore"):
                shifted = values.astype(self._dtype)
                if scale.shading:
                    shifted -= scale.shading.within(box.start, box.shape)
                if scale.fill is not None and (values == scale.fill).any():
                    wider = self.image.read(around, sample) if wider is None else wider
                    shifted[fill_mask(wider[channel], scale.fill)[box.within(around)]] = scale.level
                shifted -= self._dtype.type(scale.black)
                data[channel] = np.divide(shifted, self._dtype.type(scale.span), out=shifted)
            if scale.is_padded:
                data[channel][values == 0] = 0
        return data

    def _measure(self, sample: int, known: dict[Box, np.ndarray]) -> tuple[list[Box], list[Scale]]:
        if sample not in self._measured:
            boxes, parts = zip(*scaling_parts(self.image, sample, known), strict=True)
            corners, scales = [box.start for box in boxes], []
            for channel in range(self.image.channels):
                floats = [part[channel].astype(self._dtype) for part in parts]
                with np.errstate(over="ignore", invalid="ignore"):
                    if self._contrast is None:
                        scales.append(scale_of(floats, self._percentiles))
                    else:
                        trained = self._contrast[channel]
                        scales.append(specimen_scale(floats, corners, self.image.shape, self._percentiles, trained))
            self._measured[sample] = list(boxes), scales
        return self._measured[sample]


def scaling_parts(image: Image, sample: int, known: dict[Box, np.ndarray]) -> list[tuple[Box, np.ndarray]]:
    """The boxes that stand for a sample, each with its values (channels, *space). Those `known` are not read again."""
    stated = scaling_boxes_in(image, sample)
    parts = [(box, known[box] if box in known else image.read(box, sample)) for box in stated or measured_boxes(image)]
    if len(parts) > 1 and not stated:
        useful = (values for _, values in parts if _shows_specimen(values))
        if len(list(itertools.islice(useful, _MIN_USEFUL))) < _MIN_USEFUL:
            parts += itertools.islice(_specimen_parts(image, sample), _PROBES)
    return parts


def measured_boxes(image: Raster) -> list[Box]:
    """Probes that stand for each sample, whatever it holds."""
    whole = image.box
    if whole.size <= _MAX_VOXELS:
        return [whole]
    # Many small boxes stand for the image better than a few large ones, and each costs only a chunk or two.
    tiles = _PROBE[-len(whole.shape) :]
    rng = np.random.default_rng(0)
    strata = (np.array([rng.permutation(_PROBES) for _ in tiles]).T + 0.5) / _PROBES
    return [next(Box.at(p * whole.shape, (1,) * len(p)).cells(tiles)) & whole for p in strata]


def varies(values: np.ndarray) -> bool:
    """Whether any channel of (channels, *space) holds two different numbers."""
    space = tuple(range(1, values.ndim))
    return bool((np.fmin.reduce(values, space) < np.fmax.reduce(values, space)).any())


def _shows_specimen(values: np.ndarray) -> bool:
    """Whether any channel of a probe, (channels, *space), holds more than noise."""
    with np.errstate(over="ignore", invalid="ignore"):
        return any(map(has_signal, values.astype(np.result_type(values.dtype, np.float32))))


def _specimen_parts(image: Image, sample: int) -> Iterator[tuple[Box, np.ndarray]]:
    """Probes that hold something, of an image that is nearly all background: at most four from each piece read."""
    ndim, searched = len(image.shape), 0
    chunks = stored_boxes(image.stored.array)
    places = [(range(image.samples), image.box)] if chunks is None else map(image.split_box, chunks)
    grid = (1024, 1024) if ndim == 2 else (16, 256, 256)
    pieces = sorted({cell for samples, box in places if sample in samples for cell in (box & image.box).tiles(grid)})
    rng = np.random.default_rng(0)
    for piece in (pieces[n] for n in rng.permutation(len(pieces))):
        values = image.read(piece, sample)
        if varies(values):
            probes = ((tile, values[:, *tile.within(piece)]) for tile in piece.tiles(_PROBE[-ndim:]))
            found = [(tile, probe) for tile, probe in probes if _shows_specimen(probe)]
            yield from (found[n] for n in rng.permutation(len(found))[:4])
        searched += piece.size
        if searched > _MAX_SEARCHED:
            return


def _within(mask: np.ndarray, box: Box, outer: Box) -> np.ndarray:
    """A mask (channels, *space) of `box`, as one of `outer`."""
    larger = np.zeros((len(mask), *outer.shape), bool)
    larger[:, *box.within(outer)] = mask
    return larger
