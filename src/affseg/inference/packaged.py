"""Another program's affinity model, from a bioimage.io package, applied tile by tile."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from affseg.errors import InputError, is_out_of_memory
from affseg.geometry import Box, format_shape, with_z
from affseg.inference.affinity_format import (
    AffinityHints,
    ConvertingPredictor,
    describe_format,
    resolve_format,
    watershed_for,
)
from affseg.inference.normalise import measured_boxes
from affseg.inference.predictor import InputCache, LoadedModel
from affseg.network.device_lock import exclusive
from affseg.network.device_search import worker_device
from affseg.network.exchange.description import PackageDescription, read_description, read_test_output
from affseg.network.exchange.package import OWN_CONFIG, Package
from affseg.network.exchange.processing import Operation, ProcessingStep, operation_of
from affseg.network.exchange.runtimes import Runtime, load_runtime, reason_of
from affseg.network.exchange.tiling import AxisTiling, TileSpan
from affseg.progress import Monitor
from affseg.settings.choices import Choices, apply
from affseg.settings.schema import Settings
from affseg.store.image import Image, cropped
from affseg.store.keys import key_of
from affseg.text import counted

#: The size of an input, by the number of its spatial axes, where the package leaves a choice.
_PREFERRED = {2: (640, 640), 3: (40, 224, 224)}
_MAX_TILE_VALUES = 2**28


class PackagedModel(LoadedModel):
    """The network of a package. The user's `hints` about its output overrule the package's own."""

    def __init__(
        self,
        package: Package,
        hints: AffinityHints,
        choices: Choices,
        device: torch.device,
        *,
        trust: bool,
        for_workers: str | None,
    ) -> None:
        """`for_workers` names the device on the workers of a cluster, which this computer need not have."""
        self.package, self._trust, self._worker_device = package, trust, for_workers
        self.description = description = read_description(package)
        self.device = device
        #: Shared with its adjusted copies, so that the weights are read once for each device.
        self._runtimes: dict[torch.device, Runtime] = {}
        self.sides = _sides_of(package, description, self.runtime)
        stated, usual = _package_hints(package, description)
        example = read_test_output(package, description)
        samples = [] if example is None else [example]
        self.affinity_format = resolve_format(
            hints | stated,
            description.output_channels,
            samples,
            package.path.name,
            len(self.sides),
            default_polarity=usual,
        )
        self.settings = watershed_for(self.affinity_format, samples, choices)

    @property
    def identity(self) -> str:
        return key_of(self.runtime.digest, self.description, self.affinity_format, _key_text(self.settings))

    @property
    def runtime(self) -> Runtime:
        with exclusive(self.device):
            if self.device not in self._runtimes:
                self._runtimes[self.device] = load_runtime(self.package, self.device, trust=self._trust)
        return self._runtimes[self.device]

    def adjusted(self, choices: Choices, device: torch.device | None = None) -> PackagedModel:
        model = copy.copy(self)
        model.settings = apply(self.settings, choices)
        model.device = device or self.device
        return model

    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> ConvertingPredictor:
        wanted = self.description.input.channels
        ndim = max(len(self.sides), self.affinity_format.ndim)
        if len(image.shape) < ndim or image.channels != wanted:
            raise InputError(
                f"{self.package.path.name} is for {ndim}D images with {counted(wanted, 'channel')}, "
                f"but {image.name} is {image.describe()}. "
                "Choose its channels, set its axes if they were misread, or take another model."
            )
        monitor.notice(describe_format(f"The output of {self.package.path.name}", self.affinity_format, self.settings))
        return ConvertingPredictor(image, _TiledReader(self, image, monitor).read, self.affinity_format, self.settings)

    def __copy__(self) -> PackagedModel:
        return _restored(vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (vars(self) | {"device": None, "_runtimes": {}},)


def _restored(state: Mapping[str, Any]) -> PackagedModel:
    """Unpickle a model. On a worker of a cluster, the weights are read again from the package."""
    model = PackagedModel.__new__(PackagedModel)
    vars(model).update(state)
    if state["device"] is None:
        model.device = worker_device(state["_worker_device"])
    return model


def _package_hints(package: Package, description: PackageDescription) -> tuple[AffinityHints, str]:
    """The package's hints about its output, and the usual polarity of the program that states them that way."""
    hints = AffinityHints.from_metadata(package.config(OWN_CONFIG))
    foreign = AffinityHints.from_metadata(package.config("mws")) | AffinityHints.from_metadata(package.config())
    main, *others = description.outputs.values()
    if hints.channels or not foreign.offsets:
        return hints, "inside"
    # torch_em has one output, which is high at boundaries and starts with the foreground. napari-affinities, which
    # took over its way to state offsets, has gunpowder's polarity and an output for each thing.
    if others and len(foreign.channels) == main.channels:
        foreign = AffinityHints((*foreign.channels, "foreground"), foreign.polarity)
    elif len(foreign.offsets) + 1 == main.channels and foreign.channels == foreign.offsets:
        foreign = AffinityHints(("foreground", *foreign.channels), foreign.polarity)
    return foreign, "inside" if others or main.name.lower() == "affinities" else "boundary"


def _sides_of(package: Package, description: PackageDescription, runtime: Runtime) -> tuple[AxisTiling, ...]:
    fixed = {axis: size for axis, size in zip(description.input.axes, runtime.fixed_sizes, strict=False) if size}
    pairs = zip(description.input.space, description.sides, strict=True)
    try:
        sides = tuple(side.fixed_at(fixed[axis]) if axis in fixed else side for axis, side in pairs)
    except ValueError as error:
        raise InputError(f"The model {package.path} cannot be used: {error}. Choose another.") from error
    tile = list(map(AxisTiling.largest_size, sides, _PREFERRED[len(sides)]))
    if math.prod(tile) * max(description.input.channels, description.output_channels) > _MAX_TILE_VALUES:
        raise InputError(f"{package.path} needs tiles of {format_shape(tile)}, which is too large. Choose another.")
    return sides


