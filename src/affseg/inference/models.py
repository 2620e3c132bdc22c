"""One of our models as an `AffinityModel`, here or on the worker of a cluster."""

from __future__ import annotations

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

from affseg.errors import InputError
from affseg.inference.network_predictor import predictor_at_own_scale
from affseg.inference.normalise import NormalisedImage
from affseg.inference.predictor import AffinityModel, InputCache, LoadedModel, Predictor, StoredPredictor, is_prediction
from affseg.network import unet
from affseg.network.device_lock import exclusive
from affseg.network.device_search import device_problem, find_device
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.choices import Choices
from affseg.settings.schema import Settings
from affseg.store.image import Image, channels_are_reordered
from affseg.store.locking import locked

AnyModel = Model | AffinityModel

#: A worker keeps its card for as long as its process lives.
_held_cards = contextlib.ExitStack()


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


def worker_device(name: str | None) -> torch.device:
    """The device of that name; where no card is named, one that no other worker on this computer has taken."""
    if name in (None, "auto", "cuda") and torch.cuda.device_count() > 1 and torch.cuda.is_available():
        own = f"cuda:{_own_card()}"
        if name == "cuda" or not device_problem(own, _predict_once):
            name = own
    return find_device(name, _predict_once, NO_MONITOR)


def _predict_once(device: torch.device) -> None:
    """The trial of a worker's device. Workers never train."""
    network = unet.initialised(Settings(), channels=1).to(device).requires_grad_(False)
    if not network(torch.zeros(1, 1, 64, 64, device=device), ["affinities"])["affinities"].isfinite().all():
        raise ArithmeticError("a prediction on it gave NaN")


@functools.cache
def _own_card() -> int:
    for card in range(torch.cuda.device_count()):
        # A batch system numbers the cards anew for each job, so they are distinguished by their serial numbers.
        name = f"affseg-{getpass.getuser()}-{torch.cuda.get_device_properties(card).uuid}.lock"
        with contextlib.suppress(InputError, OSError):
            _held_cards.enter_context(locked(Path(tempfile.gettempdir(), name), str))
            return card
    return os.getpid() % torch.cuda.device_count()
