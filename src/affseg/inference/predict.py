"""Predicting any box of an image, tile by tile, with the same result as in one piece."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from affseg.geometry import Box, Shape, format_shape
from affseg.inference.normalise import NormalisedImage
from affseg.network.devices import is_out_of_memory, memory_format
from affseg.network.model import Model
from affseg.ops.descriptors import descriptor_names
from affseg.progress import UNWATCHED, Watcher
from affseg.settings import layout
from affseg.settings.schema import Settings

#: After the stem has pooled, by the network's spatial axes. Larger tiles waste less on halos, but miss the cache.
_TILE = {2: (288, 288), 3: (40, 140, 140)}


@dataclass(frozen=True)
class Prediction:
    """`values` is float32 (channels, *box.shape), in 0-1: an affinity per offset, the foreground, any descriptors."""

    box: Box
    offsets: tuple[Shape, ...]
    values: np.ndarray
    valid: np.ndarray  #: (*box.shape), false where the raw is NaN

    @property
    def affinities(self) -> np.ndarray:
        return self.values[: len(self.offsets)]

    @property
    def foreground(self) -> np.ndarray:
        return self.values[len(self.offsets)]


class Predictor:
    """One model applied to one image."""

    def __init__(self, model: Model, raw: NormalisedImage, watcher: Watcher = UNWATCHED) -> None:
        self.model, self.raw, self._watcher = model, raw, watcher
        network, ndim = model.settings.network, len(raw.image.shape)
        self.offsets = offsets_in(model.settings, ndim)
        self._halo = (0, *layout.halo(network))[-ndim:]
        self._stride = (1, *layout.stride(network))[-ndim:]
        #: The largest piece that goes through the network at once, without its halo.
        self.tile: Shape = (1, *map(int.__mul__, _TILE[model.settings.ndim], network.stem))[-ndim:]

    def predict(self, box: Box, sample: int, *, descriptors: bool = False) -> Prediction:
        channels = len(channel_names(self.model.settings, descriptors=descriptors))
        values, valid = np.empty((channels, *box.shape), np.float32), np.empty(box.shape, bool)
        tiles = box.split(self.tile)
        while tiles:
            self._watcher.check()
            tile = tiles.pop()
            try:
                valid[tile.within(box)] = self._run(tile, sample, values[:, *tile.within(box)])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or max(tile.shape) <= 16:
                    raise
                longest = int(np.argmax(tile.shape))
                self.tile = tuple(-(-n // 2) if axis == longest else n for axis, n in enumerate(tile.shape))
                self._watcher.notice(f"The device ran out of memory, so tiles are now {format_shape(self.tile)}.")
                tiles = [part for whole in (*tiles, tile) for part in whole.split(self.tile)]
        return Prediction(box, self.offsets, values, valid)

    def attributes(self, descriptors: bool) -> dict[str, Any]:
        """What a stored prediction says about its channels."""
        names = channel_names(self.model.settings, descriptors=descriptors)
        return {"offsets": [list(offset) for offset in self.offsets], "channel_names": names}

    def context(self, box: Box) -> Box:
        """The input that the output in `box` depends on. It passes the image's far faces by less than a stride."""
        return box.grow(self._halo).snap(self._stride) & self.raw.image.box.snap(self._stride)

    def kept_part(self, box: Box, context: Box) -> tuple[Box, Box]:
        """`box` grown to the stem's grid within `context`: in the image's voxels, and as the network's `keep`."""
        stem = self.model.settings.network.stem
        kept = box.snap((1, *stem)[-len(box.shape) :]) & context
        return kept, Box.of_slices(kept.within(context)[-len(stem) :], context.shape[-len(stem) :])

    def network_input(self, context: Box, sample: int) -> tuple[torch.Tensor, np.ndarray]:
        """(1, channels, *space), or (planes, channels, y, x) for a 2D network on a volume; and the valid voxels."""
        data, valid = self.raw.read(context & self.raw.image.box, sample)
        padding = [(0, want - have) for want, have in zip(context.shape, valid.shape, strict=True)]
        raw = torch.from_numpy(np.pad(data, [(0, 0), *padding], mode="symmetric")).to(self.model.device)
        ndim = self.model.settings.ndim
        batch = raw[None] if valid.ndim == ndim else raw.transpose(0, 1)
        return batch.contiguous(memory_format=memory_format(self.model.device, ndim)), valid

    @torch.inference_mode()
    def _run(self, tile: Box, sample: int, out: np.ndarray) -> np.ndarray:
        """Fill `out`, (channels, *tile.shape), and return the tile's valid voxels."""
        settings, context = self.model.settings, self.context(tile)
        kept, keep = self.kept_part(tile, context)
        raw, valid = self.network_input(context, sample)
        logits, descriptors = self.model.network(raw, keep)
        heads = [logits.sigmoid_()]
        if len(out) > logits.shape[1]:
            heads.append(at_full_size(descriptors.sigmoid_(), settings))
        for part, head in zip(np.split(out, [logits.shape[1]]), heads, strict=False):
            head = head[0] if valid.ndim == settings.ndim else head.transpose(0, 1)
            torch.from_numpy(part).copy_(head[:, *tile.within(kept)])
        valid = valid[tile.within(context)]
        if not valid.all():
            out[:, ~valid] = 0
        return valid


def offsets_in(settings: Settings, ndim: int) -> tuple[Shape, ...]:
    """The model's offsets in an image with `ndim` axes, which is one more than it has if it works plane by plane."""
    return tuple((0, *offset)[-ndim:] for offset in settings.offsets)


def channel_names(settings: Settings, *, descriptors: bool) -> list[str]:
    names = [*(f"affinity {offset}" for offset in settings.offsets), "foreground"]
    is_trained = settings.targets.descriptor_weight > 0
    return names + [f"shape: {name}" for name in descriptor_names(settings.ndim) if descriptors and is_trained]


def at_full_size(descriptors: torch.Tensor, settings: Settings) -> torch.Tensor:
    return functional.interpolate(descriptors.contiguous(), scale_factor=settings.network.stem)
