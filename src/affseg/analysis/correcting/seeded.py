"""Splitting an object from seed points."""

from collections.abc import Sequence

import numpy as np
import scipy
from bioimage_cpp import distance, segmentation

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.edits import Draft
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.correcting.patches import box_of_points
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.predictor import Prediction
from affseg.ops.fragments import insideness, links_by_overlap
from affseg.ops.spanning_trees import grow_seeds

#: An object whose box has at most this many voxels is flooded whole. A larger one is flooded near the seeds.
_MAX_QUICK_VOXELS = 2**20
_MAX_FLOODED_VOXELS = 2**24
_REACH = {2: (192, 192), 3: (6, 80, 80)}
#: Where the affinities show no boundary, the cut goes through a neck, or else midway between the seeds.
_NECK_WEIGHT, _MIDWAY_WEIGHT = 0.03, 0.05
#: In pixels. Depth counts up to the first, and a seed is a peak within the second, so that none is drowned at once.
_MAX_DEPTH, _SEED_RADIUS = 30, 8


def split(corrected: Corrected, sample: int, points: Sequence[Shape]) -> Edit:
    """Cut an object into one part for each point, by a seeded watershed on the affinities.

    The watershed runs on voxels where that is quick or necessary, and elsewhere on the graph of the fragments, so a
    neuron that crosses the volume is split without reading it. The largest part keeps the id.
    """
    points = list(dict.fromkeys(map(tuple, points)))
    seeded = np.array([corrected.fragment_at(sample, point) for point in points], np.int64)
    labels = set(corrected.lut[seeded].tolist())
    if len(points) < 2 or len(labels) > 1 or 0 in labels:
        raise InputError("To split an object, click on two or more of its parts. All points must lie in one object.")
    label = labels.pop()
    members = corrected.members(label)
    parts = np.zeros(len(corrected.owners), np.int64)
    parts[seeded] = np.arange(len(points)) + 1
    sizes = np.zeros(len(points) + 1)
    if window := _flood_window(corrected, label, points, seeded):
        fragments = np.array(corrected.fragments.read(window, sample))
        flood = _flood(corrected, corrected.lut[fragments] == label, window, sample, points)
        touched, inverse = np.unique(fragments[flood > 0], return_inverse=True)
        votes = np.bincount(inverse * len(sizes) + flood[flood > 0], minlength=len(touched) * len(sizes))
        parts[touched] = votes.reshape(len(touched), -1).argmax(1)
        # What is left to patch: the voxels that do not go with the majority of their fragment.
        flood[flood == parts[fragments]] = 0
        sizes += np.bincount(flood[flood > 0], minlength=len(sizes))
        sizes -= np.bincount(parts[fragments[flood > 0]], minlength=len(sizes))
    parts[members] = _graph_watershed(corrected, members, parts[members])
    sizes += np.bincount(parts[members], corrected.fragment_sizes[members], len(sizes))
    largest = int(np.argmax(sizes[1:])) + 1
    draft = Draft(corrected)
    draft.set_verdict(label, Verdict.CORRECTED)
    for part in range(1, len(sizes)):
        owner = label if part == largest else draft.new_object(Verdict.CORRECTED)
        draft.move(members[parts[members] == part], owner)
        if window and part in flood:
            draft.cover(flood == part, window, sample, owner, fragments)
    return draft.finish("split")


def _flood_window(corrected: Corrected, label: int, points: list[Shape], seeded: np.ndarray) -> Box | None:
    """The box to flood; or None if the graph watershed separates the seeds better."""
    box = corrected.locate(label)[1]
    is_scored = seeded.max() < corrected.first_patch
    is_quick = box.size <= (_MAX_QUICK_VOXELS if is_scored else _MAX_FLOODED_VOXELS)
    # A mean over a contact holds where a flood would leak through one gap in a membrane.
    if is_scored and len(set(seeded)) == len(seeded) and (corrected.objects_fill or not is_quick):
        return None
    if not is_quick:
        box &= box_of_points(points).grow(_REACH[corrected.ndim])
    if box.size > _MAX_FLOODED_VOXELS:
        raise InputError("These points are too far apart. Click closer to where the object should be cut.")
    # With a margin, the outline of the object is a boundary all round.
    return box.grow(1) & corrected.box


