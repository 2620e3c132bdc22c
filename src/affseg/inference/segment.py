"""From a prediction to a segmentation: fragments, a scored graph, and a table from fragment to object."""

import numpy as np

from affseg.inference.predict import Prediction
from affseg.ops.fragments import make_fragments
from affseg.ops.graph import Edges, FragmentGraph, cluster, score_edges
from affseg.settings.schema import Settings


def fragments_of(prediction: Prediction, settings: Settings) -> np.ndarray:
    """Uint64 (*space), numbered from 1."""
    inside = prediction.valid
    if not settings.data.objects_fill:
        inside = inside & (prediction.foreground > settings.segment.foreground)
    by_plane = settings.data.by_plane or settings.data.thick_planes
    return make_fragments(
        prediction.affinities, prediction.offsets, inside, seeding=settings.segment.seeds, by_plane=by_plane
    )


def edges_of(fragments: np.ndarray, prediction: Prediction) -> Edges:
    return score_edges(fragments, prediction.affinities, prediction.offsets)


def graph_of(fragments: np.ndarray, prediction: Prediction) -> FragmentGraph:
    return FragmentGraph(np.bincount(fragments.ravel().view(np.int64)), edges_of(fragments, prediction))


def object_table(graph: FragmentGraph, settings: Settings) -> np.ndarray:
    options = settings.segment
    return cluster(graph, options.threshold, options.min_size, keep_small=settings.data.objects_fill)
