"""A model: frozen weights with all that is needed to use them, and the safetensors file that holds it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from math import inf, isfinite
from pathlib import Path
from typing import Any

import torch
from pydantic import SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from affseg.errors import InputError
from affseg.geometry import NANOMETERS
from affseg.network import unet
from affseg.network.device_lock import exclusive
from affseg.network.devices import on_device
from affseg.network.exchange.package import Package, is_package
from affseg.network.outputs import OutputSpec, declare_outputs
from affseg.network.tensor_files import REMEDY, read_tensors, write_tensors
from affseg.ops.appearance import AppearanceRange
from affseg.ops.contrast import Contrast
from affseg.ops.dots import DEFAULT_THRESHOLD
from affseg.settings import layout
from affseg.settings.choices import Choices, apply, check_watershed_only
from affseg.settings.schema import SETTINGS_VERSION, PretrainingObjective, Settings
from affseg.store.image import MAX_NAME_LENGTH, Image
from affseg.store.limits import MAX_CHANNELS
from affseg.store.project import Project, is_project
from affseg.store.records import Record, damaged, parse_record
from affseg.text import counted

#: What `ModelInfo.started_from` begins with, if training began with the general model of any release.
GENERAL_PREFIX = "general-"

_MAX_CLASSES = 255
#: In voxels.
_MAX_SIGMA = 64
_ADDED_IN_FORMAT_2 = ("contrast", "appearance", "channel_names", "diameter", "image_diameter", "dots")
_TRAIN_AGAIN = "Train the project again, for a moment: that restores its model from the last checkpoint."


class DotInfo(Record):
    """How a model that has learned from dots turns its density into peaks."""

    #: The width of the bell that stands for a dot, in voxels along each axis of the training images.
    sigma: tuple[float, ...]
    #: The height that a peak must reach.
    threshold: float = DEFAULT_THRESHOLD
    #: Whether it has learned no labelled objects beside the dots.
    counts_only: bool = False


class ModelInfo(Record):
    """The metadata of a model file: all that it holds beside its weights."""

    format_version: int = 2
    settings_version: int = SETTINGS_VERSION
    settings: Settings
    channels: int
    #: The channels that were picked from the training image, if it had more.
    picked_channels: tuple[int, ...] | None = None
    voxel_size: tuple[float, ...]
    unit: str | None = None
    step: int = 0
    #: The names of the classes that it predicts for each voxel.
    classes: tuple[str, ...] = ()
    #: The objective, if it was trained on raw data alone.
    pretraining: PretrainingObjective | None = None
    #: The fingerprint of the weights that its training began with, unless those were random. See `GENERAL_PREFIX`.
    started_from: str | None = None
    #: For each channel, the background and noise of the scaled training pictures, and how those pictures look.
    contrast: tuple[Contrast, ...] | None = None
    appearance: tuple[AppearanceRange, ...] | None = None
    channel_names: tuple[str, ...] | None = None
    #: In pixels: that of a disc with the median training object's area in a plane.
    diameter: float | None = None
    #: Only of the general model, fitted to an image: its objects' diameter, which is resampled to `diameter`.
    image_diameter: float | None = None
    dots: DotInfo | None = None

    @model_serializer(mode="wrap")
    def _without_absent(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A model of format 1 is written and hashed as it always was, so that its results are found again."""
        fields = serialise(self)
        return {name: value for name, value in fields.items() if value is not None or name not in _ADDED_IN_FORMAT_2}

    @classmethod
    def of(cls, settings: Settings, raw: Image) -> ModelInfo:
        """The metadata of a network that is about to be trained on `raw`."""
        return cls(
            settings=settings,
            channels=raw.channels,
            picked_channels=raw.source.channels,
            voxel_size=raw.voxel_size,
            unit=raw.unit,
            channel_names=raw.channel_names,
        )

    def reads(self, raw: Image) -> bool:
        """Whether `raw` has the axes and channels of the images that it learned from."""
        return (raw.channels, len(raw.shape)) == (self.channels, len(self.voxel_size))

    @property
    def outputs(self) -> OutputSpec:
        return declare_outputs(
            self.settings,
            self.channels,
            self.classes,
            self.pretraining,
            counts=self.can_count,
            segments=not (self.dots and self.dots.counts_only),
        )

    @property
    def started_from_general(self) -> bool:
        return (self.started_from or "").startswith(GENERAL_PREFIX)

    @property
    def can_segment(self) -> bool:
        return self.outputs["affinities"].is_trained

    @property
    def can_count(self) -> bool:
        return self.dots is not None


