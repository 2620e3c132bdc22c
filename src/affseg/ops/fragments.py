"""From affinities to objects, by way of fragments (supervoxels): pieces that each lie within one object.

Seeds are found inside the objects, and flooded out to the boundaries. The region adjacency graph (RAG) of the fragments
is then agglomerated into a lookup table (LUT) of objects. Affinities are (offsets, *space), float32 in 0-1, and start
with the nearest neighbour, at -1, along each axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from bioimage_cpp import distance, filters, segmentation
from bioimage_cpp import graph as graphs
from numpy.typing import ArrayLike

from affseg.geometry import Box, Shape, nearest_offsets
from affseg.ops.labels import run_starts
from affseg.ops.metrics import Overlaps

Seeding = Literal["distance", "mutex"]

#: Seeds lie where the affinities are above this.
_CORE = 0.7
#: In pixels. Two maxima of the distance that are closer than about twice this make one seed.
_SMOOTHING = 1.5
#: Depth within an object counts up to this many pixels, so that a seed depends only on what is near it.
_MAX_DEPTH = 30
#: Per pixel of depth: enough to put the cut through a neck that the affinities do not show.
_DEPTH_WEIGHT = 0.03
_MUTEX_BIAS = 0.2
_MIN_MUTEX_SEED = 4
#: Sections of neighbouring planes join when their overlap is above this share of the threshold for affinities.
_OVERLAP_SHARE = 0.55


def insideness(affinities: np.ndarray, offsets: Sequence[Shape], *, in_plane: bool) -> np.ndarray:
    """(*space): each voxel's mean affinity to its nearest neighbours, on both sides."""
    ndim = affinities.ndim - 1
    total = np.zeros(affinities.shape[1:], np.float32)
    axes = range(ndim - 2 if in_plane else 0, ndim)
    for axis in axes:
        edges = np.moveaxis(affinities[offsets.index(nearest_offsets(ndim)[axis])], axis, 0)
        sums = np.moveaxis(total, axis, 0)
        # A voxel on a face has an edge on one side only, which then counts twice.
        first = min(1, len(edges) - 1)
        sums[0] += edges[first]
        sums[1:] += edges[1:]
        sums[:-1] += edges[1:]
        sums[-1] += edges[-1]
    total /= 2 * len(axes)
    return total


def make_fragments(
    affinities: np.ndarray,
    offsets: Sequence[Shape],
    foreground: np.ndarray,
    *,
    seeding: Seeding = "distance",
    by_plane: bool = False,
) -> np.ndarray:
    """Cut the `foreground` (*space) into fragments, which with `by_plane` each lie in one plane of a volume.

    Seeds are the maxima of the distance from the boundaries, which must have been grown to have a width. Or they are
    the segments of a mutex watershed (Wolf et al. 2018), which is slower, and exact even for objects one voxel thin.
    Returns uint64 (*space): 0 outside the foreground, and otherwise ids from 1 without gaps.
    """
    if not (by_plane and foreground.ndim == 3):
        return _seeded_watershed(affinities, offsets, foreground, seeding)
    in_plane = [channel for channel, offset in enumerate(offsets) if offset[0] == 0]
    flat_offsets = [offsets[channel][1:] for channel in in_plane]
    fragments, count = np.zeros(foreground.shape, np.uint64), 0
    for z, inside in enumerate(foreground):
        plane = _seeded_watershed(affinities[in_plane, z], flat_offsets, inside, seeding)
        np.add(plane, count, out=fragments[z], where=inside)
        count += int(plane.max())
    return fragments


def without_faint_islands(
    foreground: np.ndarray, affinities: np.ndarray, offsets: Sequence[Shape], threshold: float
) -> np.ndarray:
    """The connected pieces of `foreground` (*space) with a voxel whose affinities in plane exceed `threshold`."""
    islands = renumber(foreground).view(np.int64)
    is_certain = np.zeros(islands.max() + 1, bool)
    is_certain[islands[foreground & (insideness(affinities, offsets, in_plane=True) > threshold)]] = True
    return is_certain[islands]


def renumber(fragments: np.ndarray) -> np.ndarray:
    """The connected pieces of each id, numbered from 1 without gaps."""
    return segmentation.label(fragments, connectivity=1)


