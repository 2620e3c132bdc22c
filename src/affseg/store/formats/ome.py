"""OME-Zarr's metadata, from 0.1 to 0.5. It is read leniently, since every validator refuses some real files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.store.axes import known_letters
from affseg.store.formats.stated import Stated
from affseg.store.formats.tree import Node


def ome_attributes(node: Node) -> Mapping[str, Any]:
    """Version 0.5 nests them under one key."""
    nested = node.attributes.get("ome")
    return {**node.attributes, **nested} if isinstance(nested, Mapping) else node.attributes


def multiscale_of(node: Node) -> Any:
    return next(iter(ome_attributes(node).get("multiscales") or ()), None)


def stated_by_ome(multiscale: Any, level: int, array: Node, name: str) -> Stated:
    ndim = len(array.shape or ())
    if "coordinateSystems" in multiscale:
        raise InputError(f"{name} is an OME-Zarr newer than version 0.5. Export it as 0.4 or 0.5.")
    axes = [{"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx" if ndim == 5 else ())]
    if axes and len(axes) != ndim:
        raise ValueError(f"it names {len(axes)} axes, and the array has {ndim}")
    size = offset = None
    # The multiscale's own transforms apply after those of the level.
    for owner in (multiscale["datasets"][level], multiscale):
        for transform in owner.get("coordinateTransformations") or ():
            size, offset = _transformed(size, offset, transform, ndim, name)
    order = slice(None, None, -1 if array.is_reversed and axes and axes[0]["name"] == "x" else 1)
    axes = axes[order]
    return Stated(
        known_letters([axis["name"] for axis in axes], [axis.get("type") for axis in axes]),
        None if size is None else size[order].tolist(),
        None if offset is None else offset[order].tolist(),
        [axis.get("unit") for axis in axes],
        offset_is_centre=True,
    )


def _transformed(size: Any, offset: Any, transform: Any, ndim: int, name: str) -> tuple[Any, Any]:
    kind = transform["type"]
    if kind == "identity":
        return size, offset
    if kind not in ("scale", "translation") or kind not in transform:
        raise InputError(f"{name} is placed by a '{kind}' that is not a plain scale or translation. Export it again.")
    values = np.array(transform[kind], float)
    if values.shape != (ndim,):
        raise ValueError(f"its {kind} has {values.size} numbers for {ndim} axes")
    if kind == "translation":
        return size, values if offset is None else offset + values
    return values if size is None else size * values, None if offset is None else offset * values