class Model:
    """A trained network. Its weights never change, so any thread may use it."""

    def __init__(
        self, info: ModelInfo, weights: Mapping[str, Tensor], device: torch.device, chosen: frozenset[str] = frozenset()
    ) -> None:
        self.info, self.settings, self.device = info, info.settings, device
        #: The keys of the settings that the user has set for the images at hand.
        self.chosen = chosen
        network = unet.build(info.settings, info.channels, info.outputs)
        network.load_state_dict(weights, assign=True)
        with exclusive(device, next(network.parameters()).device):
            self.network = on_device(network, device, info.settings.ndim).eval().requires_grad_(False)

    def __repr__(self) -> str:
        channels = counted(self.info.channels, "channel")
        return f"<Model: {self.settings.ndim}D, {channels}, trained for {self.info.step} steps>"

    def adjusted(self, choices: Choices, device: torch.device | None = None) -> Model:
        """The same weights with other watershed settings, or on another device."""
        check_watershed_only(choices)
        info = self.info.model_copy(update={"settings": apply(self.settings, choices)})
        return Model(info, self.network.state_dict(), device or self.device, self.chosen.union(choices))

    def fitted_to(self, image: Image) -> Image:
        """`image` with the channels that the model was trained on. Refuses one that the model cannot read."""
        picked = self._channels_by_name(image) or self.info.picked_channels
        can_pick = picked and not image.source.channels and image.channels > max(picked)
        if can_pick and picked != tuple(range(image.channels)):
            image = Image(image.stored, image.source.model_copy(update={"channels": picked}))
        if len(image.shape) != self.settings.ndim and not self.settings.data.by_plane:
            remedy = "If an axis was misread, set the axes"
            if len(image.shape) == 3:
                remedy = "If its planes are separate pictures, set the axes to syx"
            raise InputError(
                f"The model is for {self.settings.ndim}D images, but {image.name} is {image.describe()}. "
                f"{remedy}; otherwise train a model on data like this."
            )
        if image.channels != self.info.channels:
            raise InputError(
                f"The model takes {counted(self.info.channels, 'channel')}, but {image.name} has {image.channels}. "
                "Choose the channels that it was trained on, or train a model on data like this."
            )
        return image

    def _channels_by_name(self, image: Image) -> tuple[int, ...] | None:
        """The index in `image` of each channel of the training data, if it names them all."""
        ours = [name.casefold() for name in self.info.channel_names or ()]
        theirs = [name.casefold() for name in image.stored_channel_names or ()]
        return tuple(map(theirs.index, ours)) if ours and all(theirs.count(name) == 1 for name in ours) else None

    def save(self, path: Path) -> None:
        with exclusive(self.device):
            write_tensors(path, self.network.state_dict(), self.info.model_dump(mode="json"))


def load_model(path: Path, device: torch.device, *, allow_pretrained: bool = False) -> Model:
    """Read the best model of a project folder, a model file, or one of our own bioimage.io packages.

    One that has only been pretrained cannot segment, and is refused unless `allow_pretrained`.
    """
    file = _model_file_of(path) if is_project(path) else path
    if is_package(file):
        with Package(file).own_model_file() as copy:
            model = _read_model(copy, device, file, REMEDY)
    elif file.is_file():
        model = _read_model(file, device, file, _TRAIN_AGAIN if _can_be_restored(file) else REMEDY)
    else:
        raise InputError(f"{path} is not a model. Choose a project folder, a .safetensors file or a bioimage.io zip.")
    if not (model.info.can_segment or model.info.can_count or allow_pretrained):
        raise InputError(
            f"{path} has only been pretrained ({model.info.pretraining}), so it cannot find objects yet. "
            "Train it on a few labelled objects first: in this project, or in another that starts from it (--from)."
        )
    return model