def _seeded_watershed(
    affinities: np.ndarray, offsets: Sequence[Shape], foreground: np.ndarray, seeding: Seeding
) -> np.ndarray:
    if not foreground.any():
        return np.zeros(foreground.shape, np.uint64)
    inside = insideness(affinities, offsets, in_plane=False)
    if seeding == "mutex":
        seeds = _mutex_seeds(affinities, offsets, foreground)
    else:
        core = foreground & (inside > _CORE)
        depth = _depth(core)
        seeds = segmentation.label(core & _is_maximum(depth), connectivity=1)
        inside += _DEPTH_WEIGHT * depth
    fragments = segmentation.watershed(-inside, seeds, mask=foreground)
    # What no seed reached is an island of foreground, and a fragment of its own.
    if (unreached := foreground & (fragments == 0)).any():
        fragments[unreached] = renumber(unreached)[unreached] + seeds.max()
    return fragments


def _depth(core: np.ndarray) -> np.ndarray:
    if core.all():
        return np.full(core.shape, _MAX_DEPTH, np.float32)
    return filters.gaussian_smoothing(np.minimum(distance.distance_transform(core), _MAX_DEPTH), _SMOOTHING)


def _is_maximum(values: np.ndarray) -> np.ndarray:
    """Where no neighbour, diagonal ones included, is higher. This is several times faster than scipy's filter."""
    highest = values
    for axis in range(values.ndim):
        line, highest = np.moveaxis(highest, axis, 0), highest.copy()
        spread = np.moveaxis(highest, axis, 0)
        np.maximum(spread[1:], line[:-1], out=spread[1:])
        np.maximum(spread[:-1], line[1:], out=spread[:-1])
    return values == highest


def _mutex_seeds(affinities: np.ndarray, offsets: Sequence[Shape], foreground: np.ndarray) -> np.ndarray:
    ndim = foreground.ndim
    core = np.zeros_like(foreground)
    # Voxels without one strong edge are left to the flood: in a membrane they would gather into false fragments.
    for axis in range(ndim):
        is_strong = np.moveaxis(affinities[axis], axis, 0)[1:] > _CORE
        ends = np.moveaxis(core, axis, 0)
        ends[1:] |= is_strong
        ends[:-1] |= is_strong
    core &= foreground
    # The nearest neighbours repel as well as attract: a clear boundary then holds without a long edge across it.
    weights = np.concatenate([affinities[:ndim], np.float32(1 + _MUTEX_BIAS) - affinities])
    seeds = segmentation.mutex_watershed(weights, [*offsets[:ndim], *offsets], ndim, mask=core)
    seeds[(np.bincount(seeds.ravel().view(np.int64)) < _MIN_MUTEX_SEED)[seeds]] = 0
    return renumber(seeds)


@dataclass(frozen=True)
class Edges:
    """Pairs of touching fragments, (n, 2), with the mean affinity between them and the voxel pairs behind it.

    The affinity is NaN where none was predicted: between the planes of a volume that a 2D network has read.
    """

    pairs: np.ndarray
    affinity: np.ndarray
    support: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Edges]) -> Edges:
        """All the edges of `parts`, without loops; a pair that occurs more than once gets its weighted mean."""
        pairs = np.sort(np.concatenate([np.empty((0, 2), np.int64), *(part.pairs for part in parts)]), axis=1)
        affinity = np.concatenate([[], *(part.affinity for part in parts)])
        support = np.concatenate([[], *(part.support for part in parts)])
        order = np.lexsort(pairs.T[::-1])
        pairs, is_first = pairs[order], np.ones(len(pairs), bool)
        is_first[1:] = (pairs[1:] != pairs[:-1]).any(1)
        total, weighted = (np.bincount(is_first.cumsum() - 1, a[order]) for a in (support, affinity * support))
        joined = cls(pairs[is_first], weighted / total, total)
        return joined.where(joined.pairs[:, 0] != joined.pairs[:, 1])

    @classmethod
    def of_voxels(cls, first: np.ndarray, second: np.ndarray, affinity: np.ndarray) -> Edges:
        """The edges from the fragments at both ends of voxel pairs, and their affinities, (n,) each. 0 gets none."""
        # Neighbouring voxels mostly join the same fragments, and summing those first leaves little to sort.
        runs = np.flatnonzero(np.diff(first, prepend=-1) | np.diff(second, prepend=-1))
        lengths = np.diff(runs, append=len(first))
        pairs = np.column_stack([first[runs], second[runs]])
        means = np.add.reduceat(affinity, runs, dtype=float) / lengths
        return cls.join([cls(pairs, means, lengths).where(pairs.min(1) > 0)])

    def where(self, chosen: np.ndarray) -> Edges:
        return Edges(self.pairs[chosen], self.affinity[chosen], self.support[chosen])

    def within(self, is_member: np.ndarray) -> Edges:
        """The edges that have both ends among the members, a mask by fragment."""
        return self.where(is_member[self.pairs[:, 0]] & is_member[self.pairs[:, 1]])

    def relabelled(self, lut: np.ndarray) -> Edges:
        return Edges(lut[self.pairs].astype(np.int64), self.affinity, self.support)


