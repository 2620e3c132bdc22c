"""webKnossos data sets whose layers are zarr: a file at the root describes them all."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from affseg.geometry import Box
from affseg.store.formats.metadata import ArrayMetadata
from affseg.store.formats.tree import Key, Tree
from affseg.store.lazy import Cropped

METADATA = "datasource-properties.json"


@dataclass(frozen=True)
class WebknossosLayer:
    """A layer of a data set. `mags` holds the entry of each level by the name of its folder, finest first."""

    properties: Mapping[str, Any]
    scale: Any
    mags: dict[str, Any]

    def level(self, array: Any, name: str) -> tuple[Any, ArrayMetadata]:
        """The part of a level that holds data, since webKnossos pads arrays to whole shards; and its place."""
        entry, bounds = self.mags[name], self.properties["boundingBox"]
        factors = _factors(entry)
        order = {"c": 0, "x": 1, "y": 2, "z": 3} if len(array.shape) == 4 else {"x": 0, "y": 1, "z": 2}
        order = entry.get("axisOrder") or order
        axes = "".join(next((a for a, place in order.items() if place == n), "s") for n in range(len(array.shape)))
        corner = np.array(bounds["topLeft"])
        end = corner + [bounds[side] for side in ("width", "height", "depth")]
        scale = {"factor": self.scale} if isinstance(self.scale, list) else self.scale

        def along_axes(xyz: np.ndarray, others: Any) -> tuple[Any, ...]:
            return tuple(xyz["xyz".index(a)].item() if a in "xyz" else n for a, n in zip(axes, others, strict=True))

        whole = Box.of_shape(array.shape)
        box = Box(along_axes(corner // factors, whole.start), along_axes(-(-end // factors), whole.stop)) & whole
        sizes = along_axes(factors * scale["factor"], [1] * len(axes))
        units = [scale.get("unit", "nm")] * len(axes)
        return Cropped(array, box), ArrayMetadata(axes, sizes, np.multiply(sizes, box.start).tolist(), units)


def layer_at(tree: Tree, key: Key) -> WebknossosLayer | None:
    source = tree.document((*key[:-1], METADATA)) if key else None
    if not source:
        return None
    properties = next((layer for layer in source["dataLayers"] if layer["name"] == key[-1]), None)
    if not properties or not properties.get("dataFormat", "").startswith("zarr"):
        return None
    mags = sorted(properties["mags"], key=lambda entry: _factors(entry).prod())
    return WebknossosLayer(properties, source["scale"], {_folder(entry): entry for entry in mags})


def _factors(entry: Mapping[str, Any]) -> np.ndarray:
    return np.broadcast_to(entry["mag"], 3)


def _folder(entry: Mapping[str, Any]) -> str:
    factors = _factors(entry).tolist()
    usual = str(factors[0]) if len(set(factors)) == 1 else "-".join(map(str, factors))
    return re.split(r"[/\\]", entry.get("path", usual).rstrip("/"))[-1]
