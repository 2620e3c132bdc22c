"""The attributes by which gunpowder, funlib, xarray, ilastik, PlantSeg and N5's viewers describe an array."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from affseg.store.axes import partial_axes
from affseg.store.formats.metadata import ArrayMetadata
from affseg.store.formats.tree import Key, Node, Tree

_NAME_KEYS = ("axis_names", "_ARRAY_DIMENSIONS", "dimension_names", "DIMENSION_LABELS", "axes")
_SIZE_KEYS = ("voxel_size", "resolution", "pixelResolution")
#: Of a longer axis, only the first positions are read.
_MAX_POSITIONS = 2**20


def metadata_from_attributes(tree: Tree, key: Key, node: Node, inherited: Mapping[str, Any]) -> ArrayMetadata:
    """Read an array's metadata from its attributes, and from those `inherited` from its pyramid."""
    attributes = {**inherited, **node.attributes}
    if isinstance(attributes.get("transform"), Mapping) and "scale" in attributes["transform"]:
        return _from_cosem(attributes["transform"])
    stated = _from_lists(attributes, reverse=node.is_reversed)
    if "axistags" in attributes:
        tagged = _from_ilastik(attributes)
        return tagged if stated.size is None else replace(stated, axes=tagged.axes)
    names = attributes.get("_ARRAY_DIMENSIONS") or attributes.get("dimension_names")
    if names and stated.size is None and stated.offset is None:
        return _from_coordinates(tree, key, names, node, stated)
    return stated


def _from_lists(attributes: Mapping[str, Any], *, reverse: bool) -> ArrayMetadata:
    names = next((attributes[key] for key in _NAME_KEYS if attributes.get(key)), ())
    names = [name.get("name") if isinstance(name, Mapping) else name for name in names]
    size, units = _voxel_size(attributes)
    offset = _numbers(attributes.get("offset"))
    factors = _numbers(attributes.get("downsamplingFactors"))
    if size and factors:
        size = [length * factor for length, factor in zip(size, factors, strict=False)]
    order = slice(None, None, -1 if reverse else 1)
    units = [units] if isinstance(units, str) else list(units or ())
    lone = [key for key in _SIZE_KEYS if size is None and np.size(attributes.get(key) or ()) == 1]
    return ArrayMetadata(
        partial_axes(names[order], (attributes.get("types") or ())[order]),
        size and size[order],
        offset and offset[order],
        units[order],
        notes=[f"The file's {key} is one number, and not one for each axis, so it is not used." for key in lone],
    )


def _voxel_size(attributes: Mapping[str, Any]) -> tuple[list[float] | None, Any]:
    units = attributes.get("units", attributes.get("unit"))
    if isinstance(attributes.get("pixelResolution"), Mapping):
        return _numbers(attributes["pixelResolution"]["dimensions"]), attributes["pixelResolution"].get("unit")
    if size := _numbers(attributes.get("element_size_um")):
        return size, "micrometer"
    sizes = (_numbers(attributes.get(key)) for key in _SIZE_KEYS)
    return next(filter(None, sizes), None), units


def _numbers(values: Any) -> list[float] | None:
    """A list with one number for each axis. A single number under the same name means something else."""
    return [float(value) for value in values] if isinstance(values, list) and len(values) > 1 else None


def _from_cosem(transform: Mapping[str, Any]) -> ArrayMetadata:
    order = slice(None, None, -1 if transform.get("ordering", transform.get("order")) == "F" else 1)
    names, size, offset, units = (transform.get(key, [])[order] for key in ("axes", "scale", "translate", "units"))
    return ArrayMetadata(partial_axes(names), size, offset or None, units, offset_is_centre=True)


def _from_ilastik(attributes: Mapping[str, Any]) -> ArrayMetadata:
    tags = json.loads(attributes["axistags"])["axes"]
    names = [tag["key"] for tag in tags]
    # A resolution of 0 means that it is not known.
    sizes = [tag.get("resolution") for tag in tags]
    is_calibrated = any(size for name, size in zip(names, sizes, strict=True) if name in "zyx")
    units = json.loads(attributes.get("axis_units", "{}"))
    size = [size or 1 for size in sizes] if is_calibrated else None
    return ArrayMetadata(partial_axes(names), size, None, [units.get(name) for name in names])


def _from_coordinates(
    tree: Tree, key: Key, names: Sequence[str | None], node: Node, stated: ArrayMetadata
) -> ArrayMetadata:
    """Read xarray's coordinates: the positions along each axis, in an array named after that axis."""
    size, offset, units = [1.0] * len(names), [0.0] * len(names), [None] * len(names)
    notes = []
    for place, (name, letter, length) in enumerate(zip(names, stated.axes or "", node.shape or (), strict=False)):
        sibling = tree.node((*key[:-1], name)) if key and name and letter in "zyx" else None
        if sibling and sibling.shape == (length,):
            array = tree.array((*key[:-1], str(name)))
            if array.dtype.kind not in "iuf":
                continue
            positions = np.asarray(array[:_MAX_POSITIONS], float)
            # An axis that runs backwards is measured from its other end, so that crops keep their place on it.
            positions *= -1 if positions[-1] < positions[0] else 1
            size[place] = float(f"{np.ptp(positions) / (len(positions) - 1):.12g}") if length > 1 else 1.0
            offset[place] = positions[0]
            units[place] = sibling.attributes.get("units", sibling.attributes.get("unit"))
            if not np.allclose(np.diff(positions), size[place], rtol=0.01, atol=0):
                notes.append(f"The {name} positions of {tree.path(key)} are uneven, so their mean step is used.")
    if set(size) == {1} and not any(offset) and not any(units):
        return stated
    return ArrayMetadata(stated.axes, size, offset, units, offset_is_centre=True, notes=notes)
