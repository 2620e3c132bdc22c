"""The first guess: a model that needs no training, which outlines an image until the project has one of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from psygnal import Signal

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.precomputed import PrecomputedLabels
from affseg.inference.predictor import LoadedModel
from affseg.inference.result import Segmentation
from affseg.pipelines.datatypes import View
from affseg.pipelines.models import ModelWord, open_model
from affseg.progress import Monitor
from affseg.session.jobs import Job, JobQueue
from affseg.session.settings import UserSettings
from affseg.store.image import Image, Labels

#: A built-in model, labels that another program has made, or None for no guess.
Method = ModelWord | Labels | None

#: In pixels. An example is measured within a square of this side.
_EXAMPLE_SIDE = 640


@dataclass(frozen=True)
class FirstGuess:
    #: For the image that the user works on.
    fitted: LoadedModel
    #: Without a diameter it finds one in each image. None for labels, which are of one image only.
    for_any_image: LoadedModel | None

    @property
    def diameter(self) -> float | None:
        """The size of objects in pixels that the general model has found or was given."""
        return self.fitted.own_model.info.image_diameter if self.fitted.own_model else None


class FirstGuessController:
    method_changed = Signal()

    def __init__(self, jobs: JobQueue, settings: UserSettings) -> None:
        self._settings = settings
        self._image: Image | None = None
        self._image_of_method: Image | None = None
        self.method: Method = None
        #: The size of objects in pixels as the user gave it, or None to find it in each image.
        self.diameter: float | None = None
        #: None while there is no method or no image, or the model is being fitted to that.
        self.guess: FirstGuess | None = None
        self.job: Job[FirstGuess] = Job(jobs, "first-guess", self._take, needs_torch=True)

    def set_method(self, method: Method) -> None:
        self.method = method
        self._image_of_method = self._image
        self.method_changed.emit()
        self._fit()

    def set_diameter(self, diameter: float | None) -> None:
        if diameter != self.diameter:
            self.diameter = diameter
            self._fit()

    def set_image(self, image: Image | None) -> None:
        """The image to guess on, or None while no guess is needed. Labels hold for their own image only."""
        if image is self._image:
            return
        self._image = image
        is_another = image and not (self._image_of_method and image.is_same_image(self._image_of_method))
        if is_another and isinstance(self.method, Labels):
            self.set_method(ModelWord.GENERAL)
        else:
            self._fit()

    def _fit(self) -> None:
        self.guess = None
        self.job.discard()
        if self.method and self._image:
            self.job.start(partial(_first_guess, self.method, self._image, self.diameter, self._settings.device))

    def _take(self, guess: FirstGuess) -> None:
        self.guess = guess


def example_diameter(point: View, pairs: Sequence[Pair], outlines: Segmentation | None) -> float:
    """The diameter in pixels of the object at `point` in its plane: one that is labelled, or else an outlined one."""
    voxel = point.box.start
    plane = Box.around(voxel, [*point.box.shape[:-2], _EXAMPLE_SIDE, _EXAMPLE_SIDE])
    candidates = [
        (plane, pair.read_codes(plane, point.sample)) for pair in pairs if pair.raw.is_same_image(point.image)
    ]
    if outlines and outlines.image.is_same_image(point.image) and outlines.box.contains(voxel):
        part = plane & outlines.box
        candidates.append((part, outlines.lut[outlines.fragments.array[part.within(outlines.box)]]))
    for box, ids in candidates:
        if (label := ids[point.box.within(box)].item()) > 0:
            return 2 * math.sqrt(np.count_nonzero(ids == label) / math.pi)
    raise InputError("No object is painted or outlined here. Drag across a typical object, from edge to edge.")


def _first_guess(
    method: ModelWord | Labels, image: Image, diameter: float | None, device: str | None, monitor: Monitor
) -> FirstGuess:
    if isinstance(method, Labels):
        return FirstGuess(PrecomputedLabels(method), None)
    model = cast(LoadedModel, open_model(method, device=device, diameter=diameter))
    return FirstGuess(model.for_image(image, None, monitor.quiet()), model)
