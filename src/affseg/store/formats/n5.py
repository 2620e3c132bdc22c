"""N5 arrays, through tensorstore."""

import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from affseg.geometry import Box
from affseg.store import limits
from affseg.store.formats.read_errors import check_still_there, reading, require
from affseg.store.formats.tree import Node
from affseg.store.lazy import LazyArray

METADATA = "attributes.json"


def node_of(attributes: Mapping[str, Any]) -> Node:
    is_array = "dimensions" in attributes and "dataType" in attributes
    shape = tuple(map(operator.index, reversed(attributes["dimensions"]))) if is_array else None
    return Node(dict(attributes), shape, is_reversed=True)


class N5Array(LazyArray):
    """An N5 array, transposed so that x is last, as in every other Python reader."""

    def __init__(self, folder: Path, attributes: Mapping[str, Any]) -> None:
        self._folder = folder.resolve()
        tensorstore = require("tensorstore", "N5")
        spec: dict[str, Any] = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{self._folder.as_posix()}/"}}
        with reading(f"The N5 array {folder}"):
            if "compressionType" in attributes and "compression" not in attributes:
                # N5 before 2.0 names its compression in a way that tensorstore does not read.
                metadata = {key: attributes[key] for key in ("dimensions", "blockSize", "dataType")}
                metadata["compression"] = {"type": attributes["compressionType"]}
                spec |= {"metadata": metadata, "open": True, "assume_metadata": True}
            self._store = tensorstore.open(spec, read=True).result().T
        super().__init__(self._store.shape, self._store.dtype.numpy_dtype, self._store.chunk_layout.read_chunk.shape)
        limits.check_chunks(str(folder), self.chunks, self.dtype.itemsize)

    def read_box(self, box: Box) -> np.ndarray:
        values = self._store[box.slices].read().result()
        check_still_there(self._folder / METADATA)
        return values
