"""Classes of voxels: their names, and the strokes and clicks that mark them, stored beside the painted labels."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from affseg.annotation.paint_cache import PaintCache
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.geometry import Box, Shape, with_z
from affseg.ops.codes import HIDDEN, UNPAINTED
from affseg.store.atomic import replacing, write_bytes
from affseg.store.image import standard_axes, standard_index, standard_shape
from affseg.store.project import Project
from affseg.store.records import Record, read_record
from affseg.store.zarr_write import create_image, open_durably

_FORMAT_VERSION = 1
#: Strokes are bytes, and the number of a class is never given to another.
LAST_NUMBER = 255
_MAX_NAME_LENGTH = 60
_STROKES = "classes"
#: A click marks the pixels this near it, within its plane.
_CLICK_REACH = 2

#: The number of a class, a sample, and a voxel.
VoxelClick = tuple[int, int, Shape]
_Number = Annotated[int, Field(ge=1, le=LAST_NUMBER)]


class _ClassFile(Record):
    format_version: int = _FORMAT_VERSION
    names: dict[_Number, str] = Field(default_factory=dict)
    removed: dict[_Number, str] = Field(default_factory=dict)
    #: By the name of the painting's folder.
    clicks: dict[str, tuple[VoxelClick, ...]] = Field(default_factory=dict)


class ClassLabels:
    """The classes of a project. One thread changes them, and any may read."""

    def __init__(self, project: Project) -> None:
        self._folder = project.annotations
        self._path = self._folder / "classes.json"
        self._stored = read_record(self._path, _ClassFile) if self._path.exists() else _ClassFile()
        self._marks: dict[Path, ClassMarks] = {}

    @property
    def names(self) -> Mapping[int, str]:
        """The name of each class, by the number that strokes and clicks carry."""
        return self._stored.names

    def add(self, name: str) -> int:
        """Add a class, and return its number. A removed class of this name comes back with its marks."""
        name = self._valid_name(name)
        removed = dict(self._stored.removed)
        number = next((n for n in removed if removed[n] == name), max([0, *removed, *self.names]) + 1)
        if number > LAST_NUMBER:
            raise InputError(f"A project can have {LAST_NUMBER} classes, removed ones included. Rename one instead.")
        removed.pop(number, None)
        self._update(names=dict(sorted({**self.names, number: name}.items())), removed=removed)
        return number

    def rename(self, number: int, name: str) -> None:
        self._update(names={**self.names, number: self._valid_name(name)})

    def remove(self, number: int) -> None:
        """Remove a class. Its strokes and clicks stay in the files, and no longer count."""
        names = dict(self.names)
        self._update(removed=self._stored.removed | {number: names.pop(number)}, names=names)

    def marks_on(self, pair: Pair) -> ClassMarks | None:
        """The class marks on an image; None unless its labels are painted in the project."""
        painting = Path(pair.labels.source.path or "").parent
        if painting.parent != self._folder:
            return None
        marks = self._marks.get(painting) or self._marks.setdefault(painting, ClassMarks(self, pair, painting))
        # The user may have chosen other channels since.
        marks.raw = pair.raw
        return marks

    def clicks_on(self, painting: Path) -> tuple[VoxelClick, ...]:
        return self._stored.clicks.get(painting.name, ())

    def store_clicks(self, painting: Path, clicks: tuple[VoxelClick, ...]) -> None:
        """Replace the clicks on a painting. Those of removed classes stay."""
        dormant = tuple(click for click in self.clicks_on(painting) if click[0] in self._stored.removed)
        self._update(clicks=self._stored.clicks | {painting.name: clicks + dormant})

    @property
    def is_saved(self) -> bool:
        return all(strokes.is_saved for strokes in self._open_strokes().values())

    def flush(self) -> None:
        for strokes in self._open_strokes().values():
            strokes.flush()

    def write_unsaved(self, annotations: Path) -> None:
        """Bring the strokes up to date in a copy of the project's `annotations`."""
        for painting, strokes in self._open_strokes().items():
            strokes.write_unsaved(open_durably(annotations / painting.name / _STROKES))

    def _open_strokes(self) -> dict[Path, PaintCache]:
        return {painting: marks.strokes for painting, marks in list(self._marks.items()) if marks.are_strokes_open}

    def _valid_name(self, name: str) -> str:
        name = " ".join(name.split())
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InputError(f"Type a name of up to {_MAX_NAME_LENGTH} letters for the class, such as: mitochondrion")
        if name in self.names.values():
            raise InputError(f"There is a class '{name}' already. Choose another name.")
        return name

    def _update(self, **changes: object) -> None:
        stored = self._stored.model_copy(update=changes)
        write_bytes(self._path, stored.model_dump_json().encode())
        self._stored = stored


