"""OME-Zarr's metadata, from 0.1 to 0.6. It is read leniently, since every validator refuses some real files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.store.axes import partial_axes
from affseg.store.formats.metadata import ArrayMetadata
from affseg.store.formats.tree import Node


def ome_attributes(node: Node) -> Mapping[str, Any]:
    """A group's OME attributes, which versions since 0.5 nest under one key."""
    nested = node.attributes.get("ome")
    return {**node.attributes, **nested} if isinstance(nested, Mapping) else node.attributes


def multiscale_of(node: Node) -> Any:
    return next(iter(ome_attributes(node).get("multiscales") or ()), None)


def metadata_from_ome(multiscale: Any, level: int, array: Node, name: str) -> ArrayMetadata:
    ndim = len(array.shape or ())
    transforms = multiscale["datasets"][level].get("coordinateTransformations") or []
    if "coordinateSystems" in multiscale:
        # Since 0.6, the multiscale's own transforms lead to further systems, such as an atlas's, which we do not use.
        axes = _output_system(multiscale["coordinateSystems"], transforms[0])["axes"]
    else:
        axes = [{"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx" if ndim == 5 else ())]
        transforms = [*transforms, *(multiscale.get("coordinateTransformations") or ())]
    if axes and len(axes) != ndim:
        raise ValueError(f"it names {len(axes)} axes, and the array has {ndim}")
    size = offset = None
    for transform in transforms:
        for step in transform["transformations"] if transform["type"] == "sequence" else [transform]:
            size, offset = _transformed(size, offset, step, ndim, name)
    order = slice(None, None, -1 if array.is_reversed and axes and axes[0]["name"] == "x" else 1)
    axes = axes[order]
    return ArrayMetadata(
        partial_axes([axis["name"] for axis in axes], [axis.get("type") for axis in axes]),
        None if size is None else size[order].tolist(),
        None if offset is None else offset[order].tolist(),
        [axis.get("unit") for axis in axes],
        offset_is_centre=True,
    )


def _output_system(systems: Any, transform: Any) -> Any:
    """The coordinate system that a level's transform leads to. Drafts of 0.6 name it by a bare string."""
    output = transform["output"]
    name = output if isinstance(output, str) else output["name"]
    for system in systems:
        if system["name"] == name:
            return system
    raise ValueError(f"it lacks the coordinate system '{name}'")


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
    size = values if size is None else size * values
    return size, None if offset is None else offset * values
