"""Predicting and segmenting a region of any size, block by block. Work that is found in the folder is resumed."""

import functools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike

from affseg.blockwise.events import BlockDone, PartialResult
from affseg.blockwise.forecast import check_disk_space, with_estimate
from affseg.blockwise.ledger import Ledger
from affseg.blockwise.plan import Block, BlockPlan
from affseg.blockwise.runner import Runner, ThreadRunner
from affseg.inference.blocks import (
    BlockPreview,
    CopyLabels,
    MakeFragments,
    ScoreSeams,
    WriteOutputs,
    count_earlier,
    whole_graph,
)
from affseg.inference.predictor import attributes_of
from affseg.inference.region import Region
from affseg.inference.result import (
    OUTPUTS,
    Segmentation,
    fragments_image,
    is_written,
    open_segmentation,
    outputs_image,
    with_global_ids,
    write_graph,
)
from affseg.inference.segment import lifted_offsets, object_lut
from affseg.network.devices import set_thread_cores
from affseg.progress import Monitor
from affseg.store.atomic import remove
from affseg.store.block_image import block_image
from affseg.store.image import Image, ImageSpec, Labels, stored_like

#: In the folder of a prediction or of objects: the OME-Zarr image.
IMAGE = "image"
_LEDGER = "ledger"
#: The pyramid adds a third.
_WITH_PYRAMID = 4 / 3
#: On the disk, for the fragments, the ledger and the objects of dense tissue, with room to spare.
_LABEL_BYTES = 1.0
#: At once, on one computer. Each takes up to about half a gigabyte.
_MAX_BLOCKS = 4


def local_runner(blocks: int) -> Runner:
    """Threads that each take a block from raw to fragments, and share out among them the cores that torch may use.

    That keeps cores busier than one network on all of them, and puts reading, writing and the watershed beside it.
    """
    cores = torch.get_num_threads()
    count = max(min(cores, blocks, _MAX_BLOCKS), 1)
    return ThreadRunner(count, functools.partial(set_thread_cores, math.ceil(cores / count), cores))


def predict_image(region: Region, folder: Path | None, runner: Runner, monitor: Monitor, dtype: DTypeLike) -> Image:
    """Every output of the network, as float32 or uint8, in `folder` or in memory."""
    attributes = attributes_of(region.offsets, region.outputs)
    ledger = Ledger(folder and folder / _LEDGER)
    plan = _plan_for_bytes(region) if np.dtype(dtype) == np.uint8 else region.plan
    blocks = region.blocks_of(plan)
    outputs = outputs_image(folder and folder / IMAGE, region.image, plan.block, dtype, attributes)
    ledger.forget_damaged(blocks, [outputs], runner, monitor)
    timed = _begin(blocks, folder, ledger, output_bytes(region, dtype), monitor)
    ledger.complete(WriteOutputs(region, outputs), blocks, runner, timed, "Predicting", confirm=region.confirmation())
    outputs.finish(monitor)
    return Image(stored_like(outputs.levels[0], region.image, "the prediction", **attributes), ImageSpec())


def segment_image(
    region: Region,
    folder: Path | None,
    runner: Runner,
    monitor: Monitor,
    *,
    keep_outputs: bool = False,
    live: bool = False,
) -> Segmentation:
    """The segmentation of every sample, stored in `folder` or in memory.

    The fragments are made from float32 outputs, whether or not those are stored as 8 bits. If `live`, events
    report the objects of each block as it finishes.
    """
    if folder is None:
        return _segment(region, None, runner, monitor, keep_outputs, live)
    if not is_written(folder):
        _segment(region, folder, runner, monitor, keep_outputs, live)
    remove(folder / _LEDGER)
    return replace(open_segmentation(folder, region.raw), get_predictor=lambda: region.whole)


def write_objects(objects: Labels, region: Region, folder: Path, runner: Runner, monitor: Monitor) -> None:
    """Write the objects of a region as OME-Zarr in `folder`."""
    ledger = Ledger(folder / _LEDGER)
    attributes = {"image-label": {"version": "0.4"}}
    copy = block_image(folder / IMAGE, region.image, region.plan.block, objects.dtype, attributes)
    ledger.forget_damaged(region.blocks, [copy], runner, monitor)
    ledger.complete(CopyLabels(objects, copy), region.blocks, runner, monitor, "Writing objects")
    copy.finish(monitor)


