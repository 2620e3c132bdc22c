"""A segmentation that is stored whole in a folder. Opening one does not load torch.

The folder holds `segmentation.json`, the graph and the LUT in `graph.safetensors`, the fragments as OME-Zarr with
numbers that start again in each block, the `outputs` if they were stored, and the model that can predict them again.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from affseg.blockwise.ledger import pack_arrays, read_arrays
from affseg.blockwise.plan import BlockPlan
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.predictor import Predictor, is_prediction
from affseg.inference.result import Segmentation, with_global_ids
from affseg.ops.graph import Edges, FragmentBoxes, FragmentGraph
from affseg.progress import NO_MONITOR
from affseg.settings.schema import Settings
from affseg.store import unfinished
from affseg.store.atomic import flush, write_bytes
from affseg.store.block_image import BlockImage, block_image
from affseg.store.formats.remote import check_trusted
from affseg.store.image import Image, ImageSpec, Raster, StoredArray
from affseg.store.opening import as_image
from affseg.store.records import NewerFormat, Record, damaged, read_record
from affseg.store.zarr_read import open_own

FORMAT_VERSION = 2
FRAGMENTS, OUTPUTS, MODEL = "fragments", "outputs", "model.safetensors"
_MANIFEST, _GRAPH = "segmentation.json", "graph.safetensors"
_ARRAYS = ("sizes", "pairs", "affinity", "support", "samples", "starts", "stops", "table", "earlier")
_REMEDY = "Restore it from a backup, or delete it and segment again."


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
        get_predictor = functools.cache(functools.partial(_saved_predictor, folder / MODEL, image))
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
