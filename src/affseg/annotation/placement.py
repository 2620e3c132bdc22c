"""Where labels lie on the image that they belong to."""

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, format_shape
from affseg.store.image import Raster, Source


def place(labels: Raster, image: Raster) -> Box:
    """The box that `labels` cover, in the voxels of `image`. It may stick out."""
    mismatch = InputError(
        f"The shapes do not match: {image.name} is {image.describe()}, but {labels.name} is {labels.describe()}. "
        "Choose labels of the same shape, or with an offset that places them; if an axis was misread, set the axes."
    )
    if (len(labels.shape), labels.samples) != (len(image.shape), image.samples):
        raise mismatch
    if labels.shape == image.shape and (labels.frame == image.frame or not labels.frame.calibrated):
        return image.box
    # A correction of the image's voxel size alone must not move the labels, so the files' own figures are compared.
    frame = image.frame if labels.source.voxel_size else Raster(image.stored, Source(axes=image.axes)).frame
    if labels.shape == image.shape and not frame.calibrated and np.allclose(labels.offset, 0):
        return image.box
    own = labels.frame.in_unit(frame.unit)
    if not np.allclose(own.voxel_size, frame.voxel_size, rtol=1e-3, atol=0):
        raise InputError(
            f"The voxel size of {labels.name} is {format_shape(own.voxel_size)}, but that of {image.name} is "
            f"{format_shape(frame.voxel_size)}. Resample the labels to the image, or correct the voxel size."
        )
    box = Box.at(np.round(np.subtract(own.offset, frame.offset) / frame.voxel_size), labels.shape)
    states_offset = labels.stored.offset is not None or any(labels.offset)
    if box != image.box and (not states_offset or (not any(box.start) and box & image.box != box)):
        raise mismatch
    if not (box & image.box).size:
        raise InputError(
            f"{labels.name} lies outside {image.name}: its offset is {format_shape(own.offset)}, and the image's "
            f"{format_shape(frame.offset)}, so they do not overlap. Correct the offset, or choose other labels."
        )
    return box