class ClassMarks(Pair):
    """One painted image, whose codes are the numbers of the classes where any is marked."""

    def __init__(self, classes: ClassLabels, painted: Pair, painting: Path) -> None:
        super().__init__(painted.raw, painted.labels)
        self._classes, self._painting, self._path = classes, painting, painting / _STROKES
        self._strokes: PaintCache | None = None
        self._edits: set[tuple[int, Box]] = set()
        self._lock = threading.Lock()

    @property
    def are_strokes_open(self) -> bool:
        return self._strokes is not None

    @property
    def has_strokes(self) -> bool:
        return self.are_strokes_open or self._path.exists()

    @property
    def strokes(self) -> PaintCache:
        """The array to paint on, with the standard axes. It is made when it is first asked for."""
        with self._lock:
            if self._strokes is None:
                self._strokes = self._open_strokes()
            return self._strokes

    @property
    def clicks(self) -> list[VoxelClick]:
        return list(filter(self._is_valid, self._classes.clicks_on(self._painting)))

    def set_clicks(self, clicks: Iterable[VoxelClick]) -> None:
        """Replace this image's clicks. Those outside it are left out."""
        valid = tuple(filter(self._is_valid, clicks))
        if changed := {*valid} ^ {*self.clicks}:
            self._classes.store_clicks(self._painting, valid)
            self._record_edits((sample, _click_box(voxel)) for _, sample, voxel in changed)

    def take_edits(self) -> set[tuple[int, Box]]:
        """The samples and boxes that have changed since the last call."""
        with self._lock:
            edits, self._edits = self._edits, set()
        return edits

    def read_codes(self, box: Box, sample: int) -> np.ndarray:
        part = box & self.raw.box
        numbers = np.zeros(part.shape, np.int32)
        if part.size and self.has_strokes:
            numbers[...] = self.strokes[standard_index(self.raw, part, sample)]
        for number, clicked, voxel in self.clicks:
            near = _click_box(voxel) & part
            if clicked == sample and near.size:
                numbers[near.within(part)] = number
        codes = np.full(box.shape, HIDDEN, np.int32)
        codes[part.within(box)] = np.where(np.isin(numbers, list(self._classes.names)), numbers, UNPAINTED)
        return codes

    def labelled_cells(self, grid: Shape) -> list[tuple[int, Box]]:
        places = [(sample, _click_box(voxel)) for _, sample, voxel in self.clicks]
        for chunk in self.strokes.stored_boxes() if self.has_strokes else ():
            places += self._places(chunk)
        return sorted({(sample, cell) for sample, box in places for cell in (box & self.raw.box).cells(grid)})

    def _is_valid(self, click: VoxelClick) -> bool:
        number, sample, voxel = click
        is_inside = len(voxel) == len(self.raw.shape) and self.raw.box.contains(voxel)
        return is_inside and 0 <= sample < self.raw.samples and number in self._classes.names

    def _open_strokes(self) -> PaintCache:
        axes, shape = standard_axes(self.raw), standard_shape(self.raw)
        if not self._path.exists():
            with replacing(self._path) as scratch:
                create_image(scratch, axes, shape, np.uint8, self.raw.frame, (1, 256, 256))
        strokes = PaintCache(open_durably(self._path), lambda box, _: self._record_edits(self._places(box)))
        if strokes.shape != shape:
            raise InputError(f"The strokes in {self._path} do not fit {self.raw.name}. Restore or delete that folder.")
        return strokes

    def _places(self, box: Box) -> list[tuple[int, Box]]:
        """The samples and spatial boxes that a box of the strokes' array stands for."""
        samples, space = self.labels.split_box(box)
        return [(sample, space) for sample in samples]

    def _record_edits(self, places: Iterable[tuple[int, Box]]) -> None:
        with self._lock:
            self._edits.update(places)


def _click_box(voxel: Shape) -> Box:
    return Box.of_voxel(voxel).grow(with_z((_CLICK_REACH, _CLICK_REACH), len(voxel), z=0))
