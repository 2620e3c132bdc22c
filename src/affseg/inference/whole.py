"""Predicting and segmenting a whole image, or a large box of it, one block after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.geometry import Box, Shape
from affseg.inference.normalise import NormalisedImage
from affseg.inference.predict import Prediction, Predictor
from affseg.inference.resample import predictor_at_own_scale
from affseg.inference.result import Segmentation
from affseg.inference.segment import edges_of, fragments_of, object_table
from affseg.network.model import Model
from affseg.ops.fragments import renumber
from affseg.ops.graph import Edges, FragmentGraph
from affseg.progress import Watcher
from affseg.store.image import Image, Source, StoredArray, standard_axes, standard_index, standard_shape, stored_like
from affseg.store.zarr_write import create_image

#: The most voxels per axis that are in memory at once, by the number of axes.
BLOCK = {2: (2048, 2048), 3: (32, 512, 512)}


def predictor_for(model: Model, image: Image, watcher: Watcher) -> Predictor:
    raw = NormalisedImage(model.fitted_to(image), model.settings.data.percentiles)
    return predictor_at_own_scale(model, raw, watcher)


def predict_image(predictor: Predictor, path: Path | None, watcher: Watcher) -> Image:
    """Every output of the network as float32, in a new OME-Zarr at `path`, or in memory."""
    outputs, write = _output_image(predictor, path, np.float32)
    with ThreadPoolExecutor(1, "affseg-write") as writer:
        # Each block is written while the next is predicted.
        writing: Future[None] = writer.submit(lambda: None)
        for sample, block in _blocks(predictor.raw.image, "Predicting", watcher):
            values = predictor.predict(block, sample, descriptors=True).values
            writing.result()
            writing = writer.submit(write, block, sample, values)
        writing.result()
    return Image(outputs, Source())


def segment_image(
    predictor: Predictor, folder: Path | None, watcher: Watcher, *, keep_outputs: bool = False
) -> Segmentation:
    """Segment every sample, keeping the fragments in `folder`, or in memory; and for display, 8-bit outputs too."""
    image, settings = predictor.raw.image, predictor.model.settings
    array = _allocate(image, folder and folder / "fragments", 0, np.uint64)
    outputs, write = _output_image(predictor, folder and folder / "outputs", np.uint8) if keep_outputs else (None, None)
    # Fragments are made with a margin, so that long edges can repel right up to the block's faces.
    margin: Shape = tuple(max(1, *map(abs, along)) for along in zip(*predictor.offsets, strict=True))
    sizes, edges, count = [np.zeros(1, np.int64)], [], 0
    for sample, block in _blocks(image, "Segmenting", watcher):
        context = block.grow(margin) & image.box
        prediction = predictor.predict(context, sample, descriptors=keep_outputs)
        inner = block.within(context)
        own = renumber(fragments_of(prediction, settings)[inner])
        sizes.append(np.bincount(own.ravel().view(np.int64))[1:])
        array[standard_index(image, block, sample)] = np.where(own > 0, own + np.uint64(count), 0)
        count += len(sizes[-1])
        # Blocks still to come read as 0, and score their contacts with this one when their turn comes.
        edges.append(_new_edges(array[standard_index(image, context, sample)], prediction, count - len(sizes[-1])))
        if write:
            write(block, sample, (prediction.values[:, *inner] * 255).round())
    graph = FragmentGraph(np.concatenate(sizes), Edges.join(edges))
    fragments, table = stored_like(array, image, "the fragments"), object_table(graph, settings)
    return Segmentation(image, image.box, None, fragments, graph, settings, table, outputs)


def _new_edges(fragments: np.ndarray, prediction: Prediction, earlier: int) -> Edges:
    """The edges that have an end in the newest block, whose fragments are those above `earlier`."""
    is_own = fragments > earlier
    others = np.unique(np.append(fragments[~is_own], np.uint64(0)))
    # The graph library's memory grows with the largest id, so ids are made small for it.
    small = fragments - np.uint64(earlier) + np.uint64(len(others) - 1)
    small[~is_own] = np.searchsorted(others, fragments[~is_own])
    names = np.concatenate([others, np.arange(earlier, max(earlier, int(fragments.max())), dtype=np.uint64) + 1])
    edges = edges_of(small, prediction).renamed(names)
    return edges.where(edges.pairs.max(1, initial=0) > earlier)


def _blocks(image: Image, task: str, watcher: Watcher) -> Iterator[tuple[int, Box]]:
    blocks = image.box.tiles(BLOCK[len(image.shape)])
    total = image.samples * len(blocks)
    for done in range(total):
        watcher.progress(task, done, total)
        yield done // len(blocks), blocks[done % len(blocks)]
    watcher.progress(task, total, total)


def _allocate(like: Image, path: Path | None, channels: int, dtype: DTypeLike, **attributes: Any) -> Any:
    shape = standard_shape(like, channels)
    if path is None:
        return np.zeros(shape, dtype)
    return create_image(path, standard_axes(like, channels=channels > 0), shape, dtype, like.frame, **attributes)


def _output_image(
    predictor: Predictor, path: Path | None, dtype: DTypeLike
) -> tuple[StoredArray, Callable[[Box, int, np.ndarray], None]]:
    image, attributes = predictor.raw.image, predictor.attributes(descriptors=True)
    array = _allocate(image, path, len(attributes["channel_names"]), dtype, **attributes)

    def write(block: Box, sample: int, values: np.ndarray) -> None:
        array[standard_index(image, block, sample)] = values.astype(dtype, copy=False)

    return stored_like(array, image, "the prediction", **attributes), write
