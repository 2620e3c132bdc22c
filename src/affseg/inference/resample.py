"""Using a model on an image whose voxels differ in size from those that it learned on."""

import math
from collections.abc import Callable, Collection

import numpy as np
from scipy import sparse

from affseg.errors import InputError
from affseg.geometry import Box, Frame, Shape, format_shape
from affseg.inference.normalise import NormalisedImage
from affseg.inference.predict import Predictor
from affseg.inference.source import AffinitySource, Prediction
from affseg.network.model import Model
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.progress import Monitor
from affseg.settings.choices import apply
from affseg.settings.schema import TypicalObject
from affseg.store.image import Image, ImageSpec, StoredArray

#: Training zooms by about this much, so smaller differences need no resampling.
_TOLERATED = 1.2
#: A larger difference is likelier to be wrong metadata than a real one.
_LARGEST = 8


def predictor_at_own_scale(
    model: Model, raw: NormalisedImage, monitor: Monitor, diameter: float | None = None
) -> AffinitySource:
    """A predictor that shows the network objects of the size that it knows, and says so if that takes resampling.

    `diameter` is that of the image's objects in pixels, and overrules the voxel sizes.
    """
    image, ratios = raw.image, _ratios(model, raw.image, diameter)
    if diameter and set(ratios) != {1}:
        sizes = f"The model learned on objects of about {trained_diameter(model):.0f} pixels across"
        if not _is_feasible(ratios):
            raise InputError(
                f"{sizes}, and {diameter:g} is more than {_LARGEST} times larger or smaller. "
                "Give the diameter in pixels, or train a model on data like this."
            )
        monitor.notice(f"{sizes}, so it sees those of {diameter:g} pixels resampled to that size.")
        return Resampling(model, raw, ratios, monitor)
    is_given = set((image.source.voxel_size or (1,))[-2:]) != {1}
    if is_given and not diameter and _voxel_ratios(model, image) is None:
        monitor.notice(
            f"The voxel size of {image.name} cannot be compared with that of the training data, since only one is "
            "known or has a unit. If the magnification differs, give the objects' diameter in pixels (--diameter)."
        )
    if set(ratios) == {1}:
        return Predictor(model, raw, monitor)
    sizes = f"The voxels of {image.name} are {format_shape(np.round(np.reciprocal(ratios), 2))} times the model's"
    if not _is_feasible(ratios):
        monitor.notice(f"{sizes}, which is too far to resample. Check the voxel size, and the result.")
        return Predictor(model, raw, monitor)
    monitor.notice(f"{sizes}, so the network sees it resampled. If that size is wrong, set the voxel size.")
    return Resampling(model, raw, ratios, monitor)


def shrink_factor(model: Model, image: Image, diameter: float | None) -> float:
    """How many pixels of `image`, along x, become one of those that the network sees."""
    ratios = _ratios(model, image, diameter)
    return ratios[-1] if _is_feasible(ratios) else 1.0


def trained_diameter(model: Model) -> float:
    """Of the objects that `model` learned on, in pixels."""
    if model.info.diameter:
        return model.info.diameter
    # Format 1 has no diameter, but made the descriptors' sigma a third of it, within these limits.
    sigma = model.settings.targets.descriptor_sigma / model.info.voxel_size[-1]
    if not 2.1 < sigma < 11.5:
        raise InputError(
            "This model does not know the size of the objects that it learned on, so it cannot take a diameter. "
            "Train its project again, for a moment, or leave the diameter out."
        )
    return 3 * sigma


def resampled(read: Callable[[Box], np.ndarray], shape: Shape, box: Box, ratios: tuple[float, ...]) -> np.ndarray:
    """(channels, *box.shape) of a grid with the same corner as an image of `shape`, and voxels `ratios` times as large.

    `read` gives float32 (channels, *space) for a box of that image. Interpolation is linear, and averages where
    it shrinks. A voxel's value does not depend on the `box` that it is asked for in.
    """
    firsts, matrices = zip(*map(_interpolation, box.start, box.stop, ratios, shape), strict=True)
    values = read(Box.at(firsts, [matrix.shape[1] for matrix in matrices]))
    for axis, matrix in enumerate(matrices, 1):
        lines = np.moveaxis(values, axis, 0)
        values = np.moveaxis((matrix @ lines.reshape(len(lines), -1)).reshape(-1, *lines.shape[1:]), 0, axis)
    return np.ascontiguousarray(values)