def _model_file_of(folder: Path) -> Path:
    project = Project(folder)
    file = project.model_path if project.model_path.exists() else project.pretrained_model()
    if not file:
        remedy = _TRAIN_AGAIN if _can_be_restored(project.model_path) else "Train it first."
        raise InputError(f"The project {folder} has no model yet. {remedy}")
    return file


def parse_info(metadata: Any, path: Path, remedy: str = REMEDY) -> ModelInfo:
    """Parse the metadata of the model file at `path`, and check that it is consistent and within the limits."""
    info = parse_record(metadata, path, ModelInfo, remedy)
    if problem := _invalid_field(info):
        raise damaged(path, problem, remedy)
    try:
        layout.check_network(info.settings, info.settings.ndim)
    except layout.InvalidNetwork as error:
        raise damaged(path, error.cause, remedy) from error
    return info


def check_weights(weights: Mapping[str, Tensor], info: ModelInfo, path: Path, remedy: str = REMEDY) -> None:
    """Refuse weights, read from `path`, unless they are those of the network that `info` describes.

    This takes no memory for that network, so a small file cannot pass itself off as a large one.
    """
    wanted = unet.build(info.settings, info.channels, info.outputs).state_dict()
    if _shapes_and_types(weights) != _shapes_and_types(wanted):
        raise damaged(path, "its weights do not fit the network that it describes", remedy)
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise damaged(path, "some of its weights are not finite numbers", remedy)


def _shapes_and_types(weights: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}


def _read_model(file: Path, device: torch.device, origin: Path, remedy: str) -> Model:
    """Errors name `origin`, of which `file` may be a temporary copy, and end with the sentence `remedy`."""
    weights, metadata = read_tensors(
        file, lambda metadata: parse_info(metadata, origin, remedy), origin=origin, remedy=remedy
    )
    info = parse_info(metadata, origin, remedy)
    check_weights(weights, info, origin, remedy)
    return Model(info, weights, device)


def _invalid_field(info: ModelInfo) -> str | None:
    ndim, by_plane, picked = info.settings.ndim, info.settings.data.by_plane, info.picked_channels
    dots = info.dots
    per_channel = (info.contrast, info.appearance, info.channel_names)
    is_valid = {
        "number of axes": ndim == 2 or (ndim == 3 and not by_plane),
        "number of channels": 1 <= info.channels <= MAX_CHANNELS,
        "choice of channels": not picked or (len(picked) == info.channels and min(picked) >= 0),
        "number of classes": len(info.classes) <= _MAX_CLASSES,
        "voxel size": len(info.voxel_size) in (ndim, ndim + by_plane) and all(0 < n < inf for n in info.voxel_size),
        "unit": info.unit is None or info.unit in NANOMETERS,
        "step": info.step >= 0,
        "account of the channels": all(each is None or len(each) == info.channels for each in per_channel),
        "name of a channel": all(len(name) <= MAX_NAME_LENGTH for name in info.channel_names or ()),
        "contrast": all(0 <= n <= 1 for contrast in info.contrast or () for n in contrast),
        "appearance": all(
            min(each.grain) > 0 and all(isfinite(n) for limits in each for n in limits)
            for each in info.appearance or ()
        ),
        "size of the dots": not dots
        or (len(dots.sigma) == len(info.voxel_size) and all(1 <= n <= _MAX_SIGMA for n in dots.sigma)),
        "threshold of peaks": not dots or 0 < dots.threshold <= 1,
        "diameter": all(size is None or 0 < size < inf for size in (info.diameter, info.image_diameter)),
    }
    return next((f"its {what} is impossible, or past the limit" for what in is_valid if not is_valid[what]), None)


def _can_be_restored(path: Path) -> bool:
    """Whether `path` is a project's own model file, and that project has a checkpoint."""
    with contextlib.suppress(InputError):
        if is_project(path.parent):
            project = Project(path.parent)
            return project.model_path == path.resolve() and any(project.checkpoints.glob("*.safetensors"))
    return False
