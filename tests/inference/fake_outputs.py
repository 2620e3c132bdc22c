"""Segmenting outputs that a test has drawn, through the blockwise engine."""

from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.runner import ThreadRunner
from affseg.inference import whole_image
from affseg.inference.predictor import AffinityModel, StoredPredictor
from affseg.inference.region import Region
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels


class FakeModel(AffinityModel):
    """A model whose outputs are the image itself."""

    identity = "given"

    def __init__(self, offsets, typical=None, **choices):
        self._offsets, self._settings = offsets, apply(Settings(typical=typical), {"segment.min_size": 0} | choices)

    def get_predictor(self, image, monitor, cache=None):
        return StoredPredictor(image, self._settings, self._offsets)


def segmented(model, data, monitor=NO_MONITOR, axes=None, mask=None):
    image = as_image(data, ImageSpec(axes=axes))
    region = Region(model, image, mask=None if mask is None else PlacedLabels(as_labels(mask), image))
    return whole_image.segment_image(region, None, ThreadRunner(2), monitor)
