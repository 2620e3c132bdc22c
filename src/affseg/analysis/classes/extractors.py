"""The two feature extractors for objects, both frozen networks. Importing this loads torch."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage, sparse
from torch.nn import functional

from affseg.analysis.classes.features import SampleObjects
from affseg.geometry import Box, with_z
from affseg.inference.normalise import NormalisedImage
from affseg.inference.own_model import NetworkPredictor, normalised_for
from affseg.network.backbones import SIDE, Backbone
from affseg.network.device_lock import exclusive
from affseg.network.model import Model
from affseg.network.transfer import weights_fingerprint
from affseg.settings import layout
from affseg.settings.schema import DataSettings
from affseg.store.image import Image

_BATCH = 16
#: In pixels: of a larger object, only the middle is seen.
_MAX_PICTURE_SIDE = 1024
#: A picture is this much wider than its object, and what lies around the object is this bright.
_MARGIN, _SURROUNDINGS = 1.25, 0.2


class EncoderMeans:
    """The mean, over each object's voxels, of every map of a model's encoder. It works tile by tile, without seams."""

    def __init__(self, model: Model) -> None:
        self.model = model
        with exclusive(model.device):
            self.fingerprint = weights_fingerprint(model.network.state_dict())

    def prepare(self, raw: Image) -> NormalisedImage:
        return normalised_for(self.model, raw)

    def extract(self, raw: NormalisedImage, objects: SampleObjects, on_progress: Callable[[float], None]) -> np.ndarray:
        predictor = NetworkPredictor(self.model, raw)
        # Of each tile, only the part that holds objects goes through the network.
        tiles: dict[Box, Box] = {}
        for box in objects.boxes:
            for cell in box.cells(predictor.tile):
                tiles[cell] = tiles.get(cell, box) | box
        sums = np.zeros((len(objects.ids), sum(layout.widths(self.model.settings.network))))
        counts = np.zeros((len(objects.ids), 1))
        for done, (cell, box) in enumerate(tiles.items(), 1):
            with exclusive(self.model.device):
                rows, tile_sums, tile_counts = self._pool(
                    predictor, objects, cell & box & objects.labels.box & raw.image.box
                )
            sums[rows] += tile_sums
            counts[rows, 0] += tile_counts
            on_progress(done / len(tiles))
        return sums / counts

    @torch.inference_mode()
    def _pool(
        self, predictor: NetworkPredictor, objects: SampleObjects, tile: Box
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the objects in `tile`, the sums of the maps over their voxels there, and their voxel counts."""
        owners = objects.rows_in(tile)
        context = predictor.context(tile)
        voxels = np.nonzero(owners >= 0)
        rows, owner = np.unique(owners[voxels], return_inverse=True)
        in_context = np.array(voxels) + np.subtract(tile.start, context.start)[:, None]
        sums = []
        for maps in self.model.network.encode(predictor.network_input(context, objects.sample)[0]):
            # For a 2D network on a volume, the planes are the batch.
            cells = maps.movedim(1, -1).reshape(-1, maps.shape[1]).cpu().numpy()
            shape = (len(maps), *maps.shape[2:])[-len(tile.shape) :]
            pooled = [along // (full // n) for along, full, n in zip(in_context, context.shape, shape, strict=True)]
            entries = np.ones(len(owner), np.float32), (owner, np.ravel_multi_index(pooled, shape))
            sums.append(sparse.coo_array(entries, shape=(len(rows), len(cells))).tocsr() @ cells)
        return rows, np.hstack(sums), np.bincount(owner, minlength=len(rows))


class PictureEmbeddings:
    """A pretrained network's embedding of a crop of each object; in a volume, of its middle plane."""

    def __init__(self, network: Backbone) -> None:
        self._network = network
        with exclusive(network.device):
            self.fingerprint = weights_fingerprint(network.network.state_dict())

    def prepare(self, raw: Image) -> NormalisedImage:
        return NormalisedImage(raw, DataSettings().percentiles)

    def extract(self, raw: NormalisedImage, objects: SampleObjects, on_progress: Callable[[float], None]) -> np.ndarray:
        count = len(objects.ids)
        features = []
        for first in range(0, count, _BATCH):
            rows = range(first, min(first + _BATCH, count))
            pictures = torch.cat([_picture(raw, objects, row) for row in rows])
            # Three channels are shown as colours. Any other number is shown one by one, in grey.
            colours = pictures if pictures.shape[1] == 3 else pictures.reshape(-1, 1, SIDE, SIDE).expand(-1, 3, -1, -1)
            features.append(self._network.embed(colours).reshape(len(rows), -1).numpy())
            on_progress(rows.stop / count)
        return np.vstack(features)


def _picture(raw: NormalisedImage, objects: SampleObjects, row: int) -> torch.Tensor:
    """(1, channels, SIDE, SIDE) in 0-1, with the object's surroundings dimmed so that neighbours do not count."""
    box = objects.boxes[row]
    side = min(round(_MARGIN * max(box.shape[-2:])) + 2, _MAX_PICTURE_SIDE)
    square = Box.around(box.centre, with_z((side, side), len(box.shape), z=1))
    part = square & raw.image.box
    picture = np.zeros((raw.image.channels, *square.shape), np.float32)
    picture[:, *part.within(square)] = raw.read(part, objects.sample)[0].clip(0, 1)
    is_near = ndimage.maximum_filter(objects.rows_in(square).reshape(side, side) == row, 3)
    dimmed = picture.reshape(1, -1, side, side) * np.where(is_near, 1, _SURROUNDINGS).astype(np.float32)
    return functional.interpolate(torch.from_numpy(dimmed), (SIDE, SIDE), mode="bilinear", antialias=True)
