"""The outlining network that ships with the package: from a prompt in a plane, each pixel's chance of being meant."""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from affseg.errors import InputError
from affseg.geometry import round_up
from affseg.inference.normalise import NormalisedImage
from affseg.inference.sections import Chances, Section, Window, mean_of, resized
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU, memory_format, on_device
from affseg.network.model import load_model
from affseg.network.unet import with_plain_convolutions
from affseg.ops.prompts import PlanePrompt, network_input
from affseg.store.image import Image

OUTLINER_PATH = Path(__file__).with_name("outliner.safetensors")

#: In the network's pixels: the diameter of the objects that it learned on, and the sides of its windows.
_SEEN_DIAMETER, _MIN_SIDE, _MAX_SIDE, _STRIDE = 24, 64, 160, 16
_MARGIN = 12
_MAX_ZOOM = 5
#: A click does not tell the object's size, so these diameters are tried, in pixels; or these multiples of a known one.
_DIAMETERS = 2 ** np.arange(2.5, 8.5, 0.5)
_FACTORS = 2 ** np.arange(-2, 2.5, 0.5)
#: A trial's weight grows e-fold with this much more expected IoU, and shrinks with its octaves from a known diameter.
_TEMPERATURE, _OCTAVES = 0.06, 1.0
#: How much a trial's agreement with those of the next scales counts, beside its expected IoU.
_AGREEMENT_WEIGHT = 0.5
_MIN_WEIGHT = 0.02
#: The diameter of a typical object, over the side of a square as large as its box.
_BOX_FILL = 0.8


class OutlineNetwork:
    """Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        try:
            model = load_model(OUTLINER_PATH, CPU)
        except InputError as error:
            raise InputError(f"{OUTLINER_PATH} is missing or damaged. Install napari-affseg again.") from error
        self._info, self._device = model.info, device
        # On windows this small, standardising the kernels anew would take a third of the time.
        with exclusive(device):
            self._network = on_device(with_plain_convolutions(model.network), device, 2)

    def normalised(self, image: Image) -> NormalisedImage:
        info = self._info
        return NormalisedImage(
            image, info.settings.data.percentiles, info.contrast and info.contrast[:1] * image.channels
        )

    def outline(self, section: Section, prompt: PlanePrompt, diameter: float | None) -> Chances:
        """The object that `prompt` means. `diameter` is that of a typical one, in pixels."""
        if prompt.box is not None:
            side = math.sqrt(np.prod(np.ptp(prompt.box, axis=0) * section.spacing))
            first = self.predict(section, window_around(section, prompt.box, _BOX_FILL * side), prompt)
            return self.refined(section, prompt, first)
        if diameter:
            first = self.over_scales(section, prompt, diameter * _FACTORS, diameter)
        else:
            largest = max(np.max(section.box.shape * section.spacing), _SEEN_DIAMETER)
            first = self.over_scales(section, prompt, _DIAMETERS[largest >= _DIAMETERS], None)
        return mean_of([first, self.refined(section, prompt, first)], [1, 1])

    def over_scales(
        self, section: Section, prompt: PlanePrompt, diameters: np.ndarray, likeliest: float | None
    ) -> Chances:
        """The mean of a trial for each of the rising `diameters`. Those count most that are sure, and agree."""
        trials = [self.predict(section, window_around(section, prompt.extent, each), prompt) for each in diameters]
        agreements = np.convolve([one.iou(other) for one, other in itertools.pairwise(trials)], [0.5, 0.5])
        scores = ([trial.expected_iou for trial in trials] + _AGREEMENT_WEIGHT * agreements) / _TEMPERATURE
        if likeliest:
            scores -= (np.log2(diameters / likeliest) / _OCTAVES) ** 2 / 2
        weights = np.exp(scores - scores.max())
        counts = weights > _MIN_WEIGHT
        return mean_of(list(itertools.compress(trials, counts)), weights[counts].tolist())

    def refined(self, section: Section, prompt: PlanePrompt, first: Chances) -> Chances:
        """A second look, in a window that fits the place and the size of a `first` outline."""
        if not first.bounds:
            return first
        corners = np.concatenate([prompt.extent, [first.bounds.start, first.bounds.stop]])
        window = window_around(section, [corners.min(0), corners.max(0)], section.diameter(first.pixels))
        return self.predict(section, window, prompt, mirrored=True)

    def predict(
        self,
        section: Section,
        window: Window,
        prompt: PlanePrompt,
        previous: Chances | None = None,
        *,
        mirrored: bool = False,
    ) -> Chances:
        """The object in one window, given its section in a `previous` plane, if any. `mirrored` averages four flips."""
        taken = section.taken(window.box)
        section_before = resized(previous.mask_on(window.box), window.shape) if previous else None
        channels = network_input(
            section.read(window), window.prompt(prompt), resized(taken, window.shape), section_before
        )
        flips = [(), (-2,), (-1,), (-2, -1)] if mirrored else [()]
        batch = torch.from_numpy(np.stack([np.flip(channels, axes) for axes in flips]))
        device = self._device
        with exclusive(device), torch.inference_mode():
            batch = batch.to(device).contiguous(memory_format=memory_format(device, 2))
            logits = self._network(batch, ["foreground"])["foreground"][:, 0].cpu().numpy()
        mean = np.mean([np.flip(each, axes) for each, axes in zip(logits, flips, strict=True)], axis=0)
        chances = Chances.of_logits(mean, window.box)
        return chances.only(~taken[chances.box.within(window.box)])


def window_around(section: Section, corners: ArrayLike, diameter: float) -> Window:
    """A window that holds two `corners`, (2, 2), and shows an object of `diameter` as the network likes it."""
    lengths = np.ptp(corners, axis=0) * section.spacing
    zoom = min(_SEEN_DIAMETER / diameter, _MAX_ZOOM, (_MAX_SIDE - 2 * _MARGIN) / max(lengths.max(), 1))
    shape = tuple(int(np.clip(round_up(n * zoom + 2 * _MARGIN, _STRIDE), _MIN_SIDE, _MAX_SIDE)) for n in lengths)
    return section.window(np.asarray(corners).mean(0), zoom, shape)
