"""Comparing a segmentation with the ground truth, object by object."""

from dataclasses import dataclass

import numpy as np

from affseg.analysis.measuring.colouring import ObjectLut, derived_labels
from affseg.annotation.evaluation import Comparison, scores_of
from affseg.geometry import Box
from affseg.ops.codes import BACKGROUND
from affseg.ops.metrics import MatchStatus, Scores, match_statuses
from affseg.progress import Monitor
from affseg.store.image import Labels

#: From the palette of Okabe and Ito, which colour-blind eyes tell apart.
COLOURS = {
    MatchStatus.CORRECT: "#009e73",
    MatchStatus.MERGED: "#d55e00",
    MatchStatus.SPLIT: "#56b4e9",
    MatchStatus.MISSED: "#f0e442",
    MatchStatus.EXTRA: "#cc79a7",
}
MEANINGS = {
    MatchStatus.CORRECT: "True objects that were found: the overlap is more than half of the two together.",
    MatchStatus.MERGED: "True objects that were joined with a neighbour.",
    MatchStatus.SPLIT: "True objects that were cut into pieces.",
    MatchStatus.MISSED: "True objects that were not found, or only in part.",
    MatchStatus.EXTRA: "Objects that were found where the truth has none.",
}


@dataclass(frozen=True)
class ObjectMatches:
    """`picture` holds the `MatchStatus` of each true object and each spurious segment, in the segmentation's voxels."""

    truth_name: str
    scores: Scores
    counts: dict[MatchStatus, int]
    picture: Labels


def compare_objects(segmentation: Labels, truth: Labels, monitor: Monitor) -> ObjectMatches:
    comparison = Comparison(segmentation, truth, monitor)
    tables = list(comparison.overlaps(monitor))
    scores = scores_of(tables)
    samples = [match_statuses(table) for table in tables]
    numbers = np.repeat(range(len(samples)), [len(sample.objects) for sample in samples])
    statuses = np.concatenate([sample.statuses for sample in samples])
    of_truth = ObjectLut(numbers, np.concatenate([sample.objects for sample in samples]), statuses)

    def read(box: Box, sample: int) -> np.ndarray:
        codes, segments = comparison.codes(box, sample)
        picture = of_truth(codes, sample)
        picture[(codes == BACKGROUND) & np.isin(segments, samples[sample].spurious)] = MatchStatus.EXTRA
        return picture

    counts = {status: int((statuses == status).sum()) for status in MatchStatus}
    counts[MatchStatus.EXTRA] = sum(len(sample.spurious) for sample in samples)
    return ObjectMatches(truth.name, scores, counts, derived_labels(comparison.segmentation, "the comparison", read))
