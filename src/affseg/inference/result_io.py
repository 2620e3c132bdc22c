"""A segmentation that is stored whole in a folder. Opening one does not load torch.

The folder holds `segmentation.json`, the graph and the table in `graph.safetensors`, the fragments as OME-Zarr with
numbers that start again in each block, the `outputs` if they were kept, and the model that can predict them again.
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
from affseg.inference.lazy_ids import numbered
from affseg.inference.result import Segmentation
from affseg.inference.source import AffinitySource
from affseg.inference.stored import is_prediction
from affseg.ops.graph import Edges, FragmentBoxes, FragmentGraph
from affseg.progress import NO_MONITOR
from affseg.settings.schema import Settings
from affseg.store import unfinished
from affseg.store.atomic import flush, replacing, write_bytes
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


class _Manifest(Record):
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
    """Whether the folder holds a finished one."""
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


def write_graph(made: Segmentation, folder: Path, fragments: BlockImage, earlier: np.ndarray, block: Shape) -> None:
    """Complete a folder whose images are written. `earlier` and `block` are as for `Numbered`."""
    # The manifest says that all is whole, so it must be the last to reach the disk.
    for image in (FRAGMENTS, OUTPUTS):
        flush(folder / image)
    arrays = vars(made.graph.edges) | vars(made.places) | {"sizes": made.graph.sizes, "table": made.table}
    if made.graph.peaks is not None:
        arrays["peaks"] = made.graph.peaks
    write_bytes(folder / _GRAPH, pack_arrays(arrays | {"earlier": earlier}))
    manifest = _Manifest(
        image=made.image.source,
        start=made.box.start,
        stop=made.box.stop,
        sample=made.sample,
        settings=made.settings,
        block=block,
        factors=fragments.factors,
    )
    write_bytes(folder / _MANIFEST, manifest.model_dump_json(indent=1).encode())


def save_segmentation(made: Segmentation, folder: Path) -> Segmentation:
    """Store one that is in memory, with its outputs. Gives it as it is opened from there."""
    like = Image(made.fragments, ImageSpec())
    plan = BlockPlan(like.shape, like.samples)
    with replacing(folder) as scratch:
        fragments = fragments_image(scratch, like, plan.block)
        copies = [(like, fragments)]
        if made.outputs:
            outputs = outputs_image(scratch / OUTPUTS, like, plan.block, np.uint8, made.outputs.attributes)
            copies.append((Image(made.outputs, ImageSpec()), outputs))
        for image, copy in copies:
            for block in plan:
                values = image.read(block.box, block.sample)
                copy.write(block.sample, block.box, values[0] if image is like else values)
            copy.finish(NO_MONITOR)
        write_graph(made, scratch, fragments, np.zeros(plan.grid, np.int64), plan.block)
    return replace(open_segmentation(folder, made.image), source=made.source)


def open_segmentation(folder: Path, image: Image | None = None) -> Segmentation:
    """`image` is the raw that it was made from; without it, that is opened from where it was then."""
    manifest, arrays = _read_manifest(folder), read_arrays(folder / _GRAPH, (*_ARRAYS, "peaks"))
    if image is None and not manifest.image.path:
        raise InputError(f"The result in {folder} is of an image that had no file. Open that image first.")
    if image is None:
        check_trusted(manifest.image.path)
        image = as_image(manifest.image.path, manifest.image)
    if not _is_of(manifest, image):
        raise InputError(
            f"The result in {folder} is not of {image.name}, which is {image.describe()}. Segment it again."
        )
    box, samples = Box(manifest.start, manifest.stop), image.samples if manifest.sample is None else 1
    local = _open_part(folder / FRAGMENTS)
    outputs = _open_part(folder / OUTPUTS) if (folder / OUTPUTS).is_dir() else None
    if not (_images_fit(local, outputs, manifest, samples) and _graph_fits(arrays, manifest, samples)):
        raise damaged(folder, "its parts do not fit together", _REMEDY)
    levels = (local.array, *local.coarser_levels)
    fragments = numbered(replace(local, attributes={}), levels, manifest.factors, arrays["earlier"], manifest.block)
    edges = Edges(arrays["pairs"], arrays["affinity"], arrays["support"])
    places = FragmentBoxes(arrays["samples"], arrays["starts"], arrays["stops"])
    graph = FragmentGraph(arrays["sizes"], edges, places, arrays.get("peaks"))
    source = (
        functools.cache(functools.partial(_kept_model, folder / MODEL, image)) if (folder / MODEL).is_file() else None
    )
    return Segmentation(
        image, box, manifest.sample, fragments, graph, manifest.settings, arrays["table"], outputs, source, folder
    )


def _read_manifest(folder: Path) -> _Manifest:
    if not is_written(folder):
        raise InputError(f"{folder} holds no finished segmentation. Segment the image again.")
    return read_record(folder / _MANIFEST, _Manifest, _REMEDY)


def _open_part(path: Path) -> StoredArray:
    stored = open_own(path)
    return replace(stored, is_volume="z" in (stored.axes or ""))


def _is_of(manifest: _Manifest, image: Image) -> bool:
    if not len(manifest.start) == len(manifest.stop) == len(image.shape):
        return False
    box = Box(manifest.start, manifest.stop)
    return box.size > 0 and (box & image.box) == box and 0 <= (manifest.sample or 0) < image.samples


def _images_fit(local: StoredArray, outputs: StoredArray | None, manifest: _Manifest, samples: int) -> bool:
    """Whether the fragments, at each level, and the outputs have the shapes that the manifest gives."""
    shape, leading = Box(manifest.start, manifest.stop).shape, (samples,) * (samples > 1)
    sides, ndim = (manifest.block, *manifest.factors), len(shape)
    if not manifest.factors or not all(len(side) == ndim and 0 < min(side) <= max(side) < 2**31 for side in sides):
        return False
    levels = zip((local.array, *local.coarser_levels), manifest.factors, strict=False)
    has_channels = outputs is None or (
        outputs.array.shape[: -ndim - 1] + outputs.array.shape[-ndim:] == leading + shape
        and is_prediction(Image(outputs, ImageSpec()))
    )
    return (
        has_channels
        and max(manifest.factors[0]) == 1
        and all(
            level.shape == (*leading, *np.ceil(np.divide(shape, by))) and level.dtype == np.uint32
            for level, by in levels
        )
    )


def _graph_fits(arrays: dict[str, np.ndarray], manifest: _Manifest, samples: int) -> bool:
    """Whether each array has its shape and type, and holds only ids, sizes and places that there can be."""
    if not set(arrays) >= set(_ARRAYS):
        return False
    count, edges, box = arrays["sizes"].size, arrays["support"].size, Box(manifest.start, manifest.stop)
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


def _array_fits(array: np.ndarray, shape: Shape, kinds: str, most: int | None) -> bool:
    if array.shape != shape or array.dtype.kind not in kinds:
        return False
    # An affinity is NaN between the planes that a 2D network has read.
    return not np.isinf(array).any() if most is None else bool(((array >= 0) & (array <= most)).all())


def _kept_model(path: Path, image: Image) -> AffinitySource:
    """On the CPU, whichever device is chosen: it predicts only the surroundings of one object at a time."""
    from affseg.inference.models import predictor_for
    from affseg.network.devices import CPU
    from affseg.network.model import load_model

    return predictor_for(load_model(path, CPU), image, NO_MONITOR)
