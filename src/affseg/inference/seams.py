"""Scoring the contacts of fragments across the faces of blocks.

A block does not know its neighbours' fragments while it has its affinities, so it notes the few affinities that cross
its faces, at a byte each. Once all fragments exist, those notes give the edges that one large block would have had.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from affseg.geometry import Box, Shape
from affseg.inference.source import Prediction
from affseg.ops.graph import Edges, counts_everywhere, links_by_overlap

#: A noted affinity is 1 to 255. 0 marks a pair of voxels that does not count.
_STEPS = 254


def reached(box: Box, offsets: Sequence[Shape]) -> Box:
    """The voxels that the affinities in `box` refer to, and those just before it."""
    return functools.reduce(operator.or_, map(box.shift, [(-1,) * len(box.shape), *offsets]), box)


def note_seams(box: Box, prediction: Prediction, is_core: np.ndarray, fragments: np.ndarray | None) -> np.ndarray:
    """The notes of the block `box`, (n,) uint8. The arrays cover its `prediction`, and all that its offsets reach.

    With `fragments`, which were flooded beyond the block, two voxels of one fragment get full affinity: the face cuts
    it through its faint rim too, and the mean over that cut might not join it again.
    """
    context, codes = prediction.box, [np.empty(0, np.uint8)]
    for channel, slab in _crossing(box, prediction.offsets, context):
        offset, here = prediction.offsets[channel], slab.within(context)
        code = (prediction.affinities[channel][here] * _STEPS + 1.5).astype(np.uint8)
        there = slab.shift(offset).within(context)
        if not counts_everywhere(offset):
            code *= is_core[here] & is_core[there]
        if fragments is not None:
            code[(fragments[here] == fragments[there]) & (fragments[here] > 0)] = _STEPS + 1
        codes.append(code.ravel())
    return np.concatenate(codes)


def score_seams(box: Box, context: Box, fragments: np.ndarray, offsets: Sequence[Shape], notes: np.ndarray) -> Edges:
    """The edges across the low faces of the block `box`, between `fragments` (int64) that cover `context`."""
    scored, contacts, used = [], {}, 0
    for channel, slab in _crossing(box, offsets, context):
        codes, used = notes[used : used + slab.size], used + slab.size
        near, far = (fragments[part.within(context)].ravel() for part in (slab, slab.shift(offsets[channel])))
        scored.append(Edges.of_voxels(near[codes > 0], far[codes > 0], (codes[codes > 0] - 1) / _STEPS))
    for axis, at in enumerate(box.start):
        if at > context.start[axis]:
            before, after = (fragments[_layer(box, axis, n, n + 1).within(context)].ravel() for n in (at - 1, at))
            contacts[axis] = Edges.of_voxels(before, after, np.full(len(before), np.nan))
    edges = Edges.join(scored)
    edges = edges.where(_among(edges, Edges.join(list(contacts.values()))))
    return Edges.join([edges, contacts[0]]) if 0 in contacts and links_by_overlap(offsets) else edges


def _crossing(box: Box, offsets: Sequence[Shape], context: Box) -> Iterator[tuple[int, Box]]:
    """Channels, and slabs of `box` from which their offset leads out of it but stays within `context`."""
    for channel, offset in enumerate(offsets):
        rest = box & context.shift(-n for n in offset)
        for axis, step in enumerate(offset):
            low, high = (
                _layer(rest, axis, start, stop) & rest
                for start, stop in ((box.start[axis], box.start[axis] - step), (box.stop[axis] - step, box.stop[axis]))
            )
            if (slab := low if step < 0 else high).size:
                yield channel, slab
            rest &= _layer(rest, axis, box.start[axis] - step, box.stop[axis] - step)


def _layer(box: Box, axis: int, start: int, stop: int) -> Box:
    """`box` with other ends along one axis."""
    ends = ((box.start, start), (box.stop, stop))
    return Box(*((*corner[:axis], end, *corner[axis + 1 :]) for corner, end in ends))


def _among(edges: Edges, others: Edges) -> np.ndarray:
    both = np.unique(np.concatenate([edges.pairs, others.pairs]), axis=0, return_inverse=True)[1]
    return np.isin(both[: len(edges.pairs)], both[len(edges.pairs) :])
