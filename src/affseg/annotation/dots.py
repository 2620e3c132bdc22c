"""Dots, one on each object to count, and the boxes in which none is left out. They are stored beside the paintings."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import numpy as np
import scipy
from pydantic import Field, FiniteFloat, NonNegativeInt

from affseg.annotation.pair import Pair
from affseg.annotation.placement import PlacedLabels
from affseg.annotation.survey import block_grid
from affseg.geometry import Box, Shape, with_z
from affseg.ops.dots import MATCH_DISTANCE, inside, nearest_voxels, rim_of_regions
from affseg.progress import Monitor
from affseg.store.atomic import remove, replacing, write_bytes
from affseg.store.image import Image, standard_axes, standard_index, standard_shape
from affseg.store.opening import as_labels
from affseg.store.project import Project
from affseg.store.records import Record, damaged, read_record
from affseg.store.zarr_write import create_image

_DECIMALS = 2
#: In pixels. Dots are located by squares of this side.
_NEAR = 64

#: (z,) y, x in voxels. A voxel's centre is a whole number.
Dot = tuple[float, ...]


class _PictureRecord(Record):
    dots: tuple[tuple[FiniteFloat, ...], ...] = ()
    #: The start and the stop of each.
    boxes: tuple[tuple[Shape, Shape], ...] = ()


class _DotFile(Record):
    format_version: int = 1
    #: By sample.
    pictures: dict[NonNegativeInt, _PictureRecord] = Field(default_factory=dict)


@dataclass(frozen=True)
class DottedPicture:
    """The dots of one picture, and its complete boxes: those in which every object has a dot."""

    dots: frozenset[Dot] = field(default_factory=frozenset)
    boxes: frozenset[Box] = field(default_factory=frozenset)

    def __bool__(self) -> bool:
        return bool(self.dots or self.boxes)


@dataclass(frozen=True)
class DotEdit:
    """What one gesture has changed in a sample."""

    dotted: DottedImage
    sample: int
    added: DottedPicture
    removed: DottedPicture

    def undo(self) -> None:
        self._exchange(self.added, self.removed)

    def redo(self) -> None:
        self._exchange(self.removed, self.added)

    def _exchange(self, old: DottedPicture, new: DottedPicture) -> None:
        self.dotted.edit(
            self.sample, add_dots=new.dots, remove_dots=old.dots, add_boxes=new.boxes, remove_boxes=old.boxes
        )


class DotLabels:
    """The dots of a project. One thread changes them, and any may read or save them."""

    def __init__(self, project: Project) -> None:
        self._annotations = project.annotations
        self._images: dict[Path, DottedImage] = {}

    def on(self, pair: Pair) -> DottedImage | None:
        """The dots on an image; None unless its labels are painted in the project, though they may be empty."""
        painting = Path(pair.labels.source.path or "").parent
        if painting.parent != self._annotations:
            return None
        return self._images.get(painting) or self._images.setdefault(painting, DottedImage(painting, pair.raw))

    @property
    def is_saved(self) -> bool:
        return all(image.is_saved for image in list(self._images.values()))

    def flush(self) -> None:
        for image in list(self._images.values()):
            image.flush()

    def write_unsaved(self, annotations: Path) -> None:
        """Bring the dots up to date in a copy of the project's `annotations`."""
        for image in list(self._images.values()):
            image.write_unsaved(annotations)