def _flood(corrected: Corrected, mask: np.ndarray, window: Box, sample: int, points: list[Shape]) -> np.ndarray:
    """The seeded watershed within `mask`: each voxel gets the number of its point, counted from 1."""
    spacing = _spacing(corrected)
    seeds = np.zeros(mask.shape, np.int64)
    inside = _insideness(_predict(corrected, window, sample))
    nearest = np.full(mask.shape, np.inf, np.float32)
    for number, point in enumerate(np.subtract(points, window.start), 1):
        seeds[tuple(point)] = number
        offsets = ((np.arange(n) - p) * s for n, p, s in zip(mask.shape, point, spacing, strict=True))
        np.minimum(nearest, sum(np.ix_(*(along.astype(np.float32) ** 2 for along in offsets))), out=nearest)
    nearest = np.sqrt(nearest)
    core = mask & (inside > 0.5)
    depth = 0 if core.all() else np.minimum(distance.distance_transform(core, spacing), _MAX_DEPTH)
    height = _NECK_WEIGHT * (np.minimum(nearest, _SEED_RADIUS) - depth) + _MIDWAY_WEIGHT * nearest / nearest.max()
    return segmentation.watershed((height - inside).astype(np.float32), seeds, mask=mask)


def _graph_watershed(corrected: Corrected, members: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Fill in the `parts` that are 0, from the seeded member to which the strongest path of contacts leads."""
    if parts.all():
        return parts
    parts = grow_seeds(parts, *_contacts(corrected, members))
    if not parts.all():
        # A piece that touches none of the others goes with the nearest.
        _, starts, stops = corrected.fragment_boxes
        centres = (starts[members] + stops[members]) * np.array(_spacing(corrected))
        nearest = scipy.spatial.KDTree(centres[parts > 0]).query(centres[parts == 0])[1]
        parts[parts == 0] = parts[parts > 0][nearest]
    return parts


def _contacts(corrected: Corrected, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of `members` that touch, as (n, 2) indices into it, and the strength of each contact in 0-1."""
    graph = corrected.segmentation.graph
    is_member = np.zeros(len(corrected.owners), bool)
    is_member[members] = True
    edges = graph.edges.within(is_member)
    # Between planes that were predicted one by one, there is only the overlap to go by.
    first, second = graph.sizes[edges.pairs.T]
    overlap = np.minimum(edges.support / np.sqrt(first * second), 1)
    pairs = [(is_member.cumsum() - 1)[edges.pairs]]
    strengths = [np.where(np.isnan(edges.affinity), overlap, edges.affinity)]
    starts, stops = (corner[members] for corner in corrected.fragment_boxes[1:])
    # The contacts of patches were never scored: one hangs weakly on every earlier member whose box it touches.
    for patch in np.flatnonzero(members >= corrected.first_patch):
        touched = np.flatnonzero(((starts[:patch] <= stops[patch]) & (stops[:patch] >= starts[patch])).all(1))
        pairs.append(np.column_stack([touched, np.full_like(touched, patch)]))
        strengths.append(np.zeros(len(touched)))
    return np.concatenate(pairs), np.concatenate(strengths)


def _spacing(corrected: Corrected) -> list[float]:
    """The voxel size, in widths of the finest axis."""
    size = corrected.segmentation.image.voxel_size
    return [along / min(size) for along in size]


def _predict(corrected: Corrected, box: Box, sample: int) -> Prediction:
    result = corrected.segmentation
    return result.predict(box.shift(result.box.start), (result.sample or 0) + sample)


def _insideness(prediction: Prediction) -> np.ndarray:
    return insideness(prediction.affinities, prediction.offsets, in_plane=links_by_overlap(prediction.offsets))
