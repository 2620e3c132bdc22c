"""Finding the images in a container, and opening one with all that its groups say about it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError, did_you_mean
from affseg.store import limits
from affseg.store.formats import n5, webknossos
from affseg.store.formats.conventions import stated_by_attributes
from affseg.store.formats.metadata import Stated
from affseg.store.formats.ome import multiscale_of, ome_attributes, stated_by_ome
from affseg.store.formats.read_errors import reading
from affseg.store.formats.tree import Key, Node, Tree
from affseg.store.formats.zarr_tree import ZARR_METADATA
from affseg.store.image import StoredArray
from affseg.store.paths import is_hidden, listing, natural_key

_MARKS = (*ZARR_METADATA, n5.METADATA, webknossos.METADATA)
_MAX_NAMED = 13


class NotFound(InputError):
    """There is no image at the path."""


def is_container(folder: Path) -> bool:
    return folder.suffix.lower() in (".zarr", ".n5") or any((folder / name).is_file() for name in _MARKS)


def image_keys(tree: Tree, start: Key) -> Iterator[Key]:
    """The images at or below `start`, in natural order: pyramids, arrays with several axes, and what is broken."""
    waiting, seen = [start], 0
    while waiting:
        key = waiting.pop()
        try:
            node = tree.node(key)
            is_image = node is not None and (len(node.shape or ()) > 1 or bool(_level_keys(tree, key, node)))
        except InputError:
            yield key
            continue
        if is_image:
            yield key
        if node is None or node.shape is not None:
            continue
        names = ["labels"] if is_image else [name for name in tree.children(key) if not is_hidden(name)]
        if (seen := seen + len(names)) > limits.MAX_ENTRIES:
            raise limits.past_limit(tree.path(start), "groups and arrays", limits.MAX_ENTRIES, "Name one inside it.")
        if names and len(key) - len(start) >= limits.DEEPEST:
            raise limits.past_limit(tree.path(start), "groups within groups", limits.DEEPEST, "Name an array in it.")
        waiting += [(*key, name) for name in sorted(names, key=natural_key, reverse=True)]


def open_in(tree: Tree, key: Key, root: Key = (), *, labels: bool = False) -> StoredArray:
    """The image at `key`, or the only one below it. If there is none, the error lists those below `root`.

    Where `labels` are wanted, an OME-Zarr image that has some stands for them.
    """
    if tree.node(key) is None:
        names = ["/".join(found[len(root) :]) for found in itertools.islice(image_keys(tree, root), 500)]
        hint = did_you_mean("/".join(key[len(root) :]), names)
        contents = f"{tree.path(root)} contains: {listing(names) or 'no array'}.{hint}"
        raise (InputError if names else NotFound)(f"{tree.path(key)} does not exist. {contents}")
    keys = image_keys(tree, key)
    if (first := next(keys, None)) is None:
        raise NotFound(f"{tree.path(key)} holds no array with two axes or more, and no picture. Choose an image.")
    # An image's own labels do not make it one of several.
    others = (other for other in keys if other[: len(first)] != first)
    if first != key and (found := [first, *itertools.islice(others, _MAX_NAMED)])[1:]:
        names = ["/".join(other[len(key) :]) for other in found]
        raise InputError(f"{tree.path(key)} contains several arrays: {listing(names)}. Name one: {tree.path(first)}")
    is_group = (node := tree.node(first)) is not None and node.shape is None
    if labels and is_group and any(image_keys(tree, (*first, "labels"))):
        return open_in(tree, (*first, "labels"))
    with reading(f"The metadata of {tree.path(first)}"):
        return _open_image(tree, first)


def _level_keys(tree: Tree, key: Key, node: Node) -> list[Key]:
    """The arrays of the pyramid that the group `key` is, finest first; none if it is no pyramid."""
    if node.shape is not None:
        return []
    with reading(f"The metadata of {tree.path(key)}"):
        if multiscale := multiscale_of(node):
            paths = [dataset["path"] for dataset in multiscale["datasets"]]
        else:
            paths = list(layer.mags) if (layer := webknossos.layer_at(tree, key)) else _numbered_scales(tree, key)
        if len(paths) > limits.MAX_LEVELS:
            raise limits.past_limit(tree.path(key), "levels", limits.MAX_LEVELS)
        parts = [[name for name in str(path).split("/") if name not in ("", ".")] for path in paths]
        if any(not names or ".." in names for names in parts):
            raise ValueError("it names a level outside the image")
        return [(*key, *names) for names in parts]


def _numbered_scales(tree: Tree, key: Key) -> list[str]:
    """N5's viewers and funlib call their levels s0, s1 and so on."""
    sizes: list[Any] = []
    while len(sizes) < limits.MAX_LEVELS and (level := tree.node((*key, f"s{len(sizes)}"))) and level.shape:
        sizes.append(level.shape)
    shrinks = all(len(a) == len(b) and a != b and np.greater_equal(a, b).all() for a, b in itertools.pairwise(sizes))
    return [f"s{number}" for number in range(len(sizes))] if shrinks else []