class DottedImage:
    """The dots and the complete boxes of each sample of an image, which has the folder `painting`."""

    def __init__(self, painting: Path, raw: Image) -> None:
        self._raw = raw
        self.path = painting.parent / "dots" / f"{painting.stem}.json"
        self._mask_path = self.path.with_suffix(".zarr")
        #: By sample, without the empty ones. An edit replaces the whole mapping, so a reader may keep and compare it.
        self.pictures: Mapping[int, DottedPicture] = MappingProxyType(self._read() if self.path.exists() else {})
        #: Where the dots are complete beside the boxes, if they came from a file with a mask.
        self.mask = self._open_mask() if self._mask_path.exists() else None
        self._saved: Mapping[int, DottedPicture] = self.pictures
        self._flushing = threading.Lock()

    @property
    def dots(self) -> int:
        return sum(len(picture.dots) for picture in self.pictures.values())

    @property
    def has_complete_region(self) -> bool:
        return self.mask is not None or any(picture.boxes for picture in self.pictures.values())

    def picture(self, sample: int) -> DottedPicture:
        return self.pictures.get(sample, DottedPicture())

    def points(self, sample: int) -> np.ndarray:
        """The dots of a sample as float64 (n, axes), in order."""
        return as_points(self.picture(sample).dots, len(self._raw.shape))

    def marked_boxes(self) -> Iterator[tuple[int, Box]]:
        """Samples and boxes, none larger than a block, that hold every dot and every complete region."""
        whole, grid = self._raw.box, block_grid(len(self._raw.shape))
        near = with_z((_NEAR, _NEAR), len(grid), 1)
        for sample, picture in sorted(self.pictures.items()):
            corners = np.unique(nearest_voxels(self.points(sample)) // near * near, axis=0)
            boxes = [Box.at(corner, near) & whole for corner in corners]
            boxes += [tile for box in sorted(picture.boxes) for tile in box.tiles(grid)]
            boxes += masked_cells(self.mask, sample, whole) if self.mask else ()
            yield from ((sample, box) for box in boxes)

    def edit(
        self,
        sample: int,
        *,
        add_dots: Iterable[Iterable[float]] = (),
        remove_dots: Iterable[Iterable[float]] = (),
        add_boxes: Iterable[Box] = (),
        remove_boxes: Iterable[Box] = (),
    ) -> DotEdit | None:
        """Make one change, without what lies outside the image. Returns None if that changes nothing."""
        if not 0 <= sample < self._raw.samples:
            return None
        picture = self.picture(sample)
        dots = frozenset(dot for dot in map(as_dot, add_dots) if self._holds(sample, dot))
        boxes = frozenset(part for box in add_boxes if (part := box & self._raw.box).size)
        added = DottedPicture(dots - picture.dots, boxes - picture.boxes)
        removed = DottedPicture(picture.dots & {*map(as_dot, remove_dots)}, picture.boxes & {*remove_boxes})
        if not (added or removed):
            return None
        changed = DottedPicture(picture.dots - removed.dots | added.dots, picture.boxes - removed.boxes | added.boxes)
        self.pictures = MappingProxyType({n: each for n, each in {**self.pictures, sample: changed}.items() if each})
        return DotEdit(self, sample, added, removed)

    def unsettled(self, sample: int, peaks: np.ndarray, sigma: Sequence[float]) -> np.ndarray:
        """Those of a density's `peaks`, (n, axes), that are neither the nearest to a dot nor in a complete region."""
        if sample not in self.pictures or not len(peaks):
            return peaks
        is_settled = in_mask(self.mask, sample, peaks, self._raw.box) if self.mask else np.zeros(len(peaks), bool)
        rim = rim_of_regions(sigma)
        firsts, lasts = np.maximum(peaks - rim, 0), np.minimum(peaks + rim, np.subtract(self._raw.shape, 1))
        for box in self.picture(sample).boxes:
            is_settled |= inside(firsts, box) & inside(lasts, box)
        distances, nearest = scipy.spatial.KDTree(peaks / sigma).query(self.points(sample) / sigma)
        is_settled[nearest[distances <= MATCH_DISTANCE]] = True
        return peaks[~is_settled]

    def replace_all(self, pictures: Mapping[int, DottedPicture], mask: PlacedLabels | None, monitor: Monitor) -> None:
        """Save other dots and boxes, with a copy of any `mask`. It counts only in the samples of `pictures`."""
        # In this order, a crash leaves no region that passes for complete without its dots.
        remove(self._mask_path)
        self.pictures, self.mask = MappingProxyType({n: each for n, each in pictures.items() if each}), None
        self.flush()
        if mask:
            self._write_mask(mask, pictures.keys(), monitor)
            self.mask = self._open_mask()

    @property
    def is_saved(self) -> bool:
        return self._saved is self.pictures

    def flush(self) -> None:
        with self._flushing:
            pictures = self.pictures
            if pictures is not self._saved:
                write_bytes(self.path, _encoded(pictures))
                self._saved = pictures

    def write_unsaved(self, annotations: Path) -> None:
        if not self.is_saved:
            write_bytes(annotations / self.path.parent.name / self.path.name, _encoded(self.pictures))

    def _holds(self, sample: int, position: Dot) -> bool:
        shape = self._raw.shape
        if len(position) != len(shape) or not 0 <= sample < self._raw.samples:
            return False
        return all(-0.5 <= along < length - 0.5 for along, length in zip(position, shape, strict=True))

    def _read(self) -> dict[int, DottedPicture]:
        pictures = {}
        for sample, record in read_record(self.path, _DotFile).pictures.items():
            boxes = [Box(*corners) for corners in record.boxes]
            corners = [corner for box in boxes for corner in (box.start, tuple(n - 1 for n in box.stop))]
            if not all(self._holds(sample, position) for position in (*record.dots, *corners)):
                raise damaged(self.path, f"its dots or boxes do not lie in {self._raw.name}")
            if picture := DottedPicture(frozenset(record.dots), frozenset(box for box in boxes if box.size)):
                pictures[sample] = picture
        return pictures

    def _open_mask(self) -> PlacedLabels:
        return PlacedLabels(as_labels(self._mask_path, like=self._raw), self._raw)

    def _write_mask(self, mask: PlacedLabels, samples: Iterable[int], monitor: Monitor) -> None:
        raw, grid = self._raw, block_grid(len(self._raw.shape))
        cells = [(sample, cell) for sample in samples for cell in masked_cells(mask, sample, raw.box)]
        with replacing(self._mask_path) as scratch:
            copy = create_image(scratch, standard_axes(raw), standard_shape(raw), np.uint8, raw.frame, grid)
            for done, (sample, cell) in enumerate(cells, 1):
                copy[standard_index(raw, cell, sample)] = mask.covers(cell, sample)
                monitor.progress("Copying the mask", done, len(cells))


def as_dot(position: Iterable[float]) -> Dot:
    return tuple(round(float(along), _DECIMALS) for along in position)


def as_points(dots: Iterable[Dot], ndim: int) -> np.ndarray:
    """Float64 (n, axes), sorted."""
    return np.array(sorted(dots), np.float64).reshape(-1, ndim)


def masked_cells(mask: PlacedLabels, sample: int, image: Box) -> list[Box]:
    """The blocks of a sample outside which `mask` is 0. No voxel is read."""
    grid = block_grid(len(image.shape))
    boxes = [box & image for samples, box in mask.occupied() if sample in samples]
    return sorted({cell & image for box in boxes for cell in box.cells(grid)})


def in_mask(mask: PlacedLabels, sample: int, points: np.ndarray, image: Box) -> np.ndarray:
    """(n,), whether each of the `points` lies inside `mask`. Only the blocks that hold one are read."""
    is_inside, voxels, grid = np.zeros(len(points), bool), nearest_voxels(points), block_grid(len(image.shape))
    for corner in np.unique(voxels // grid * grid, axis=0):
        block = Box.at(corner, grid) & image
        here = inside(points, block)
        is_inside[here] = mask.covers(block, sample)[tuple((voxels[here] - block.start).T)]
    return is_inside


def _encoded(pictures: Mapping[int, DottedPicture]) -> bytes:
    records = {
        sample: _PictureRecord(
            dots=tuple(sorted(picture.dots)), boxes=tuple((box.start, box.stop) for box in sorted(picture.boxes))
        )
        for sample, picture in sorted(pictures.items())
    }
    return _DotFile(pictures=records).model_dump_json().encode()
