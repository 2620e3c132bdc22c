"""The pretraining loop, with the network and the sampler that it chooses without any labels to go by."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from affseg.annotation.pair import Pair
from affseg.annotation.survey import SPOT, BlockKey, block_grid
from affseg.errors import InputError
from affseg.geometry import Box, Frame, with_z
from affseg.inference.own_model import NetworkPredictor
from affseg.network.model import Model, ModelInfo
from affseg.progress import Monitor
from affseg.settings.choices import Choices, apply
from affseg.settings.defaults import DataFacts, choose_settings, resume_settings
from affseg.settings.schema import Settings
from affseg.store.image import Image, ImageSpec, Labels, standard_shape, stored_like
from affseg.store.snapshots import OutputMaps, Place, Snapshot
from affseg.training.device_trial import step_times_for
from affseg.training.events import Budget
from affseg.training.loop import TrainingLoop
from affseg.training.places import nearest_labels, place_shape
from affseg.training.pretraining.tasks import found_noise, grainy_noise
from affseg.training.sampler import MEMORY_BUDGET, BlockCache, Sampler, Spots

_MAX_BLOCKS = 256
_SPOTS_PER_BLOCK = 256
#: Simulated objects, and the points of an image, are never few.
_MANY_OBJECTS = 10**6
#: The loss is noisy, so it is averaged over this many steps to see whether it still falls.
_VALIDATION_INTERVAL = 200


def can_resume(earlier: ModelInfo, raw: Image, choices: Choices) -> bool:
    """Whether an `earlier` pretraining was on images like `raw`, and of the kind that is chosen now."""
    return earlier.reads(raw) and apply(earlier.settings, choices).pretrain == earlier.settings.pretrain


def pretraining_network(
    raws: Sequence[Image], choices: Choices, resumed: ModelInfo | None, device: torch.device, budget: Budget
) -> ModelInfo:
    """A new network for `raws`, or the `resumed` one with new values for the settings that may still change."""
    facts = assumed_facts(raws, apply(resumed.settings if resumed else Settings(), choices))
    if resumed:
        settings = resume_settings(resumed.settings, facts, choices)
    else:
        # However short the pretraining, its network should suit the training that follows.
        settings = choose_settings(facts, choices, times=step_times_for(facts, choices, device, budget))
    info = ModelInfo.of(settings, raws[0]).model_copy(update={"pretraining": settings.pretrain.objective})
    for raw in raws:
        if not info.reads(raw):
            raise InputError(
                f"{raw.name} is {raw.describe()}, but {raws[0].name} is {raws[0].describe()}. "
                "Pretrain on images with the same dimensions and number of channels."
            )
    return info


def raw_sampler(raws: Sequence[Image], settings: Settings, monitor: Monitor) -> Sampler:
    """A sampler of a seeded choice of the images' blocks that fits in memory, without those that are blank or NaN."""
    cache = BlockCache(list(map(_unlabelled, raws)), settings.data.percentiles)
    rng = np.random.default_rng(0)
    grid = np.array(block_grid(len(raws[0].shape)))
    counts = [(raw.samples, *-(-np.array(raw.shape) // grid)) for raw in raws]
    ends = np.cumsum(np.prod(counts, axis=1))
    chosen = rng.choice(ends[-1], min(ends[-1], _MAX_BLOCKS), replace=False)
    rows = []
    bytes_left = MEMORY_BUDGET // 4
    for done, flat in enumerate(chosen, 1):
        number = int(np.searchsorted(ends, flat, "right"))
        sample, *position = np.unravel_index(ends[number] - 1 - flat, counts[number])
        box = Box.at(grid * position, grid) & raws[number].box
        raw, codes = cache.read(number, int(sample), box)
        spot = with_z((SPOT, SPOT), codes.ndim, 1)
        usable = np.argwhere(codes[..., ::SPOT, ::SPOT] >= 0) * spot + box.start
        if len(usable) and np.ptp(raw[:, codes >= 0], axis=1).any():
            rows += [(number, sample, *corner) for corner in rng.permutation(usable)[:_SPOTS_PER_BLOCK]]
        monitor.progress("Reading images", done, len(chosen))
        bytes_left -= 2 * raw.nbytes
        if bytes_left < 0 and rows:
            break
    if not rows:
        raise InputError(f"{raws[0].name} is blank or NaN wherever it was read. Choose an image that shows something.")
    return Sampler(cache, Spots(np.array(rows), np.arange(1.0, len(rows) + 1)))


def _unlabelled(raw: Image) -> Pair:
    """To the cache and the sampler, an image without labels is one that is all background."""
    zeros = np.broadcast_to(np.uint8(0), standard_shape(raw))
    return Pair(raw, Labels(stored_like(zeros, raw, raw.name), ImageSpec()))


def assumed_facts(raws: Sequence[Image], settings: Settings) -> DataFacts:
    """Without labels, objects are taken to be round and of the size that the user states."""
    first, options = raws[0], settings.pretrain
    size = options.diameter * first.voxel_size[-1] / np.array(first.voxel_size)
    return DataFacts(
        shape=max((raw.shape for raw in raws if len(raw.shape) == len(first.shape)), key=np.prod),
        voxel_size=first.voxel_size,
        calibrated=first.frame.calibrated,
        object_size=tuple(size.tolist()),
        small_object=int(np.prod(size / 3)),
        objects=_MANY_OBJECTS,
        objects_fill=options.objects == "filling",
        single_planes=False,
        median_object=float(np.prod(size) * np.pi / (2 * len(size))),
    )


class PretrainingLoop(TrainingLoop):
    """There are no labels to validate on, so the latest model is the one that is saved."""

    def _finish(self) -> Model:
        self._save()
        return self.trainer.freeze()

    def _next_validation_step(self) -> int:
        return self._validated_step + (self.trainer.settings.validation.interval or _VALIDATION_INTERVAL)

    def _validate(self) -> None:
        self._update_early_stopping(self._loss_metric())

    def _take_snapshots(self, model: Model, view: BlockKey | None) -> list[tuple[Snapshot, Frame]]:
        sampler, settings = self.trainer.sampler, model.settings
        shape = place_shape(settings, settings.pretrain.diameter, len(sampler.cache.grid))
        number, sample, box = nearest_labels(sampler, shape, view)
        image = sampler.cache.pairs[number].raw
        predictor = NetworkPredictor(model, sampler.cache.raws[number])
        context = predictor.context(box)
        tensors = _outputs(model, predictor.network_input(context, sample)[0])
        inner = box.within(context)
        arrays = {name: t[0].cpu().numpy().reshape(-1, *context.shape)[:, *inner] for name, t in tensors.items()}
        if "embedding" in arrays:
            arrays["embedding"] = _principal_colours(arrays["embedding"])
        raw = arrays.pop("raw")[None]
        outputs = {name: OutputMaps.numbered(name, values[None]) for name, values in arrays.items()}
        place = Place.of("learned", number, image, sample, box)
        return [
            (
                Snapshot(model.info.step, place, predictor.offsets, raw, None, outputs),
                image.frame.starting_at(box.start),
            )
        ]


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
