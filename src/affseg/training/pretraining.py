"""A run of pretraining: where it draws its crops, what its snapshots show, and when it has levelled off."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from affseg.annotation.pair import Pair
from affseg.annotation.survey import SPOT, block_grid
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.predict import Predictor
from affseg.network.model import Model
from affseg.progress import Monitor
from affseg.settings.schema import Settings
from affseg.store.image import Image, ImageSpec, Labels, standard_shape, stored_like
from affseg.store.snapshots import Snapshot
from affseg.training.cache import MEMORY_BUDGET, BlockCache
from affseg.training.pretext_tasks import found_noise, grainy_noise
from affseg.training.run import Run
from affseg.training.sampler import Sampler, Spots
from affseg.training.snapshot import snapshot_place

_MAX_BLOCKS = 256
_SPOTS_PER_BLOCK = 256
#: The loss is noisy, so it is averaged over this many steps to see whether it still falls.
_JUDGED_EVERY = 200


def raw_sampler(raws: Sequence[Image], settings: Settings, monitor: Monitor) -> Sampler:
    """Draws from a seeded choice of the images' blocks that fits in memory, but not where they are blank or NaN."""
    cache, rng = BlockCache(list(map(_unlabelled, raws)), settings.data.percentiles), np.random.default_rng(0)
    grid = np.array(block_grid(len(raws[0].shape)))
    counts = [(raw.samples, *-(-np.array(raw.shape) // grid)) for raw in raws]
    ends = np.cumsum(np.prod(counts, axis=1))
    chosen, rows, room = rng.choice(ends[-1], min(ends[-1], _MAX_BLOCKS), replace=False), [], MEMORY_BUDGET // 4
    for done, flat in enumerate(chosen, 1):
        number = int(np.searchsorted(ends, flat, "right"))
        sample, *position = np.unravel_index(ends[number] - 1 - flat, counts[number])
        box = Box.at(grid * position, grid) & raws[number].box
        raw, codes = cache.read(number, int(sample), box)
        spot = (1, SPOT, SPOT)[-codes.ndim :]
        usable = np.argwhere(codes[..., ::SPOT, ::SPOT] >= 0) * spot + box.start
        if len(usable) and np.ptp(raw[:, codes >= 0], axis=1).any():
            rows += [(number, sample, *corner) for corner in rng.permutation(usable)[:_SPOTS_PER_BLOCK]]
        monitor.progress("Reading images", done, len(chosen))
        if (room := room - 2 * raw.nbytes) < 0 and rows:
            break
    if not rows:
        raise InputError(f"{raws[0].name} is blank or NaN wherever it was read. Choose an image that shows something.")
    return Sampler(cache, Spots(np.array(rows), np.arange(1.0, len(rows) + 1)))


class PretrainingRun(Run):
    """There is nothing to score on, so the latest model is the one that is kept."""

    def finish(self) -> Model:
        if self.trainer.settings.snapshots.interval:
            self.snapshot()
        self.save()
        return self.trainer.freeze()

    def _judging_due(self) -> int:
        return self._judged_step + (self.trainer.settings.validation.interval or _JUDGED_EVERY)

    def _judge(self) -> None:
        self._note_quality(self._quality_of_loss())

    def _take_snapshot(self, model: Model) -> Snapshot:
        number, sample, box = snapshot_place(self.trainer.sampler, model, self.focus)
        predictor = Predictor(model, self.trainer.sampler.cache.raws[number])
        context = predictor.context(box)
        tensors = _outputs(model, predictor.network_input(context, sample)[0])
        inner = box.within(context)
        arrays = {name: t[0].cpu().numpy().reshape(-1, *context.shape)[:, *inner] for name, t in tensors.items()}
        if "embedding" in arrays:
            arrays["embedding"] = _principal_colours(arrays["embedding"])
        return Snapshot(model.info.step, number, sample, box, predictor.offsets, arrays)


def _unlabelled(raw: Image) -> Pair:
    """To the cache and the sampler, an image without labels is one that is all background."""
    return Pair(raw, Labels(stored_like(np.broadcast_to(np.uint8(0), standard_shape(raw)), raw, raw.name), ImageSpec()))


def _outputs(model: Model, raw: Tensor) -> dict[str, Tensor]:
    network = model.network
    if model.info.pretraining == "contrastive":
        return {"raw": raw, "embedding": functional.normalize(network(raw, ["embedding"])["embedding"])}
    if model.info.pretraining == "denoising":
        noisy = raw + grainy_noise(np.random.default_rng(0), raw, level=0.2, grain=1)
        return {"raw": raw, "noisy": noisy, "denoised": noisy - found_noise(network, noisy)}
    return {"raw": raw, "affinities": network(raw, ["affinities"])["affinities"].sigmoid()}


def _principal_colours(embedding: np.ndarray) -> np.ndarray:
    """(3, *space) in 0-1: the three directions in which an embedding, (size, *space), varies most."""
    points = embedding.reshape(len(embedding), -1)
    points = points - points.mean(1, keepdims=True)
    directions = np.linalg.eigh(points @ points.T)[1][:, :-4:-1]
    # A direction's sign is arbitrary, and would make the colours flip from one snapshot to the next.
    colours = (directions * np.where(directions.sum(0) < 0, -1, 1)).T @ points
    scaled = 0.5 + colours / (4 * colours.std(1, keepdims=True) + 1e-9)
    return scaled.clip(0, 1).reshape(3, *embedding.shape[1:]).astype(np.float32)
