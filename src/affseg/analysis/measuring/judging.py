"""Comparing a segmentation with the truth, object by object."""

from dataclasses import dataclass

import numpy as np

from affseg.analysis.measuring.colouring import Lookup, derived_labels
from affseg.annotation.comparison import Comparison, scores_of
from affseg.geometry import Box
from affseg.ops.codes import BACKGROUND
from affseg.ops.metrics import Fate, Scores, judge
from affseg.progress import Watcher
from affseg.store.image import Labels

#: From the palette of Okabe and Ito, which colour-blind eyes tell apart.
COLOURS = {
    Fate.CORRECT: "#009e73",
    Fate.MERGED: "#d55e00",
    Fate.SPLIT: "#56b4e9",
    Fate.MISSED: "#f0e442",
    Fate.EXTRA: "#cc79a7",
}
MEANINGS = {
    Fate.CORRECT: "True objects that were found: the overlap is more than half of the two together.",
    Fate.MERGED: "True objects that were joined with a neighbour.",
    Fate.SPLIT: "True objects that were cut into pieces.",
    Fate.MISSED: "True objects that were not found, or only in part.",
    Fate.EXTRA: "Objects that were found where the truth has none.",
}


@dataclass(frozen=True)
class Judgement:
    """`picture` holds the `Fate` of each true object and each spurious segment, in the segmentation's voxels."""

    truth_name: str
    scores: Scores
    counts: dict[Fate, int]
    picture: Labels


def compare_objects(segmentation: Labels, truth: Labels, watcher: Watcher) -> Judgement:
    comparison = Comparison(segmentation, truth)
    tables = list(comparison.overlaps(watcher))
    scores, samples = scores_of(tables), [judge(table) for table in tables]
    numbers = np.repeat(range(len(samples)), [len(sample.objects) for sample in samples])
    fates = np.concatenate([sample.fates for sample in samples])
    of_truth = Lookup(numbers, np.concatenate([sample.objects for sample in samples]), fates)

    def read(box: Box, sample: int) -> np.ndarray:
        codes, segments = comparison.codes(box, sample)
        picture = of_truth(codes, sample)
        picture[(codes == BACKGROUND) & np.isin(segments, samples[sample].spurious)] = Fate.EXTRA
        return picture

    counts = {fate: int((fates == fate).sum()) for fate in Fate}
    counts[Fate.EXTRA] = sum(len(sample.spurious) for sample in samples)
    return Judgement(truth.name, scores, counts, derived_labels(comparison.segmentation, "the comparison", read))