@dataclass(frozen=True)
class FragmentBoxes:
    """For each fragment its sample, (n,), and the corners of its box, (n, axes). The background's box is empty."""

    samples: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, fragments: np.ndarray) -> FragmentBoxes:
        """The boxes of `fragments` (*space), which are numbered from 1 without gaps, as sample 0."""
        # Only where a run of one id begins can a box grow, which leaves few voxels to look at.
        firsts = run_starts(fragments)
        lasts = np.append(firsts[1:], fragments.size) - 1
        ids = fragments.ravel()[firsts].astype(np.intp)
        starts = np.full((fragments.ndim, ids.max() + 1), max(fragments.shape))
        stops = np.zeros_like(starts)
        for bounds, extreme, ends in ((starts, np.minimum, firsts), (stops, np.maximum, lasts)):
            for bound, along in zip(bounds, np.unravel_index(ends, fragments.shape), strict=True):
                extreme.at(bound, ids, along)
        starts[:, 0], stops[:, 0] = 0, -1
        return cls(np.zeros(starts.shape[1], np.int32), starts.T.astype(np.int32), stops.T.astype(np.int32) + 1)

    def box(self, fragments: ArrayLike) -> Box:
        """The smallest box that holds these fragments."""
        rows = np.atleast_1d(fragments)
        return Box(tuple(self.starts[rows].min(0).tolist()), tuple(self.stops[rows].max(0).tolist()))


@dataclass(frozen=True)
class FragmentGraph:
    """A RAG. `sizes[i]` is the number of voxels of fragment `i`. Fragment 0 is the background, and has no edges."""

    sizes: np.ndarray
    edges: Edges
    #: In the voxels of the array of fragments. A graph that is only to be scored has none.
    places: FragmentBoxes | None = None
    #: The highest `insideness` in each fragment. Results of format 1 have none.
    peaks: np.ndarray | None = None


def cores_of(inside: np.ndarray) -> np.ndarray:
    """(*space): the voxels that are inside an object, and not in a membrane, by their `insideness` in plane."""
    return inside > 0.5


