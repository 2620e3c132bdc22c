"""Opening zarr v2 and v3 arrays, with the attributes of OME-Zarr, funlib, gunpowder and xarray."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from affseg.errors import InputError, did_you_mean
from affseg.geometry import NANOMETERS, Box
from affseg.store.axes import letters_of, unit_of
from affseg.store.image import StoredArray

_METADATA = ("zarr.json", ".zarray", ".zgroup")
_DEEPEST = 8


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in _METADATA)


def find_images(path: Path, depth: int = 0) -> Iterator[Path]:
    """The arrays and OME-Zarr images at or below `path`, which need not be a group."""
    node = _open_node(path) if is_zarr(path) else None
    if isinstance(node, zarr.Array):
        yield path
    elif node is not None and _multiscale(node):
        yield path
        yield from find_images(path / "labels", depth + 1)
    elif path.is_dir() and depth < _DEEPEST:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from find_images(child, depth + 1)


def open_zarr(path: Path) -> StoredArray:
    """The image at `path`, or the only one below it."""
    if not path.exists():
        raise _not_found(path)
    found = list(find_images(path))
    if not found:
        raise InputError(f"{path} holds no array. Choose a zarr array or an OME-Zarr image.")
    if found[0] != path and len(found) > 1:
        raise InputError(f"{path} contains several arrays: {_listing(found, path)}. Name one, as in {found[0]}")
    try:
        return _describe(found[0])
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"The metadata of {found[0]} is malformed ({error!r}). Export the image again.") from error


def path_of(array: Any) -> Path | None:
    """The folder of a zarr array that lies on this computer."""
    if isinstance(array, zarr.Array) and isinstance(array.store, LocalStore):
        return (array.store.root / array.path).resolve()
    return None


def stored_boxes(array: Any) -> list[Box] | None:
    """Boxes, over all the array's axes, outside which it is 0; None if that cannot be told without reading it."""
    if hasattr(array, "stored_boxes"):
        return array.stored_boxes()
    folder = path_of(array)
    if folder is None or array.fill_value:
        return None
    grid = array.shards or array.chunks
    keys = (re.sub(r"^c[./]", "", file.relative_to(folder).as_posix()) for file in folder.rglob("*"))
    places = (re.split(r"[./]", key) for key in keys if re.fullmatch(r"\d+([./]\d+)*", key))
    return [Box.at(np.array(place, int) * grid, grid) for place in places if len(place) == array.ndim]


def _open_node(path: Path) -> zarr.Array | zarr.Group:
    try:
        if (path / ".zarray").is_file():
            return zarr.open_array(path, mode="r", zarr_format=2)
        return zarr.open(path, mode="r", use_consolidated=False)
    except Exception as error:  # Broken JSON, unknown codecs and unknown types all differ.
        raise InputError(
            f"The zarr metadata of {path} cannot be used ({error}). "
            "Copy it again if it is damaged, or install the codec that it names."
        ) from error


def _multiscale(group: zarr.Array | zarr.Group) -> Any:
    attributes: Any = dict(group.attrs)
    return next(iter(attributes.get("ome", attributes).get("multiscales") or ()), None)


def _describe(path: Path) -> StoredArray:
    node = _open_node(path)
    if isinstance(node, zarr.Group):
        return _from_ome(path, node, 0)
    for parent in path.parents[:2]:
        if is_zarr(parent) and (multiscale := _multiscale(group := _open_node(parent))):
            levels = [parent / level["path"] for level in multiscale["datasets"]]
            if path in levels:
                return _from_ome(parent, group, levels.index(path))
    attributes: dict[str, Any] = dict(node.attrs)
    names = attributes.get("axis_names") or attributes.get("_ARRAY_DIMENSIONS")
    axes = letters_of(names or getattr(node.metadata, "dimension_names", None) or ())
    size, offset = attributes.get("voxel_size", attributes.get("resolution")), attributes.get("offset")
    units = attributes.get("units") or []
    units = [units] if isinstance(units, str) else units
    if axes and len(axes) != node.ndim:
        axes = None
    return _with_one_unit(node, path, axes, size, offset, units, attributes)


def _from_ome(path: Path, group: zarr.Array | zarr.Group, level: int) -> StoredArray:
    multiscale = _multiscale(group)
    levels = multiscale["datasets"][level:]
    arrays: list[Any] = [_open_node(path / entry["path"]) for entry in levels]
    ndim = arrays[0].ndim
    described = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx"[-ndim:])]
    size, offset = np.ones(ndim), np.zeros(ndim)
    for owner in (levels[0], multiscale):
        for transform in owner.get("coordinateTransformations") or ():
            size, offset = size * transform.get("scale", 1), offset * transform.get("scale", 1)
            offset = offset + transform.get("translation", 0)
    axes = letters_of([axis["name"] for axis in described])
    units = [axis.get("unit") for axis in described]
    return _with_one_unit(arrays[0], path, axes, size, offset, units, dict(group.attrs), arrays[1:])


def _with_one_unit(
    array: Any,
    path: Path,
    axes: str | None,
    size: Any,
    offset: Any,
    units: Sequence[Any],
    attributes: Mapping[str, Any],
    coarser: Sequence[Any] = (),
) -> StoredArray:
    """Keep the spatial entries of per-axis values, converted to the unit of the last axis."""

    def spatial(values: Sequence[Any]) -> list[Any]:
        if axes and len(values) == len(axes):
            return [value for value, axis in zip(values, axes, strict=True) if axis in "zyx"]
        return list(values[-3:])

    known = [unit_of(unit) for unit in spatial(units)]
    unit = known[-1] if known else None

    def converted(values: Any) -> list[float] | None:
        if values is None:
            return None
        numbers = [float(value) for value in spatial(values)]
        if unit and len(known) == len(numbers):
            return [n * (NANOMETERS[u or unit] / NANOMETERS[unit]) for n, u in zip(numbers, known, strict=True)]
        return numbers

    return StoredArray(array, str(path), axes, converted(size), converted(offset), unit, attributes, coarser)


def _not_found(path: Path) -> InputError:
    container = next((p for p in path.parents if p.is_dir() and (is_zarr(p) or p.suffix.lower() == ".zarr")), None)
    if container is None:
        return InputError(f"{path} does not exist. Check the path.")
    found = list(find_images(container))
    hint = did_you_mean(str(path), map(str, found))
    return InputError(f"{path} does not exist. {container} contains: {_listing(found, container) or 'no array'}.{hint}")


def _listing(found: Sequence[Path], root: Path) -> str:
    return ", ".join(path.relative_to(root).as_posix() for path in found[:12]) + ", ..." * (len(found) > 12)