class _TiledReader:
    """The package's own output on one image. A 2D network takes the planes of a volume one by one."""

    def __init__(self, model: PackagedModel, image: Image, monitor: Monitor) -> None:
        self._model, self._image, self._monitor = model, image, monitor
        self._runtime = model.runtime
        description, ndim = model.description, len(image.shape)
        self._sides = with_z(model.sides, ndim, AxisTiling(1, 0))
        self._preferred = with_z(_PREFERRED[len(model.sides)], ndim, 1)
        self._postprocess = {index: operation_of(tensor.steps) for index, tensor in description.outputs.items()}
        self._is_flat = len(model.sides) < ndim
        steps = description.input.steps
        self._scales_planes = ndim == 3 and any(map(self._is_per_plane, steps))
        self._preprocess = functools.lru_cache(maxsize=4096)(self._preprocessing)
        self._voxels = functools.lru_cache(maxsize=2)(self._sample)

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        values = np.empty((self._model.description.output_channels, *box.shape), np.float32)
        valid = np.empty(box.shape, bool)
        wanted = map(range, box.start, box.stop)
        for spans in itertools.product(*map(AxisTiling.spans, self._sides, wanted, self._image.shape, self._preferred)):
            self._monitor.check()
            input_box = _box_of([span.input for span in spans])
            reliable = _box_of([span.output for span in spans])
            raw, is_number = self._input(spans, sample)
            output_box = input_box.grow([-side.shrink for side in self._sides])
            values[:, *reliable.within(box)] = self._run(raw, output_box)[:, *reliable.within(output_box)]
            valid[reliable.within(box)] = is_number[reliable.within(input_box)]
        return values, valid

    def _input(self, spans: tuple[TileSpan, ...], sample: int) -> tuple[np.ndarray, np.ndarray]:
        """Preprocessed (channels, *space), mirrored beyond the image's faces; and the voxels that hold numbers."""
        picks = [_mirrored(span.input, n) for span, n in zip(spans, self._image.shape, strict=True)]
        box = _box_of([range(pick.min(), pick.max() + 1) for pick in picks])
        stored = self._image.read(box, sample).astype(np.float32)
        with np.errstate(all="ignore"):
            if self._scales_planes:
                planes = enumerate(stored.swapaxes(0, 1), box.start[0])
                raw = np.stack([self._preprocess(sample, z)(plane) for z, plane in planes], axis=1)
            else:
                raw = self._preprocess(sample, None)(stored)
        index = np.ix_(*(pick - start for pick, start in zip(picks, box.start, strict=True)))
        return np.nan_to_num(raw, posinf=0, neginf=0)[:, *index], np.asarray(np.isfinite(stored).all(0))[index]

    def _run(self, raw: np.ndarray, output_box: Box) -> np.ndarray:
        description, path = self._model.description, self._model.package.path
        try:
            with exclusive(self._model.device):
                results = self._runtime.run(description.input.from_standard(raw[:, 0] if self._is_flat else raw))
            parts = [self._postprocess[n](tensor.to_standard(results[n])) for n, tensor in description.outputs.items()]
            values = np.concatenate(parts)[:, None] if self._is_flat else np.concatenate(parts)
            if values.shape != (description.output_channels, *output_box.shape):
                raise ValueError(f"it gave {format_shape(values.shape)}, which is not what it describes")
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            raise InputError(
                f"{path} failed on a tile of {format_shape(raw.shape[1:])} ({reason_of(error)}). Choose another model."
            ) from error
        return values

    def _is_per_plane(self, step: ProcessingStep) -> bool:
        return step.needs_statistics and (self._is_flat or "z" not in step.axes)

    def _preprocessing(self, sample: int, plane: int | None) -> Operation:
        def sample_for(step: ProcessingStep) -> np.ndarray:
            return self._voxels(sample, plane if self._is_per_plane(step) else None)

        return operation_of(self._model.description.input.steps, sample_for)

    def _sample(self, sample: int, plane: int | None) -> np.ndarray:
        """(channels, n) finite voxels that stand for a whole sample, or for a whole plane of it, and not for a tile."""
        image = self._image
        if plane is not None:
            image = cropped(image, Box((plane, 0, 0), (plane + 1, *image.shape[1:])))
        parts = [image.read(box, sample).reshape(image.channels, -1) for box in measured_boxes(image)]
        voxels = np.concatenate(parts, axis=1).astype(np.float32)
        is_number = np.isfinite(voxels).all(0)
        return voxels[:, is_number] if is_number.any() else np.zeros((image.channels, 1), np.float32)


def _box_of(ranges: list[range]) -> Box:
    return Box(tuple(along.start for along in ranges), tuple(along.stop for along in ranges))


def _mirrored(voxels: range, length: int) -> np.ndarray:
    """The indices along an axis of that `length`, for `voxels` that may pass its ends."""
    before, after = max(-voxels.start, 0), max(voxels.stop - length, 0)
    return np.pad(np.arange(length), (before, after), "symmetric")[voxels.start + before : voxels.stop + before]


def _key_text(settings: Settings) -> str:
    """The settings as the keys of stored jobs spell them."""
    sections = []
    for name, values in settings.model_dump().items():
        fields = ", ".join(f"{key}={value!r}" for key, value in values.items())
        sections.append(f"{name}={name.removesuffix('s').title()}Settings({fields})")
    return f"Settings({', '.join(sections)})"
