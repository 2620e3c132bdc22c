"""Outlining one object from clicks or a box. Does not load torch until it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy

from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.predictor import LoadedModel
from affseg.ops.labels import box_around
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image


@dataclass(frozen=True)
class Prompt:
    """Clicks inside and outside one object, and a box around it, in voxels of the image."""

    inside: tuple[Shape, ...] = ()
    outside: tuple[Shape, ...] = ()
    box: Box | None = None


@dataclass(frozen=True)
class Outline:
    """One connected object: `mask` is bool, of `box.shape`."""

    box: Box
    mask: np.ndarray


class Outliner:
    def __init__(self, sam: Path | None = None, device: str | None = None) -> None:
        self.sam, self._device = sam, device

    def prepare(self, image: Image, sample: int, view: Box, diameter: float | None, monitor: Monitor) -> None:
        monitor.check()

    def outline(
        self,
        image: Image,
        sample: int,
        prompt: Prompt,
        model: LoadedModel | None = None,
        diameter: float | None = None,
        labelled: Callable[[Box], np.ndarray] | None = None,
        monitor: Monitor = NO_MONITOR,
    ) -> Outline:
        from affseg.inference.general import GeneralModel, load_general
        from affseg.inference.view import segment_box

        if not prompt.inside and not prompt.box:
            raise InputError("Click inside an object, or drag a box around it.")
        centre = prompt.inside[0] if prompt.inside else prompt.box.centre
        radius = max(prompt.box.shape) / 2 if prompt.box else (diameter or 26) / 2
        box = Box.of_voxel(centre).grow(round(3 * radius)) & image.box
        model = model or GeneralModel(load_general(), diameter=diameter)
        found = segment_box(model.get_predictor(image, monitor.quiet()), box, sample)
        objects = found.lut[found.fragments.array]
        seed = tuple(np.subtract(centre, box.start))
        grid = np.indices(box.shape)
        mask = objects == objects[seed]
        if not objects[seed]:
            mask = sum((axis - c) ** 2 for axis, c in zip(grid, seed, strict=True)) <= radius**2
        for point in prompt.outside:
            to_point = sum((axis + a - c) ** 2 for axis, a, c in zip(grid, box.start, point, strict=True))
            mask &= to_point > sum((axis - c) ** 2 for axis, c in zip(grid, seed, strict=True))
        if labelled:
            mask &= labelled(box) == 0
        if not mask[seed]:
            raise InputError("That place belongs to an object already. Click beside it, or erase it first.")
        pieces = scipy.ndimage.label(mask)[0]
        mask = pieces == pieces[seed]
        tight = box_around(mask, box)
        return Outline(tight, mask[tight.within(box)])
