"""Predicting and segmenting a region of any size, block by block. In a folder, each goes on from what it finds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from affseg.blockwise.events import BlockDone, PartialResult
from affseg.blockwise.forecast import check_disk_space, with_estimate
from affseg.blockwise.ledger import Ledger
from affseg.blockwise.plan import Block, BlockPlan
from affseg.blockwise.runner import Runner
from affseg.inference import result_io
from affseg.inference.assembly import FirstLook, count_earlier, whole_graph
from affseg.inference.blocks import CopyLabels, MakeFragments, ScoreSeams, WriteOutputs
from affseg.inference.lazy_ids import numbered
from affseg.inference.region import Region
from affseg.inference.result import Segmentation
from affseg.inference.segment import lifted_offsets, object_table
from affseg.inference.source import attributes_of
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


def predict_image(region: Region, folder: Path | None, runner: Runner, monitor: Monitor, dtype: DTypeLike) -> Image:
    """Every output of the network, as float32 or uint8, in `folder` or in memory."""
    attributes, ledger = attributes_of(region.offsets, region.outputs), Ledger(folder and folder / _LEDGER)
    plan = _plan_for_bytes(region) if np.dtype(dtype) == np.uint8 else region.plan
    blocks = region.blocks_of(plan)
    outputs = result_io.outputs_image(folder and folder / IMAGE, region.image, plan.block, dtype, attributes)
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

    The fragments are made from float32 outputs, whether or not those are kept as 8 bits. If `live`, events tell of
    objects that fill in meanwhile.
    """
    if folder is None:
        return _segment(region, None, runner, monitor, keep_outputs, live)
    if not result_io.is_written(folder):
        _segment(region, folder, runner, monitor, keep_outputs, live)
    remove(folder / _LEDGER)
    return replace(result_io.open_segmentation(folder, region.raw), source=lambda: region.whole)


def write_objects(objects: Labels, region: Region, folder: Path, runner: Runner, monitor: Monitor) -> None:
    """The objects of a region, as OME-Zarr in `folder`."""
    attributes, ledger = {"image-label": {"version": "0.4"}}, Ledger(folder / _LEDGER)
    copy = block_image(folder / IMAGE, region.image, region.plan.block, objects.dtype, attributes)
    ledger.forget_damaged(region.blocks, [copy], runner, monitor)
    ledger.complete(CopyLabels(objects, copy), region.blocks, runner, monitor, "Writing objects")
    copy.finish(monitor)


def output_bytes(region: Region, dtype: DTypeLike) -> float:
    """On the disk, for each voxel. Little of it can be compressed."""
    return region.outputs.channels * np.dtype(dtype).itemsize * _WITH_PYRAMID


def segmentation_bytes(region: Region, *, keep_outputs: bool) -> float:
    return _LABEL_BYTES + keep_outputs * output_bytes(region, np.uint8)


def _segment(
    region: Region, folder: Path | None, runner: Runner, monitor: Monitor, keep_outputs: bool, live: bool
) -> Segmentation:
    image, plan, blocks = region.image, region.plan, region.blocks
    made, seams = (Ledger(folder and folder / _LEDGER / name) for name in ("fragments", "seams"))
    local, attributes = (
        result_io.fragments_image(folder, image, plan.block),
        attributes_of(region.offsets, region.outputs),
    )
    outputs = (
        result_io.outputs_image(folder and folder / result_io.OUTPUTS, image, plan.block, np.uint8, attributes)
        if keep_outputs
        else None
    )
    images = [local, outputs] if outputs else [local]
    made.forget_damaged(blocks, images, runner, monitor)
    if len(made.finished()) < len(blocks):
        # A block that is done again on another kind of device may get other fragments.
        seams.forget(seams.finished())
    seams.forget_damaged(blocks, [], runner, monitor)
    timed = _begin(blocks, folder, made, segmentation_bytes(region, keep_outputs=keep_outputs), monitor)
    like = stored_like(local.levels[0], image, "the fragments")
    look = FirstLook(like, local, plan, region.settings)
    if live:
        monitor.report(PartialResult(look.objects, region.raw, region.box))

    def show(block: Block) -> None:
        if live:
            look.add(block, made)
            monitor.report(BlockDone(block.sample, block.box.shift(region.box.start)))

    made.complete(
        MakeFragments(region, local, outputs), blocks, runner, timed, "Segmenting", show, region.confirmation()
    )
    for written in images:
        written.finish(monitor)
    earlier = count_earlier(plan, blocks, made)
    fragments = numbered(like, local.levels, local.factors, earlier, plan.block)
    joining = ScoreSeams(plan, lifted_offsets(region.offsets, region.settings), Labels(fragments, ImageSpec()), made)
    seams.complete(joining, blocks, runner, monitor, "Joining blocks")
    monitor.progress("Finding objects", 0, 1)
    graph = whole_graph(blocks, earlier, made, seams)
    segmentation = Segmentation(
        region.raw,
        region.box,
        region.sample,
        fragments if folder else replace(fragments, array=fragments.array[...]),
        graph,
        region.settings,
        object_table(graph, region.settings),
        stored_like(outputs.levels[0], image, "the prediction", **attributes) if outputs else None,
        lambda: region.whole,
    )
    if folder:
        result_io.write_graph(segmentation, folder, local, earlier, plan.block)
    return segmentation


def _plan_for_bytes(region: Region) -> BlockPlan:
    """8-bit outputs take so little memory that blocks of a volume can be larger, and lose less to their halos."""
    block = region.plan.block
    if len(block) == 3:
        depth, rows, columns = block
        block = (
            (-(-depth // 2), 2 * rows, 2 * columns)
            if region.settings.has_flat_fragments
            else (2 * depth, rows, columns)
        )
    return BlockPlan(region.image.shape, region.image.samples, block)


def _begin(blocks: list[Block], folder: Path | None, ledger: Ledger, bytes_a_voxel: float, monitor: Monitor) -> Monitor:
    """Refuse work for which the disk is too small. Gives a watcher that will tell the estimate."""
    finished = ledger.finished()
    needed = bytes_a_voxel * sum(block.box.size for block in blocks if block.number not in finished)
    if folder:
        check_disk_space(folder, needed)
    if finished:
        monitor.notice(f"Going on with unfinished work: {len(finished):,} of {len(blocks):,} blocks are done.")
    return with_estimate(monitor, needed if folder else 0)
