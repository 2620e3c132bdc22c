"""Outlining one object from clicks or a box: the interface. Does not load torch until it is used."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.predictor import LoadedModel
from affseg.ops.connecting import one_object
from affseg.ops.labels import box_around
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image

if TYPE_CHECKING:
    from affseg.inference.outline_plane import PlaneOutliner

Labelled = Callable[[Box], np.ndarray]
_TAKEN = "That place belongs to an object already. Erase it first, or click beside it."


class NoRoomError(InputError):
    """Labelled objects, or the clicks outside, leave no voxel for the object."""


@dataclass(frozen=True)
class Prompt:
    """Clicks inside and outside one object, and a box around it, in voxels of the image.

    In a volume the box is usually one plane thick, along any axis. A thicker one also limits the object's planes.
    """

    inside: tuple[Shape, ...] = ()
    outside: tuple[Shape, ...] = ()
    box: Box | None = None

    @property
    def place(self) -> Box:
        """The box, or else the voxel of the first click."""
        return self.box or Box.of_voxel(self.inside[0])


@dataclass(frozen=True)
class Outline:
    """One connected object. `mask` is bool (*box.shape), and touches every face of the box."""

    box: Box
    mask: np.ndarray

    def holds(self, voxel: Shape) -> bool:
        return self.box.contains(voxel) and bool(self.mask[Box.of_voxel(voxel).within(self.box)].item())


class Outliner:
    """Outlines objects with our own network, and with SAM too if `sam` is the folder of its weights.

    SAM helps only where `prepare` has been, which takes seconds. That may run in one thread while `outline`, which
    never waits for it, runs in another.
    """

    def __init__(self, sam: Path | None = None, device: str | None = None) -> None:
        self.sam, self._device = sam, device
        self._planes: PlaneOutliner | None = None
        self._loading = threading.Lock()

    def load_sam(self, monitor: Monitor = NO_MONITOR) -> bool:
        """Load SAM now, if there is one, and tell whether it is in use. If it cannot be loaded, a notice says why."""
        return self._loaded().load_sam(monitor)

    def prepare(
        self, image: Image, sample: int, view: Box, diameter: float | None, monitor: Monitor = NO_MONITOR
    ) -> None:
        """Load the networks, and let SAM embed `view`. In a volume, that is the view's middle plane."""
        planes = self._loaded()
        if (view := view & image.box).size:
            normal = _normal_of(view)
            section = planes.section(image, sample, normal, view.centre[normal or 0])
            planes.prepare(section, section.project(view), diameter, monitor)

    def outline(
        self,
        image: Image,
        sample: int,
        prompt: Prompt,
        model: LoadedModel | None = None,
        diameter: float | None = None,
        labelled: Labelled | None = None,
        monitor: Monitor = NO_MONITOR,
    ) -> Outline:
        """The object that `prompt` means, through all its planes. Raises InputError if there is no room for one.

        `model` is the one in use, whose objects count where they agree with the prompt. `diameter` is that of a
        typical object, in pixels. `labelled` gives the ids in a box of the image, whose voxels are left out.
        """
        from affseg.inference.outline_volume import follow

        planes = self._loaded()
        prompt = _within(image, prompt, labelled)
        normal = _normal_of(prompt.box or _box_of(prompt.inside + prompt.outside))
        is_flat = prompt.box is not None and normal is not None and prompt.box.shape[normal] == 1
        limits = image.box if is_flat or not prompt.box else prompt.box
        parts: list[Outline] = []

        def outline_from(index: int, box: Box | None) -> None:
            section = planes.section(image, sample, normal, index, labelled)
            first = planes.outline(
                section, section.prompt(prompt.inside, prompt.outside, box), model, diameter, monitor
            )
            found = {index: first}
            if normal is not None and first.pixels:
                found = follow(
                    planes.network, section, first, range(limits.start[normal], limits.stop[normal]), monitor
                )
            for at, chances in found.items():
                if chances.bounds:
                    place = section.at(at).in_image(chances.bounds)
                    parts.append(Outline(place, chances.mask_on(chances.bounds).reshape(place.shape)))

        outline_from(prompt.place.centre[normal or 0], prompt.box)
        for voxel in prompt.inside:
            # A further click may lie in a plane that the object was not followed to.
            if normal is not None and not any(part.box.start[normal] == voxel[normal] for part in parts):
                outline_from(voxel[normal], None)
        return _joined(image, parts, prompt, labelled)

    def _loaded(self) -> PlaneOutliner:
        from affseg.inference.outline_plane import PlaneOutliner

        with self._loading:
            self._planes = self._planes or PlaneOutliner(self.sam, self._device)
            return self._planes


def _box_of(voxels: tuple[Shape, ...]) -> Box:
    return functools.reduce(Box.__or__, map(Box.of_voxel, voxels))


def _normal_of(box: Box) -> int | None:
    """The axis across the plane in which a box lies, which is z if that is open. None in 2D."""
    if len(box.shape) == 2:
        return None
    return box.shape.index(1) if 1 in box.shape else 0


def _within(image: Image, prompt: Prompt, labelled: Labelled | None) -> Prompt:
    """`prompt` without what lies beyond `image` or in labelled objects. Refuses one of which too little is left."""
    box = prompt.box and prompt.box & image.box
    inside, outside = (tuple(filter(image.box.contains, clicks)) for clicks in (prompt.inside, prompt.outside))
    inside = tuple(voxel for voxel in inside if voxel not in outside)
    if not (box.size if box else inside):
        raise InputError(f"Click inside an object of {image.name}, or drag a box around one.")
    free = tuple(voxel for voxel in inside if not (labelled and labelled(Box.of_voxel(voxel)).any()))
    if not free and not box:
        raise NoRoomError(_TAKEN)
    return Prompt(free, outside, box)


def _joined(image: Image, parts: list[Outline], prompt: Prompt, labelled: Labelled | None) -> Outline:
    """One connected object from the sections that were found, which obeys the prompt's clicks."""
    boxes = [part.box for part in parts] + [Box.of_voxel(voxel) for voxel in prompt.inside]
    if not boxes:
        raise NoRoomError(_TAKEN)
    box = functools.reduce(Box.__or__, boxes).grow(1) & image.box
    mask = np.zeros(box.shape, bool)
    for part in parts:
        mask[part.box.within(box)] |= part.mask
    free = labelled(box) == 0 if labelled else np.ones(box.shape, bool)
    inside, outside = (
        [tuple(np.subtract(voxel, box.start).tolist()) for voxel in clicks if box.contains(voxel)]
        for clicks in (prompt.inside, prompt.outside)
    )
    mask = one_object(mask, inside, outside, free, image.voxel_size)
    if not (bounds := box_around(mask, box)):
        raise NoRoomError("No room for an object is left between the clicks outside it. Start again.")
    return Outline(bounds, mask[bounds.within(box)])
