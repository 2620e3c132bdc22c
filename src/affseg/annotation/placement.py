"""Placing labels on the voxel grid of their image, by the offsets and voxel sizes of both."""

import operator

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, Frame, Shape, format_shape, with_z
from affseg.store.image import ImageSpec, Labels, Raster
from affseg.store.paths import pair_by_name
from affseg.store.zarr_read import stored_boxes

#: Voxel sizes that differ by less than this share were rounded differently, and are the same.
_ROUNDING = 0.01


class PlacedLabels:
    """Labels, or a mask, read in the voxels of an image. Each voxel takes the label that lies at its centre."""

    def __init__(self, labels: Labels, image: Raster) -> None:
        self.labels, self._image = labels, image
        _check_file_names(labels, image)
        self._shape = _shape_on_axes(labels, image)
        #: The corner of the labels' first voxel, and the size of their voxels, in voxels of the image.
        self._corner, self._ratio = self._corner_and_ratio()
        #: What the labels cover of the image's voxels. It may stick out.
        self.box = self.to_image(Box.of_shape(self._shape))
        self._check_overlap()

    @property
    def frame(self) -> Frame:
        """Where the labels' voxels lie in the world, by the calibration of the image."""
        frame = self._image.frame.starting_at((self._corner + (self._ratio - 1) / 2).tolist())
        return Frame(tuple((self._ratio * frame.voxel_size).tolist()), frame.offset, frame.unit)

    def read(self, box: Box, sample: int) -> np.ndarray:
        """The stored ids in a box of the image that lies within `self.box`."""
        picks = [
            np.clip((np.arange(start, stop) + 0.5 - corner) // ratio, 0, n - 1).astype(int)
            for start, stop, corner, ratio, n in zip(
                box.start, box.stop, self._corner, self._ratio, self._shape, strict=True
            )
        ]
        own = Box(tuple(int(pick[0]) for pick in picks), tuple(int(pick[-1]) + 1 for pick in picks))
        ids = self.labels.read(own.slices[-len(self.labels.shape) :], sample).reshape(own.shape)
        return ids if (self._ratio == 1).all() else ids[np.ix_(*(pick - pick[0] for pick in picks))]

    def covers(self, box: Box, sample: int) -> np.ndarray:
        """Where, in any box of the image, the labels are above 0."""
        inside, part = np.zeros(box.shape, bool), box & self.box
        if part.size:
            inside[part.within(box)] = self.read(part, sample) > 0
        return inside

    def occupied(self) -> list[tuple[range, Box]]:
        """Samples, and boxes of the image, outside which the labels are 0. Nothing is read but names of chunks."""
        boxes = stored_boxes(self.labels.stored.array)
        if boxes is None:
            return [(range(self.labels.samples), self.box)]
        return [(samples, self.to_image(box) & self.box) for samples, box in map(self.labels.split_box, boxes)]

    def to_image(self, box: Box) -> Box:
        """The voxels of the image whose centres lie in a box of the labels."""
        corners = with_z(box.start, len(self._shape), z=0), with_z(box.stop, len(self._shape), z=1)
        start, stop = np.ceil(self._corner + self._ratio * corners - 0.5 - 1e-6)
        return Box.at(start, stop - start)

    def _corner_and_ratio(self) -> tuple[np.ndarray, np.ndarray]:
        labels, image, ndim = self.labels, self._image, len(self._shape)
        (shape, start), (image_shape, image_start) = _place_in_origin(labels), _place_in_origin(image)
        if (labels.origin or image.origin) and shape == image_shape:
            return np.subtract(start, image_start), np.ones(ndim)
        # A correction of the image's voxel size alone must not move the labels, so the files' own figures are compared.
        if not (labels.source.voxel_size or self._has_correction):
            image = Raster(image.stored, ImageSpec(axes=image.axes))
        frame, own = image.frame, labels.frame_along(image.space)
        converted = own.in_unit(frame.unit)
        has_offset = _has_metadata(labels, "offset")
        ratio = np.divide(converted.voxel_size, frame.voxel_size)
        ratio[abs(ratio - 1) < _ROUNDING] = 1
        if self._shape == image.shape:
            if not own.calibrated or (not frame.calibrated and not _has_metadata(image, "offset")):
                return np.zeros(ndim), np.ones(ndim)
            ratio = self._ratio_at_equal_shape(ratio, own, frame)
            if not has_offset:
                return np.zeros(ndim), ratio
        if (ratio != 1).any() and not (_has_metadata(labels, "voxel_size") and _has_metadata(image, "voxel_size")):
            raise _mismatch(labels, image)
        corner = np.subtract(converted.offset, frame.offset) / frame.voxel_size
        if labels.stored.offset_is_centre:
            # Equal offsets on unequal grids come from writers that leave the half voxel out.
            corner = np.where(abs(corner) < 1e-6, 0, corner - (ratio - 1) / 2)
        corner = np.where(ratio == 1, corner.round(), corner)
        excess = ratio * self._shape - image.shape
        slack = np.where(ratio == 1, 0.5, np.maximum(ratio, 1))
        if not has_offset and (abs(excess) < slack).all():
            return np.zeros(ndim), ratio
        # With nothing to say that one is a part of the other, a difference in size is a mistake.
        surrounds = corner.any() and (corner <= 0).all() and (corner + excess >= 0).all()
        if not (has_offset or surrounds) or (not corner.any() and (excess >= slack).any()):
            raise _mismatch(labels, image)
        return corner, ratio

    @property
    def _has_correction(self) -> bool:
        """Whether the labels' file states the voxel size that the user gave the image, having been made with it."""
        image = self._image
        stated = self.labels.frame_along(image.space).in_unit(image.unit).voxel_size
        fits = all(map(operator.le, self._shape, image.shape)) and _has_metadata(self.labels, "voxel_size")
        return bool(image.source.voxel_size and fits and np.allclose(stated, image.voxel_size, rtol=1e-4, atol=0))

    def _ratio_at_equal_shape(self, ratio: np.ndarray, own: Frame, frame: Frame) -> np.ndarray:
        """A ratio of all ones, after checking that the voxel sizes agree wherever both are known."""
        is_unknown = np.equal(own.voxel_size, 1) | np.equal(frame.voxel_size, 1)
        # Where one file names no unit, nanometres stand beside micrometres.
        factors = (1,) if own.unit and frame.unit else (1, 1e3, 1e-3)
        if any((is_unknown | (abs(ratio / factor - 1) < _ROUNDING)).all() for factor in factors):
            return np.ones(len(ratio))
        raise InputError(
            f"{self.labels.name} and {self._image.name} have the same shape, but voxel sizes of "
            f"{format_shape(own.in_unit(frame.unit).voxel_size)} and {format_shape(frame.voxel_size)}. "
            "One of them is wrong: correct it in its file."
        )

    def _check_overlap(self) -> None:
        if not (self.box & self._image.box).size:
            raise InputError(
                f"{self.labels.name} lies outside {self._image.name}: it starts at voxel "
                f"{', '.join(map(str, self.box.start))} of {format_shape(self._image.shape)}, so they do not overlap. "
                "Correct the offset, or choose other labels."
            )


def _shape_on_axes(labels: Labels, image: Raster) -> tuple[int, ...]:
    """The labels' shape along the image's axes: one plane of a volume has a z of 1."""
    is_one_plane = (
        (labels.space, image.space) == ("yx", "zyx") and "z" in labels.axes and _has_metadata(labels, "offset")
    )
    if labels.samples != image.samples or not (labels.space == image.space or is_one_plane):
        raise _mismatch(labels, image)
    return with_z(labels.shape, len(image.shape), z=1)


def _place_in_origin(raster: Raster) -> tuple[Shape, Shape]:
    """The shape of the image that a result was made from, and the result's first voxel in it."""
    origin = raster.origin
    return (origin.image_shape, origin.start) if origin else (raster.shape, raster.box.start)


def _has_metadata(raster: Raster, what: str) -> bool:
    return getattr(raster.source, what) is not None or getattr(raster.stored, what) is not None


def _check_file_names(labels: Labels, image: Raster) -> None:
    """Two folders of pictures pair in order, unless their names show that this would be wrong."""
    ours, theirs = image.stored.files, labels.stored.files
    pairing = pair_by_name(ours, theirs)
    if pairing.pairs and list(pairing.pairs.items()) != list(zip(ours, theirs, strict=False)):
        fault = pairing.describe_unpaired() or "Their names sort differently."
    elif ours and theirs and len(ours) != len(theirs) and pairing.describe_unpaired():
        fault = pairing.describe_unpaired()
    else:
        return
    raise InputError(
        f"The pictures in {image.name} and {labels.name} do not pair up. {fault} Complete the folders, or if the "
        'pictures are independent, give patterns such as "raw/*.tif", which leave out those without a partner.'
    )


def _mismatch(labels: Labels, image: Raster) -> InputError:
    return InputError(
        f"The shapes do not match: {image.name} is {image.describe()}, but {labels.name} is {labels.describe()}. "
        "Choose a file of the same shape, or with an offset that places it; if an axis was misread, set the axes."
    )
