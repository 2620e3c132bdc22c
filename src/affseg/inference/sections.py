"""Planes of an image along any axis, and windows of them at the scale at which a network wants to see objects.

A plane's own axes are the image's two others, in their order. Lengths are in pixels along x, whatever the plane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from affseg.geometry import Box, Shape
from affseg.inference.normalise import NormalisedImage
from affseg.ops.labels import box_around
from affseg.ops.prompts import PlanePrompt
from affseg.ops.resampling import resampled

#: Where an object's extent is in doubt, a threshold a little below one half gives the best IoU.
_THRESHOLD = 0.45
_NEGLIGIBLE_LOGIT = -3


@dataclass(frozen=True)
class Window:
    """A `box` of a plane, which may reach beyond it, resampled to `shape`."""

    box: Box
    shape: Shape

    @property
    def zoom(self) -> np.ndarray:
        return np.divide(self.shape, self.box.shape)

    def prompt(self, prompt: PlanePrompt) -> PlanePrompt:
        """A prompt of the plane, in the window's pixels."""
        return prompt.transformed(self.box.start, self.zoom)


@dataclass(frozen=True)
class Section:
    """The plane at `index` along the axis `normal` of one sample. A 2D image is its own plane, with no normal.

    `labelled` gives the ids in a box of the image that belong to other objects.
    """

    raw: NormalisedImage
    sample: int
    normal: int | None = None
    index: int = 0
    labelled: Callable[[Box], np.ndarray] | None = None
    #: Along each of the plane's axes, the share of their true length at which a network is shown objects.
    squash: tuple[float, ...] = (1, 1)

    @cached_property
    def axes(self) -> list[int]:
        return [axis for axis in range(len(self.raw.image.shape)) if axis != self.normal]

    @cached_property
    def box(self) -> Box:
        return self.project(self.raw.image.box)

    @cached_property
    def spacing(self) -> np.ndarray:
        """The size of a pixel along the plane's axes, (2,)."""
        voxel_size = self.raw.image.voxel_size
        return np.take(voxel_size, self.axes) / voxel_size[-1] * self.squash

    def at(self, index: int, normal: int | None = None) -> Section:
        """Another plane of the volume: a parallel one, or one across the axis `normal`."""
        return replace(self, index=index, normal=self.normal if normal is None else normal)

    def project(self, box: Box) -> Box:
        """A box of the image, along the plane's axes."""
        return Box(*(tuple(corner[axis] for axis in self.axes) for corner in (box.start, box.stop)))

    def in_image(self, box: Box) -> Box:
        """A box of the plane, in voxels of the image."""
        if self.normal is None:
            return box
        return Box.at(np.insert(box.start, self.normal, self.index), np.insert(box.shape, self.normal, 1))

    def prompt(self, inside: Sequence[Shape], outside: Sequence[Shape], box: Box | None) -> PlanePrompt:
        """The clicks, in voxels of the image, that lie in the plane; and `box`, grown to hold those inside."""
        prompt = PlanePrompt(self._positions(inside), self._positions(outside))
        if box is None:
            return prompt
        flat = self.project(box)
        corners = np.concatenate([[flat.start, flat.stop], prompt.inside - 0.5, prompt.inside + 0.5])
        return replace(prompt, box=np.array([corners.min(0), corners.max(0)]))

    def diameter(self, pixels: float) -> float:
        """That of a disc of so many of the plane's pixels."""
        return 2 * math.sqrt(pixels * self.spacing.prod() / math.pi)

    def window(self, centre: ArrayLike, zoom: float, shape: Shape) -> Window:
        """A window of `shape` around a position, with square pixels, of which `zoom` span one pixel along x."""
        lengths = np.maximum(np.round(np.divide(shape, zoom * self.spacing)), 1)
        return Window(Box.at(np.round(centre - lengths / 2), lengths), shape)

    def read(self, window: Window) -> np.ndarray:
        """Normalised raw in three channels, float32 (3, *window.shape). Beyond the plane, its edge goes on."""
        inner = window.box & self.box
        raw = self.raw.read(self.in_image(inner), self.sample)[0].reshape(-1, *inner.shape)
        if len(raw) > 3:
            raw = raw.mean(0, keepdims=True)
        raw = resized(np.pad(raw, [(0, 0), *_margins(inner, window.box)], "edge"), window.shape)
        # As the general model takes them: grey three times, or two channels and their mean.
        return np.concatenate([raw, *[raw.mean(0, keepdims=True)] * (3 - len(raw))])

    def taken(self, box: Box) -> np.ndarray:
        """Bool (*box.shape): the pixels that lie in other objects, or beyond the plane."""
        inner = box & self.box
        is_taken = np.ones(box.shape, bool)
        if inner.size:
            ids = self.labelled(self.in_image(inner)).reshape(inner.shape) if self.labelled else 0
            is_taken[inner.within(box)] = ids != 0
        return is_taken

    def _positions(self, voxels: Sequence[Shape]) -> np.ndarray:
        within = [voxel for voxel in voxels if self.normal is None or voxel[self.normal] == self.index]
        return np.reshape(within, (-1, len(self.raw.image.shape)))[:, self.axes] + 0.5