def output_bytes(region: Region, dtype: DTypeLike) -> float:
    """The disk space of a prediction per voxel. It hardly compresses."""
    return region.outputs.channels * np.dtype(dtype).itemsize * _WITH_PYRAMID


def segmentation_bytes(region: Region, *, keep_outputs: bool) -> float:
    return _LABEL_BYTES + output_bytes(region, np.uint8) if keep_outputs else _LABEL_BYTES


def _segment(
    region: Region, folder: Path | None, runner: Runner, monitor: Monitor, keep_outputs: bool, live: bool
) -> Segmentation:
    image, plan, blocks = region.image, region.plan, region.blocks
    ledger, seams = (Ledger(folder and folder / _LEDGER / name) for name in ("fragments", "seams"))
    local = fragments_image(folder, image, plan.block)
    attributes = attributes_of(region.offsets, region.outputs)
    outputs = None
    if keep_outputs:
        path = folder and folder / OUTPUTS
        outputs = outputs_image(path, image, plan.block, np.uint8, attributes)
    images = [local, outputs] if outputs else [local]
    ledger.forget_damaged(blocks, images, runner, monitor)
    if len(ledger.finished()) < len(blocks):
        # A block that is done again on another kind of device may get other fragments.
        seams.forget(seams.finished())
    seams.forget_damaged(blocks, [], runner, monitor)
    timed = _begin(blocks, folder, ledger, segmentation_bytes(region, keep_outputs=keep_outputs), monitor)
    like = stored_like(local.levels[0], image, "the fragments")
    preview = BlockPreview(like, local, plan, region.settings)
    if live:
        monitor.report(PartialResult(preview.objects, region.raw, region.box))

    def show(block: Block) -> None:
        if live:
            preview.add(block, ledger)
            monitor.report(BlockDone(block.sample, block.box.shift(region.box.start)))

    task = MakeFragments(region, local, outputs)
    ledger.complete(task, blocks, runner, timed, "Segmenting", show, region.confirmation())
    for written in images:
        written.finish(monitor)
    earlier = count_earlier(plan, blocks, ledger)
    fragments = with_global_ids(like, local.levels, local.factors, earlier, plan.block)
    joining = ScoreSeams(plan, lifted_offsets(region.offsets, region.settings), Labels(fragments, ImageSpec()), ledger)
    seams.complete(joining, blocks, runner, monitor, "Joining blocks")
    monitor.progress("Finding objects", 0, 1)
    graph = whole_graph(blocks, earlier, ledger, seams)
    segmentation = Segmentation(
        region.raw,
        region.box,
        region.sample,
        fragments if folder else replace(fragments, array=fragments.array[...]),
        graph,
        region.settings,
        object_lut(graph, region.settings),
        stored_like(outputs.levels[0], image, "the prediction", **attributes) if outputs else None,
        lambda: region.whole,
    )
    if folder:
        write_graph(segmentation, folder, local, earlier, plan.block)
    return segmentation


def _plan_for_bytes(region: Region) -> BlockPlan:
    """8-bit outputs take so little memory that blocks of a volume can be larger, and lose less to their halos."""
    block = region.plan.block
    if len(block) == 3:
        depth, rows, columns = block
        if region.settings.has_flat_fragments:
            block = (math.ceil(depth / 2), 2 * rows, 2 * columns)
        else:
            block = (2 * depth, rows, columns)
    return BlockPlan(region.image.shape, region.image.samples, block)


def _begin(blocks: list[Block], folder: Path | None, ledger: Ledger, voxel_bytes: float, monitor: Monitor) -> Monitor:
    """Refuse work for which the disk is too small. Returns a monitor that reports the estimated time."""
    finished = ledger.finished()
    needed = voxel_bytes * sum(block.box.size for block in blocks if block.number not in finished)
    if folder:
        check_disk_space(folder, needed)
    if finished:
        monitor.notice(f"Going on with unfinished work: {len(finished):,} of {len(blocks):,} blocks are done.")
    return with_estimate(monitor, needed if folder else 0)
