"""A segmentation: fragments, the scored graph of their contacts, and a lookup table (LUT) to objects.

A stored one is a folder with `segmentation.json`, the graph and the LUT in `graph.safetensors`, the fragments as
OME-Zarr with numbers that start again in each block, the `outputs` if they were stored, and the model that can predict
them again. Opening one does not load torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from affseg.blockwise.ledger import pack_arrays, read_arrays
from affseg.blockwise.plan import BlockPlan
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.predictor import Prediction, Predictor, StoredPredictor, is_prediction
from affseg.inference.segment import object_lut
from affseg.ops.fragments import Edges, FragmentBoxes, FragmentGraph
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store import unfinished
from affseg.store.atomic import flush, write_bytes
from affseg.store.block_image import BlockImage, block_image
from affseg.store.formats.remote import check_trusted
from affseg.store.image import Image, ImageSpec, Labels, Raster, StoredArray
from affseg.store.lazy import LazyArray
from affseg.store.opening import as_image
from affseg.store.records import NewerFormat, Record, damaged, read_record
from affseg.store.zarr_read import open_own

#: In place of a block's first id, while it has none.
UNNUMBERED = -1
FORMAT_VERSION = 2
FRAGMENTS, OUTPUTS, MODEL = "fragments", "outputs", "model.safetensors"
_MANIFEST, _GRAPH = "segmentation.json", "graph.safetensors"
_ARRAYS = ("sizes", "pairs", "affinity", "support", "samples", "starts", "stops", "table", "earlier")
_REMEDY = "Restore it from a backup, or delete it and segment again."


@dataclass(frozen=True)
class Segmentation:
    """The objects in `box` of one `sample` of `image`, or of all if that is None. Arrays have the standard axes."""

    image: Image
    box: Box
    sample: int | None
    fragments: StoredArray
    graph: FragmentGraph
    settings: Settings
    #: The object id of each fragment.
    lut: np.ndarray
    #: The outputs of the network as 0-255, if they were stored.
    outputs: StoredArray | None = None
    #: Returns the predictor that made it, on the whole image. The first call may have to load the model.
    get_predictor: Callable[[], Predictor] | None = None
    #: Where it is stored, if not in memory.
    folder: Path | None = None

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(np.unique(self.lut)))

    @property
    def objects(self) -> Labels:
        """The object ids, looked up as they are read."""
        return Labels(apply_lut(self.fragments, self.lut), ImageSpec())

    @property
    def fragment_boxes(self) -> FragmentBoxes:
        if self.graph.places is None:
            raise ValueError("This graph was made only to be scored, and does not say where its fragments are.")
        return self.graph.places

    def with_threshold(self, threshold: float) -> Segmentation:
        """The same fragments, agglomerated at another threshold. Only the LUT changes."""
        settings = apply(self.settings, {"segment.threshold": threshold})
        return replace(self, settings=settings, lut=object_lut(self.graph, settings))

    def predict(self, box: Box, sample: int) -> Prediction:
        """The affinities and foreground in a box of the image: as stored, or else predicted again."""
        if self.outputs and (box & self.box) == box and self.sample in (None, sample):
            stored = StoredPredictor(Image(self.outputs, ImageSpec()), self.settings)
            inner = Box.of_slices(box.within(self.box), self.box.shape)
            return replace(stored.predict(inner, sample - (self.sample or 0)), box=box)
        if self.get_predictor is None:
            raise InputError(
                "Neither the affinities nor the model were saved with this result. Segment the image again."
            )
        return self.get_predictor().predict(box, sample)


class _ResultManifest(Record):
    format_version: int = FORMAT_VERSION
    image: ImageSpec
    start: Shape
    stop: Shape
    sample: int | None
    settings: Settings
    block: Shape
    #: How much coarser each level of the fragments is.
    factors: list[Shape]


def is_segmentation(folder: Path) -> bool:
    """Whether the folder holds a finished segmentation."""
    return is_written(folder) and not unfinished.is_marked(folder)


def is_written(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def is_of_newer_format(folder: Path) -> bool:
    try:
        _read_manifest(folder)
    except InputError as error:
        return isinstance(error, NewerFormat)
    return False


def fragments_image(folder: Path | None, like: Raster, block: Shape) -> BlockImage:
    # Small chunks, so that a view from far away fills in while the blocks are being made.
    return block_image(folder and folder / FRAGMENTS, like, block, np.uint32, {"image-label": {}}, smallest_chunk=32)


def outputs_image(path: Path | None, like: Raster, block: Shape, dtype: Any, attributes: Any) -> BlockImage:
    return block_image(path, like, block, dtype, attributes, channels=len(attributes["channel_names"]))


def write_graph(result: Segmentation, folder: Path, fragments: BlockImage, earlier: np.ndarray, block: Shape) -> None:
    """Complete a folder whose images are written. `earlier` and `block` are as for `GlobalIds`."""
    # The manifest says that all is whole, so it must be the last to reach the disk.
    for image in (FRAGMENTS, OUTPUTS):
        flush(folder / image)
    arrays = vars(result.graph.edges) | vars(result.fragment_boxes) | {"sizes": result.graph.sizes, "table": result.lut}
    if result.graph.peaks is not None:
        arrays["peaks"] = result.graph.peaks
    write_bytes(folder / _GRAPH, pack_arrays(arrays | {"earlier": earlier}))
    manifest = _ResultManifest(
        image=result.image.source,
        start=result.box.start,
        stop=result.box.stop,
        sample=result.sample,
        settings=result.settings,
        block=block,
        factors=fragments.factors,
    )
    write_bytes(folder / _MANIFEST, manifest.model_dump_json(indent=1).encode())


def open_segmentation(folder: Path, image: Image | None = None) -> Segmentation:
    """Open the segmentation in `folder`. Without its raw `image`, that is opened from the recorded path."""
    manifest = _read_manifest(folder)
    arrays = read_arrays(folder / _GRAPH, (*_ARRAYS, "peaks"))
    if image is None and not manifest.image.path:
        raise InputError(f"The result in {folder} is of an image that had no file. Open that image first.")
    if image is None:
        check_trusted(manifest.image.path)
        image = as_image(manifest.image.path, manifest.image)
    if not _fits_image(manifest, image):
        raise InputError(
            f"The result in {folder} is not of {image.name}, which is {image.describe()}. Segment it again."
        )
    box = Box(manifest.start, manifest.stop)
    samples = image.samples if manifest.sample is None else 1
    local = _open_part(folder / FRAGMENTS)
    outputs = _open_part(folder / OUTPUTS) if (folder / OUTPUTS).is_dir() else None
    if not (_images_fit(local, outputs, manifest, samples) and _graph_fits(arrays, manifest, samples)):
        raise damaged(folder, "its parts do not fit together", _REMEDY)
    levels = (local.array, *local.coarser_levels)
    fragments = with_global_ids(
        replace(local, attributes={}), levels, manifest.factors, arrays["earlier"], manifest.block
    )
    edges = Edges(arrays["pairs"], arrays["affinity"], arrays["support"])
    boxes = FragmentBoxes(arrays["samples"], arrays["starts"], arrays["stops"])
    graph = FragmentGraph(arrays["sizes"], edges, boxes, arrays.get("peaks"))
    get_predictor = None
    if (folder / MODEL).is_file():
        get_predictor = cache(partial(_saved_predictor, folder / MODEL, image))
    return Segmentation(
        image,
        box,
        manifest.sample,
        fragments,
        graph,
        manifest.settings,
        arrays["table"],
        outputs,
        get_predictor,
        folder,
    )


def _read_manifest(folder: Path) -> _ResultManifest:
    if not is_written(folder):
        raise InputError(f"{folder} holds no finished segmentation. Segment the image again.")
    return read_record(folder / _MANIFEST, _ResultManifest, _REMEDY)


def _open_part(path: Path) -> StoredArray:
    stored = open_own(path)
    return replace(stored, is_volume="z" in (stored.axes or ""))


def _fits_image(manifest: _ResultManifest, image: Image) -> bool:
    if not len(manifest.start) == len(manifest.stop) == len(image.shape):
        return False
    box = Box(manifest.start, manifest.stop)
    return box.size > 0 and (box & image.box) == box and 0 <= (manifest.sample or 0) < image.samples


def _images_fit(local: StoredArray, outputs: StoredArray | None, manifest: _ResultManifest, samples: int) -> bool:
    """Whether the fragments, at each level, and the outputs have the shapes that the manifest gives."""
    shape = Box(manifest.start, manifest.stop).shape
    leading = (samples,) if samples > 1 else ()
    ndim = len(shape)
    sides = (manifest.block, *manifest.factors)
    if not manifest.factors or not all(len(side) == ndim and 0 < min(side) <= max(side) < 2**31 for side in sides):
        return False
    levels = zip((local.array, *local.coarser_levels), manifest.factors, strict=False)
    if outputs is not None:
        without_channels = outputs.array.shape[: -ndim - 1] + outputs.array.shape[-ndim:]
        if without_channels != leading + shape or not is_prediction(Image(outputs, ImageSpec())):
            return False
    return max(manifest.factors[0]) == 1 and all(
        level.shape == (*leading, *np.ceil(np.divide(shape, by))) and level.dtype == np.uint32 for level, by in levels
    )


def _graph_fits(arrays: dict[str, np.ndarray], manifest: _ResultManifest, samples: int) -> bool:
    """Whether each array has its shape and type, and holds only ids, sizes and positions that there can be."""
    if not set(arrays) >= set(_ARRAYS):
        return False
    count, edges = arrays["sizes"].size, arrays["support"].size
    box = Box(manifest.start, manifest.stop)
    expected = {
        "sizes": ((count,), "iu", samples * box.size),
        "peaks": ((count,), "f", None),
        "pairs": ((edges, 2), "iu", count - 1),
        "affinity": ((edges,), "f", None),
        "support": ((edges,), "iuf", None),
        "samples": ((count,), "iu", samples - 1),
        "starts": ((count, len(box.shape)), "iu", max(box.shape)),
        "stops": ((count, len(box.shape)), "iu", max(box.shape)),
        "table": ((count,), "iu", count - 1),
        "earlier": (BlockPlan(box.shape, samples, manifest.block).grid, "iu", count - 1),
    }
    return all(_array_fits(arrays[name], *limits) for name, limits in expected.items() if name in arrays)


def _array_fits(array: np.ndarray, shape: Shape, kinds: str, maximum: int | None) -> bool:
    if array.shape != shape or array.dtype.kind not in kinds:
        return False
    # An affinity is NaN between the planes that a 2D network has read.
    return not np.isinf(array).any() if maximum is None else bool(((array >= 0) & (array <= maximum)).all())


def _saved_predictor(path: Path, image: Image) -> Predictor:
    """The model saved with a result. It runs on the CPU, since it predicts only around one object at a time."""
    from affseg.inference.own_model import predictor_for
    from affseg.network.devices import CPU
    from affseg.network.model import load_model

    return predictor_for(load_model(path, CPU), image, NO_MONITOR)


class GlobalIds(LazyArray):
    """Fragment ids that are unique in the image, computed as they are read.

    Each block numbers its fragments from 1, so that none waits for another; this adds the count of those before.
    `earlier` holds that count for each block: it is (samples, *blocks along each axis). `local` has the standard
    axes, and is coarser than the blocks' voxels by `factors`.
    """

    def __init__(self, local: Any, earlier: np.ndarray, block: Shape, factors: Shape) -> None:
        super().__init__(local.shape, np.uint64, getattr(local, "chunks", None))
        if self.ndim > len(block):
            block, factors = (1, *block), (1, *factors)
        else:
            earlier = earlier[0]
        self._local, self._earlier, self._block, self._factors = local, earlier, block, factors
        self._extent = Box.of_shape(np.multiply(self._earlier.shape, self._block).tolist())

    def read_box(self, box: Box) -> np.ndarray:
        ids = np.zeros(box.shape, np.uint64)
        local = np.asarray(self._local[box.slices])
        full_size = Box(*(tuple(np.multiply(corner, self._factors).tolist()) for corner in (box.start, box.stop)))
        for cell in (full_size & self._extent).cells(self._block):
            earlier = self._earlier[tuple(np.floor_divide(cell.start, self._block))]
            if earlier != UNNUMBERED:
                part = Box(*(tuple(-np.floor_divide(np.negative(c), self._factors)) for c in (cell.start, cell.stop)))
                inner = (part & box).within(box)
                np.add(local[inner], np.uint64(earlier), out=ids[inner], where=local[inner] > 0)
        return ids


def with_global_ids(
    like: StoredArray, levels: Sequence[Any], factors: Sequence[Shape], earlier: np.ndarray, block: Shape
) -> StoredArray:
    """The fragments with global ids at every pyramid level, placed as `like` is."""
    first, *coarser = (GlobalIds(level, earlier, block, by) for level, by in zip(levels, factors, strict=False))
    return replace(like, array=first, name="the fragments", coarser_levels=coarser, level_paths=())


class LutArray:
    """An array-like of `lut[fragments]`. The LUT may be replaced by a longer one."""

    def __init__(self, fragments: Any, lut: np.ndarray) -> None:
        self._fragments, self.lut = fragments, lut
        self.shape, self.ndim, self.size, self.dtype = fragments.shape, fragments.ndim, fragments.size, lut.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        fragments = np.asarray(self._fragments[index])
        # numpy looks up signed indices several times as fast.
        return self.lut.take(fragments.view(np.int64) if fragments.dtype == np.uint64 else fragments)


def apply_lut(fragments: StoredArray, lut: np.ndarray) -> StoredArray:
    first, *coarser = (LutArray(level, lut) for level in (fragments.array, *fragments.coarser_levels))
    attributes = {**fragments.attributes, "image-label": {}}
    return replace(fragments, array=first, name="the segmentation", coarser_levels=coarser, attributes=attributes)
