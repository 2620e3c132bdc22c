"""Outlines as labels, and labels as outlines: what ImageJ's ROI sets and QuPath's GeoJSON have in common.

Coordinates are (x, y) in pixels, with whole numbers at the pixels' corners. A pixel is inside if its centre is.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from affseg.errors import InputError
from affseg.geometry import Box, Frame, format_shape, with_z
from affseg.ops.codes import IdCoder
from affseg.ops.labels import pair_starts, run_starts
from affseg.progress import Monitor
from affseg.store import limits
from affseg.store.image import ORIGIN, Labels, Origin, Raster, StoredArray
from affseg.store.lazy import LazyArray
from affseg.store.paths import listing
from affseg.store.zarr_write import default_chunks
from affseg.text import counted

#: In place of a plane or a sample, for an outline that is on all of them.
EVERY = -1
#: The names that we give. Planes and times are there only because ImageJ wants each name once.
_OWN_NAME = re.compile(r"object[- ](\d{1,20})(-z\d+)?(-t\d+)?", re.IGNORECASE)
_MAX_ID = 2**64 - 4
#: In pixels. Outlines of objects at the edge of their own image may pass it by this much.
_OVERHANG = 2
_TRACED_AT_ONCE = {2: (2048, 2048), 3: (8, 1024, 1024)}


class Grid(BaseModel):
    """The voxels that outlines were traced on. Our own files say so, and those of other programs do not."""

    model_config = ConfigDict(frozen=True)

    samples: PositiveInt
    shape: tuple[PositiveInt, ...] = Field(min_length=2, max_length=3)
    frame: Frame | None = None
    #: For a result on a box of an image. Its outlines have the coordinates of the whole image.
    origin: Origin | None = None

    @classmethod
    def of(cls, labels: Labels) -> Grid:
        frame = labels.frame if labels.frame.calibrated else None
        return cls(samples=labels.samples, shape=labels.shape, frame=frame, origin=labels.origin)

    @property
    def box(self) -> Box:
        """The voxels along (samples, z, y, x), in the coordinates of the outlines."""
        start = self.origin.start if self.origin else (0, 0)
        return Box.at((0, *with_z(start, 3, 0)), (self.samples, *with_z(self.shape, 3, 1)))


@dataclass(frozen=True)
class Outline:
    """An area on one plane. Each of its `polygons` is rings, (n, 2), and holds what lies in an odd number of them."""

    polygons: Sequence[Sequence[np.ndarray]]
    name: str = ""
    z: int = EVERY
    t: int = EVERY
    #: ImageJ's other way to place it: the index into a stack, in which channels count fastest, and then planes.
    index: int | None = None

    @cached_property
    def area(self) -> Any:
        """The same as a shapely geometry."""
        rings = ([shapely.Polygon(ring) for ring in rings] for rings in self.polygons)
        parts = [shapely.make_valid(shapely.MultiPolygon(each) if len(each) > 1 else each[0]) for each in rings]
        return parts[0] if len(parts) == 1 else shapely.union_all(parts)


@dataclass(frozen=True)
class OutlineSet:
    """The contents of one file."""

    name: str
    outlines: Sequence[Outline]
    grid: Grid | None = None
    #: How many shapes of each kind that is no object were left out, such as "line".
    left_out: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.outlines or self.grid):
            held = f"only {self._left_out_in_words}" if self.left_out else "nothing"
            raise InputError(
                f"{self.name} holds {held}. Labels need outlines that enclose an area: draw and save those."
            )
        if not (abs(self.bounds) < limits.MAX_AXIS_LENGTH).all():
            raise InputError(f"{self.name} has coordinates that no image has, so it is damaged. Save it again.")

    @cached_property
    def bounds(self) -> np.ndarray:
        """(n, 2, 2): the lowest and the highest (y, x) of each outline."""
        points = (np.concatenate([ring for rings in each.polygons for ring in rings]) for each in self.outlines)
        return np.reshape([(xy.min(0), xy.max(0)) for xy in points], (-1, 2, 2))[..., ::-1]

    def stored(self, like: Raster | None = None) -> StoredArray:
        """Lazy labels: on the file's own grid, or else on that of the image `like`, or else as far as they reach."""
        places = self._places(None if self.grid or not like or lacks_grid(like) else like)
        grid = self.grid or self._grid_for(places, like)
        array = OutlineArray(self, grid, places)
        attributes: dict[str, Any] = {"image-label": {}} | ({ORIGIN: grid.origin.model_dump()} if grid.origin else {})
        return StoredArray(
            array,
            self.name,
            "s" * (grid.samples > 1) + "zyx"[-len(grid.shape) :],
            **vars(grid.frame) if grid.frame else {},
            attributes=attributes,
            notes=[*self._check_fit(array, like), *self._notes(array, like)],
            is_volume=len(grid.shape) == 3,
        )

    @property
    def _left_out_in_words(self) -> str:
        return listing([counted(count, kind) for kind, count in self.left_out.items()])

    def _places(self, like: Raster | None) -> np.ndarray:
        """(n, 2): the sample and the plane of each outline."""
        channels, planes, samples = 1, limits.MAX_AXIS_LENGTH, 1
        if like:
            channels = dict(zip(like.axes, like.stored.array.shape, strict=True)).get("c", 1)
            planes, samples = with_z(like.shape, 3, 1)[0], like.samples
        places = np.array([(each.t, each.z) for each in self.outlines], np.int64).reshape(-1, 2)
        for place, outline in zip(places, self.outlines, strict=True):
            if outline.index is not None:
                place[:] = divmod(outline.index // channels, planes)
        # Programs disagree on whether the frames of a plain stack are planes or times.
        is_spread = [bool(along.any()) for along in places.T > 0]
        if like and sum(is_spread) == 1 and is_spread == [planes > 1, samples > 1]:
            places = places[:, ::-1].copy()
        # Outlines that all lie on one plane also fit that plane as a picture of its own.
        for axis, length in enumerate((samples, planes)):
            if like and length == 1:
                if len(set(places[:, axis]) - {EVERY}) > 1:
                    raise InputError(
                        f"The outlines in {self.name} are on several planes or times that {like.name} lacks: it is "
                        f"{like.describe()}. Choose the stack that they were drawn on, or set its axes."
                    )
                places[:, axis] = 0
        return places

    def _grid_for(self, places: np.ndarray, like: Raster | None) -> Grid:
        if like and not lacks_grid(like):
            origin = like.origin if isinstance(like, Labels) else None
            return Grid(samples=like.samples, shape=origin.image_shape if origin else like.shape)
        reach = np.concatenate([places.max(0) + 1, np.ceil(self.bounds[:, 1].max(0))]).clip(1)
        if like:
            reach = np.maximum(reach, (like.samples, *with_z(like.shape, 3, 1)))
        samples, *shape = reach.astype(int).tolist()
        return Grid(samples=samples, shape=tuple(shape if shape[0] > 1 else shape[1:]))

    def _check_fit(self, array: OutlineArray, like: Raster | None) -> list[str]:
        """A note on outlines that lie outside the image. If most do, they were drawn on another."""
        outside = len(self.outlines) - len(array.meeting(array.grid.box))
        image = f"{like.name}, which is {like.describe()}" if like else "the image"
        if like and 2 * outside > len(self.outlines):
            raise InputError(
                f"Of the {counted(len(self.outlines), 'outline')} in {self.name}, {outside:,} lie outside {image}. "
                f"They reach {format_shape(array.stops.max(0).clip(1))} (times, planes, y, x). Choose the image that "
                "they were drawn on, at its full size; if an axis was misread, set the axes."
            )
        return (
            [f"Left out of {self.name}, for lying outside {image}: {counted(outside, 'outline')}."] if outside else []
        )

    def _notes(self, array: OutlineArray, like: Raster | None) -> Iterator[str]:
        if self.left_out:
            yield f"Left out of {self.name}, since they are no objects: {self._left_out_in_words}."
        if self.grid:
            return
        if not like:
            yield f"{self.name} does not say how large its image is. Without that, it ends where the outlines do."
        beyond = (array.starts[:, 2:] < -_OVERHANG) | (array.stops[:, 2:] > np.add(array.grid.shape[-2:], _OVERHANG))
        if cut := int(beyond[array.meeting(array.grid.box)].any(1).sum()):
            yield (
                f"In {self.name}, {counted(cut, 'outline is', 'outlines are')} cut off at the edge of the image. "
                "Check that this is the image that they were drawn on."
            )
        if unplaced := int(((array.places == EVERY) & np.greater(array.grid.box.shape[:2], 1)).any(1).sum()):
            yield f"In {self.name}, {counted(unplaced, 'outline is', 'outlines are')} on no one plane, and so on all."
        if len(set(array.places[:, 1])) > 1 and not any(_OWN_NAME.fullmatch(each.name) for each in self.outlines):
            yield (
                f"Each outline in {self.name} is an object on one plane. To join those of several planes, give them "
                "one name, such as object-7."
            )
        if overlapping := self._count_overlapping(array.places):
            yield f"In {self.name}, {overlapping:,} outlines overlap others. The smaller gets the pixels of both."

    def _count_overlapping(self, places: np.ndarray) -> int:
        """How many outlines share a pixel's area or more with another on their plane."""
        areas = np.array([outline.area for outline in self.outlines])
        pairs = shapely.STRtree(areas).query(areas)
        first, second = places[pairs]
        pairs = pairs[:, (pairs[0] < pairs[1]) & ((first == second) | (first == EVERY) | (second == EVERY)).all(1)]
        return len(np.unique(pairs[:, shapely.area(shapely.intersection(*areas[pairs])) >= 1]))


class OutlineArray(LazyArray):
    """Outlines, filled with their ids where they are read. The axes are (samples,) (z,) y, x."""

    def __init__(self, source: OutlineSet, grid: Grid, places: np.ndarray) -> None:
        self.source, self.grid, self.places = source, grid, places
        self._ids = _object_ids(source.outlines, places)
        #: Which of (samples, z, y, x) the array has.
        self._axes = [0] * (grid.samples > 1) + [1, 2, 3][-len(grid.shape) :]
        chunks = (1, *with_z(default_chunks(len(grid.shape)), 3, 1))
        dtype = np.uint32 if self._ids.max(initial=0) < 2**32 else np.uint64
        super().__init__([grid.box.shape[n] for n in self._axes], dtype, [chunks[n] for n in self._axes])
        is_everywhere = places == EVERY
        #: (n, 4): the box of each outline along (samples, z, y, x).
        self.starts = np.hstack([np.where(is_everywhere, grid.box.start[:2], places), np.floor(source.bounds[:, 0])])
        self.stops = np.hstack([np.where(is_everywhere, grid.box.stop[:2], places + 1), np.ceil(source.bounds[:, 1])])

    def meeting(self, box: Box) -> np.ndarray:
        """The numbers of the outlines that may reach into a box along (samples, z, y, x)."""
        return np.flatnonzero(((self.starts < box.stop) & (self.stops > box.start)).all(1))

    def read_box(self, box: Box) -> np.ndarray:
        start, shape = np.array(self.grid.box.start), np.ones(4, int)
        start[self._axes] += box.start
        shape[self._axes] = box.shape
        window, values = Box.at(start, shape), np.zeros(shape, self.dtype)
        met = self.meeting(window)
        # The largest come first, so that one within another survives.
        for number in sorted(met.tolist(), key=lambda number: -_enclosed_area(self.source.outlines[number])):
            part = Box.at(self.starts[number], self.stops[number] - self.starts[number]) & window
            for rings in self.source.outlines[number].polygons:
                is_inside = _filled(rings, Box(part.start[2:], part.stop[2:]))
                np.copyto(values[part.within(window)], int(self._ids[number]), where=is_inside)
        return values.reshape(box.shape)

    def stored_boxes(self) -> list[Box]:
        met, whole = self.meeting(self.grid.box), Box.of_shape(self.shape)
        starts, stops = ((corner[met] - self.grid.box.start)[:, self._axes] for corner in (self.starts, self.stops))
        cells = np.unique(np.stack([starts // self.chunks, -(-stops // self.chunks)], axis=1), axis=0) * self.chunks
        return [Box.at(start, stop - start) & whole for start, stop in cells]


def lacks_grid(raster: Raster) -> bool:
    """Whether these are outlines from another program, which does not say how large their image is."""
    return isinstance(raster.stored.array, OutlineArray) and raster.stored.array.source.grid is None


def traced(labels: Labels, monitor: Monitor) -> Iterator[Outline]:
    """The exact outline of each object on each plane, by sample, plane and id. `z` and `t` are EVERY without that axis.

    Polygons are valid: each has its outer ring first and then its holes, and no ring crosses or touches itself.
    """
    grid = Grid.of(labels)
    tiles = labels.box.tiles(_TRACED_AT_ONCE[len(labels.shape)])
    for sample in range(labels.samples):
        pieces: dict[tuple[int, int], list[Any]] = {}
        for done, tile in enumerate(tiles, sample * len(tiles)):
            monitor.progress("Tracing outlines", done, labels.samples * len(tiles))
            corner = np.add(with_z(tile.start, 3, 0), grid.box.start[1:])
            for key, piece in _trace_tile(labels.read(tile, sample), corner, labels.name):
                pieces.setdefault(key, []).append(piece)
            if tile.stop[-2:] == labels.shape[-2:]:
                for (plane, label), parts in sorted(pieces.items()):
                    z, t = plane if len(labels.shape) == 3 else EVERY, sample if labels.samples > 1 else EVERY
                    yield Outline(_polygons_of(parts), f"object-{label}", z, t)
                pieces = {}


def _trace_tile(labels: np.ndarray, corner: np.ndarray, name: str) -> Iterator[tuple[tuple[int, int], Any]]:
    """Each plane and id, with the union of the rectangles that its runs of pixels make."""
    starts = run_starts(labels)
    ids, lengths = labels.ravel()[starts], np.diff(starts, append=labels.size)
    runs = np.flatnonzero(IdCoder(name).encode(ids) > 0)
    runs = runs[np.argsort(ids[runs], kind="stable")]
    z, y, x = np.unravel_index(starts[runs], with_z(labels.shape, 3, 1)) + corner[:, None]
    rectangles, ids = shapely.box(x, y, x + lengths[runs], y + 1), ids[runs]
    for group in np.split(np.arange(len(runs)), pair_starts(ids, z))[1:]:
        yield (int(z[group[0]]), int(ids[group[0]])), shapely.union_all(rectangles[group])


def _polygons_of(pieces: Sequence[Any]) -> list[list[np.ndarray]]:
    area = pieces[0] if len(pieces) == 1 else shapely.union_all(pieces)
    return [[_corners(ring) for ring in shapely.get_rings(polygon)] for polygon in shapely.get_parts(area)]


def _corners(ring: Any) -> np.ndarray:
    """The points at which a ring of upright and level sides turns, without the first again at the end."""
    points = shapely.get_coordinates(ring).astype(np.int64)
    is_level = np.diff(points[:, 1]) == 0
    return points[:-1][is_level != np.roll(is_level, 1)]


def _filled(rings: Sequence[np.ndarray], box: Box) -> np.ndarray:
    """The pixels of a `box` (y, x) in an odd number of `rings`. A centre on a shared edge goes to one side."""
    # From here on the centres of the box's pixels are whole numbers from 0.
    origin = np.add(box.start[::-1], 0.5)
    x0, y0 = (np.concatenate(rings) - origin).T
    x1, y1 = (np.concatenate([part for ring in rings for part in (ring[1:], ring[:1])]) - origin).T
    # Both areas then compute a shared edge from the same end, and so round it alike.
    x0, y0, x1, y1 = np.where(y0 <= y1, (x0, y0, x1, y1), (x1, y1, x0, y0))
    height, width = box.shape
    first, stop = np.ceil((y0, y1)).clip(0, height).astype(int)
    counts = stop - first
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edges)) + (first + counts - counts.cumsum())[edges]
    crossings = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    toggles = np.zeros((height, width + 1), bool)
    np.logical_xor.at(toggles, (rows, (np.floor(crossings) + 1).clip(0, width).astype(int)), True)
    return np.logical_xor.accumulate(toggles, axis=1)[:, :-1]


def _enclosed_area(outline: Outline) -> float:
    """By the shoelace formula, with any holes counted in."""
    rings = (ring - ring[0] for rings in outline.polygons for ring in rings)
    return max(abs(float(ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1])) / 2 for ring in rings)


def _object_ids(outlines: Sequence[Outline], places: np.ndarray) -> np.ndarray:
    """Ids from our own names, or from names that are all distinct numbers. The others are numbered after them."""
    names = [outline.name.strip() for outline in outlines]
    if all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        numbers = list(map(int, names))
        if 0 not in numbers and len(set(zip(places[:, 0], numbers, strict=True))) == len(names):
            return np.array(numbers, np.uint64)
    ids = np.zeros(len(names), np.uint64)
    seen: Counter[tuple[int, ...]] = Counter()
    for number, (name, place) in enumerate(zip(names, places.tolist(), strict=True)):
        if (own := _OWN_NAME.fullmatch(name)) and (label := int(own[1])) <= _MAX_ID:
            seen[label, *place] += 1
            # A copy, or a half that was cut off, keeps the name but is another object.
            ids[number] = label if seen[label, *place] == 1 else 0
    ids[ids == 0] = np.arange(np.count_nonzero(ids == 0), dtype=np.uint64) + ids.max(initial=0) + 1
    return ids
