"""Predicting any box of an image, tile by tile, with the same result as in one piece."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.nn import functional

from affseg.errors import is_out_of_memory
from affseg.geometry import Box, Shape, format_shape
from affseg.inference.normalise import NormalisedImage
from affseg.inference.source import Prediction, scale_for_bytes
from affseg.network.device_lock import exclusive
from affseg.network.devices import memory_format
from affseg.network.model import Model
from affseg.ops.descriptors import descriptor_names
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings import layout
from affseg.settings.schema import Settings

#: After the stem has pooled, by the network's spatial axes. Larger tiles waste less on halos, but miss the cache.
_TILE = {2: (288, 576), 3: (40, 150, 150)}


class Predictor:
    """One of our networks on one image: an `AffinitySource`."""

    def __init__(self, model: Model, raw: NormalisedImage, monitor: Monitor = NO_MONITOR) -> None:
        self.model, self.raw, self._monitor = model, raw, monitor
        self.image, self.settings = raw.image, model.settings
        network, ndim = model.settings.network, len(raw.image.shape)
        self.offsets = offsets_in(model.settings, ndim)
        self._halo = (0, *layout.halo(network))[-ndim:]
        self._stride = (1, *layout.stride(network))[-ndim:]
        #: The largest piece that goes through the network at once, without its halo.
        self.tile: Shape = (1, *map(int.__mul__, _TILE[model.settings.ndim], network.stem))[-ndim:]

    def channel_names(self, *, descriptors: bool) -> list[str]:
        names = [*(f"affinity {offset}" for offset in self.settings.offsets), "foreground"]
        if descriptors and self._has_descriptors:
            names += [f"shape: {name}" for name in descriptor_names(self.settings.ndim)]
        return names + [f"class: {name}" for name in self.model.info.classes if descriptors]

    def predict(self, box: Box, sample: int, *, descriptors: bool = False) -> Prediction:
        return Prediction(box, self.offsets, *self.outputs(box, sample, np.float32, descriptors=descriptors))

    def outputs(self, box: Box, sample: int, dtype: DTypeLike, *, descriptors: bool) -> tuple[np.ndarray, np.ndarray]:
        """(channels, *box.shape) as float32 in 0-1, or rounded on the device to uint8; and the valid voxels."""
        values = np.empty((len(self.channel_names(descriptors=descriptors)), *box.shape), dtype)
        # The halos of tiles overlap, so the raw is read once for all of them.
        context = self.context(box)
        data, valid = self._padded(context, sample)
        tiles = box.split(self.tile)
        while tiles:
            self._monitor.check()
            tile = tiles.pop()
            try:
                with exclusive(self.model.device):
                    self._run(tile, data[:, *self.context(tile).within(context)], values[:, *tile.within(box)])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or max(tile.shape) <= 16:
                    raise
                longest = int(np.argmax(tile.shape))
                self.tile = tuple(-(-n // 2) if axis == longest else n for axis, n in enumerate(tile.shape))
                self._monitor.notice(f"The device ran out of memory, so tiles are now {format_shape(self.tile)}.")
                tiles = [part for whole in (*tiles, tile) for part in whole.split(self.tile)]
        valid = valid[box.within(context)]
        if not valid.all():
            values[:, ~valid] = 0
        return values, valid

    def context(self, box: Box) -> Box:
        """The input that the output in `box` depends on. It passes the image's far faces by less than a stride."""
        return box.grow(self._halo).snap(self._stride) & self.image.box.snap(self._stride)

    def kept_part(self, box: Box, context: Box) -> tuple[Box, Box]:
        """`box` grown to the stem's grid within `context`: in the image's voxels, and as the network's `keep`."""
        stem = self.settings.network.stem
        kept = box.snap((1, *stem)[-len(box.shape) :]) & context
        return kept, Box.of_slices(kept.within(context)[-len(stem) :], context.shape[-len(stem) :])

    def network_input(self, context: Box, sample: int) -> tuple[torch.Tensor, np.ndarray]:
        """(1, channels, *space), or (planes, channels, y, x) for a 2D network on a volume; and the valid voxels."""
        data, valid = self._padded(context, sample)
        return self._as_batch(data), valid

    @property
    def _has_descriptors(self) -> bool:
        return self.settings.targets.descriptor_weight > 0

    def _padded(self, context: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        data, valid = self.raw.read(context & self.image.box, sample)
        padding = [(0, want - have) for want, have in zip(context.shape, valid.shape, strict=True)]
        return np.pad(data, [(0, 0), *padding], mode="symmetric") if np.any(padding) else data, valid

    def _as_batch(self, data: np.ndarray) -> torch.Tensor:
        raw, ndim = torch.from_numpy(data).to(self.model.device), self.settings.ndim
        batch = raw[None] if raw.ndim == ndim + 1 else raw.transpose(0, 1)
        return batch.contiguous(memory_format=memory_format(self.model.device, ndim))

    @torch.inference_mode()
    def _run(self, tile: Box, data: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, (channels, *tile.shape), from the `data` in the tile's context."""

        def stored(values: torch.Tensor) -> torch.Tensor:
            return scale_for_bytes(values).to(torch.uint8) if out.dtype == np.uint8 else values

        network, (kept, keep) = self.model.network, self.kept_part(tile, self.context(tile))
        features = network.features(self._as_batch(data), keep)
        logits, descriptors = network.heads(features)
        heads = [stored(logits.sigmoid_())]
        if len(out) > logits.shape[1] and self._has_descriptors:
            heads.append(at_full_size(stored(descriptors.sigmoid_()), self.settings))
        if len(out) > logits.shape[1] and self.model.info.classes:
            heads.append(stored(network.classify(features).softmax(1)))
        for part, head in zip(torch.from_numpy(out).split([head.shape[1] for head in heads]), heads, strict=True):
            head = head[0] if len(tile.shape) == self.settings.ndim else head.transpose(0, 1)
            part.copy_(head[:, *tile.within(kept)])


def offsets_in(settings: Settings, ndim: int) -> tuple[Shape, ...]:
    """The model's offsets in an image with `ndim` axes, which is one more than it has if it works plane by plane."""
    return tuple((0, *offset)[-ndim:] for offset in settings.offsets)


def at_full_size(descriptors: torch.Tensor, settings: Settings) -> torch.Tensor:
    return functional.interpolate(descriptors.contiguous(), scale_factor=settings.network.stem)
