"""Segmenting without a network, from affinities that were made elsewhere. Nothing here loads torch."""

from dataclasses import dataclass

import numpy as np

from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.affinity_format import AffinityHints, resolve_format
from affseg.inference.identity import identity_of
from affseg.inference.normalise import measured_boxes
from affseg.inference.stored import is_prediction
from affseg.inference.translation import Translated, announce, watershed_for
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.store.image import Image, Labels
from affseg.store.keys import key_of


@dataclass(frozen=True)
class PrecomputedAffinities:
    """A `AffinityModel`. The image that it is applied to holds the affinities, or is the raw that `apart` belongs to.

    `layout` is what the user says, and counts for more than what the array says.
    """

    layout: AffinityHints
    choices: Choices
    apart: Image | None = None

    @property
    def identity(self) -> str:
        return key_of(self.layout, self.choices, self.apart and identity_of(self.apart))

    def source_for(self, image: Image, monitor: Monitor) -> Translated:
        affinities = self.apart or image
        samples = [affinities.read(box, affinities.samples // 2) for box in measured_boxes(affinities)]
        layout = self.layout | AffinityHints.stated_in(affinities.stored.attributes)
        convention = resolve_format(layout, affinities.channels, samples, affinities.name)
        if convention.ndim > len(affinities.shape):
            raise InputError(
                f"The offsets are for 3D, but {affinities.name} is {affinities.describe()}. Correct them, or the axes."
            )
        settings = watershed_for(convention, samples, self.choices)
        monitor.notice(announce(affinities.name, convention, settings))
        reader = _Reader(affinities, _place(affinities, image) if self.apart else image.box)
        return Translated(image, reader.read, convention, settings)


def axes_for(image: Image, layout: AffinityHints) -> str | None:
    """The axes that give `image` a channel for each offset, unless it has those. Many are taken for planes."""
    layout |= AffinityHints.stated_in(image.stored.attributes)
    count, shape = len(layout.channels), image.stored.array.shape
    if image.channels >= count or image.source.axes or image.source.channels or len(shape) < 3:
        return None
    place = next((place for place, length in enumerate(shape) if length in (count, count + 1)), 0)
    are_pictures = (len(shape), place, len(layout.offsets[0])) == (4, 1, 2)
    others = "syx" if are_pictures else "szyx"[1 - len(shape) :]
    return others[:place] + "c" + others[place:]


@dataclass(frozen=True)
class _Reader:
    affinities: Image
    #: Where they lie in the image. A network without padding leaves out a rim of it.
    box: Box

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        part, valid = box & self.box, np.zeros(box.shape, bool)
        values = np.zeros((self.affinities.channels, *box.shape), self.affinities.dtype)
        if part.size:
            values[:, *part.within(box)] = stored = self.affinities.read(part.within(self.box), sample)
            # Our own predictions are all zeros outside their mask.
            valid[part.within(box)] = stored.any(0) if is_prediction(self.affinities) else np.isfinite(stored).all(0)
        return values, valid


def _place(affinities: Image, raw: Image) -> Box:
    one_channel = Labels(
        affinities.stored, affinities.source.model_copy(update={"axes": affinities.axes, "channels": (0,)})
    )
    refusal = InputError(
        f"{affinities.name} ({affinities.describe()}) does not lie voxel for voxel on {raw.name} ({raw.describe()}). "
        "Under Data, choose the image that it was made from, or choose the affinities themselves."
    )
    try:
        box = PlacedLabels(one_channel, raw).box
    except InputError as error:
        raise refusal from error
    if box.shape != affinities.shape:
        raise refusal
    return box