@dataclass(frozen=True)
class Chances:
    """Each pixel's chance of lying in one object: float32 (*box.shape) in a `box` of a plane, and 0 beyond it."""

    box: Box
    values: np.ndarray

    @classmethod
    def of_logits(cls, logits: np.ndarray, box: Box) -> Chances:
        """From logits (y, x) on any grid that covers `box`. Only the part where they matter is resampled."""
        grid = Box.of_shape(logits.shape)
        likely = box_around(logits > min(_NEGLIGIBLE_LOGIT, logits.max() - 1), grid) or grid
        zoom = np.divide(box.shape, grid.shape)
        likely = likely.grow(1) & grid
        start, stop = np.floor(likely.start * zoom).astype(int), np.ceil(likely.stop * zoom).astype(int)
        part = Box.at(start, stop - start) & Box.of_shape(box.shape)
        ratios = tuple(1 / zoom)
        values = resampled(lambda needed: logits[None, *needed.slices], grid.shape, part, ratios)[0]
        return cls(part.shift(box.start), scipy.special.expit(values))

    @cached_property
    def mask(self) -> np.ndarray:
        return self.values > _THRESHOLD

    @cached_property
    def pixels(self) -> int:
        return int(np.count_nonzero(self.mask))

    @cached_property
    def bounds(self) -> Box | None:
        """The box around the `mask`; None if that is empty."""
        return box_around(self.mask, self.box)

    @property
    def expected_iou(self) -> float:
        """The IoU of the `mask` with the object, if the chances are right."""
        return float(self.values[self.mask].sum() / max(self.pixels + self.values[~self.mask].sum(), 1))

    def on(self, box: Box) -> np.ndarray:
        """The values in any other box of the plane."""
        values, shared = np.zeros(box.shape, np.float32), box & self.box
        if shared.size:
            values[shared.within(box)] = self.values[shared.within(self.box)]
        return values

    def mask_on(self, box: Box) -> np.ndarray:
        return self.on(box) > _THRESHOLD

    def only(self, kept: np.ndarray) -> Chances:
        """These chances, with 0 wherever `kept`, (*box.shape), is false."""
        return Chances(self.box, self.values * kept)

    def iou(self, other: Chances) -> float:
        shared = int(np.count_nonzero(self.mask & other.mask_on(self.box)))
        return shared / max(self.pixels + other.pixels - shared, 1)


def mean_of(chances: Sequence[Chances], weights: Sequence[float]) -> Chances:
    """The weighted mean, in a box that holds them all."""
    box = reduce(Box.__or__, (each.box for each in chances))
    values = np.zeros(box.shape, np.float32)
    for each, share in zip(chances, np.divide(weights, sum(weights)).tolist(), strict=True):
        values[each.box.within(box)] += share * each.values
    return Chances(box, values)


def resized(values: np.ndarray, shape: Shape) -> np.ndarray:
    """(..., y, x) as float32 (..., *shape). Interpolation is linear, and averages where it shrinks."""
    planes = torch.from_numpy(np.ascontiguousarray(values, np.float32)).reshape(1, -1, *values.shape[-2:])
    result = functional.interpolate(planes, shape, mode="bilinear", antialias=True)
    return result.reshape(*values.shape[:-2], *shape).numpy()


def _margins(inner: Box, outer: Box) -> list[tuple[int, int]]:
    return [(part.start, length - part.stop) for part, length in zip(inner.within(outer), outer.shape, strict=True)]
