"""Segmentations that are drawn by a test, so that no network is needed and the right answer is known."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Verdict
from affseg.blockwise.plan import BlockPlan
from affseg.inference.result import (
    OUTPUTS,
    Segmentation,
    fragments_image,
    open_segmentation,
    outputs_image,
    write_graph,
)
from affseg.ops.fragments import Edges, FragmentBoxes, FragmentGraph, score_edges
from affseg.progress import NO_MONITOR
from affseg.settings.schema import DataSettings, Settings
from affseg.store.atomic import replacing
from affseg.store.image import Image, ImageSpec, StoredArray, stored_like
from affseg.store.opening import as_image


def fake_result(fragments, table=None, *, seen=None, strength=1.0, raw=None, fill=False, samples=False):
    """`fragments` are numbered without gaps; the affinities are those of the labels `seen`, times `strength`.

    With `samples`, the first axis counts pictures.
    """
    fragments = np.asarray(fragments, np.uint64)
    pictures, seen = (a if samples else a[None] for a in (fragments, fragments if seen is None else seen))
    ndim, count = pictures.ndim - 1, int(fragments.max()) + 1
    offsets = [tuple(-int(a == axis) for a in range(ndim)) for axis in range(ndim)]
    same = [(seen > 0) & (seen == np.roll(seen, 1, axis + 1)) for axis in range(ndim)]
    outputs = (np.stack([*same, seen > 0], axis=1) * np.asarray(strength)).astype(np.float32)
    places = FragmentBoxes(np.zeros(count, np.int32), *np.zeros((2, count, ndim), np.int32))
    for fragment, (sample, *space) in enumerate(ndimage.find_objects(pictures.astype(np.int64)), 1):
        places.samples[fragment] = sample.start
        places.starts[fragment], places.stops[fragment] = zip(*((part.start, part.stop) for part in space), strict=True)
    edges = Edges.join([score_edges(f, o[:ndim], offsets) for f, o in zip(pictures, outputs, strict=True)])
    graph = FragmentGraph(np.bincount(fragments.ravel().astype(int)), edges, places)
    raw = np.zeros(fragments.shape, np.float32) if raw is None else raw
    raw = StoredArray(raw, "the image", is_volume=ndim == 3) if isinstance(raw, np.ndarray) else raw
    image = as_image(raw, ImageSpec(axes="s" * samples + "zyx"[-ndim:]))
    as_bytes = (255 * (outputs if samples else outputs[0])).astype(np.uint8)
    names = [*(f"affinity {offset}" for offset in offsets), "foreground"]
    return Segmentation(
        image,
        image.box,
        None,
        stored_like(fragments, image, "the fragments"),
        graph,
        Settings(data=DataSettings(objects_fill=fill)),
        np.asarray(range(count) if table is None else table, np.uint32),
        stored_like(as_bytes, image, "the prediction", offsets=list(map(list, offsets)), channel_names=names),
    )


def ball(shape, centre, radius):
    return np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1) <= radius


def read_all(corrected):
    return np.asarray(corrected.objects.stored.array[...])


def same_objects(first, second):
    """Whether two label images differ only in the names of their objects."""
    pairs = np.unique(np.stack([first.ravel(), second.ravel()]), axis=1)
    is_one_to_one = len(np.unique(pairs[0])) == len(np.unique(pairs[1])) == pairs.shape[1]
    return is_one_to_one and np.array_equal(first > 0, second > 0)


def save_segmentation(made, folder):
    """Store a segmentation that is in memory, with its outputs, and open it from `folder`."""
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
    return replace(open_segmentation(folder, made.image), get_predictor=made.get_predictor)


def confirm(corrected, labels):
    """The edit by which a project of format 1 says that objects are right."""
    draft = Draft(corrected)
    for label in labels:
        draft.set_verdict(label, Verdict.CONFIRMED)
    return draft.finish("confirm")