def _pyramid_around(tree: Tree, key: Key) -> tuple[Key, list[Key]]:
    """The group that the array `key` is a level of, and all its levels; or the array alone."""
    for owner in (key[:depth] for depth in range(len(key) - 1, max(len(key) - 4, -1), -1)):
        if (node := tree.node(owner)) and key in (levels := _level_keys(tree, owner, node)):
            return owner, levels
    return key, [key]


def _open_image(tree: Tree, key: Key) -> StoredArray:
    levels = _level_keys(tree, key, _existing(tree, key))
    owner, levels = (key, levels) if levels else _pyramid_around(tree, key)
    number = levels.index(key) if key in levels else 0
    array, stated = _open_level(tree, owner, levels, number)
    coarser = []
    # A pyramid that was copied in part is still good as far as it goes.
    with contextlib.suppress(InputError):
        for level in range(number + 1, len(levels)):
            candidate = _open_level(tree, owner, levels, level)[0]
            # A viewer reads all of the coarsest level at once.
            if candidate.ndim != array.ndim or candidate.size > array.size:
                break
            coarser.append(candidate)
    attributes = {**_existing(tree, levels[number]).attributes, **ome_attributes(_existing(tree, owner))}
    if (layer := webknossos.layer_at(tree, owner)) and layer.properties["category"] == "segmentation":
        attributes["image-label"] = {}
    paths = [tree.path(level) for level in (key, *levels[number + 1 :][: len(coarser)])]
    return stated.applied_to(array, paths[0], attributes=attributes, coarser_levels=coarser, level_paths=paths)


def _open_level(tree: Tree, owner: Key, levels: list[Key], number: int) -> tuple[Any, Stated]:
    key, group = levels[number], _existing(tree, owner)
    node = _existing(tree, key)
    if node.shape is None:
        raise InputError(f"{tree.path(key)} should be an array, so its image is incomplete. Copy it again.")
    limits.check_shape(tree.path(key), node.shape)
    array = tree.array(key)
    if owner != key and (layer := webknossos.layer_at(tree, owner)) and key[-1] in layer.mags:
        return layer.level(array, key[-1])
    multiscale = multiscale_of(group) if owner != key else None
    by_ome = stated_by_ome(multiscale, number, node, tree.path(owner)) if multiscale else Stated()
    if by_ome.size is not None:
        return array, by_ome
    stated = stated_by_attributes(tree, key, node, group.attributes)
    stated = replace(stated, axes=by_ome.axes or stated.axes)
    finest, first = _open_level(tree, owner, levels, 0) if number else (array, stated)
    if number and stated.size == first.size:
        # The level does not say how coarse it is, so its shape must.
        factors = np.round(np.divide(finest.shape, array.shape))
        size = np.multiply(first.size, factors[-len(first.size) :]) if first.size else factors
        stated = replace(stated, size=size.tolist())
    return array, stated


def _existing(tree: Tree, key: Key) -> Node:
    if (node := tree.node(key)) is None:
        raise InputError(f"{tree.path(key)} is missing, so its image is incomplete. Copy it again.")
    return node
