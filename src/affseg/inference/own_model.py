"""One of our networks as an `AffinityModel`: it predicts any box tile by tile, at the scale that it was trained on."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import DTypeLike

from affseg.errors import InputError, is_out_of_memory
from affseg.geometry import Box, Frame, Shape, format_shape, round_up, with_z
from affseg.inference.domain_shift import differences
from affseg.inference.normalise import NormalisedImage
from affseg.inference.predictor import (
    AffinityModel,
    InputCache,
    LoadedModel,
    Prediction,
    Predictor,
    StoredPredictor,
    is_prediction,
    scale_for_bytes,
)
from affseg.network.device_lock import exclusive
from affseg.network.device_search import worker_device
from affseg.network.devices import memory_format
from affseg.network.model import Model, ModelInfo
from affseg.network.outputs import WATERSHED_INPUTS, OutputSpec
from affseg.network.unet import pooled_box
from affseg.ops.resampling import resampled
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings import layout
from affseg.settings.choices import Choices, apply
from affseg.settings.schema import TypicalObject
from affseg.store.image import Image, ImageSpec, StoredArray, channels_are_reordered

AnyModel = Model | AffinityModel
#: After the stem has pooled, by the network's spatial axes. Larger tiles waste less on halos, but miss the cache.
_TILE = {2: (288, 576), 3: (40, 150, 150)}
#: On a CPU, the outputs of about so many voxels are made at once.
_SLAB_VOXELS = 2**16
#: Training zooms by about this much, so smaller differences of scale need no resampling.
_TOLERATED_RATIO = 1.2
#: A larger difference is likelier to be wrong metadata than a real one.
MAX_RATIO = 8


class OwnModel(LoadedModel):
    """A trained network. Workers put it on `device`, or else on their default.

    `diameter` is that of the objects in the images that it is to segment, in pixels.
    """

    skips_blank_blocks = True

    def __init__(self, model: Model, device: str | None = None, diameter: float | None = None) -> None:
        self.model, self._device, self.diameter = model, device, diameter
        self.settings = model.settings

    @property
    def own_model(self) -> Model:
        return self.model

    def adjusted(self, choices: Choices, device: torch.device | None = None) -> OwnModel:
        return OwnModel(self.model.adjusted(choices, device), self._device, self.diameter)

    @functools.cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(self.model.info.model_dump_json().encode() + self._weights)
        if self.diameter:
            digest.update(f"diameter {self.diameter}".encode())
        return digest.hexdigest()

    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> Predictor:
        model = self.model
        if is_prediction(image) and image.channels != model.info.channels:
            return StoredPredictor(image, model.settings)
        cache = cache or InputCache()
        channels = (model.info.channels, model.info.picked_channels, model.info.channel_names)
        key = (image, model.settings.data.percentiles, model.info.contrast, channels)
        if key not in cache.normalised:
            cache.normalised = {key: normalised_for(model, image, monitor)}
            cache.compared.clear()
        return predictor_at_own_scale(model, cache.normalised[key], monitor, self.diameter)

    def __reduce__(self) -> tuple[Any, ...]:
        info = self.model.info.model_dump_json()
        return _load_on_worker, (info, self._weights, self.model.chosen, self._device, self.diameter)

    @functools.cached_property
    def _weights(self) -> bytes:
        weights = self.model.network.state_dict()
        with exclusive(self.model.device):
            return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})


def normalised_for(model: Model, image: Image, monitor: Monitor = NO_MONITOR) -> NormalisedImage:
    """`image` as `model` reads it, with a notice if its named channels are not in the order of training."""
    fitted = model.fitted_to(image)
    names, expected = fitted.channel_names, model.info.channel_names
    if names and expected:
        if channels_are_reordered(names, expected):
            monitor.notice(
                f"The model learned on the channels {', '.join(expected)}, but is given {', '.join(names)} of "
                f"{image.name}. Choose the channels in the order of training."
            )
        elif fitted is not image and fitted.source.channels != model.info.picked_channels:
            monitor.notice(f"The channels {', '.join(names)} are taken by their names, in the order of training.")
    return NormalisedImage(fitted, model.settings.data.percentiles, model.info.contrast)


def as_affinity_model(model: AnyModel) -> AffinityModel:
    """Wrap a bare `Model`, as the Python functions and the trainer give it."""
    return OwnModel(model) if isinstance(model, Model) else model


def predictor_for(model: AnyModel, image: Image, monitor: Monitor) -> Predictor:
    return as_affinity_model(model).get_predictor(image, monitor)


@functools.lru_cache(maxsize=1)
def _load_on_worker(
    info: str, weights: bytes, chosen: frozenset[str], device: str | None, diameter: float | None
) -> OwnModel:
    model = Model(ModelInfo.model_validate_json(info), safetensors.torch.load(weights), worker_device(device), chosen)
    return OwnModel(model, diameter=diameter)


class NetworkPredictor(Predictor):
    """A network on an image at the image's own scale. Tiling does not change the result."""

    def __init__(self, model: Model, raw: NormalisedImage, monitor: Monitor = NO_MONITOR) -> None:
        self.model, self.raw, self._monitor = model, raw, monitor
        self.image, self.settings = raw.image, model.settings
        network, ndim = model.settings.network, len(raw.image.shape)
        self.offsets = tuple(with_z(offset, ndim, 0) for offset in model.settings.offsets)
        self.outputs = model.network.outputs.trained()
        self._halo = with_z(layout.halo(network), ndim, 0)
        self._stride = with_z(layout.stride(network), ndim, 1)
        #: The largest box that goes through the network at once, without its halo.
        self.tile: Shape = with_z(np.multiply(_TILE[model.settings.ndim], network.stem).tolist(), ndim, 1)

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        selected = self.outputs.select(outputs)
        return Prediction(box, self.offsets, selected, *self._predict_tiles(box, sample, selected, np.float32))

    def predict_all(self, box: Box, sample: int, dtype: DTypeLike) -> np.ndarray:
        """Bytes are rounded on the device, so no float32 copy of the box is made."""
        return self._predict_tiles(box, sample, self.outputs, dtype)[0]

    def domain_shift(self, samples: Sequence[int]) -> list[str]:
        return list(differences(self.model.info, self.raw, samples, shrink=1))

    def context(self, box: Box) -> Box:
        """The input that the output in `box` depends on. It passes the image's far faces by less than a stride."""
        return box.grow(self._halo).snap(self._stride) & self.image.box.snap(self._stride)

    def output_box(self, box: Box, context: Box) -> tuple[Box, Box]:
        """`box` grown to the stem's grid within `context`: in the image's voxels, and as the network's `keep`."""
        stem = self.settings.network.stem
        grown = box.snap(with_z(stem, len(box.shape), 1)) & context
        return grown, Box.of_slices(grown.within(context)[-len(stem) :], context.shape[-len(stem) :])

    def network_input(self, context: Box, sample: int) -> tuple[torch.Tensor, np.ndarray]:
        """The batch for `context`, and its valid voxels."""
        data, valid = self._read_padded(context, sample)
        return self._as_batch(data), valid

    def _predict_tiles(
        self, box: Box, sample: int, outputs: OutputSpec, dtype: DTypeLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `outputs`, (channels, *box.shape), and the valid voxels. Tiles shrink if memory runs out."""
        values = np.empty((outputs.channels, *box.shape), dtype)
        # The halos of tiles overlap, so the raw is read once for all of them.
        context = self.context(box)
        data, valid = self._read_padded(context, sample)
        tiles = box.split(self.tile)
        while tiles:
            self._monitor.check()
            tile = tiles.pop()
            tile_data = data[:, *self.context(tile).within(context)]
            try:
                with exclusive(self.model.device):
                    self._run(tile, tile_data, outputs, values[:, *tile.within(box)])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or max(tile.shape) <= 16:
                    raise
                longest = int(np.argmax(tile.shape))
                self.tile = tuple(math.ceil(n / 2) if axis == longest else n for axis, n in enumerate(tile.shape))
                self._monitor.notice(f"The device ran out of memory, so tiles are now {format_shape(self.tile)}.")
                tiles = [part for whole in (*tiles, tile) for part in whole.split(self.tile)]
        valid = valid[box.within(context)]
        if not valid.all():
            values[:, ~valid] = 0
        return values, valid

    def _read_padded(self, context: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        data, valid = self.raw.read(context & self.image.box, sample)
        padding = [(0, want - have) for want, have in zip(context.shape, valid.shape, strict=True)]
        if np.any(padding):
            data = np.pad(data, [(0, 0), *padding], mode="symmetric")
        return data, valid

    def _as_batch(self, data: np.ndarray) -> torch.Tensor:
        """(1, channels, *space); or (planes, channels, y, x) for a 2D network on a volume."""
        raw = torch.from_numpy(data).to(self.model.device)
        batch = raw[None] if raw.ndim == self.settings.ndim + 1 else raw.transpose(0, 1)
        return batch.contiguous(memory_format=memory_format(self.model.device, self.settings.ndim))

    @torch.inference_mode()
    def _run(self, tile: Box, data: np.ndarray, outputs: OutputSpec, out: np.ndarray) -> None:
        """Fill `out`, (channels, *tile.shape), from the `data` in the tile's context."""
        computed, keep = self.output_box(tile, self.context(tile))
        features = self.model.network.features(self._as_batch(data), keep)
        for slab in self._slabs(computed):
            pooled = pooled_box(self.output_box(slab, computed)[1], self.settings.network.stem)
            wanted = tile & slab
            self._run_heads(features[:, :, *pooled.slices], slab, wanted, outputs, out[:, *wanted.within(tile)])

    def _slabs(self, box: Box) -> list[Box]:
        """The parts of a box on the stem's grid whose outputs are made at once. On a CPU, each fits the cache."""
        if self.model.device.type != "cpu":
            return [box]
        axis = len(box.shape) - self.settings.ndim
        step = self.settings.network.stem[0]
        shape = list(box.shape)
        shape[axis] = round_up(math.ceil(_SLAB_VOXELS * box.shape[axis] / box.size), step)
        return [slab.shift(box.start) for slab in Box.of_shape(box.shape).tiles(tuple(shape))]

    def _run_heads(self, features: torch.Tensor, slab: Box, wanted: Box, outputs: OutputSpec, out: np.ndarray) -> None:
        """Fill `out`, (channels, *wanted.shape), from the `features` of a `slab` that holds `wanted`."""
        network = self.model.network
        predicted = network.logits(features, outputs.names).activate_()
        parts = torch.from_numpy(out).split([outputs.of_head(head).channels for head in outputs.heads])
        for head, part in zip(outputs.heads, parts, strict=True):
            values = predicted.heads[head]
            if out.dtype == np.uint8:
                values = scale_for_bytes(values).to(torch.uint8)
            values = network.at_full_size(head, values)
            values = values[0] if len(slab.shape) == self.settings.ndim else values.transpose(0, 1)
            part.copy_(values[:, *wanted.within(slab)])


class ResamplingPredictor(Predictor):
    """Predicts on the model's grid, and resamples the outputs to the image's.

    Long offsets and object sizes are stretched to match, except a `segment.min_size` that the user has set.
    """

    is_resampled = True

    def __init__(self, model: Model, raw: NormalisedImage, ratios: tuple[float, ...], monitor: Monitor) -> None:
        self._inner = NetworkPredictor(model, _ResampledImage(raw, ratios), monitor)
        self.model, self._raw = model, raw
        #: Per axis, the image's voxels in one of the model's.
        self.ratios = ratios
        self.image, self.outputs = raw.image, self._inner.outputs
        min_size = model.settings.segment.min_size
        if "segment.min_size" not in model.chosen:
            min_size = round(min_size * math.prod(ratios))
        self.settings = apply(model.settings, {"segment.min_size": min_size})
        if typical := model.settings.typical:
            typical = TypicalObject(size=typical.size * math.prod(ratios), area=typical.area * math.prod(ratios[-2:]))
            self.settings = self.settings.model_copy(update={"typical": typical})
        offsets, ndim = self._inner.offsets, model.settings.ndim
        stretched = np.sign(offsets) * np.maximum(np.abs(np.multiply(offsets, ratios)).round(), 1)
        self.offsets = (*offsets[:ndim], *map(tuple, stretched[ndim:].astype(int).tolist()))

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        def read(part: Box) -> np.ndarray:
            return self._inner.predict(part, sample, outputs).values

        selected = self.outputs.select(outputs)
        values = np.empty((selected.channels, *box.shape), np.float32)
        inverse = tuple(1 / ratio for ratio in self.ratios)
        # Tile by tile, since on the model's grid the box may be far larger.
        tile = [max(round(n / ratio), 1) for n, ratio in zip(self._inner.tile, inverse, strict=True)]
        for part in box.split(tile):
            values[:, *part.within(box)] = resampled(read, self._inner.image.shape, part, inverse)
        valid = self._raw.read(box, sample)[1]
        values *= valid
        return Prediction(box, self.offsets, selected, values, valid)

    def domain_shift(self, samples: Sequence[int]) -> list[str]:
        return list(differences(self.model.info, self._raw, samples, shrink=self.ratios[-1]))


def predictor_at_own_scale(
    model: Model, raw: NormalisedImage, monitor: Monitor, diameter: float | None = None
) -> Predictor:
    """A predictor that shows the network objects of the size that it knows, and says so if that takes resampling.

    `diameter` is that of the image's objects in pixels, and overrules the voxel sizes.
    """
    image = raw.image
    ratios = _ratios(model, image, diameter)
    if diameter and set(ratios) != {1}:
        sizes = f"The model learned on objects of about {trained_diameter(model):.0f} pixels across"
        if not _is_feasible(ratios):
            raise InputError(
                f"{sizes}, and {diameter:g} is more than {MAX_RATIO} times larger or smaller. "
                "Give the diameter in pixels, or train a model on data like this."
            )
        monitor.notice(f"{sizes}, so it sees those of {diameter:g} pixels resampled to that size.")
        return ResamplingPredictor(model, raw, ratios, monitor)
    has_voxel_size = set((image.source.voxel_size or (1,))[-2:]) != {1}
    if has_voxel_size and not diameter and _voxel_ratios(model, image) is None:
        monitor.notice(
            f"The voxel size of {image.name} cannot be compared with that of the training data, since only one is "
            "known or has a unit. If the magnification differs, give the objects' diameter in pixels (--diameter)."
        )
    if set(ratios) == {1}:
        return NetworkPredictor(model, raw, monitor)
    if model.info.image_diameter and _is_feasible(ratios):
        return ResamplingPredictor(model, raw, ratios, monitor)
    sizes = f"The voxels of {image.name} are {format_shape(np.round(np.reciprocal(ratios), 2))} times the model's"
    if not _is_feasible(ratios):
        monitor.notice(f"{sizes}, which is too far to resample. Check the voxel size, and the result.")
        return NetworkPredictor(model, raw, monitor)
    monitor.notice(f"{sizes}, so the network sees it resampled. If that size is wrong, set the voxel size.")
    return ResamplingPredictor(model, raw, ratios, monitor)


def trained_diameter(model: Model) -> float:
    """The diameter of the objects that `model` was trained on, in pixels."""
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


def _is_feasible(ratios: tuple[float, ...]) -> bool:
    return all(1 / MAX_RATIO <= ratio <= MAX_RATIO for ratio in ratios)


def _ratios(model: Model, image: Image, diameter: float | None) -> tuple[float, ...]:
    """Per axis, the image's voxels in one of the model's; 1 where they are alike, or where that is not known."""
    ndim = model.settings.ndim
    ratios = np.ones(len(image.shape))
    if (by_voxels := _voxel_ratios(model, image)) is not None:
        ratios[-ndim:] = by_voxels
    if diameter:
        # The voxel sizes still say how the axes compare with one another.
        ratios[-ndim:] *= diameter / trained_diameter(model) / np.sqrt(ratios[-2:].prod())
    elif model.info.image_diameter:
        ratios[-ndim:] *= model.info.image_diameter / trained_diameter(model)
    return tuple(1.0 if 1 / _TOLERATED_RATIO <= ratio <= _TOLERATED_RATIO else float(ratio) for ratio in ratios)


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
