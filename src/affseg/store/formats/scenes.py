"""Files that hold one image or several scenes. Inside one, `/1` is its second scene and `/1/2` a level of that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from affseg.errors import InputError
from affseg.store.formats.metadata import ArrayMetadata
from affseg.store.formats.tree import Key
from affseg.store.image import StoredArray
from affseg.store.lazy import Stack
from affseg.store.paths import listing


class Spacing(NamedTuple):
    """The size of a voxel along one axis, and the offset if there is one, in `unit` as the file spells it."""

    size: float
    unit: Any = None
    offset: float | None = None


#: By the letter of each spatial axis whose spacing the file states.
Calibration = Mapping[str, Spacing]


def calibration(unit: str | None, **sizes: Any) -> Calibration:
    """The spacings of the axes `z`, `y` and `x`, leaving out any that is None or 0."""
    # Many files hold sizes as float32 or as fractions, which are seldom exact.
    return {axis: Spacing(float(f"{abs(size):.7g}"), unit) for axis, size in sizes.items() if size}


@dataclass(frozen=True)
class Scene:
    """One image of a file. `axes` has a letter for each axis of its `levels`, as in `ArrayMetadata`."""

    #: Lazy arrays, finest first.
    levels: Sequence[Any]
    axes: str
    calibration: Calibration = field(default_factory=dict)
    channel_names: Sequence[str] = ()
    notes: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_lossy: bool = False
    #: The scene before its palette was applied or its grey inverted.
    unconverted: "Scene | None" = None

    def stored(self, paths: Sequence[str], level: int = 0) -> StoredArray:
        """The scene from `level` on, where `paths` open that level and each coarser one."""
        arrays = self.levels[level:]
        metadata = self._metadata(Path(paths[0]).name)
        if level:
            factors = np.round(np.divide(self.levels[0].shape, arrays[0].shape))
            metadata = replace(metadata, size=(factors * (metadata.size or 1)).tolist())
        return metadata.attach(
            arrays[0],
            paths[0],
            attributes=self.attributes,
            channel_names=self.channel_names,
            coarser_levels=arrays[1:],
            level_paths=paths,
            is_lossy=self.is_lossy,
            unconverted=self.unconverted and self.unconverted.stored(paths, level),
        )

    def _metadata(self, name: str) -> ArrayMetadata:
        if not self.calibration:
            return ArrayMetadata(self.axes, notes=self.notes)
        # Until it is known what an unnamed axis holds, it may be the planes.
        letters = self.axes if "z" in self.axes else self.axes.replace("?", "z")
        size, units, offset = zip(*(self.calibration.get(axis, Spacing(1.0)) for axis in letters), strict=True)
        notes = list(self.notes)
        has_planes = any(axis == "z" and n > 1 for axis, n in zip(letters, self.levels[0].shape, strict=True))
        if has_planes and "z" not in self.calibration:
            notes.append(f"{name} states no distance between its planes. Give the voxel size.")
        origin = None if set(offset) == {None} else [start or 0.0 for start in offset]
        return ArrayMetadata(self.axes, size, origin, units, notes=notes)


class SceneFile(ABC):
    """The reader of a format. It is closed once the headers are read, so its arrays open the file for themselves."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def titles(self) -> dict[int, str]:
        """The numbers of the scenes, without thumbnails, and what the file calls each."""
        return {0: ""}

    @abstractmethod
    def scene(self, number: int) -> Scene: ...

    def has_scene(self, number: int) -> bool:
        return number in self.titles()

    def joined(self) -> Scene | None:
        """Several scenes as the samples of one image, if they are alike."""
        first, *others = scenes = [self.scene(number) for number in self.titles()]
        traits = [(s.levels[0].shape, s.levels[0].dtype, s.axes, s.calibration, s.channel_names) for s in scenes]
        if not others or any(each != traits[0] for each in traits):
            return None
        return replace(first, levels=[Stack([s.levels[0] for s in scenes], [len(scenes)])], axes="p" + first.axes)

    def close(self) -> None:  # noqa: B027 - most readers hold nothing open.
        pass

    def keys(self) -> list[Key]:
        """The inner paths of the images: one that is empty, if the whole file is one image."""
        return [()] if len(self.titles()) == 1 or self.joined() else [(str(number),) for number in self.titles()]

    def open(self, inner: Key) -> StoredArray:
        titles = self.titles()
        name = str(self.path.joinpath(*inner))
        if not titles:
            raise InputError(f"{self.path} holds no image. Choose another file.")
        if not inner and len(titles) > 1 and (joined := self.joined()):
            return joined.stored([name])
        key = inner or [str(number) for number in titles if len(titles) == 1]
        if len(key) in (1, 2) and all(map(str.isdecimal, key)) and self.has_scene(int(key[0])):
            scene = self.scene(int(key[0]))
            level = int(key[1]) if len(key) == 2 else 0
            if level < len(scene.levels):
                coarser = [str(self.path / key[0] / str(n)) for n in range(level + 1, len(scene.levels))]
                return scene.stored([name, *coarser], level)
        names = listing([f"{number} ({title})" if title else str(number) for number, title in titles.items()])
        fault = f"{name} does not exist. {self.path} contains" if inner else f"{self.path} contains several images"
        raise InputError(f"{fault}: {names}. Name one: {self.path / str(min(titles))}")
