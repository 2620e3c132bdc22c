"""Imaris 5.5 and later, which is HDF5 with a padded array for each level, time point and channel."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store.formats.hdf5 import Hdf5Tree
from affseg.store.formats.scenes import Scene, SceneFile, calibration
from affseg.store.formats.tree import Key
from affseg.store.lazy import Cropped, Stack

#: The group that holds the voxels.
DATA = "DataSet"


class ImarisFile(SceneFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._tree = Hdf5Tree(path)

    def close(self) -> None:
        self._tree.close()

    def scene(self, number: int) -> Scene:
        levels = [self._level(key) for key in self._numbered((DATA,), "ResolutionLevel")]
        if not levels:
            raise InputError(f"{self.path} is HDF5, but holds no Imaris image. If it is damaged, copy it again.")
        image = self._attributes(("DataSetInfo", "Image"))
        # The extents reach to the outer faces of the voxels, and list x first.
        extents = [float(image.get(f"ExtMax{n}", 0)) - float(image.get(f"ExtMin{n}", 0)) for n in (2, 1, 0)]
        sizes = {axis: extent / n for axis, extent, n in zip("zyx", extents, levels[0].shape[2:], strict=True)}
        names = [self._attributes(key).get("Name", "") for key in self._numbered(("DataSetInfo",), "Channel")]
        return Scene(levels, "sczyx", calibration(image.get("Unit") or "µm", **sizes), names)

    def _level(self, key: Key) -> Stack:
        times = self._numbered(key, "TimePoint")
        volumes = [self._volume(channel) for time in times for channel in self._numbered(time, "Channel")]
        return Stack(volumes, [len(times), len(volumes) // len(times)])

    def _volume(self, key: Key) -> Cropped:
        sizes = self._attributes(key)
        return Cropped(self._tree.array((*key, "Data")), Box.of_shape([int(sizes[f"ImageSize{a}"]) for a in "ZYX"]))

    def _numbered(self, parent: Key, word: str) -> list[Key]:
        """The groups "`word` 0", "`word` 1" and so on."""
        keys = ((*parent, f"{word} {number}") for number in itertools.count())
        return list(itertools.takewhile(self._tree.node, keys))

    def _attributes(self, key: Key) -> Mapping[str, Any]:
        """Imaris stores each attribute as an array of single characters."""
        node = self._tree.node(key)
        attributes = node.attributes if node else {}
        return {name: "".join(map(str, text)) if isinstance(text, list) else text for name, text in attributes.items()}
