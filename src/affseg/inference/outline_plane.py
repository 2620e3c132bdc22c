"""One object's outline in a plane: that of our own network, blended with SAM's and the model's where they agree."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy
from cachetools import LRUCache, cached

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.general import GeneralModel, load_general
from affseg.inference.outline_network import OutlineNetwork
from affseg.inference.predictor import InputCache, LoadedModel
from affseg.inference.sam_tiles import SamTiles
from affseg.inference.sections import Chances, Section, mean_of
from affseg.inference.view import segment_box
from affseg.network.device_search import worker_device
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.network.sam import Sam
from affseg.ops.connecting import inscribed_ellipse, largest_piece
from affseg.ops.prompts import PlanePrompt
from affseg.progress import Monitor
from affseg.store.image import Image

#: Beside 1 for our network: the weights of each of SAM's masks and of the model's object, where they agree with it.
_SAM_WEIGHT, _MODEL_WEIGHT = 0.4, 0.6
#: Clicks alone leave an object's extent in doubt, and then a generous outline overlaps it best. Chances are raised so.
_CLICK_GENEROSITY = 1.3
#: In pixels: the disc that a click gives where nothing is seen and no size is known.
_BLIND_DIAMETER = 9
_MAX_IMAGES = 4


class PlaneOutliner:
    """The loaded networks, and what they have measured of the last few images."""

    def __init__(self, sam: Path | None, device: str | None) -> None:
        self._device = worker_device(device)
        self.network = OutlineNetwork(self._device)
        self._sam_to_load, self._loading_sam = sam, threading.Lock()
        self._tiles: SamTiles | None = None
        self._normalised = cached(LRUCache(_MAX_IMAGES), lock=threading.Lock())(self.network.normalised)
        self._found_diameter = cached(LRUCache(_MAX_IMAGES), lock=threading.Lock())(self._find_diameter)
        self._model_inputs = InputCache()

    def load_sam(self, monitor: Monitor) -> bool:
        """Load SAM, unless that has been tried, and tell whether it is in use."""
        with self._loading_sam:
            folder, self._sam_to_load = self._sam_to_load, None
            if folder:
                try:
                    self._tiles = SamTiles(Sam(folder, self._device))
                except InputError as error:
                    monitor.notice(f"{error} Until then, objects are outlined without it.")
        return self._tiles is not None

    def section(
        self,
        image: Image,
        sample: int,
        normal: int | None,
        index: int,
        labelled: Callable[[Box], np.ndarray] | None = None,
    ) -> Section:
        return Section(self._normalised(image), sample, normal, index, labelled)

    def prepare(self, section: Section, view: Box, diameter: float | None, monitor: Monitor) -> None:
        section.raw.scales(section.sample)
        self.load_sam(monitor)
        if self._tiles:
            diameter = diameter or self._found_diameter(section.raw.image, section.sample)
            self._tiles.prepare(section, view, diameter, monitor)

    def outline(
        self, section: Section, prompt: PlanePrompt, model: LoadedModel | None, diameter: float | None, monitor: Monitor
    ) -> Chances:
        """The object's section, which stays within the prompt's box. It is empty only where all is taken."""
        own = _confined(self.network.outline(section, prompt, diameter), section, prompt)
        if not own.pixels:
            return _confined(_ellipse(section, prompt, diameter), section, prompt)
        monitor.check()
        opinions = [(own, 1.0), *self._of_sam(section, prompt, own)]
        monitor.check()
        if model:
            opinions += self._of_model(model, section, own, monitor)
        blend = mean_of(*zip(*opinions, strict=True))
        if prompt.box is None and not len(prompt.outside):
            blend = Chances(blend.box, np.minimum(_CLICK_GENEROSITY * blend.values, 1))
        blend = _confined(blend, section, prompt)
        return blend if blend.pixels else own

    def _of_sam(self, section: Section, prompt: PlanePrompt, own: Chances) -> list[tuple[Chances, float]]:
        """SAM's masks with their weights. It cannot tell a part from the whole, but our `own` outline can."""
        candidates = self._tiles.candidates(section, prompt, own) if self._tiles else []
        return [(chances, _SAM_WEIGHT * rating * own.iou(chances)) for chances, rating in candidates]

    def _of_model(
        self, model: LoadedModel, section: Section, own: Chances, monitor: Monitor
    ) -> list[tuple[Chances, float]]:
        """The model's object that overlaps our `own` outline most, with its weight."""
        # From the side, a network would have to predict every plane.
        if section.normal or not own.bounds:
            return []
        box = own.bounds.grow(round(section.diameter(own.pixels) / 2) + 1) & section.box
        # A model that cannot read this image has no opinion.
        with contextlib.suppress(InputError):
            predictor = model.get_predictor(section.raw.image, monitor.quiet(), self._model_inputs)
            found = segment_box(predictor, section.in_image(box), section.sample, WATERSHED_INPUTS)
            objects = found.lut[found.fragments.array].reshape(box.shape)
            if (overlapping := objects[own.mask_on(box) & (objects > 0)]).size:
                mask = objects == np.bincount(overlapping.astype(np.int64)).argmax()
                chances = Chances(box, scipy.ndimage.gaussian_filter(mask, 1, output=np.float32))
                return [(chances, _MODEL_WEIGHT * own.iou(chances))]
        return []

    def _find_diameter(self, image: Image, sample: int) -> float:
        fitted = GeneralModel(load_general().adjusted({}, self._device)).for_image(image, sample)
        assert fitted.model.info.image_diameter
        return fitted.model.info.image_diameter


def _confined(chances: Chances, section: Section, prompt: PlanePrompt) -> Chances:
    """`chances` without what is taken or beyond the prompt's box, nor, where one piece is meant, the other pieces."""
    if prompt.box is not None:
        box = Box(*map(tuple, prompt.box.astype(int).tolist()))
        chances = Chances(box, chances.on(box))
    chances = chances.only(~section.taken(chances.box))
    if len(prompt.inside) > 1:
        return chances
    clicked = np.zeros(chances.box.shape, bool)
    for voxel in filter(chances.box.contains, prompt.inside.astype(int)):
        clicked[Box.of_voxel(voxel).within(chances.box)] = True
    piece = largest_piece(chances.mask, clicked if (chances.mask & clicked).any() else None)
    return chances.only(piece | ~chances.mask)


def _ellipse(section: Section, prompt: PlanePrompt, diameter: float | None) -> Chances:
    """The guess where nothing is seen: the ellipse in the prompt's box, or a disc around its click."""
    if prompt.box is None:
        box = Box.around(
            prompt.inside[0], np.ceil((diameter or _BLIND_DIAMETER) / section.spacing).astype(int).tolist()
        )
    else:
        box = Box(*map(tuple, prompt.box.astype(int).tolist()))
    return Chances(box, inscribed_ellipse(box.shape).astype(np.float32))