def _interpolation(start: int, stop: int, ratio: float, length: int) -> tuple[int, sparse.csr_array]:
    """The first voxel that is needed along an axis, and the weights (new voxels, needed voxels)."""
    centres, reach = (np.arange(start, stop)[:, None] + 0.5) * ratio - 0.5, max(ratio, 1)
    taps = np.floor(centres - reach).astype(int) + np.arange(1, math.ceil(2 * reach) + 1)
    weights = np.maximum(reach - np.abs(taps - centres), 0).astype(np.float32)
    taps, rows = taps.clip(0, length - 1), np.indices(taps.shape)[0]
    first = int(taps.min())
    return first, sparse.csr_array(((weights / weights.sum(1)[:, None]).ravel(), (rows.ravel(), taps.ravel() - first)))


def _is_feasible(ratios: tuple[float, ...]) -> bool:
    return all(1 / _LARGEST <= ratio <= _LARGEST for ratio in ratios)


def _ratios(model: Model, image: Image, diameter: float | None) -> tuple[float, ...]:
    """Per axis, the image's voxels in one of the model's; 1 where they are alike, or where that is not known."""
    ndim, ratios, by_voxels = model.settings.ndim, np.ones(len(image.shape)), _voxel_ratios(model, image)
    if by_voxels is not None:
        ratios[-ndim:] = by_voxels
    if diameter:
        # The voxel sizes still tell how the axes compare with one another.
        ratios[-ndim:] *= diameter / trained_diameter(model) / np.sqrt(ratios[-2:].prod())
    return tuple(1.0 if 1 / _TOLERATED <= ratio <= _TOLERATED else float(ratio) for ratio in ratios)


def _voxel_ratios(model: Model, image: Image) -> np.ndarray | None:
    """Along the network's axes, the model's voxel over the image's. None if they cannot be compared."""
    ndim, info = model.settings.ndim, model.info
    trained = Frame(info.voxel_size, (0.0,) * len(info.voxel_size), info.unit)
    is_stated = all(frame.unit or set(frame.voxel_size) != {1} for frame in (trained, image.frame))
    if not is_stated or bool(trained.unit) != bool(image.unit):
        return None
    return np.divide(trained.in_unit(image.unit).voxel_size[-ndim:], image.voxel_size[-ndim:])


class _ResampledImage(NormalisedImage):
    def __init__(self, raw: NormalisedImage, ratios: tuple[float, ...]) -> None:
        self._raw, self._ratios = raw, ratios
        shape = [math.ceil(n / ratio) for n, ratio in zip(raw.image.shape, ratios, strict=True)]
        # The predictor asks `image` only for its extent.
        self.image = Image(StoredArray(np.broadcast_to(0, shape), raw.image.name, raw.image.space), ImageSpec())

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        data = resampled(lambda part: self._raw.read(part, sample)[0], self._raw.image.shape, box, self._ratios)
        return data, np.ones(box.shape, bool)


class Resampling:
    """An `AffinitySource` that predicts on the model's grid, and gives the outputs on the image's.

    Its long offsets are stretched to match, and so is its smallest object unless the user has given that.
    """

    def __init__(self, model: Model, raw: NormalisedImage, ratios: tuple[float, ...], monitor: Monitor) -> None:
        self._inner, self.raw = Predictor(model, _ResampledImage(raw, ratios), monitor), raw
        self.outputs = self._inner.outputs
        self._back = tuple(1 / ratio for ratio in ratios)
        min_size = model.settings.segment.min_size
        if "segment.min_size" not in model.chosen:
            min_size = round(min_size * math.prod(ratios))
        self.image, self.settings = raw.image, apply(model.settings, {"segment.min_size": min_size})
        if typical := model.settings.typical:
            stretched_object = TypicalObject(
                size=typical.size * math.prod(ratios), area=typical.area * math.prod(ratios[-2:])
            )
            self.settings = self.settings.model_copy(update={"typical": stretched_object})
        own, ndim = self._inner.offsets, model.settings.ndim
        stretched = np.sign(own) * np.maximum(np.abs(np.multiply(own, ratios)).round(), 1)
        self.offsets: tuple[Shape, ...] = (*own[:ndim], *map(tuple, stretched[ndim:].astype(int).tolist()))

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        def read(part: Box) -> np.ndarray:
            return self._inner.predict(part, sample, outputs).values

        selected = self.outputs.select(outputs)
        # Piece by piece, since on the model's grid the box may be far larger.
        parts = box.split([max(round(n / ratio), 1) for n, ratio in zip(self._inner.tile, self._back, strict=True)])
        values = np.empty((selected.channels, *box.shape), np.float32)
        for part in parts:
            values[:, *part.within(box)] = resampled(read, self._inner.image.shape, part, self._back)
        valid = self.raw.read(box, sample)[1]
        values *= valid
        return Prediction(box, self.offsets, selected, values, valid)
