"""The part of an image that a model is to work on: all of it, a box, the inside of a mask, or both."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.plan import Block, BlockPlan
from affseg.geometry import Box
from affseg.inference.domain_shift import differences
from affseg.inference.identity import Inventory
from affseg.inference.models import AnyModel, OwnModel, applicable
from affseg.inference.normalise import varies
from affseg.inference.predict import Predictor
from affseg.inference.resample import Resampling, shrink_factor
from affseg.inference.source import Prediction, as_bytes
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, Labels, cropped
from affseg.store.keys import key_of

#: Raised whenever blocks would be made in another way, so that no job is resumed with a mixture.
_METHOD = 1
#: The voxels at which a block is first looked, and how far around it one value must reach for it to be blank.
_GLANCE, _AROUND = (1, 16, 16), (8, 128, 128)


class Region:
    """An `AffinitySource` that presents a `box` of one `sample`, or of all, as the whole `image`. It can be pickled.

    The network still sees what lies around the box, and intensities are still scaled by all of `raw`.
    """

    def __init__(
        self,
        model: AnyModel,
        raw: Image,
        box: Box | None = None,
        mask: PlacedLabels | None = None,
        sample: int | None = None,
        monitor: Monitor = NO_MONITOR,
    ) -> None:
        self.sample, self._first = sample, sample or 0
        self.model, self.raw, self.box, self._mask = applicable(model), raw, box or raw.box, mask
        self.whole = self.model.source_for(raw, monitor)
        self.settings, self.offsets = self.whole.settings, self.whole.offsets
        self.outputs = self.whole.outputs
        self.image = raw if (self.box, sample) == (raw.box, None) else cropped(raw, self.box, sample)
        self.plan = BlockPlan(self.image.shape, self.image.samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self.model, self.raw, self.box, self._mask and self._mask.labels, self.sample)

    @property
    def inputs(self) -> list[Image | Labels]:
        return [self.raw, self._mask.labels] if self._mask else [self.raw]

    @cached_property
    def key(self) -> str:
        """Changes with the input, the model and the settings."""
        inputs = [inventory.key for inventory in self._inventories]
        return key_of(_METHOD, self.model.identity, inputs, self.box, self.sample, self.plan.block)

    def confirmation(self) -> Callable[[], None]:
        """A function that raises once the input is no longer as it is now, or was when the `key` was made."""
        inventories = self._inventories

        def confirm() -> None:
            for inventory in inventories:
                inventory.confirm()

        return confirm

    @cached_property
    def blocks(self) -> list[Block]:
        return self.blocks_of(self.plan)

    def blocks_of(self, plan: BlockPlan) -> list[Block]:
        """Without those for which the mask has no files."""
        if self._mask is None:
            return list(plan)
        back, parts = [-n for n in self.box.start], self._mask.occupied()
        if self.sample is not None:
            parts = [(range(1), box) for samples, box in parts if self.sample in samples]
        return plan.meeting([(samples, box.shift(back)) for samples, box in parts])

    def tell_differences(self, monitor: Monitor) -> None:
        """Give a notice for each way in which the image is unlike those that the model has learned from."""
        if isinstance(self.model, OwnModel) and isinstance(self.whole, Predictor | Resampling):
            model, raw = self.model.model, self.whole.raw
            samples = range(self.raw.samples) if self.sample is None else [self.sample]
            for text in differences(model.info, raw, samples, shrink_factor(model, raw.image, self.model.diameter)):
                monitor.notice(text)

    def is_masked_out(self, block: Block) -> bool:
        return self._mask is not None and not self._mask.covers(*self._in_raw(block.box, block.sample)).any()

    def is_blank(self, block: Block) -> bool:
        """Whether the raw is all 0, as where nothing was imaged; or has any one value here and far around."""
        if not isinstance(self.model, OwnModel):
            # The image may be affinities of the kind in which 0 is the inside of an object.
            return False
        (box, sample), ndim = self._in_raw(block.box, block.sample), len(self.box.shape)
        # A few voxels settle it for most blocks.
        glance = Box.at(box.centre, _GLANCE[-ndim:]) & box
        if varies(self.raw.read(glance, sample)) or varies(values := self.raw.read(box, sample)):
            return False
        return not values.any() or not varies(self.raw.read(box.grow(_AROUND[-ndim:]) & self.raw.box, sample))

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        prediction = replace(self.whole.predict(*self._in_raw(box, sample), outputs), box=box)
        if self._mask is None:
            return prediction
        inside = self._mask.covers(*self._in_raw(box, sample))
        np.multiply(prediction.values, inside, out=prediction.values)
        return replace(prediction, valid=prediction.valid & inside)

    def predict_block(self, block: Block, dtype: DTypeLike) -> np.ndarray:
        """All channels of a block, as float32 or uint8."""
        if isinstance(self.whole, Predictor) and self._mask is None:
            return self.whole.predict_array(*self._in_raw(block.box, block.sample), self.outputs, dtype)[0]
        values = self.predict(block.box, block.sample, self.outputs.names).values
        return as_bytes(values) if np.dtype(dtype) == np.uint8 else values

    @cached_property
    def _inventories(self) -> list[Inventory]:
        return list(map(Inventory, self.inputs))

    def _in_raw(self, box: Box, sample: int) -> tuple[Box, int]:
        return box.shift(self.box.start), sample + self._first


def _on_worker(model: AnyModel, raw: Image, box: Box, mask: Labels | None, sample: int | None) -> Region:
    return Region(model, raw, box, PlacedLabels(mask, raw) if mask else None, sample)
