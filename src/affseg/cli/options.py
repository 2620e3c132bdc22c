"""What the options that several commands share stand for."""

from argparse import Namespace

from affseg.pipelines.open_pairs import reading_options
from affseg.store.image import ImageSpec


def reading(options: Namespace) -> ImageSpec:
    return reading_options(options.axes, options.voxel_size, options.channels)
