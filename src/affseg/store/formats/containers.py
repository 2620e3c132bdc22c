"""Finding the images in a container, and opening one with the metadata of its groups."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from affseg.errors import InputError, did_you_mean
from affseg.store import limits
from affseg.store.cache import CachedChunks
from affseg.store.formats import n5, webknossos
from affseg.store.formats.conventions import metadata_from_attributes
from affseg.store.formats.metadata import ArrayMetadata
from affseg.store.formats.ome import metadata_from_ome, multiscale_of, ome_attributes
from affseg.store.formats.read_errors import reading
from affseg.store.formats.tree import Key, Node, Tree
from affseg.store.formats.zarr_folder import FolderArray
from affseg.store.formats.zarr_tree import ZARR_METADATA
from affseg.store.image import StoredArray
from affseg.store.paths import is_hidden, listing, natural_key

_METADATA_FILES = (*ZARR_METADATA, n5.METADATA, webknossos.METADATA)
_MAX_NAMED = 13
#: A chunk with larger planes is cut by many blocks, each of which would decode it again.
_MAX_UNCACHED_PIXELS = 2**20


class NotFound(InputError):
    """There is no image at the path."""


def is_container(folder: Path) -> bool:
    return folder.suffix.lower() in (".zarr", ".n5") or any((folder / name).is_file() for name in _METADATA_FILES)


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
        seen += len(names)
        if seen > limits.MAX_ENTRIES:
            raise limits.past_limit(tree.path(start), "groups and arrays", limits.MAX_ENTRIES, "Name one inside it.")
        if names and len(key) - len(start) >= limits.MAX_DEPTH:
            raise limits.past_limit(tree.path(start), "groups within groups", limits.MAX_DEPTH, "Name an array in it.")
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
    rivals = [] if first == key else list(itertools.islice(others, _MAX_NAMED))
    if rivals:
        names = ["/".join(other[len(key) :]) for other in (first, *rivals)]
        raise InputError(f"{tree.path(key)} contains several arrays: {listing(names)}. Name one: {tree.path(first)}")
    if labels and _existing(tree, first).shape is None and any(image_keys(tree, (*first, "labels"))):
        return open_in(tree, (*first, "labels"))
    with reading(f"The metadata of {tree.path(first)}"):
        return _open_image(tree, first)


def _level_keys(tree: Tree, key: Key, node: Node | None) -> list[Key]:
    """The arrays of the pyramid that the group `key` is, finest first; none if it is no pyramid."""
    if node is None or node.shape is not None:
        return []
    with reading(f"The metadata of {tree.path(key)}"):
        if multiscale := multiscale_of(node):
            paths = [dataset["path"] for dataset in multiscale["datasets"]]
        else:
            layer = webknossos.layer_at(tree, key)
            paths = list(layer.mags) if layer else _numbered_scales(tree, key)
        if len(paths) > limits.MAX_LEVELS:
            raise limits.past_limit(tree.path(key), "levels", limits.MAX_LEVELS)
        parts = [[name for name in str(path).split("/") if name not in ("", ".")] for path in paths]
        if any(not names or ".." in names for names in parts):
            raise ValueError("it names a level outside the image")
        return [(*key, *names) for names in parts]


def _numbered_scales(tree: Tree, key: Key) -> list[str]:
    """The levels s0, s1, ... of a pyramid, as N5's viewers and funlib name them."""
    nodes = (tree.node((*key, f"s{number}")) for number in range(limits.MAX_LEVELS))
    sizes: list[Any] = list(itertools.takewhile(bool, (node and node.shape for node in nodes)))
    shrinks = all(len(a) == len(b) and a != b and np.greater_equal(a, b).all() for a, b in itertools.pairwise(sizes))
    return [f"s{number}" for number in range(len(sizes))] if shrinks else []


def _pyramid_around(tree: Tree, key: Key) -> tuple[Key, list[Key]]:
    """The group that the array `key` is a level of, and all its levels; or the array alone."""
    for owner in (key[:depth] for depth in range(len(key) - 1, max(len(key) - 4, -1), -1)):
        levels = _level_keys(tree, owner, tree.node(owner))
        if key in levels:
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
    layer = webknossos.layer_at(tree, owner)
    if layer and layer.properties["category"] == "segmentation":
        attributes["image-label"] = {}
    paths = [tree.path(level) for level in (key, *levels[number + 1 :][: len(coarser)])]
    return stated.attach(array, paths[0], attributes=attributes, coarser_levels=coarser, level_paths=paths)


def _open_level(tree: Tree, owner: Key, levels: list[Key], number: int) -> tuple[Any, ArrayMetadata]:
    key, group = levels[number], _existing(tree, owner)
    node = _existing(tree, key)
    if node.shape is None:
        raise InputError(f"{tree.path(key)} should be an array, so its image is incomplete. Copy it again.")
    limits.check_shape(tree.path(key), node.shape)
    array = tree.array(key)
    if isinstance(array, FolderArray | n5.N5Array) and math.prod(array.chunks[-2:]) > _MAX_UNCACHED_PIXELS:
        array = CachedChunks(array)
    layer = webknossos.layer_at(tree, owner) if owner != key else None
    if layer and key[-1] in layer.mags:
        return layer.level(array, key[-1])
    multiscale = multiscale_of(group) if owner != key else None
    by_ome = metadata_from_ome(multiscale, number, node, tree.path(owner)) if multiscale else ArrayMetadata()
    if by_ome.size is not None:
        return array, by_ome
    stated = metadata_from_attributes(tree, key, node, group.attributes)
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
