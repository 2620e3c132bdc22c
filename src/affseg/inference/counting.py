"""Counting with a model that has learned from dots: its density, and the peaks of that, in a box or at any size."""

from dataclasses import dataclass

import numpy as np

from affseg.blockwise.plan import Block
from affseg.blockwise.runner import Runner
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.own_model import NetworkPredictor, ResamplingPredictor
from affseg.inference.predictor import Predictor
from affseg.inference.region import Region
from affseg.network.outputs import CANNOT_COUNT
from affseg.ops.dots import Density, find_peaks, inside, peak_halo
from affseg.progress import Monitor


@dataclass(frozen=True)
class PeakFinder:
    """Finds the peaks of a predictor's density. Whether a voxel is one does not depend on the box that is asked for."""

    predictor: Predictor
    #: In the image's voxels.
    sigma: tuple[float, ...]
    threshold: float

    @classmethod
    def of(cls, predictor: Predictor) -> "PeakFinder":
        """With the model's own width and threshold. Refuses a model that has not learned from dots."""
        if not isinstance(predictor, NetworkPredictor | ResamplingPredictor) or not predictor.model.info.dots:
            raise InputError(CANNOT_COUNT)
        dots, ndim = predictor.model.info.dots, len(predictor.image.shape)
        ratios = predictor.ratios if isinstance(predictor, ResamplingPredictor) else 1
        return cls(predictor, tuple(np.multiply(dots.sigma[-ndim:], ratios).tolist()), dots.threshold)

    def density(self, box: Box, sample: int) -> Density:
        around = box.grow(peak_halo(self.sigma)) & self.predictor.image.box
        prediction = self.predictor.predict(around, sample, ["density"])
        values = prediction["density"][0]
        voxels, heights = find_peaks(values, self.sigma, self.threshold)
        peaks = voxels + around.start
        is_kept = inside(peaks, box) & prediction.valid[tuple(voxels.T)]
        return Density(sample, box, values[box.within(around)], peaks[is_kept], heights[is_kept], self.sigma)


def count_image(region: Region, runner: Runner, monitor: Monitor, density: np.ndarray | None = None) -> np.ndarray:
    """The peaks of a whole image, block by block: int64 (n, 1 + axes), as sorted rows of the sample and the voxel.

    Any `density`, (samples, *space), is filled in.
    """
    finder = PeakFinder.of(region.whole)
    confirm = region.confirmation()

    def peaks_in(block: Block) -> np.ndarray:
        if region.is_blank(block):
            return np.empty((0, 1 + len(block.box.shape)), np.int64)
        found = finder.density(block.box, block.sample)
        if density is not None:
            density[block.sample][block.box.slices] = found.values
        return np.insert(found.peaks, 0, block.sample, axis=1)

    rows = np.concatenate([peaks for _, peaks in runner.map(peaks_in, region.blocks, monitor, "Counting")])
    confirm()
    return rows[np.lexsort(rows.T[::-1])]