def peaks_of(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each label from 0 on, the highest of its `values`, which are in 0-1 and have the shape of `labels`."""
    peaks = np.zeros(int(labels.max(initial=0)) + 1, np.float32)
    np.maximum.at(peaks, labels.ravel().astype(np.intp, copy=False), values.ravel())
    return peaks


def counts_everywhere(offset: Shape) -> bool:
    """Whether `offset` leads to a nearest neighbour in plane. The others count only between cores."""
    return bool(np.abs(offset).sum() == np.abs(offset[-2:]).sum() == 1)


def links_by_overlap(offsets: Sequence[Shape]) -> bool:
    """Whether these are the offsets of a 2D network in a volume."""
    return len(offsets[0]) == 3 and not any(offset[0] for offset in offsets)


def score_edges(
    fragments: np.ndarray, affinities: np.ndarray, offsets: Sequence[Shape], is_core: np.ndarray | None = None
) -> Edges:
    """The mean, for each pair of touching `fragments` (*space), of the `affinities` (offsets, *space) between them.

    Fragments take in the membranes around them, where all affinities are low. That would count against thin objects,
    so all but the nearest neighbours in plane count only between voxels that are inside.
    """
    touching = graphs.region_adjacency_graph(fragments, number_of_threads=1)
    if not touching.number_of_edges:
        return Edges.join([])
    if is_core is None:
        is_core = cores_of(insideness(affinities, offsets, in_plane=True))
    cores = fragments * is_core
    total, count = np.zeros((2, touching.number_of_edges))
    for channel, offset in enumerate(offsets):
        ends = fragments if counts_everywhere(offset) else cores
        one = affinities[channel : channel + 1]
        mean, edges = graphs.features.affinity_features(touching, ends, one, [offset], number_of_threads=1).T
        total, count = total + np.nan_to_num(mean) * edges, count + edges
    scored = Edges(touching.uv_ids().astype(np.int64), total / np.maximum(count, 1), count).where(count > 0)
    if len(fragments) > 1 and links_by_overlap(offsets):
        shared = Overlaps.count(fragments[:-1], fragments[1:])
        pairs = np.column_stack([shared.truth, shared.segment])
        scored = Edges.join([scored, Edges(pairs, np.full(len(pairs), np.nan), shared.voxels)])
    return scored.where(scored.pairs[:, 0] > 0)


def agglomerate(graph: FragmentGraph, threshold: float, min_size: int, *, keep_small: bool) -> np.ndarray:
    """The LUT from fragment to object, by average linkage down to `threshold` (Bailoni et al. 2022).

    An object below `min_size` voxels becomes background, or with `keep_small` joins its likeliest large neighbour.
    Objects are numbered from 1 without gaps, in a type that holds them all.
    """
    count = len(graph.sizes)
    is_predicted = ~np.isnan(graph.edges.affinity)
    lut = _average_linkage(count, graph.edges.where(is_predicted), threshold)
    edges = Edges.join([graph.edges.relabelled(lut)])
    if not is_predicted.all():
        edges = scored_by_overlap(edges, np.bincount(lut, graph.sizes), threshold)
        linked = _average_linkage(int(lut.max()) + 1, edges, threshold)
        lut, edges = linked[lut], Edges.join([edges.relabelled(linked)])
    is_small = np.bincount(lut, graph.sizes) < min_size
    if keep_small:
        lut = _hosts(is_small, edges)[lut]
    else:
        lut[is_small[lut]] = lut[0]
    lut[lut == lut[0]] = -1
    return np.unique(lut, return_inverse=True)[1].astype(np.uint32 if count < 2**32 else np.uint64)


def _average_linkage(count: int, edges: Edges, threshold: float) -> np.ndarray:
    if not len(edges.pairs):
        return np.arange(count)
    linkage = graphs.agglomeration.GaspClusterPolicy(linkage="mean")
    nodes = graphs.UndirectedGraph.from_edges(count, edges.pairs.astype(np.uint64))
    return linkage.optimize(nodes, edges.affinity - threshold, edge_sizes=edges.support).astype(np.int64)


def scored_by_overlap(edges: Edges, areas: np.ndarray, threshold: float) -> Edges:
    """Give sections of neighbouring planes an affinity from the area they share, over the geometric mean of theirs.

    The boundaries within planes stay in the graph, and keep two objects apart that one poor section would join.
    """
    overlap = edges.support / np.sqrt(areas[edges.pairs].prod(1))
    linked = overlap + (1 - _OVERLAP_SHARE) * threshold
    return Edges(edges.pairs, np.where(np.isnan(edges.affinity), linked, edges.affinity), edges.support)


def _hosts(is_small: np.ndarray, edges: Edges) -> np.ndarray:
    """For each small object, the large neighbour to which it has the highest affinity; for the others, themselves."""
    ends = np.concatenate([edges.pairs, edges.pairs[:, ::-1]])
    strongest_first = ends[np.argsort(-np.tile(edges.affinity, 2), kind="stable")]
    links = strongest_first[is_small[strongest_first[:, 0]] & ~is_small[strongest_first[:, 1]]]
    absorbed, first = np.unique(links[:, 0], return_index=True)
    hosts = np.arange(len(is_small))
    hosts[absorbed] = links[first, 1]
    return hosts
