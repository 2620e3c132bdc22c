"""The built-in model `threshold`: Otsu's threshold and a distance watershed, for bright objects. Does not load torch.

It predicts affinities as a network does, so blocks, the merge-or-split slider and review work on it unchanged. The
threshold and the diameter are measured once for each sample, and all else depends only on what is near a voxel.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from affseg.geometry import Box, nearest_offsets
from affseg.inference.domain_shift import evenly_spaced
from affseg.inference.normalise import NormalisedImage
from affseg.inference.predictor import InputCache, LoadedModel, Prediction, Predictor
from affseg.network.outputs import WATERSHED_INPUTS, watershed_inputs
from affseg.ops import thresholding
from affseg.ops.background import Shading
from affseg.progress import Monitor
from affseg.settings.choices import Choices, apply, check_watershed_only
from affseg.settings.schema import DataSettings, Settings
from affseg.store.image import Image
from affseg.store.keys import key_of

if TYPE_CHECKING:
    import torch

#: Raised whenever the outputs would change, so that no job is resumed with a mixture.
_VERSION = 1
#: Specks are removed by the diameter of each picture, so this only has to take the crumbs of the watershed.
_MIN_SIZE = 4
#: The image is smoothed by at least one pixel, this share of the diameter, and enough to leave this much noise.
_SIGMA_SHARE = 0.05
_MAX_SMOOTHED_NOISE = 0.007
_MAX_NOISE_SIGMA = 3
#: Context in diameters, and at most in voxels: a neck is scored by the widths of the objects on both its sides.
_HALO_DIAMETERS = 2
_MAX_HALO = {2: (512, 512), 3: (32, 96, 96)}
#: A large image is measured on so many windows of this shape, around the probes that have the most contrast.
_WINDOWS = 4
_WINDOW = {2: (768, 768), 3: (32, 192, 192)}
_MAX_FITTED_VOXELS = 20_000
_MAX_POLARITY_CHECKS = 4

#: The grey values and the valid voxels of some boxes.
_Probes = dict[Box, tuple[np.ndarray, np.ndarray]]


class ThresholdModel(LoadedModel):
    """`choices` are watershed settings. `diameter` is in pixels; without one, it is measured in each picture."""

    skips_blank_blocks = True

    def __init__(self, choices: Choices | None = None, diameter: float | None = None) -> None:
        self._choices = choices or {}
        check_watershed_only(self._choices)
        self.diameter = diameter
        self.settings = apply(Settings(), {"segment.min_size": _MIN_SIZE} | self._choices)

    @property
    def identity(self) -> str:
        return key_of("threshold", _VERSION, self.diameter, self.settings.model_dump_json(include={"data", "segment"}))

    def adjusted(self, choices: Choices, device: torch.device | None = None) -> ThresholdModel:
        return ThresholdModel(self._choices | choices, self.diameter)

    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> ThresholdPredictor:
        cache = cache or InputCache()
        key = (image, self.diameter)
        raw = cache.normalised.get(key)
        if not isinstance(raw, CalibratedImage):
            raw = CalibratedImage(image, self.diameter)
            cache.normalised = {key: raw}
            cache.compared.clear()
        return ThresholdPredictor(raw, self.settings)


class Calibration(NamedTuple):
    """The measurements of one sample. Lengths are in pixels, and grey values are normalised."""

    illumination: Shading
    sigma: float
    background: float
    threshold: float
    diameter: float
    looks_dark: bool


class CalibratedImage(NormalisedImage):
    """A normalised image, with the `Calibration` of each sample. That is measured once, by the first thread to ask."""

    def __init__(self, image: Image, diameter: float | None) -> None:
        super().__init__(image, DataSettings().percentiles, [None] * image.channels)
        self.spacing = [size / image.voxel_size[-1] for size in image.voxel_size]
        # The filters grow with the diameter, so a mistyped one must not exceed the image.
        self._diameter = diameter and min(diameter, max(image.shape[-2:]))
        self._calibrations: dict[int, Calibration | None] = {}
        self._locks: dict[int, threading.Lock] = {}

    def calibration(self, sample: int) -> Calibration | None:
        """None for an empty field."""
        with self._locks.setdefault(sample, threading.Lock()):
            if sample not in self._calibrations:
                self._calibrations[sample] = self._calibrate(sample)
            return self._calibrations[sample]

    def read_flat(self, box: Box, sample: int, illumination: Shading) -> tuple[np.ndarray, np.ndarray]:
        """The grey values less the uneven `illumination`, so that the background is about 0; and the valid voxels."""
        grey, valid = self._read_grey(box, sample)
        return (grey - illumination.within(box.start, box.shape)) * valid, valid

    def smoothed(self, grey: np.ndarray, sigma: float) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(grey, np.divide(sigma, self.spacing))

    def _read_grey(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the channels that hold more than noise, and the mask of valid voxels: (*box.shape) each."""
        channels, valid = self.read(box, sample)
        return channels[self._used_channels(sample)].mean(0), valid

    def _used_channels(self, sample: int) -> list[int]:
        return [channel for channel, scale in enumerate(self.scales(sample)) if not scale.is_empty]

    def _calibrate(self, sample: int) -> Calibration | None:
        scales = [self.scales(sample)[channel] for channel in self._used_channels(sample)]
        if not scales:
            return None
        noise = math.hypot(*(scale.noise / scale.span for scale in scales)) / len(scales)
        probes = {box: self._read_grey(box, sample) for box in self.scaling_boxes(sample)}
        if not any(valid.any() for _, valid in probes.values()):
            return None
        illumination = self._fit_illumination(probes)
        windows = [self.read_flat(box, sample, illumination)[0] for box in self._windows(probes)]
        # A Gaussian divides white noise by at least 2 sigma sqrt(pi).
        noise_at_one_pixel = noise / (2 * math.sqrt(math.pi))
        min_sigma = min(max(noise_at_one_pixel / _MAX_SMOOTHED_NOISE, 1), _MAX_NOISE_SIGMA)

        def masks_at(sigma: float) -> tuple[list[np.ndarray], float, float]:
            greys = [self.smoothed(window, sigma) for window in windows]
            values = np.concatenate([grey.ravel() for grey in greys])
            background, threshold = thresholding.foreground_threshold(values, noise_at_one_pixel / sigma)
            return [grey > threshold for grey in greys], background, threshold

        diameter = self._diameter or thresholding.typical_diameter(masks_at(min_sigma)[0], self.spacing)
        if diameter is None:
            return None
        sigma = max(min_sigma, _SIGMA_SHARE * diameter)
        masks, background, threshold = masks_at(sigma)
        looks_dark = all(map(thresholding.is_background, masks))
        return Calibration(illumination, sigma, background, threshold, diameter, looks_dark)

    def _fit_illumination(self, probes: _Probes) -> Shading:
        """`NormalisedImage` removes only strong shading among sparse objects, and a global threshold needs more."""
        stride = math.ceil(sum(box.size for box in probes) / _MAX_FITTED_VOXELS) | 1
        points = []
        for box, (grey, valid) in probes.items():
            voxels = np.unravel_index(np.flatnonzero(valid)[::stride], box.shape)
            points.append([voxels[-2] + box.start[-2], voxels[-1] + box.start[-1], self.smoothed(grey, 1)[voxels]])
        y, x, values = np.hstack(points)
        return thresholding.fit_illumination(y, x, values, self.image.shape[-2:])

    def _windows(self, probes: _Probes) -> list[Box]:
        """The boxes that are measured: the whole sample, unless it is large."""
        whole = self.image.box
        if whole in probes:
            return [whole]
        richest = sorted(probes, key=lambda box: -probes[box][0].std())[:_WINDOWS]
        return [Box.around(box.centre, _WINDOW[len(whole.shape)]).moved_into(whole) & whole for box in richest]


