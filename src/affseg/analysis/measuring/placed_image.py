"""An image whose intensities are measured, read under the blocks of some labels."""

from typing import NamedTuple

import numpy as np

from affseg.analysis.measuring.sums import Runs
from affseg.annotation.placement import PlacedLabels
from affseg.geometry import Box
from affseg.store.image import Image, Labels


class ImagePart(NamedTuple):
    """The labels and the values, (channels, *space), in a `box` of the image."""

    runs: Runs
    values: np.ndarray
    box: Box


class PlacedImage:
    """Intensities are taken over the image's own voxels, which may be finer or coarser than those of the labels."""

    def __init__(self, labels: Labels, image: Image, name: str) -> None:
        """`name` tells the columns of this image from those of others, and is empty if there are none."""
        self.image, self.channels = image, image.channels
        self.labels = PlacedLabels(labels, image)
        #: What the labels cover of the image.
        self.box = self.labels.box & image.box
        #: The endings of the names of its columns, each with the channel that it stands for.
        self.suffixes = _suffixes(name, image)

    def read(self, runs: Runs, box: Box, sample: int) -> ImagePart | None:
        """What lies under a `box` of the labels, whose `runs` are given; None if the image has no voxel there."""
        part, labels = self.labels.to_image(box) & self.image.box, self.labels.labels
        if not part.size:
            return None
        if (part.shape, self.labels.box.shape) != (box.shape, labels.shape):
            runs = Runs(self.labels.read(part, sample), labels.name)
        return ImagePart(runs, self.image.read(part, sample), part)


def _suffixes(name: str, image: Image) -> dict[str, int]:
    """Each channel goes by its number, on which programs rely, and then again by its name if the file has one."""
    if name and image.channels == 1:
        return {name: 0}
    numbers = [str(number) for number in image.source.channels or range(image.channels)]
    stored_names = image.stored_channel_names or ()
    # Channels that are called 1 and 2 would be mistaken for those of that number.
    is_ambiguous = any(str(number) in stored_names for number in range(len(stored_names) + 1))
    names = () if is_ambiguous else image.channel_names or ()
    prefix = f"{name}_" if name else ""
    return {prefix + end: channel for ends in (numbers, names) for channel, end in enumerate(ends)}
