"""Predicting any box of an image, tile by tile, with the same result as in one piece."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import DTypeLike

from affseg.errors import is_out_of_memory
from affseg.geometry import Box, Shape, format_shape
from affseg.inference.normalise import NormalisedImage
from affseg.inference.source import Prediction, scale_for_bytes
from affseg.network.device_lock import exclusive
from affseg.network.devices import memory_format
from affseg.network.model import Model
from affseg.network.outputs import WATERSHED_INPUTS, OutputSpec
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
        self.outputs = model.network.outputs.trained()
        self._halo = (0, *layout.halo(network))[-ndim:]
        self._stride = (1, *layout.stride(network))[-ndim:]
        #: The largest piece that goes through the network at once, without its halo.
        self.tile: Shape = (1, *map(int.__mul__, _TILE[model.settings.ndim], network.stem))[-ndim:]

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        selected = self.outputs.select(outputs)
        return Prediction(box, self.offsets, selected, *self.predict_array(box, sample, selected, np.float32))

    def predict_array(
        self, box: Box, sample: int, outputs: OutputSpec, dtype: DTypeLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """(channels, *box.shape) as float32 in 0-1, or rounded on the device to uint8; and the valid voxels."""
        values = np.empty((outputs.channels, *box.shape), dtype)
        # The halos of tiles overlap, so the raw is read once for all of them.
        context = self.context(box)
        data, valid = self._padded(context, sample)
        tiles = box.split(self.tile)
        while tiles:
            self._monitor.check()
            tile = tiles.pop()
            try:
                with exclusive(self.model.device):
                    self._run(tile, data[:, *self.context(tile).within(context)], outputs, values[:, *tile.within(box)])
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

    def _padded(self, context: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        data, valid = self.raw.read(context & self.image.box, sample)
        padding = [(0, want - have) for want, have in zip(context.shape, valid.shape, strict=True)]
        return np.pad(data, [(0, 0), *padding], mode="symmetric") if np.any(padding) else data, valid

    def _as_batch(self, data: np.ndarray) -> torch.Tensor:
        raw, ndim = torch.from_numpy(data).to(self.model.device), self.settings.ndim
        batch = raw[None] if raw.ndim == ndim + 1 else raw.transpose(0, 1)
        return batch.contiguous(memory_format=memory_format(self.model.device, ndim))

    @torch.inference_mode()
    def _run(self, tile: Box, data: np.ndarray, outputs: OutputSpec, out: np.ndarray) -> None:
        """Fill `out`, (channels, *tile.shape), from the `data` in the tile's context."""
        network = self.model.network
        computed, keep = self.kept_part(tile, self.context(tile))
        predicted = network(self._as_batch(data), outputs.names, keep).activate_()
        parts = torch.from_numpy(out).split([outputs.of_head(head).channels for head in outputs.heads])
        for head, part in zip(outputs.heads, parts, strict=True):
            values = predicted.heads[head]
            if out.dtype == np.uint8:
                values = scale_for_bytes(values).to(torch.uint8)
            values = network.at_full_size(head, values)
            values = values[0] if len(tile.shape) == self.settings.ndim else values.transpose(0, 1)
            part.copy_(values[:, *tile.within(computed)])


def offsets_in(settings: Settings, ndim: int) -> tuple[Shape, ...]:
    """The model's offsets in an image with `ndim` axes, which is one more than it has if it works plane by plane."""
    return tuple((0, *offset)[-ndim:] for offset in settings.offsets)