class ThresholdPredictor(Predictor):
    def __init__(self, raw: CalibratedImage, settings: Settings) -> None:
        self._raw = raw
        self.image = raw.image
        self.settings = settings
        self.offsets = nearest_offsets(len(self.image.shape))
        self.outputs = watershed_inputs(self.offsets)

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        calibration = self._raw.calibration(sample)
        if calibration is None:
            nothing = np.zeros((self.outputs.channels, *box.shape), np.float32)
            return Prediction(box, self.offsets, self.outputs, nothing, np.ones(box.shape, bool))
        illumination, sigma, background, threshold, diameter, _ = calibration
        spacing = self._raw.spacing
        reach = np.ceil((_HALO_DIAMETERS * diameter + 4 * sigma) / np.array(spacing)).astype(int)
        context = box.grow(np.minimum(reach, _MAX_HALO[len(spacing)]).tolist()) & self.image.box
        grey, valid = self._raw.read_flat(context, sample, illumination)
        # 0 at the background, and 1 at the threshold.
        brightness = (self._raw.smoothed(grey, sigma) - background) / (threshold - background)
        affinities, foreground = thresholding.threshold_affinities(brightness * valid, diameter, spacing)
        inner = box.within(context)
        values = np.concatenate([affinities[:, *inner], foreground[None, *inner]])
        values *= valid[inner]
        return Prediction(box, self.offsets, self.outputs, values, valid[inner])

    def domain_shift(self, samples: Sequence[int]) -> list[str]:
        calibrations = map(self._raw.calibration, evenly_spaced(samples, _MAX_POLARITY_CHECKS))
        if not any(calibration and calibration.looks_dark for calibration in calibrations):
            return []
        return [
            f"The objects in {self.image.name} look darker than their background, and 'threshold' finds only bright "
            "ones. Invert the image, or train a model."
        ]
