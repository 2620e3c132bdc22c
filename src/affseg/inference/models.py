"""Putting any model to work on an image, here or on the worker of a cluster."""

import contextlib
import functools
import getpass
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from affseg.blockwise.runner import Runner, ThreadRunner
from affseg.errors import InputError
from affseg.inference.normalise import NormalisedImage
from affseg.inference.resample import predictor_at_own_scale
from affseg.inference.source import AffinityModel, AffinitySource
from affseg.inference.stored import StoredOutputs, is_prediction
from affseg.network import unet
from affseg.network.device_lock import exclusive
from affseg.network.device_search import fault_of, find_device
from affseg.network.devices import take_cores
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.schema import Settings
from affseg.store.image import Image, channels_are_reordered
from affseg.store.locking import locked

AnyModel = Model | AffinityModel

#: At once, on one computer. Each takes up to about half a gigabyte.
_MAX_BLOCKS = 4

#: A worker keeps its card for as long as its process lives.
_held_cards = contextlib.ExitStack()


class OwnModel:
    """One of our models as a `AffinityModel`. Workers put it on `device`, or else on their default.

    `diameter` is that of the objects in the images that it is to segment, in pixels.
    """

    def __init__(self, model: Model, device: str | None = None, diameter: float | None = None) -> None:
        self.model, self._device, self.diameter = model, device, diameter

    @functools.cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(self.model.info.model_dump_json().encode() + self._weights)
        if self.diameter:
            digest.update(f"diameter {self.diameter}".encode())
        return digest.hexdigest()

    def source_for(self, image: Image, monitor: Monitor) -> AffinitySource:
        model = self.model
        if is_prediction(image) and image.channels != model.info.channels:
            return StoredOutputs(image, model.settings)
        return predictor_at_own_scale(model, normalised_for(model, image, monitor), monitor, self.diameter)

    def __reduce__(self) -> tuple[Any, ...]:
        info = self.model.info.model_dump_json()
        return _load_on_worker, (info, self._weights, self.model.chosen, self._device, self.diameter)

    @functools.cached_property
    def _weights(self) -> bytes:
        weights = self.model.network.state_dict()
        with exclusive(self.model.device):
            return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})


def normalised_for(model: Model, image: Image, monitor: Monitor = NO_MONITOR) -> NormalisedImage:
    """`image` as `model` reads it. Says so if the names of its channels are not where they were in training."""
    fitted, expected = model.fitted_to(image), model.info.channel_names
    if expected and (names := fitted.channel_names):
        if channels_are_reordered(names, expected):
            monitor.notice(
                f"The model learned on the channels {', '.join(expected)}, but is given {', '.join(names)} of "
                f"{image.name}. Choose the channels in the order of training."
            )
        elif fitted is not image and fitted.source.channels != model.info.picked_channels:
            monitor.notice(f"The channels {', '.join(names)} are taken by their names, in the order of training.")
    return NormalisedImage(fitted, model.settings.data.percentiles, model.info.contrast)


def applicable(model: AnyModel) -> AffinityModel:
    return OwnModel(model) if isinstance(model, Model) else model


def predictor_for(model: AnyModel, image: Image, monitor: Monitor) -> AffinitySource:
    return applicable(model).source_for(image, monitor)


def local_runner(blocks: int) -> Runner:
    """Threads that each take a block from raw to fragments, and share out among them the cores that torch may use.

    That keeps cores busier than one network on all of them, and puts reading, writing and the watershed beside it.
    """
    cores = torch.get_num_threads()
    count = max(min(cores, blocks, _MAX_BLOCKS), 1)
    return ThreadRunner(count, functools.partial(take_cores, -(-cores // count), cores))


@functools.lru_cache(maxsize=1)
def _load_on_worker(
    info: str, weights: bytes, chosen: frozenset[str], device: str | None, diameter: float | None
) -> OwnModel:
    model = Model(ModelInfo.model_validate_json(info), safetensors.torch.load(weights), worker_device(device), chosen)
    return OwnModel(model, diameter=diameter)


def worker_device(name: str | None) -> torch.device:
    """The device of that name; where no card is named, one that no other worker on this computer has taken."""
    if name in (None, "auto", "cuda") and torch.cuda.device_count() > 1 and torch.cuda.is_available():
        own = f"cuda:{_own_card()}"
        if name == "cuda" or not fault_of(own, _predict_once):
            name = own
    return find_device(name, _predict_once, NO_MONITOR)


def _predict_once(device: torch.device) -> None:
    """The trial of a worker's device. Workers never train."""
    network = unet.initialised(Settings(), channels=1).to(device).requires_grad_(False)
    if not network(torch.zeros(1, 1, 64, 64, device=device))[0].isfinite().all():
        raise ArithmeticError("a prediction on it gave NaN")


@functools.cache
def _own_card() -> int:
    for card in range(torch.cuda.device_count()):
        # A batch system numbers the cards anew for each job, so they are told apart by their serial numbers.
        name = f"affseg-{getpass.getuser()}-{torch.cuda.get_device_properties(card).uuid}.lock"
        with contextlib.suppress(InputError, OSError):
            _held_cards.enter_context(locked(Path(tempfile.gettempdir(), name), str))
            return card
    return os.getpid() % torch.cuda.device_count()
