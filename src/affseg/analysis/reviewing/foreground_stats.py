"""What the predicted foreground says about objects on a background: which are doubtful, and which were missed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.blockwise.plan import Block, BlockPlan
from affseg.geometry import Box, Shape
from affseg.inference.result import Segmentation
from affseg.ops.labels import bounding_boxes
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, ImageSpec, Labels

#: A spot is where the foreground is above this.
_MIN_FOREGROUND = 0.2
#: A block sees this far beyond its faces. A spot that reaches further from its peak's block is not found.
_MARGIN = {2: (48, 48), 3: (8, 24, 24)}


@dataclass(frozen=True, eq=False)
class Spot:
    """Faint foreground that touches no object: its `mask` over `box`, and the voxel at which it has its `peak`."""

    sample: int
    point: Shape
    peak: float
    box: Box
    mask: np.ndarray


@dataclass(frozen=True, eq=False)
class ForegroundStats:
    #: The mean foreground of each stored fragment, in 0-1.
    foreground: np.ndarray | None = None
    spots: tuple[Spot, ...] = ()


def measure_foreground(segmentation: Segmentation, monitor: Monitor = NO_MONITOR) -> ForegroundStats:
    """Measure the stored foreground in one pass. The result is empty without one, or if objects fill the image."""
    stored = segmentation.outputs
    if stored is None or segmentation.settings.data.objects_fill:
        return ForegroundStats()
    fragments = Labels(segmentation.fragments, ImageSpec())
    foreground = Image(stored, ImageSpec(channels=(len(stored.attributes["offsets"]),)))
    plan = BlockPlan(fragments.shape, fragments.samples)
    sums = np.zeros(len(segmentation.graph.sizes))
    spots: list[Spot] = []
    for block in plan:
        monitor.progress("Looking for doubtful objects", block.number, len(plan))
        context = block.box.grow(_MARGIN[len(fragments.shape)]) & fragments.box
        ids = fragments.read(context, block.sample).astype(np.intp)
        chance = foreground.read(context, block.sample)[0] / np.float32(255)
        inner = block.box.within(context)
        np.add.at(sums, ids[inner].ravel(), chance[inner].ravel().astype(float))
        is_object = segmentation.lut[ids] > 0
        spots += _spots(chance, is_object, context, block, fragments.box, segmentation.settings.segment.min_size)
    return ForegroundStats(sums / np.maximum(segmentation.graph.sizes, 1), tuple(spots))


def _spots(
    chance: np.ndarray, is_object: np.ndarray, context: Box, block: Block, whole: Box, smallest: int
) -> Iterator[Spot]:
    """The spots that have their peak in `block`. The arrays lie over `context`."""
    pieces, count = scipy.ndimage.label((chance > _MIN_FOREGROUND) | is_object)
    is_spot = np.bincount(pieces.ravel(), minlength=count + 1) >= smallest
    is_spot[pieces[is_object]] = False
    for number, part in bounding_boxes(pieces * is_spot[pieces]):
        box = part.shift(context.start)
        mask = pieces[part.slices] == number
        values = chance[part.slices] * mask
        peak = tuple(np.add(np.unravel_index(values.argmax(), mask.shape), box.start).tolist())
        if block.box.contains(peak) and box.grow(1) & whole == box.grow(1) & context:
            yield Spot(block.sample, peak, float(values.max()), box, mask)
