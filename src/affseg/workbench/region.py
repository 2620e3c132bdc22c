"""Predicting only part of an image: a box of it, the inside of a mask, or both."""

from dataclasses import replace

from affseg.annotation.placement import Placed
from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.inference.predict import Prediction, Predictor
from affseg.store.image import cropped


class RegionPredictor(Predictor):
    """Presents a region as if it were the whole image, and predicts there what `whole` would.

    The network still sees what lies around the region, and intensities are still scaled by the whole image.
    """

    def __init__(self, whole: Predictor, box: Box, mask: Placed | None) -> None:
        part = cropped(whole.raw.image, box)
        super().__init__(whole.model, NormalisedImage(part, whole.model.settings.data.percentiles))
        self._whole, self._box, self._mask, self.offsets = whole, box, mask, whole.offsets

    def predict(self, box: Box, sample: int, *, descriptors: bool = False) -> Prediction:
        in_whole = box.shift(self._box.start)
        prediction = replace(self._whole.predict(in_whole, sample, descriptors=descriptors), box=box)
        if self._mask is None:
            return prediction
        inside = self._mask.covers(in_whole, sample)
        return replace(prediction, values=prediction.values * inside, valid=prediction.valid & inside)
