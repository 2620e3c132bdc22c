"""From a prediction to a segmentation: fragments, a scored graph, and a LUT from fragment to object."""

from dataclasses import replace

import numpy as np
import scipy
from bioimage_cpp.filters import gaussian_smoothing

from affseg.geometry import Shape
from affseg.inference.predictor import Prediction
from affseg.network.outputs import watershed_inputs
from affseg.ops.certainty import object_evidence
from affseg.ops.fragments import (
    FragmentGraph,
    agglomerate,
    cores_of,
    insideness,
    links_by_overlap,
    make_fragments,
    peaks_of,
    score_edges,
    without_faint_islands,
)
from affseg.settings.choices import apply
from affseg.settings.schema import Settings, TypicalObject

#: The sigma, per pixel that the network's stem pools, which takes the pooling's grid out of an outline.
_OUTLINE_SIGMA = 0.35
#: In planes. Outputs that were predicted plane by plane flicker along z.
_PLANE_SIGMA = 1.0


def fragments_of(prediction: Prediction, settings: Settings) -> np.ndarray:
    """Watershed fragments, uint64 (*space), numbered from 1. Call `lift_to_3d` on the `prediction` first."""
    inside = prediction.valid
    if not settings.data.objects_fill:
        inside = inside & _foreground(prediction, settings)
    return make_fragments(
        prediction.affinities,
        prediction.offsets,
        inside,
        seeding=settings.segment.seeds,
        by_plane=settings.has_flat_fragments,
    )


def graph_of(fragments: np.ndarray, prediction: Prediction) -> FragmentGraph:
    inside = insideness(prediction.affinities, prediction.offsets, in_plane=True)
    edges = score_edges(fragments, prediction.affinities, prediction.offsets, cores_of(inside))
    return FragmentGraph(np.bincount(fragments.ravel().view(np.int64)), edges, peaks=peaks_of(fragments, inside))


def object_lut(graph: FragmentGraph, settings: Settings) -> np.ndarray:
    """The object of each fragment. Objects are numbered from 1 without gaps, and 0 is the background."""
    options = settings.segment
    lut = agglomerate(graph, options.threshold, options.min_size, keep_small=settings.data.objects_fill)
    if (evidence := evidence_of(graph, lut, settings)) is None:
        return lut
    is_kept = evidence >= 0
    is_kept[0] = False
    return (is_kept.cumsum() * is_kept).astype(lut.dtype)[lut]


def evidence_of(graph: FragmentGraph, lut: np.ndarray, settings: Settings) -> np.ndarray | None:
    """The `object_evidence` of each object of `lut`, by id. None where objects are not decided by it."""
    certainty = settings.segment.certainty
    if settings.typical is None or graph.peaks is None or settings.data.objects_fill or not certainty:
        return None
    sizes = np.bincount(lut, graph.sizes)
    return object_evidence(peaks_of(lut, graph.peaks), sizes, settings.typical.size, certainty)


def lifted_offsets(offsets: tuple[Shape, ...], settings: Settings) -> tuple[Shape, ...]:
    """The offsets of a prediction after `lift_to_3d`."""
    if links_by_overlap(offsets) and settings.data.by_plane and not settings.has_flat_fragments:
        return ((-1, 0, 0), *offsets)
    return offsets


def lift_to_3d(prediction: Prediction, settings: Settings) -> Prediction:
    """Add z affinities to a 2D network's prediction of objects on a background. Any other stays as it is.

    Two voxels above one another are as likely to lie in one object as the less likely is to lie inside any. Fragments
    are then 3D, and end at the waist between two objects, which linking sections by their overlap would pass through.
    """
    offsets = lifted_offsets(prediction.offsets, settings)
    if offsets == prediction.offsets:
        return prediction
    outputs = watershed_inputs(offsets)
    values = np.empty((outputs.channels, *prediction.box.shape), np.float32)
    volumetric = replace(prediction, offsets=offsets, outputs=outputs, values=values)
    across, in_plane = volumetric.affinities[0], volumetric.affinities[1:]
    scipy.ndimage.gaussian_filter1d(prediction.affinities, _PLANE_SIGMA, axis=1, output=in_plane)
    scipy.ndimage.gaussian_filter1d(prediction.foreground, _PLANE_SIGMA, axis=0, output=volumetric.foreground)
    inside = insideness(in_plane, prediction.offsets, in_plane=True)
    across[0] = inside[0]
    across[1:] = np.minimum(inside[1:], inside[:-1])
    return volumetric


def settings_for_box(settings: Settings, shape: Shape) -> Settings:
    """`settings` for a box of this shape. In a single slice of a volume, objects are only as large as sections."""
    typical = settings.typical
    if typical is None or len(shape) == 2 or min(shape) > 1:
        return settings
    min_size = round(settings.segment.min_size * typical.area / typical.size)
    section = TypicalObject(size=typical.area, area=typical.area)
    return apply(settings, {"segment.min_size": min_size}).model_copy(update={"typical": section})


def _foreground(prediction: Prediction, settings: Settings) -> np.ndarray:
    chances = prediction.foreground
    options = settings.segment
    if settings.typical is None:
        inside = prediction.valid & (chances > options.foreground)
        if options.certainty:
            return without_faint_islands(inside, prediction.affinities, prediction.offsets, options.certainty)
        return inside
    sigma = _OUTLINE_SIGMA * settings.network.stem[-1]
    planes = [gaussian_smoothing(plane, sigma) for plane in chances.reshape(-1, *chances.shape[-2:])]
    return np.reshape(planes, chances.shape) > options.foreground
